"""A leased group, as one part or, for envs that wait, one part per env. This module uses no sockets."""

from dataclasses import dataclass

from rollcast_proto import restart
from rollcast_proto.config import Config
from rollcast_proto.errors import TooManyItems
from rollcast_proto.fragments import joined
from rollcast_proto.messages import EnvChange, Fragment, Grant

_OTHER_OBSERVATIONS = "a group was replayed, and the same seeds and actions gave other observations"

Joined = Fragment | TooManyItems | None
"""A horizon's whole fragment, or the overflow that prevents it, or None while some part is unfinished."""


@dataclass
class _Overflowed:
    step: int
    error: TooManyItems


class HeldGroup:
    """Joins the parts' fragments into the fragment that the group would have made in lockstep."""

    def __init__(self, config: Config, grant: Grant, apart: bool, keeps_points: bool) -> None:
        """`apart` makes each env a part. `keeps_points` lets a part restart from its horizon's start."""
        self.grant = grant
        self._config = config
        self._keeps_points = keeps_points
        count = len(config.group_envs(grant.group))
        self.parts = [slice(row, row + 1) for row in range(count)] if apart else [slice(0, count)]
        self._grants = {rows.start: self._share_of(grant, rows) for rows in self.parts}
        self._made: dict[int, dict[int, Fragment | _Overflowed]] = {}  # by horizon, and then by first row
        self._restarted: dict[int, int] = {}  # by first row, the horizon of the part's latest restart

    def grant_for(self, rows: slice) -> Grant:
        """The grant that starts this part at its first unfinished horizon."""
        return self._grants[rows.start] if self._keeps_points else self._grants.pop(rows.start)

    def may_restart(self, rows: slice) -> bool:
        """Allow a part one restart per horizon, since an env that fails twice would fail every time."""
        if not self._keeps_points:
            return False
        grant = self._grants[rows.start]
        if self._restarted.get(rows.start) == grant.horizon:
            return False
        self._restarted[rows.start] = grant.horizon
        return grant.point is not None or grant.horizon == self.grant.horizon

    def add(self, rows: slice, fragment: Fragment, changes: list[EnvChange]) -> Joined:
        if self._keeps_points:
            grant = self._grants[rows.start]
            point = restart.advance(grant.point, fragment)
            update = {"horizon": grant.horizon + 1, "point": point, "changes": changes}
            self._grants[rows.start] = grant.model_copy(update=update | {"attempt": 0, "note": None})
        return self._gather(rows, fragment.horizon, fragment)

    def add_overflow(self, rows: slice, step: int, error: TooManyItems) -> Joined:
        """As `add`. The overflow of the earliest step counts, whichever came first by the clock."""
        return self._gather(rows, step // self._config.rollout.horizon, _Overflowed(step, error))

    def _gather(self, rows: slice, horizon: int, made: Fragment | _Overflowed) -> Joined:
        self._made.setdefault(horizon, {})[rows.start] = made
        if len(self._made[horizon]) < len(self.parts):
            return None
        in_order = [own for _, own in sorted(self._made.pop(horizon).items())]
        if overflows := [own for own in in_order if isinstance(own, _Overflowed)]:
            return min(overflows, key=lambda own: own.step).error
        fragments = [own for own in in_order if isinstance(own, Fragment)]
        if len(fragments) == 1:
            return fragments[0]
        whole = joined(fragments)
        if horizon == self.grant.horizon and (point := self.grant.point) and not whole.fresh:
            first = restart.checksum(frames[self._config.env.frame_stack - 1] for frames in whole.frames)
            whole.notes += [] if point.checksum in (0, first) else [_OTHER_OBSERVATIONS]
        return whole

    def _share_of(self, grant: Grant, rows: slice) -> Grant:
        if grant.point is None or len(self.parts) == 1:
            return grant
        return grant.model_copy(update={"point": restart.rows_of(grant.point, rows)})
