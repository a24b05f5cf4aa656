"""Stable-Baselines3's PPO with the settings that RL Baselines3 Zoo 2.9 has tuned for one env, until a score.

python -m benchmarks.peers.zoo ENV SEED THREADS SCORE

It stops by the rule of `rollcast train --stop-at`, or when Zoo's steps are up, and prints its steps and score.
"""

import json
import statistics
import sys
from typing import Any, NamedTuple

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

LEAST_EPISODES = 10


class Tuned(NamedTuple):
    envs: int
    steps: int
    normalise: bool
    settings: dict[str, Any]


TUNED = {
    "CartPole-v1": Tuned(
        envs=8,
        steps=100_000,
        normalise=False,
        settings={
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": lambda remaining: 1e-3 * remaining,
            "clip_range": lambda remaining: 0.2 * remaining,
        },
    ),
    "LunarLander-v3": Tuned(
        envs=16,
        steps=1_000_000,
        normalise=False,
        settings={
            "n_steps": 1024,
            "batch_size": 64,
            "n_epochs": 4,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "ent_coef": 0.01,
        },
    ),
    "Hopper-v5": Tuned(  # Zoo's are for Hopper-v4
        envs=1,
        steps=1_000_000,
        normalise=True,
        settings={
            "n_steps": 512,
            "batch_size": 32,
            "n_epochs": 5,
            "gamma": 0.999,
            "gae_lambda": 0.99,
            "learning_rate": 9.80828e-05,
            "ent_coef": 0.00229519,
            "vf_coef": 0.835671,
            "max_grad_norm": 0.7,
            "policy_kwargs": {
                "log_std_init": -2,
                "ortho_init": False,
                "activation_fn": torch.nn.ReLU,
                "net_arch": [256, 256],
            },
        },
    ),
}


class StopAt(BaseCallback):
    """It looks whenever an episode ends, and so need not finish its rollout."""

    def __init__(self, score: float) -> None:
        super().__init__()
        self._score = score
        self._returns: list[float] = []
        self.mean_return = float("-inf")

    def _on_step(self) -> bool:
        ended = [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        self._returns += ended
        if ended and len(self._returns) >= LEAST_EPISODES:
            self.mean_return = statistics.fmean(self._returns[-100:])
        return self.mean_return < self._score


def main() -> None:
    env, seed, threads, score = sys.argv[1:]
    tuned = TUNED[env]
    torch.set_num_threads(int(threads))
    envs = make_vec_env(env, tuned.envs, seed=int(seed))
    if tuned.normalise:
        envs = VecNormalize(envs, gamma=tuned.settings["gamma"])
    model = PPO("MlpPolicy", envs, seed=int(seed), device="cpu", **tuned.settings)
    model.learn(tuned.steps, stop := StopAt(float(score)))
    print(json.dumps({"steps": model.num_timesteps, "mean_return": stop.mean_return}))


if __name__ == "__main__":
    main()
