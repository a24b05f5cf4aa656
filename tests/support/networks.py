"""Modules for `policy.factory`: one that keeps the contract, and the ways to break it."""

import os
import time
from pathlib import Path

from torch import nn


def network(name):
    return f"{__file__}:{name}"


def sound(space):
    return nn.Sequential(nn.Linear(space.shape[0], 16), nn.LayerNorm(16))


def not_a_module(space):
    return lambda x: x


def wrong_input(space):
    return nn.Linear(99, 4)


def not_flat(space):
    return nn.Unflatten(1, (2, 2))


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, training=True)


def random(space):
    return nn.Sequential(nn.Linear(4, 64), Noisy())


def mixes_rows(space):
    return nn.BatchNorm1d(4, track_running_stats=False)


class Sticks(nn.Linear):
    """Hangs once while acting, if it can make the file that STICK_ONCE names.

    NumPy keeps it from being compiled.
    """

    def __init__(self, space):
        super().__init__(space.shape[0], 8)
        self.passes = 0

    def forward(self, x):
        self.passes += not self.weight.requires_grad and bool(x.numpy().size)
        if self.passes == 50 and not (marker := Path(os.environ["STICK_ONCE"])).exists():
            marker.touch()
            time.sleep(1e6)
        return super().forward(x)


def pooled(space):
    """On a GPU, the gradient of adaptive pooling is added up in any order."""
    return nn.Sequential(nn.Conv2d(space.shape[0], 4, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten())
