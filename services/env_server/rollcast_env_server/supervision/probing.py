"""Playing an env with fixed actions, to see whether it repeats."""

import itertools
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast_env_server.games.game import Game
from rollcast_env_server.making.build import OLD_API, Env
from rollcast_env_server.making.describe import mask_reader
from rollcast_proto.errors import UsageError
from rollcast_proto.packing import ActionUnpacker, pack_mask, pack_part, pack_reward
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array, EnvSpec

PROBE_SEED = 2**31 - 1
PROBE_STEPS = 48
PROBE_SECONDS = 1.0

Fingerprint = list[int]
"""A checksum of each part of an observation, and then of the reward and the end flags."""


def first_reset(env: Env, seed: int = PROBE_SEED) -> tuple[Any, dict[Any, Any]]:
    try:
        result: Any = env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument" in str(error) and "reset" in str(error):
            raise UsageError(f"the env's `reset` has the old Gym API: {error}. {OLD_API}") from None
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UsageError(f"the env's `reset` does not give an info, as in the old Gym API. {OLD_API}")
    return result


def random_action(spec: EnvSpec, random: np.random.Generator, allowed: Any) -> Array:
    scores = (random.random(sum(spec.choices)) + 1) * allowed
    options = np.split(scores, np.cumsum(spec.choices)[:-1]) if spec.choices else []
    return np.array([*random.standard_normal(spec.continuous), *map(np.argmax, options)], np.float32)


def random_move(game: Game, agent: Any, random: np.random.Generator) -> Array:
    mask = game.mask(agent)
    return random_action(game.seats[agent].spec, random, 1 if mask is None else mask)


def play_randomly(
    env: Env, spec: EnvSpec, begun: tuple[Any, dict[Any, Any]] | None = None
) -> Iterator[list[Array]]:
    """Take fixed pseudo-random actions, giving all that the env shows after each.

    `begun` is the result of a `reset` to go on from. Without it, the env is seeded first.
    """
    random, unpack, read_mask = stream(0, Purpose.PROBE), ActionUnpacker(spec), mask_reader(env)
    observation, info = begun or first_reset(env)
    outcome = np.zeros(3)
    while True:
        yield [*(pack_part(part, observation) for part in spec.observation), outcome]
        if outcome[1:].any():
            observation, info = env.reset()
        if isinstance(game := env.unwrapped, Game):
            action = np.zeros(spec.action_width, np.float32)
            for agent in game.moment.acting:
                action[game.seats[agent].columns] = random_move(game, agent, random)
        else:
            action = random_action(spec, random, pack_mask(spec, read_mask(info)) if spec.masked else 1)
        try:
            observation, reward, terminated, truncated, info = env.step(unpack(action[None])[0])
        except ValueError as error:
            if "expected 5, got 4" in str(error):
                raise UsageError(
                    f"the env's `step` gives four values, as in the old Gym API. {OLD_API}"
                ) from None
            raise
        outcome = np.array([pack_reward(reward), bool(terminated), bool(truncated)])


class Probe:
    """`beat` is called after each use of an env."""

    def __init__(self, spec: EnvSpec, beat: Callable[[], None]) -> None:
        self._spec = spec
        self._beat = beat
        self.first: list[Fingerprint] = []

    def play_first(self, env: Env, begun: tuple[Any, dict[Any, Any]], steps: int) -> None:
        deadline = time.monotonic() + PROBE_SECONDS
        for fingerprint in self._fingerprints(env, begun):
            self.first.append(fingerprint)
            if len(self.first) > steps or (len(self.first) > 2 and time.monotonic() > deadline):
                break

    def play_again(self, env: Env, begun: tuple[Any, dict[Any, Any]]) -> str | None:
        difference = self._difference(self._fingerprints(env, begun))
        return difference and f"the same seed and actions gave {difference}"

    def play_beside(self, env: Env, other: Env) -> str | None:
        """Whether a second instance plays as the first did, and leaves the first alone."""
        if difference := self._difference(self._fingerprints(other, None)):
            return f"a second instance gave {difference}, for the same seed and actions"

        def interleaved() -> Iterator[Fingerprint]:
            ours = self._fingerprints(env, None)
            yield next(ours)
            for _ in self._fingerprints(other, other.reset()):
                yield next(ours)

        difference = self._difference(interleaved())
        return difference and f"its instances share state: beside another, one gave {difference}"

    def _fingerprints(self, env: Env, begun: tuple[Any, dict[Any, Any]] | None) -> Iterator[Fingerprint]:
        for arrays in play_randomly(env, self._spec, begun):
            self._beat()
            yield [zlib.crc32(array.tobytes()) for array in arrays]

    def _difference(self, fingerprints: Iterator[Fingerprint]) -> str | None:
        for step, before, again in zip(itertools.count(), self.first, fingerprints):
            if before != again:
                what = "observation" if before[:-1] != again[:-1] else "reward or end flag"
                return f"another {what} at step {step}"
        return None


def counters(env: Any) -> dict[str, Any]:
    """The numbers that the user's env and wrappers hold.

    Those that a seeded reset leaves changed outlive it.
    """
    found: dict[str, Any] = {}
    while True:
        if not type(env).__module__.startswith(("gymnasium", "ale_py", "rollcast_env_server")):
            numbers = {
                name: v for name, v in vars(env).items() if isinstance(v, int | float | np.number) and v == v
            }
            found |= {f"{type(env).__name__}.{name}": value for name, value in numbers.items()}
        if not isinstance(env, gym.Wrapper):
            return found
        env = env.env
