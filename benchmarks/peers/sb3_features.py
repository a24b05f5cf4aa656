"""Stable-Baselines3 on a feature of `benchmarks.features`, for ever.

python -m benchmarks.peers.sb3_features lstm|dqn SIZE THREADS
"""

import sys
from functools import partial

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.envs import Free
from benchmarks.peers.sb3 import Marks, TanhLayers

if __name__ == "__main__":
    feature, size, threads = sys.argv[1], *map(int, sys.argv[2:])
    torch.set_num_threads(threads)
    if feature == "lstm":
        network = {"features_extractor_class": TanhLayers, "share_features_extractor": False, "net_arch": []}
        shape = {"n_steps": 32, "batch_size": 256, "n_epochs": 8}
        network["lstm_hidden_size"] = size
        model = RecurrentPPO("MlpLstmPolicy", DummyVecEnv([Free] * 16), policy_kwargs=network, **shape)
    else:
        envs = DummyVecEnv([partial(Free, "picture", size)] * 8)
        shape = {"batch_size": 32, "train_freq": 16, "gradient_steps": 32}
        model = DQN("CnnPolicy", envs, learning_starts=0, buffer_size=10_000, **shape)
    model.learn(10**9, Marks())
