"""Playing an env with fixed actions, to see whether it repeats."""

import itertools
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rollcast_env_server.factory.batches import EnvBatch, row_of
from rollcast_env_server.factory.build import OLD_API, Env, layers
from rollcast_env_server.factory.masks import mask_reader
from rollcast_env_server.games.game import Game
from rollcast_proto.errors import UsageError
from rollcast_proto.gate import ActionGate
from rollcast_proto.packing import pack_mask, pack_part, pack_reward
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.variables import Marks, Reach, is_library, mark_of

PROBE_SEED = 2**31 - 1
PROBE_STEPS = 48
PROBE_SECONDS = 1.0
_OTHER_ACTIONS = 4
_KNOWN_TO_RESET = ("gymnasium", "ale_py", "rollcast_env_server")
_CONTAINERS = (list, tuple, dict, set, deque, np.ndarray, str, Iterator)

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
    random, gate, read_mask = stream(0, Purpose.PROBE), ActionGate(spec), mask_reader(env)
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
            observation, reward, terminated, truncated, info = env.step(gate(action[None], None)[0])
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


def require_reset_step(batch: EnvBatch, spec: EnvSpec, beat: Callable[[], None]) -> None:
    """An env that declares no mode must spend the step after an end on its reset, whatever the action."""
    gate, deadline = ActionGate(spec), time.monotonic() + PROBE_SECONDS
    everyone = np.ones(batch.count, bool)

    def drawn(random: np.random.Generator) -> Array:
        return np.stack([random_action(spec, random, 1) for _ in range(batch.count)])

    def step(actions: Array) -> tuple[list[int], Array]:
        """A checksum of each env's observation, and whose episode has ended."""
        beat()
        observations, _, terminated, truncated, _ = batch.step(gate.batch(actions, None))
        return [mark_of(row_of(observations, row)) for row in range(batch.count)], terminated | truncated

    random, played = stream(0, Purpose.PROBE), []
    batch.reset(everyone, {0: PROBE_SEED})
    ended = ~everyone
    while not ended.any():
        if time.monotonic() > deadline:
            return
        played.append(drawn(random))
        last, ended = step(played[-1])
    usual = drawn(random)
    expected, _ = step(usual)
    for _ in range(_OTHER_ACTIONS):
        batch.reset(everyone, {0: PROBE_SEED})
        if [step(actions) for actions in played][-1][0] != last:
            return  # it does not repeat, so nothing can be told
        if step(np.where(ended[:, None], drawn(random), usual))[0] != expected:
            raise batch.undeclared_mode("heeds the action")


def kept_state(env: Env) -> tuple[Marks, Marks]:
    """Marks of what the env and its wrappers keep: on themselves, and in their classes and modules.

    Of a library's env, only the numbers count, since its simulator may hold timers and addresses.
    """
    own: Marks = {}
    listed = [layer for layer in layers(env) if not type(layer).__module__.startswith(_KNOWN_TO_RESET)]
    for layer in listed:
        for name, value in getattr(layer, "__dict__", {}).items():
            is_data = isinstance(value, _CONTAINERS) or not is_library(type(value))
            is_layer = any(value is other for other in layers(env))
            if isinstance(value, int | float | np.number) or (
                is_data and not is_layer and not is_library(type(layer))
            ):
                own[f"{type(layer).__name__}.{name}"] = mark_of(value)
    return own, Reach([type(layer) for layer in listed if not is_library(type(layer))]).marks()
