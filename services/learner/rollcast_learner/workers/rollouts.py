"""Assembles horizons from the fragments of leased groups, as a state machine with no sockets and no clock."""

from dataclasses import dataclass, field

import numpy as np
import structlog

from rollcast_config.timeline import Timeline
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.workers.env_times import EnvTimes
from rollcast_proto import messages as m
from rollcast_proto import restart
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError, TooManyItems
from rollcast_runtime.leases import LeaseChange, LeaseTable

log = structlog.get_logger()

Outgoing = list[tuple[bytes, m.Message]]


def changes_for(
    timeline: Timeline, config: Config, horizon: int, point: m.RestartPoint | None
) -> list[m.EnvChange]:
    """The env changes that a group needs in order to start at `horizon`, from `point` or from scratch."""
    oldest_seed = horizon * config.rollout.horizon - (int(point.ages.max()) if point else 0)
    return timeline.env_changes(oldest_seed, horizon - 1)


@dataclass
class _Group:
    horizon: int  # the next one that it must deliver
    point: m.RestartPoint | None  # at that horizon's start
    crashes: int = 0  # at that horizon
    streak: int = 0  # crashes since its last horizon without one
    delivered: float = 0.0
    overflow: m.Overflow | None = None  # that keeps it from delivering that horizon
    silent_deaths: set[tuple[int, int]] = field(default_factory=set)  # each as (step, row), in that horizon


class Rollouts:
    """Takes each group's fragments exactly once and in order, and never more than the lag ahead."""

    def __init__(
        self,
        config: Config,
        version: int,
        points: list[m.RestartPoint | None],
        provenance: Provenance,
        now: float,
        timeline: Timeline,
    ) -> None:
        self._config = config
        self._repeatable = provenance.repeatable
        self._lost_in_rebuilding = provenance.lost_in_rebuilding
        self._timeline = timeline
        self.version = version
        self.points = points
        """The restart points after the last horizon that was taken."""
        self.times: dict[str, float] = {}
        """The seconds that the last horizon spent in each phase."""
        self.env_times = EnvTimes(config)
        self.leases = LeaseTable(config.groups, one_each=config.env.exclusive)
        self._groups = [_Group(version, point) for point in points]
        self._arrived: dict[int, dict[int, tuple[m.Fragment, m.RestartPoint | None]]] = {}
        self._times: dict[int, dict[str, float]] = {}
        self._published = dict.fromkeys(range(version - config.rollout.lag, version + 1), now)

    @property
    def queued(self) -> int:
        return sum(map(len, self._arrived.values()))

    def owed(self) -> set[int]:
        """The groups that have weights to act with, and a fragment to deliver."""
        last = min(self.version + self._config.rollout.lag, self._config.horizons - 1)
        return {n for n, group in enumerate(self._groups) if group.horizon <= last and not group.overflow}

    def balance(self, now: float) -> Outgoing:
        groups = list(enumerate(self._groups))
        unstarted = {number for number, group in groups if group.horizon == 0}
        pinned = {number for number, group in groups if self._is_pinned(group)}
        return self._to_messages(self.leases.plan(now, unstarted, pinned))

    def dismiss(self, server: bytes) -> Outgoing:
        return self._to_messages(self.leases.dismiss(server))

    def accept(self, server: bytes, fragment: m.Fragment, now: float) -> Outgoing | None:
        """Accept a fragment. Returns None if it has an old lease, is a duplicate, or is out of turn."""
        number, config = fragment.group, self._config
        group = self._groups[number]
        in_turn = fragment.horizon == group.horizon <= self.version + config.rollout.lag
        leased = self.leases.holds(server, number, fragment.lease)
        if not (leased and in_turn and group.horizon < config.horizons):
            return None
        replays = self._repeatable and config.env.replay
        group.point = restart.advance(group.point, fragment) if replays else None
        self._arrived.setdefault(group.horizon, {})[number] = fragment, group.point
        # The horizon waits for its last fragment, so each arrival overwrites the times.
        elapsed = now - max(group.delivered, self._published[config.acting_version(group.horizon)])
        self._times[group.horizon] = {
            "stepping_seconds": fragment.server_seconds,
            "inference_seconds": max(0.0, fragment.seconds - fragment.server_seconds),
            "transfer_seconds": max(0.0, elapsed - fragment.seconds),
        }
        group.horizon += 1
        group.overflow = None
        group.silent_deaths.clear()
        group.streak = group.streak if group.crashes else 0
        group.crashes = 0
        group.delivered = now
        movable = group.horizon < config.horizons and not self._is_pinned(group)
        steps = fragment.columns["ends"].size
        return self._to_messages(self.leases.finished(number, steps, fragment.step_seconds, now, movable))

    def note_overflow(self, server: bytes, overflow: m.Overflow) -> None:
        if overflow.group < len(self._groups) and self.leases.holds(server, overflow.group, overflow.lease):
            self._groups[overflow.group].overflow = overflow

    def is_envs_fault(self, crash: m.CrashReport) -> bool:
        """Whether the env caused a crash. An outside kill has no traceback, and never recurs at one step."""
        return bool(crash.traceback) or any(
            number == crash.group and crash.place in group.silent_deaths
            for number, group in enumerate(self._groups)
        )

    def note_crash(self, crash: m.CrashReport, now: float) -> Outgoing:
        """Handle an env that crashed its server. Its group is replayed once, and after that starts afresh."""
        number = crash.group
        if number is None or number >= len(self._groups) or crash.horizon != self._groups[number].horizon:
            return []
        group = self._groups[number]
        if not crash.traceback:
            if not self.is_envs_fault(crash):
                group.silent_deaths.add(crash.place or (-1, -1))
                return []
            group.crashes = max(group.crashes, 1)
        log.warning("an env hung or crashed its server", group=number, horizon=crash.horizon)
        group.crashes += 1
        group.streak += 1
        if group.streak > self._config.env.max_faults:
            raise RollcastError(
                f"an env of group {number} hung or crashed its server {group.streak} times in a row, "
                f"past env.max_faults:\n{crash.traceback or 'It exited with no traceback.'}"
            )
        return self._to_messages(self.leases.renew(number, now)) if group.crashes > 1 else []

    def take(self) -> list[m.Fragment] | TooManyItems | None:
        """Remove and return the fragments for the next update, or None until all have arrived.

        An overflow also waits for the other groups, so that timing cannot affect which bounds grow, or when.
        """
        overflows = [g.overflow for g in self._groups if g.overflow and g.horizon == self.version]
        if len(self._arrived.get(self.version, ())) + len(overflows) < len(self._groups):
            return None
        if overflows:
            return TooManyItems(overflows[0].reason, {name for own in overflows for name in own.parts})
        pieces = [piece for _, piece in sorted(self._arrived.pop(self.version).items())]
        self.points = [point for _, point in pieces]
        self.times = self._times.pop(self.version)
        seconds = [fragment.env_seconds for fragment, _ in pieces if fragment.env_seconds is not None]
        if len(seconds) == len(pieces):
            self.env_times.add(np.concatenate(seconds))
        return [fragment for fragment, _ in pieces]

    def trained(self, now: float) -> None:
        self._published.pop(self.version - self._config.rollout.lag)
        self.version += 1
        self._published[self.version] = now

    def _is_pinned(self, group: _Group) -> bool:
        """Whether moving it to another server would make the run inexact."""
        return bool(self._lost_in_rebuilding or self._cannot_replay(group))

    def _cannot_replay(self, group: _Group) -> str | None:
        if group.crashes > 1:
            return "its env hung or crashed again when it was replayed"
        if self._config.rollout.whole_episodes:  # each horizon starts from seeds, so nothing is replayed
            return None
        if not self._config.env.replay:
            return "env.replay is off"
        if not self._repeatable:
            return "the env is not repeatable"
        if group.point is None:
            return f"an env had gone more than {restart.MAX_REPLAY_STEPS} steps without a seed"
        return None

    def _to_messages(self, orders: list[LeaseChange]) -> Outgoing:
        outgoing: Outgoing = []
        for server, number, lease, grant in orders:
            group = self._groups[number]
            if not grant:
                outgoing.append((server, m.Revoke(group=number, lease=lease)))
            elif group.horizon < self._config.horizons:
                why = self._cannot_replay(group) if group.horizon or group.crashes > 1 else None
                lost = self._lost_in_rebuilding if group.horizon else None
                message = m.Grant(
                    group=number,
                    lease=lease,
                    horizon=group.horizon,
                    point=None if why else group.point,
                    changes=changes_for(self._timeline, self._config, group.horizon, group.point),
                    attempt=group.crashes if group.crashes > 1 else 0,
                    note=f"a group started fresh episodes, because {why}" if why else lost,
                )
                outgoing.append((server, message))
        return outgoing
