"""RLlib on a workload, for ever. Run it only inside a network namespace."""

import os
import sys
from pkgutil import resolve_name

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import gymnasium as gym
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env

from benchmarks.workloads import WORKLOADS, mark_update

NATURE = [[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]]


def main() -> None:
    work, runners = WORKLOADS[sys.argv[1]], 2

    def make(_):
        if work.agents > 1:
            return ParallelPettingZooEnv(resolve_name(work.env)())
        if work.atari:
            return wrap_atari_for_new_api_stack(
                gym.make(f"ale_py:{work.env}"), dim=84, frameskip=4, framestack=4
            )
        return gym.make(work.env, disable_env_checker=True)

    ray.init(num_cpus=runners + 1, include_dashboard=False, log_to_driver=False)
    register_env("workload", make)
    model = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)
    if work.atari:
        model = DefaultModelConfig(conv_filters=NATURE, head_fcnet_hiddens=[512], vf_share_layers=True)
    config = (
        PPOConfig()
        .environment("workload")
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=work.envs // runners,
            rollout_fragment_length=work.horizon,
            env_to_module_connector=(lambda *_, **__: MeanStdFilter()) if work.normalise else None,
        )
        .training(
            train_batch_size_per_learner=work.envs * work.horizon,
            minibatch_size=work.minibatch,
            num_epochs=work.epochs,
            use_kl_loss=False,
        )
        .rl_module(model_config=model)
    )
    if work.agents > 1:
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    algorithm = config.build_algo()
    torch.set_num_threads(2)
    while True:
        algorithm.train()
        mark_update()


if __name__ == "__main__":
    main()
