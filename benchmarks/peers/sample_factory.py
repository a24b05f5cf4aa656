"""Sample Factory, asynchronous, on a workload, for ever.

It pins Gymnasium 0.29, so it runs HalfCheetah-v4, and takes the Pong ROM from this project's ale-py.
"""

import sys
import tempfile
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.workloads import WORKLOADS, Workload, mark_update


def make(work: Workload, *_, **__) -> gym.Env:
    if not work.atari:
        return gym.make(work.env.replace("Cheetah-v5", "Cheetah-v4"), disable_env_checker=True)
    from sf_examples.atari.atari_utils import make_atari_env

    return make_atari_env("atari_pong", SimpleNamespace(env_frameskip=4, env_framestack=4), None)


class Marks(AlgoObserver):
    def on_training_step(self, runner, training_iteration_since_resume: int) -> None:
        mark_update()


def main() -> None:
    work, workers = WORKLOADS[sys.argv[1]], 2
    waits = sys.argv[1] == "waiting"  # then a worker for each env is quickest
    workers = work.envs if waits else workers
    register_env("workload", partial(make, work))
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "env": "workload", "train_dir": folder, "device": "cpu", "async_rl": True, "batched_sampling": not waits,
            "num_workers": workers, "num_envs_per_worker": work.envs // workers, "worker_num_splits": 1 if waits else 2,
            "rollout": work.horizon, "batch_size": work.minibatch, "num_epochs": work.epochs,
            "num_batches_per_epoch": work.horizon_steps // work.minibatch, "heartbeat_reporting_interval": 3600,
            "use_rnn": False, "normalize_input": work.normalise, "normalize_returns": work.normalise,
            "actor_critic_share_weights": work.atari, "nonlinearity": "relu" if work.atari else "tanh",
            "encoder_conv_architecture": "convnet_atari", "obs_scale": 255.0 if work.atari else 1.0,
            "adaptive_stddev": False, "decorrelate_experience_max_seconds": 0, "decorrelate_envs_on_one_worker": False,
        }  # fmt: skip
        words = [f"--{name}={value}" for name, value in flags.items()] + ["--encoder_mlp_layers", "64", "64"]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
        runner.register_observer(Marks())
        runner.init()
        runner.run()


if __name__ == "__main__":
    main()
