"""The base class for a group's envs, with their buffers, seeding, replay and fault counts."""

import contextlib
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import structlog

from rollcast_env_server.envs.arrays import HostArrays
from rollcast_env_server.envs.infos import InfoTracker, StepInfos, success_of
from rollcast_env_server.envs.offloading import ChildReport
from rollcast_env_server.factory.generators import OwnStreams
from rollcast_env_server.factory.traits import configured_traits
from rollcast_proto.arguments import untagged
from rollcast_proto.config import Config
from rollcast_proto.errors import ForbiddenAction, LateMask, NoSuchAttribute, RollcastError, TooManyItems
from rollcast_proto.messages import ActionHistory, End, EnvChange, RestartPoint
from rollcast_proto.packing import BadValue, pack_action, pack_mask, padding_frame
from rollcast_proto.restart import checksum
from rollcast_proto.schema import INFOS, env_columns, ungrouped
from rollcast_proto.secrets import learn_secrets, scrubbed
from rollcast_proto.seeding import env_seed
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.faults import ActionLog

log = structlog.get_logger()

RESEED_STEPS = {"atari": 4096}
DEFAULT_RESEED_STEPS = 128
"""An env is reseeded at its first episode end after this many steps, which bounds a replay's length.
Atari waits longer, because its seeded reset costs as much as 400 steps."""

HEALTHY_STEPS = 1000
"""Faults count as "in a row" until the env finishes an episode, or takes this many steps."""

ENV_FAULTS = (Exception, SystemExit)


@dataclass(slots=True)
class Outcome:
    """The result of one step of n envs, apart from the observations."""

    rewards: list[float] | Array
    ends: Array | None = None  # [n] uint8, or None if nothing ended
    active: Array | None = None  # [n] bool, or None if every env took its action
    infos: dict[int, dict[str, Any]] = field(default_factory=dict)  # by row, for episodes that are over
    executed: dict[int, Array] | None = None  # by row, the actions that envs took in place of the policy's
    logged: dict[str, float] | None = None  # the simulator's own metrics, averaged over its envs


@dataclass(frozen=True)
class Watch:
    """Hooks that record what a group's envs are doing, so that a failure can be reported."""

    heartbeat: Any = field(default_factory=lambda: [0])  # [0] is set to each env's row before its step
    action_log_path: Path | None = None
    on_fault: Callable[[str, ActionHistory], None] = lambda trace, history: None  # called inside `except`
    overlaps: bool = False  # other envs run while these wait


class Envs(ABC):
    """A group's n envs, and the reused buffers that they write into.

    `frames`, `stacks` and `masks` hold the policy's next input, and `columns` [n, ...] the latest step's
    `env_columns`. When an episode ends, its row of `finals` holds the final observation, and after a
    truncation `final_masks` holds its mask. Generator methods yield often, so the caller can do other work.
    """

    def __init__(
        self, config: Config, spec: EnvSpec, numbers: range, watch: Watch, arrays: HostArrays
    ) -> None:
        """`numbers` are the envs' indices in the whole run."""
        self.arrays = arrays
        self._watch = watch
        self._config = config
        self._spec = spec
        self._numbers = numbers
        self._depth = config.env.frame_stack
        self.count = count = len(numbers)
        parts = spec.observation
        self.stacks = [arrays.zeros((count, self._depth, *p.wire_shape), p.wire_dtype) for p in parts]
        self._padding = padding_frame(parts, config.env)
        self.frames = [stack[:, -1] for stack in self.stacks]
        self.finals = [arrays.zeros((count, *p.wire_shape), p.wire_dtype) for p in parts]
        self.columns = {
            name: np.ones((count, *column.shape), column.dtype)
            for name, column in env_columns(config, spec).items()
        }
        self.masks = self.columns.get("next_masks")
        self.final_masks = None if self.masks is None else self.masks.copy()
        keeps_actions = configured_traits(config.env).can_be_probed and not arrays.on_gpu
        self.action_log = ActionLog(count, spec.action_width, watch.action_log_path, keeps_actions)
        self.seeds = self.action_log.seeds
        self.seeded_at = self.action_log.seeded_at
        self.changes: list[EnvChange] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.child_report = ChildReport()
        self.playing = np.ones(count, bool)
        """With `rollout.whole_episodes`, the envs whose one episode of this horizon is not over."""
        self._checked_info_keys = False
        self._floats = [
            frame for frame, p in zip(self.frames, parts, strict=True) if p.wire_dtype.kind == "f"
        ]
        self._trackers = [InfoTracker(config.env.info_keys) for _ in range(count)]
        keys, rows = config.env.step_keys, count * (len(spec.agents) or 1)
        self.step_infos = StepInfos(keys, rows) if keys else None
        if self.step_infos:
            by_key = ungrouped({INFOS: dict(zip(keys, self.step_infos.values.T, strict=True))})
            self.columns |= {name: view.reshape(self.columns[name].shape) for name, view in by_key.items()}
        self._faults = np.zeros(count, np.int64)
        self._reseed_steps = RESEED_STEPS.get(spec.family, DEFAULT_RESEED_STEPS)

    @abstractmethod
    def build(self) -> Iterator[None]:
        """Build the envs ahead of time. Failures are ignored here, and handled by the first `start`."""

    @abstractmethod
    def start(self, rows: Sequence[int], seeds: Sequence[int], step: int) -> Iterator[None]:
        """Seed and reset the envs in `rows`, whose next step is number `step`."""

    @abstractmethod
    def step(self, actions: Array, step: int, rows: Sequence[int] | None = None) -> Outcome:
        """Take step number `step`. In a replay, only the `rows` that have been started matter."""

    @abstractmethod
    def close(self) -> None: ...

    def step_playing(self, actions: Array, step: int) -> Outcome:
        """`step` for `rollout.whole_episodes`. Episodes still running at the horizon's end are truncated."""
        playing = self.playing
        outcome = self.step(actions, step, np.flatnonzero(playing).tolist())
        outcome.rewards = np.where(playing, outcome.rewards, 0.0)
        outcome.ends = ends = playing * (np.uint8(0) if outcome.ends is None else outcome.ends)
        outcome.active = playing
        outcome.infos = {row: info for row, info in outcome.infos.items() if playing[row]}
        self.playing = playing & (ends < End.TERMINATED)
        if not (step + 1) % self._config.rollout.horizon:
            buffers = list(zip((*self.finals, self.final_masks), (*self.frames, self.masks), strict=True))
            for row in np.flatnonzero(self.playing).tolist():
                ends[row] = End.TRUNCATED
                outcome.infos[row] = self._episode_info(row, self._trackers[row].last)
                for final, latest in buffers:
                    if final is not None and latest is not None:
                        final[row] = latest[row]
        return outcome

    def due_for_seeding(self, step: int) -> bool:
        """Whether every episode must be cut at this horizon's boundary, to keep replays short."""
        return False

    def note_change(self, change: EnvChange) -> None:
        """Record a change of env attributes, and drop older changes that no env still uses."""
        if not self.changes or change.horizon > self.changes[-1].horizon:
            oldest = self._change_for(int(self.seeded_at.min()))
            self.changes = [
                c for c in (*self.changes, change) if oldest is None or c.horizon >= oldest.horizon
            ]

    def start_afresh(self, step: int, attempt: int = 0) -> Iterator[None]:
        rows = range(self.count)
        self.playing = np.ones(self.count, bool)
        return self.start(rows, [self._seed_for(row, step, attempt) for row in rows], step)

    def replay(self, point: RestartPoint, step: int) -> Generator[None, None, str | None]:
        """Replay the seeds and actions in `point`, up to step number `step`. Return any mismatch found."""
        for left in range(len(point.ends), -1, -1):
            if len(starting := np.flatnonzero(point.ages == left)):
                yield from self.start(starting.tolist(), point.seeds[starting].tolist(), step - left)
            if left:
                rows = np.flatnonzero(point.ages >= left)
                self.action_log.add(step - left, point.actions[-left])
                try:
                    outcome = self.step(self.arrays.put(point.actions[-left]), step - left, rows.tolist())
                except ForbiddenAction:
                    return "the same seeds and actions gave other masks"
                ends = 0 if outcome.ends is None else outcome.ends
                if ((point.rewards[-left] != outcome.rewards) | (point.ends[-left] != ends))[rows].any():
                    return "the same seeds and actions gave other rewards or ends"
                yield
        if point.checksum not in (0, checksum(map(self.arrays.to_host, self.frames))):
            return "the same seeds and actions gave other observations"
        return None

    def _change_for(self, step: int) -> EnvChange | None:
        """The change in force for an env seeded just before step number `step`, during the previous step."""
        length = self._config.rollout.horizon
        return next((change for change in reversed(self.changes) if change.horizon * length < step), None)

    def _is_outdated(self, row: int, step: int) -> bool:
        return bool(self.changes) and self._change_for(step) is not self._change_for(int(self.seeded_at[row]))

    def _set_attributes(self, step: int, set_attribute: Callable[[str, Any], bool]) -> None:
        change = self._change_for(step)
        values = change.values if change else {}
        learn_secrets(values)
        if lacking := [name for name, value in values.items() if not set_attribute(name, untagged(value))]:
            raise NoSuchAttribute(
                f"a change sets the attribute {lacking[0]!r}, but {self._config.env.id} and its wrappers "
                "have no such attribute, so the change is withdrawn. Check its spelling, or set it in the "
                "env's __init__.",
                lacking,
            )

    def _seed_for(self, row: int, step: int, attempt: int = 0) -> int:
        env, number = self._config.env, self._numbers[row]
        return env_seed(self._config.seed, env.count, number - number % env.same_seed, step, attempt)

    def _streams_for(self, row: int) -> OwnStreams:
        """Random streams for building an env. They depend only on its index, as any server may build it."""
        return OwnStreams(self._config.env.generators, self._seed_for(row, 0))

    def _episode_info(self, row: int, last: Any) -> dict[str, Any]:
        """`last` is the info of the episode's last step."""
        if not self._checked_info_keys:
            self._checked_info_keys = True
            self.warnings += filter(None, [self._trackers[row].complaint()])
        return success_of(last) | self._trackers[row].finish()

    def _note_executed(self, row: int, action: Any, outcome: Outcome) -> None:
        if action is not None:
            outcome.executed = (outcome.executed or {}) | {row: pack_action(self._spec, action)}

    def _keep_final_mask(self, row: int, read: Callable[[], Any]) -> None:
        """Store a final observation's mask. No action follows, so an unusable one just allows all."""
        assert self.final_masks is not None
        self.final_masks[row] = True
        with contextlib.suppress(Exception):
            if (mask := read()) is not None:
                self.final_masks[row] = pack_mask(self._spec, mask)

    def _shift_stacks(self) -> None:
        if self._depth > 1:
            for stack in self.stacks:
                stack[:, :-1] = stack[:, 1:]

    def _fill_stacks(self, rows: int | Array) -> None:
        """Pad an episode's first frame stack, with `env.frame_padding` or copies of the first frame."""
        if self._depth > 1:
            for part, stack in enumerate(self.stacks):
                stack[rows, :-1] = self._padding[part] if self._padding else stack[rows, -1:]

    def _count_fault(self, row: int, step: int) -> int:
        """Record the current exception. Return the env's consecutive faults, or raise if too many."""
        if isinstance(error := sys.exception(), LateMask | NoSuchAttribute | TooManyItems):
            raise error
        trace, number = scrubbed(traceback.format_exc()), self._numbers[row]
        if history := self.action_log.history(None if self._config.env.vector else row):
            self._watch.on_fault(trace, history)
        if step - self.seeded_at[row] > HEALTHY_STEPS:
            self._faults[row] = 0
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
        return int(self._faults[row])
