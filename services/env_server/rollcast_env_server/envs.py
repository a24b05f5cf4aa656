"""The envs of one group: stepping them, resetting them, and rebuilding those that fail."""

import contextlib
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import structlog

from rollcast_env_server.atari import LIFE_LOST
from rollcast_env_server.build import Env, build_env
from rollcast_env_server.describe import MaskReader, mask_reader
from rollcast_env_server.infos import InfoTracker
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError
from rollcast_proto.messages import End
from rollcast_proto.packing import ActionUnpacker, BadValue, observation_writer, pack_mask, pack_reward
from rollcast_proto.seeding import env_seed
from rollcast_proto.spaces import Array, EnvSpec

log = structlog.get_logger()

RESEED_STEPS = {"atari": 4096}
DEFAULT_RESEED_STEPS = 128
"""An env is seeded again at its first game end after this many steps. That bounds a replay, and Atari
waits longer because its seeded reset costs as much as 400 steps."""

HEALTHY_STEPS = 1000
"""Faults count as "in a row" until the env finishes an episode, or takes this many steps."""

_EnvFault = (Exception, SystemExit)


def _finite(array: Array) -> bool:
    return 0 not in np.isfinite(array).tobytes()  # `all` costs three times as much on a few values


@dataclass
class Outcome:
    """What one step of a group gave, besides its next observations. The dicts are keyed by env."""

    rewards: list[float]
    ends: dict[int, End] = field(default_factory=dict)
    finals: dict[int, list[Array]] = field(default_factory=dict)
    infos: dict[int, dict[str, Any]] = field(default_factory=dict)


class Envs:
    """`frames`, `stacks` and `masks` always show what the policy must see next. They are reused."""

    def __init__(self, config: Config, spec: EnvSpec, group: int, heartbeat: Any) -> None:
        """`heartbeat[0]` is set before each env is stepped, so that the watchdog times them one by one."""
        self._config, self._spec, self._heartbeat = config, spec, heartbeat
        self._numbers = config.group_envs(group)
        self.count = count = len(self._numbers)
        self._depth = depth = config.env.frame_stack
        self.stacks = [np.zeros((count, depth, *p.wire_shape), p.wire_dtype) for p in spec.observation]
        self.frames = [stack[:, -1] for stack in self.stacks]
        self.masks = np.ones((count, sum(spec.choices)), bool) if spec.masked else None
        self.seeds = np.zeros(count, np.int64)
        self.seeded_at = [0] * count
        self.notes: list[str] = []
        self._floats = [frame for frame in self.frames if frame.dtype.kind == "f"]
        self._envs: list[Any] = [None] * count
        self._mask_readers: dict[int, MaskReader] = {}
        self._trackers = [InfoTracker(config.env.info_keys) for _ in range(count)]
        self._faults = [0] * count
        self._write, self._unpack = observation_writer(spec.observation), ActionUnpacker(spec)
        self._lives = spec.family == "atari"
        self._reads_info = bool(spec.masked or config.env.info_keys or self._lives)
        self._reseed_steps = RESEED_STEPS.get(spec.family, DEFAULT_RESEED_STEPS)

    def build(self, row: int) -> None:
        """Make an env ahead of its first `start`, which deals with any failure to make it."""
        with contextlib.suppress(*_EnvFault):
            self._env(row)

    def start(self, row: int, step: int, attempt: int = 0, seed: int | None = None) -> None:
        """Seed an env, whose next step is number `step`."""
        self._trackers[row].finish()
        try:
            self._seed(row, step, attempt, seed)
        except _EnvFault:
            self._rebuild(row, step)

    def step(self, actions: Array, step: int, rows: Iterable[int] | None = None) -> Outcome:
        """Take step number `step` in every env, or only in `rows`."""
        if self._depth > 1:
            for stack in self.stacks:
                stack[:, :-1] = stack[:, 1:]
        outcome = Outcome([0.0] * self.count)
        unpacked, envs, rewards = self._unpack(actions), self._envs, outcome.rewards
        frames, write, heartbeat, reads_info = self.frames, self._write, self._heartbeat, self._reads_info
        for row in range(self.count) if rows is None else rows:
            heartbeat[0] = row
            try:
                observation, reward, terminated, truncated, info = envs[row].step(unpacked[row])
                write(frames, row, observation)
                if not isinstance(reward, float):
                    reward = float(reward) if type(reward) is int else pack_reward(reward)
                if reward - reward != 0.0:
                    raise BadValue(f"the reward is {reward}")
                rewards[row] = reward
                if reads_info:
                    self._read_info(row, info, terminated or truncated, outcome)
                if terminated or truncated:
                    self._end(row, End.TERMINATED if terminated else End.TRUNCATED, step, outcome)
            except RollcastError:
                raise
            except _EnvFault:
                self._void(row, step, outcome)
        for frame in self._floats:
            if not _finite(frame):
                self._void_non_finite(step, outcome)
        return outcome

    def close(self) -> None:
        for row in range(self.count):
            self._discard(row)

    def _env(self, row: int) -> Env:
        if self._envs[row] is None:
            self._envs[row] = env = build_env(self._config.env, self._config.atari)
            self._mask_readers[row] = mask_reader(env)
        return self._envs[row]  # type: ignore[no-any-return]

    def _discard(self, row: int) -> None:
        env, self._envs[row] = self._envs[row], None
        if env is not None:
            with contextlib.suppress(Exception):
                env.close()

    def _seed(self, row: int, step: int, attempt: int, seed: int | None = None) -> None:
        if seed is None:
            seed = env_seed(self._config.seed, self._config.env.count, self._numbers[row], step, attempt)
        self.seeds[row], self.seeded_at[row] = seed, step
        self._reset(row, seed)

    def _reset(self, row: int, seed: int | None) -> None:
        observation, info = self._env(row).reset(seed=seed)
        self._write(self.frames, row, observation)
        self._require_finite(row)
        if self._depth > 1:
            for stack in self.stacks:
                stack[row, :-1] = stack[row, -1]
        self._read_mask(row, info)

    def _read_mask(self, row: int, info: dict[Any, Any]) -> None:
        if self.masks is not None:
            mask = self._mask_readers[row](info)
            self.masks[row] = True if mask is None else pack_mask(self._spec, mask)

    def _read_info(self, row: int, info: dict[Any, Any], last: bool, outcome: Outcome) -> None:
        if not last:  # no action follows the last observation, so its mask may well be all false
            self._read_mask(row, info)
            if self._lives and info.get(LIFE_LOST):
                outcome.ends[row] = End.LIFE_LOST
        self._trackers[row].add(info)

    def _end(self, row: int, end: End, step: int, outcome: Outcome) -> None:
        self._require_finite(row)
        outcome.ends[row] = end
        outcome.finals[row] = [frame[row].copy() for frame in self.frames]
        outcome.infos[row] = self._trackers[row].finish()
        self._faults[row] = 0
        try:
            if step + 1 - self.seeded_at[row] >= self._reseed_steps:
                self._seed(row, step + 1, 0)
            else:
                self._reset(row, None)
        except _EnvFault:
            self._rebuild(row, step + 1)

    def _require_finite(self, row: int) -> None:
        for frame in self._floats:
            if not _finite(frame[row]):
                raise BadValue("the observation holds a NaN or an infinity")

    def _void_non_finite(self, step: int, outcome: Outcome) -> None:
        for row in range(self.count):
            try:
                self._require_finite(row)
            except BadValue:
                self._void(row, step, outcome)

    def _void(self, row: int, step: int, outcome: Outcome) -> None:
        outcome.rewards[row], outcome.ends[row] = 0.0, End.FAULT
        outcome.infos[row] = self._trackers[row].finish()
        self._rebuild(row, step + 1)

    def _rebuild(self, row: int, step: int) -> None:
        """Replace an env. Call this while handling its exception."""
        trace, number = traceback.format_exc(), self._numbers[row]
        if step - self.seeded_at[row] > HEALTHY_STEPS:
            self._faults[row] = 0
        while True:
            self._faults[row] += 1
            if self._faults[row] > self._config.env.max_faults:
                raise RollcastError(
                    f"env {number} failed {self._faults[row]} times in a row, past env.max_faults:\n{trace}"
                )
            cause = trace.strip().splitlines()[-1].removeprefix(f"{BadValue.__module__}.BadValue: ")
            if not self.notes:
                log.warning("an env failed, and is being rebuilt", env=number, step=step, traceback=trace)
            if len(self.notes) < 8:
                self.notes.append(f"an env fault cut an episode short: {cause[:200]}")
            self._discard(row)
            try:
                return self._seed(row, step, self._faults[row])
            except _EnvFault:
                trace = traceback.format_exc()
