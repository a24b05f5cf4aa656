"""Modules for `policy.factory`: one that keeps the contract, and the ways to break it."""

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


def random(space):
    return nn.Sequential(nn.Linear(4, 64), nn.Dropout())


def mixes_rows(space):
    return nn.BatchNorm1d(4)
