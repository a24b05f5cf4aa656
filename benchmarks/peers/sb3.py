"""Stable-Baselines3 on a workload, for ever.

python -m benchmarks.peers.sb3 WORKLOAD THREADS dummy|subproc cpu|cuda [STEPS]

With STEPS, it stops there and prints its score, for the `sac` workload.
"""

import sys
from typing import Any

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from torch import nn

from benchmarks.workloads import DQN_HIDDEN, DQN_UPDATES_PER_STEP, WORKLOADS, Workload, mark_update

SAC_WARM_UP = 5000  # as in Rollcast's MuJoCo preset


class Marks(BaseCallback):
    def _on_rollout_start(self) -> None:
        if self.num_timesteps:
            mark_update()

    def _on_step(self) -> bool:
        return True


class TanhLayers(BaseFeaturesExtractor):
    """Puts the 64×64 layers before the LSTM, where Rollcast has them."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


def build(work: Workload, vector: str, device: str = "cpu", library: Any = stable_baselines3) -> Any:
    """`library` is Stable-Baselines3, or SBX, which takes the same arguments."""
    kind = {"dummy": DummyVecEnv, "subproc": SubprocVecEnv}[vector]
    if work.atari:
        envs = VecFrameStack(make_atari_env(f"ale_py:{work.env}", work.envs, seed=0, vec_env_cls=kind), 4)
    else:
        envs = make_vec_env(
            work.env, work.envs, seed=0, vec_env_cls=kind, env_kwargs={"disable_env_checker": True}
        )
    envs = VecNormalize(envs) if work.normalise else envs
    if work.algo == "sac":
        return library.SAC(
            "MlpPolicy",
            envs,
            learning_starts=0,
            train_freq=work.horizon,
            gradient_steps=-1,
            seed=0,
            device=device,
        )
    if work.algo == "dqn":
        return library.DQN(
            "MlpPolicy",
            envs,
            learning_starts=0,
            batch_size=work.minibatch,
            buffer_size=100_000,
            train_freq=work.horizon,
            gradient_steps=int(work.horizon_steps * DQN_UPDATES_PER_STEP),
            target_update_interval=200,
            exploration_initial_eps=0.1,
            exploration_final_eps=0.1,
            policy_kwargs={"net_arch": DQN_HIDDEN},
            seed=0,
            device=device,
        )
    settings = {
        "n_steps": work.horizon,
        "batch_size": work.minibatch,
        "n_epochs": work.epochs,
        "device": device,
        "seed": 0,
    }
    if not work.lstm:
        return library.PPO("CnnPolicy" if work.atari else "MlpPolicy", envs, **settings)
    from sb3_contrib import RecurrentPPO

    network = {"features_extractor_class": TanhLayers, "share_features_extractor": False, "net_arch": []}
    return RecurrentPPO(
        "MlpLstmPolicy", envs, policy_kwargs={**network, "lstm_hidden_size": work.lstm}, **settings
    )


def main() -> None:
    work = WORKLOADS[sys.argv[1]]
    torch.set_num_threads(int(sys.argv[2]))
    model = build(work, *sys.argv[3:5])
    if len(sys.argv) == 5:
        model.learn(10**9, Marks())
    model.learning_starts = SAC_WARM_UP
    print(
        "evaluates at", evaluate_policy(model.learn(int(sys.argv[5])), make_vec_env(work.env, 1, 1000), 10)[0]
    )


if __name__ == "__main__":
    main()
