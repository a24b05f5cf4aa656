"""Rolls an env out with fixed actions, to test whether it is deterministic."""

import itertools
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rollcast_env_server.factory.batches import EnvBatch
from rollcast_env_server.factory.build import OLD_API, Env, layers
from rollcast_env_server.factory.masks import mask_reader
from rollcast_env_server.games.game import Game
from rollcast_proto.errors import LateMask, UsageError
from rollcast_proto.games import MASK
from rollcast_proto.gate import ActionGate
from rollcast_proto.packing import pack_mask, pack_part, pack_reward, uniform_actions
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


class RandomStep(NamedTuple):
    observation: list[Array]  # by part, as on the wire
    info: dict[Any, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    seconds: float = 0.0  # that the env took

    @property
    def is_last(self) -> bool:
        return self.terminated or self.truncated


def play_randomly(
    env: Env, spec: EnvSpec, begun: tuple[Any, dict[Any, Any]] | None = None, variant: int = 0
) -> Iterator[RandomStep]:
    """Roll out fixed pseudo-random actions for ever, yielding the first observation and then each step.

    `begun` is the result of a `reset` to continue from. Without it, the env is seeded and reset first.
    """
    random, gate, read_mask = stream(variant, Purpose.PROBE), ActionGate(spec), mask_reader(env)
    observation, info = begun or first_reset(env)
    outcome: tuple[Any, ...] = ()
    while True:
        played = RandomStep([pack_part(part, observation) for part in spec.observation], info, *outcome)
        yield played
        if played.is_last:
            observation, info = env.reset()
        actions = np.zeros((1, spec.action_width), np.float32)
        if isinstance(game := env.unwrapped, Game):
            for agent in game.moment.acting:
                seat = game.seats[agent]
                actions[:, seat.columns] = uniform_actions(seat.spec, random, 1, game.mask(agent))
        else:
            mask = pack_mask(spec, read_mask(info)) if spec.masked else None
            actions[:] = uniform_actions(spec, random, 1, mask)
        action, began = gate(actions, None)[0], time.perf_counter()
        try:
            observation, reward, terminated, truncated, info = env.step(action)
        except ValueError as error:
            if "expected 5, got 4" in str(error):
                raise UsageError(f"the env's `step` gives four values (the old Gym API). {OLD_API}") from None
            raise
        seconds = time.perf_counter() - began
        outcome = pack_reward(reward), bool(terminated), bool(truncated), seconds


def fingerprint_of(step: RandomStep) -> Fingerprint:
    outcome = np.array([step.reward, step.terminated, step.truncated])
    return [zlib.crc32(array.tobytes()) for array in (*step.observation, outcome)]


class Probe:
    """Records one short rollout, and compares others with it. `beat` is a heartbeat for each step."""

    def __init__(self, spec: EnvSpec, beat: Callable[[], None]) -> None:
        self.spec = spec
        self._beat = beat
        self.first: list[Fingerprint] = []

    def play_first(self, env: Env, begun: tuple[Any, dict[Any, Any]], steps: int) -> None:
        """Record the reference rollout. A new run's full probe also refuses masks that appear late."""
        views, deadline = self.spec.views, time.monotonic() + PROBE_SECONDS
        lacks_masks = any(view.choices for view in views) and not any(view.masked for view in views)
        for fingerprint in self._fingerprints(env, begun, refuses_masks=lacks_masks and steps == PROBE_STEPS):
            self.first.append(fingerprint)
            if len(self.first) > steps or (len(self.first) > 2 and time.monotonic() > deadline):
                break

    def play_again(self, env: Env, begun: tuple[Any, dict[Any, Any]]) -> str | None:
        """Play to the end even after a difference, since the steps are also timed."""
        again = list(itertools.islice(self._fingerprints(env, begun), len(self.first)))
        difference = self.difference(iter(again))
        return difference and f"the same seed and actions gave {difference}"

    def play_beside(self, env: Env, other: Env) -> str | None:
        """Check that a second instance matches the first, and does not disturb it. Return any problem."""
        if difference := self.difference(self._fingerprints(other, None)):
            return f"a second instance gave {difference}, for the same seed and actions"

        def interleaved() -> Iterator[Fingerprint]:
            ours = self._fingerprints(env, None)
            yield next(ours)
            for _ in self._fingerprints(other, other.reset()):
                yield next(ours)

        difference = self.difference(interleaved())
        return difference and f"its instances share state: beside another, one gave {difference}"

    def _fingerprints(
        self, env: Env, begun: tuple[Any, dict[Any, Any]] | None, refuses_masks: bool = False
    ) -> Iterator[Fingerprint]:
        for step in play_randomly(env, self.spec, begun):
            self._beat()
            if refuses_masks and isinstance(step.info, dict) and MASK in step.info:
                raise LateMask
            yield fingerprint_of(step)

    def difference(self, fingerprints: Iterator[Fingerprint]) -> str | None:
        for step, before, again in zip(itertools.count(), self.first, fingerprints):
            if before != again:
                what = "observation" if before[:-1] != again[:-1] else "reward or end flag"
                return f"another {what} at step {step}"
        return None


def require_reset_step(batch: EnvBatch, spec: EnvSpec, beat: Callable[[], None]) -> None:
    """Check that an env with no declared autoreset mode ignores the action after an episode's end."""
    gate, deadline = ActionGate(spec), time.monotonic() + PROBE_SECONDS
    everyone = np.ones(batch.count, bool)
    draw = partial(uniform_actions, spec, stream(0, Purpose.PROBE), batch.count, None)

    def step(actions: Array) -> tuple[list[int], Array]:
        """A checksum of each env's observation, and whose episode has ended."""
        beat()
        observations, _, terminated, truncated, _ = batch.step(gate.batch(actions, None))
        marks = [mark_of(batch.observation_of(observations, row)) for row in range(batch.count)]
        return marks, terminated | truncated

    played = []
    batch.reset(everyone, {0: PROBE_SEED})
    ended = ~everyone
    while not ended.any():
        if time.monotonic() > deadline:
            return
        played.append(draw())
        last, ended = step(played[-1])
    usual = draw()
    expected, _ = step(usual)
    for _ in range(_OTHER_ACTIONS):
        batch.reset(everyone, {0: PROBE_SEED})
        if [step(actions) for actions in played][-1][0] != last:
            return  # the env is not deterministic, so the test says nothing
        if step(np.where(ended[:, None], draw(), usual))[0] != expected:
            raise batch.undeclared_mode("heeds the action")


def state_checksums(env: Env) -> tuple[Marks, Marks]:
    """Checksums of the env's and its wrappers' state: of their instances, and of their classes and modules.

    For a library's env only numbers count, since its simulator may hold timers and addresses.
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
