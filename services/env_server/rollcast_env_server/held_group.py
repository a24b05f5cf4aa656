"""A group under its lease. Its envs step together, or if they wait, each at its own pace. No sockets."""

from dataclasses import dataclass

from rollcast_proto import restart
from rollcast_proto.config import Config
from rollcast_proto.errors import TooManyItems
from rollcast_proto.fragments import joined
from rollcast_proto.messages import EnvChange, Fragment, Grant

_OTHER_OBSERVATIONS = "a group was replayed, and the same seeds and actions gave other observations"


@dataclass
class _Overflowed:
    step: int
    error: TooManyItems


class HeldGroup:
    """Gathers what the group's parts make of each horizon, and gives it as if they had stepped together."""

    def __init__(self, config: Config, grant: Grant, apart: bool, keeps_points: bool) -> None:
        """With `keeps_points`, any part can be started again at the beginning of its horizon."""
        self.grant = grant
        self._config = config
        self._keeps_points = keeps_points
        count = len(config.group_envs(grant.group))
        self.parts = [slice(row, row + 1) for row in range(count)] if apart else [slice(0, count)]
        self._grants = {rows.start: self._share_of(grant, rows) for rows in self.parts}
        self._made: dict[int, dict[int, Fragment | _Overflowed]] = {}  # by horizon, and then by first row
        self._restarted: dict[int, int] = {}  # by first row, the latest horizon in which it was

    def grant_for(self, rows: slice) -> Grant:
        """What starts this part in the horizon that it has yet to finish."""
        return self._grants[rows.start] if self._keeps_points else self._grants.pop(rows.start)

    def may_restart(self, rows: slice) -> bool:
        """Once in a horizon, since an env that is lost again would be lost every time."""
        if (
            not self._keeps_points
            or self._restarted.get(rows.start) == (grant := self._grants[rows.start]).horizon
        ):
            return False
        self._restarted[rows.start] = grant.horizon
        return grant.point is not None or grant.horizon == self.grant.horizon

    def add(
        self, rows: slice, fragment: Fragment, changes: list[EnvChange]
    ) -> Fragment | TooManyItems | None:
        """The group's fragment once every part's is there, or else what keeps it from having one."""
        if self._keeps_points:
            grant = self._grants[rows.start]
            point = restart.advance(grant.point, fragment)
            news = {
                "horizon": grant.horizon + 1,
                "point": point,
                "changes": changes,
                "attempt": 0,
                "note": None,
            }
            self._grants[rows.start] = grant.model_copy(update=news)
        return self._gather(rows, fragment.horizon, fragment)

    def add_overflow(self, rows: slice, step: int, error: TooManyItems) -> Fragment | TooManyItems | None:
        """As `add`. The overflow of the earliest step counts, whichever came first by the clock."""
        return self._gather(rows, step // self._config.rollout.horizon, _Overflowed(step, error))

    def _gather(
        self, rows: slice, horizon: int, made: Fragment | _Overflowed
    ) -> Fragment | TooManyItems | None:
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
