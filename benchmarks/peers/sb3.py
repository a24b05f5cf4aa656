"""Stable-Baselines3 on a workload. Prints its steps per second.

python -m benchmarks.peers.sb3 WORKLOAD THREADS dummy|subproc
"""

import sys
import time
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize
from torch import nn

from benchmarks.workloads import HORIZON, WARM_UPDATES, WORKLOADS, Workload


class UpdateClock(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.starts: list[float] = []

    def _on_rollout_start(self) -> None:
        self.starts.append(time.perf_counter())

    def _on_step(self) -> bool:
        return True


class TanhLayers(BaseFeaturesExtractor):
    """Puts the 64×64 layers before the LSTM, where Rollcast has them."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


def build(work: Workload, vector: str) -> Any:
    kind = {"dummy": DummyVecEnv, "subproc": SubprocVecEnv}[vector]
    if work.atari:
        envs = VecFrameStack(make_atari_env(f"ale_py:{work.env}", work.envs, seed=0, vec_env_cls=kind), 4)
    else:
        envs = make_vec_env(
            work.env, work.envs, seed=0, vec_env_cls=kind, env_kwargs={"disable_env_checker": True}
        )
    envs = VecNormalize(envs) if work.normalise else envs
    settings = {
        "n_steps": HORIZON,
        "batch_size": work.minibatch,
        "n_epochs": work.epochs,
        "device": "cpu",
        "seed": 0,
    }
    if not work.lstm:
        return PPO("CnnPolicy" if work.atari else "MlpPolicy", envs, **settings)
    from sb3_contrib import RecurrentPPO

    network = {"features_extractor_class": TanhLayers, "share_features_extractor": False, "net_arch": []}
    return RecurrentPPO(
        "MlpLstmPolicy", envs, policy_kwargs={**network, "lstm_hidden_size": work.lstm}, **settings
    )


def main() -> None:
    work = WORKLOADS[sys.argv[1]]
    torch.set_num_threads(int(sys.argv[2]))
    model, clock = build(work, sys.argv[3]), UpdateClock()
    model.learn(work.steps, clock)
    seconds = time.perf_counter() - clock.starts[WARM_UPDATES]
    model.env.close()
    print((work.updates - WARM_UPDATES) * work.envs * HORIZON / seconds)


if __name__ == "__main__":
    main()
