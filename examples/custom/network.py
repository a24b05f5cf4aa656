"""The encoder for the forager. It has a file of its own, so that env servers never import torch."""

import gymnasium as gym
import torch
from torch import nn


class MapEncoder(nn.Module):
    """`policy.factory` calls this with the observation space. `forward` returns [batch, features]."""

    def __init__(self, space: gym.spaces.Dict) -> None:
        super().__init__()
        self.convolve = nn.Sequential(
            nn.Conv2d(space["map"].shape[0], 8, 3, padding=1), nn.ReLU(), nn.Flatten()
        )

    def forward(self, observation: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([self.convolve(observation["map"]), observation["energy"]], 1)
