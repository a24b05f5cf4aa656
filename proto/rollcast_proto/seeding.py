"""Every random number of a run is a function of (run seed, purpose, index, counter)."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    WEIGHTS = 1
    ACTIONS = 2
    UPDATE = 3
    EVALUATION = 4
    PROBE = 5
    GLOBALS = 6
    OPPONENTS = 7
    SHARDS = 8
    HELD_NOISE = 9
    STICKY_NOISE = 10


def stream(seed: int, purpose: Purpose, index: int = 0, counter: int = 0) -> np.random.Generator:
    # Philox counts in the first word as it draws, so streams never run into each other.
    key, start = np.array([seed, purpose], np.uint64), np.array([0, 0, index, counter], np.uint64)
    return np.random.Generator(np.random.Philox(key=key, counter=start))


class Streams:
    """A faster `stream` for use at every step, which repositions one generator instead of building many."""

    def __init__(self, seed: int, purpose: Purpose) -> None:
        self._generator = stream(seed, purpose)
        self._bits = self._generator.bit_generator
        self._state = self._bits.state
        self._counter = self._state["state"]["counter"]

    def at(self, index: int, counter: int) -> np.random.Generator:
        self._counter[2] = index
        self._counter[3] = counter
        self._bits.state = self._state
        return self._generator


def env_seed(seed: int, envs: int, env: int, step: int, attempt: int = 0) -> int:
    """The seed for env number `env` of `envs`, when it is seeded before its step number `step`.

    Seeds stay below 2**31, which any simulator takes. The low 5 bits are the run seed's, so runs with
    nearby seeds share none. The other 26 are a permutation, so a run repeats none in 2**26 steps.
    """
    position = step * envs + env + attempt * 0x1F123BB
    offset = (seed * 0x9E3779B97F4A7C15) >> 17
    return (position * 0x2545F49 + offset) % 2**26 * 32 + seed % 32
