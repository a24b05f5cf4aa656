"""The values of scheduled and changed settings and env attributes, as a function of the horizon's number."""

import bisect
from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from rollcast_config.algorithms import Linear
from rollcast_config.changes import ATTRIBUTE, STOP, Change, changeable_keys, checked_value
from rollcast_config.settings import value_of
from rollcast_proto.config import Config
from rollcast_proto.messages import EnvChange

_UNSET = object()
_PLACE = itemgetter(0, 1)


class _Entry(NamedTuple):
    horizon: int
    by_user: bool  # sorts after a callback's change, so the user's wins within one horizon
    value: Any


class Timeline:
    def __init__(self, config: Config, changes: list[Change] | None = None) -> None:
        """New changes are appended to the list `changes`, which may already hold future ones."""
        self._config = config
        values = {key: value_of(config, key) for key in changeable_keys(config)}
        self._schedules = {key: value for key, value in values.items() if isinstance(value, Linear)}
        self.changes = [] if changes is None else changes
        self._by_key: dict[str, list[_Entry]] = {}  # in order
        for change in self.changes:
            self._index(change)

    @property
    def last_version(self) -> int:
        """The update that the run ends with."""
        stops = [version for version, _, aim in self._by_key.get(STOP, ()) if aim >= self._config.steps]
        return min([self._config.horizons, *stops])

    def values_at(self, horizon: int, undecided: bool = False) -> dict[str, float]:
        """The value of every setting that has a schedule, or has been changed by this horizon.

        `undecided` omits the horizon's own changes, which gives the values seen by whoever made them.
        """
        done = 1 - self._config.remaining_share(horizon)
        values = {key: schedule.at(done) for key, schedule in self._schedules.items()}
        changed = self._latest(horizon - undecided, attributes=False)
        return values | {key: entry.value for key, entry in changed.items()}

    def made_by(self, by: Literal["callback", "user"], horizon: int) -> list[tuple[str, int, Any]]:
        """The latest change to each key up to this horizon, of those made by callbacks or by the user."""
        found = []
        for key, entries in sorted(self._by_key.items()):
            places = reversed(range(bisect.bisect(entries, (horizon, True), key=_PLACE)))
            own = (entries[place] for place in places if entries[place].by_user == (by == "user"))
            if key != STOP and (entry := next(own, None)):
                found.append((key, entry.horizon, entry.value))
        return found

    def env_at(self, horizon: int) -> EnvChange | None:
        """Every env attribute that has been set by this horizon."""
        if not (changed := self._latest(horizon, attributes=True)):
            return None
        values = {key.removeprefix(ATTRIBUTE): entry.value for key, entry in changed.items()}
        return EnvChange(horizon=max(entry.horizon for entry in changed.values()), values=values)

    def env_changes(self, first_step: int, horizon: int) -> list[EnvChange]:
        """The changes up to `horizon` that affect envs which were seeded at `first_step` or later."""
        found: list[EnvChange] = []
        while change := self.env_at(found[-1].horizon - 1 if found else horizon):
            found.append(change)
            if change.horizon * self._config.rollout.horizon < first_step:
                break
        return found[::-1]

    def change(self, version: int, key: str, value: Any, by: Literal["callback", "user"]) -> None:
        """Log a change that was asked for after update `version`, unless it changes nothing.

        It applies from the first horizon that no env can have begun.
        """
        horizon = version + self._config.rollout.lag
        value = checked_value(self._config, key, value)
        is_attribute = key.startswith(ATTRIBUTE)
        first = _UNSET if is_attribute or key in self._schedules else value_of(self._config, key)
        latest = self._latest(horizon, is_attribute, by == "user").get(key)
        if value != (first if latest is None else latest.value):
            self.add(Change(step=horizon * self._config.horizon_steps, key=key, value=value, by=by))

    def stop(self, version: int) -> None:
        if version < self.last_version:
            steps = version * self._config.horizon_steps
            self.add(Change(step=steps, key=STOP, value=self._config.steps, by="callback"))

    def add(self, change: Change) -> None:
        self.changes.append(change)
        self._index(change)

    def withdraw(self, keys: Collection[str]) -> None:
        self.changes[:] = [change for change in self.changes if change.key not in keys]
        self._by_key = {key: entries for key, entries in self._by_key.items() if key not in keys}

    def _index(self, change: Change) -> None:
        horizon = -(-change.step // self._config.horizon_steps)
        bisect.insort(
            self._by_key.setdefault(change.key, []),
            _Entry(horizon, change.by == "user", change.value),
            key=_PLACE,
        )

    def _latest(self, horizon: int, attributes: bool, with_users: bool = True) -> dict[str, _Entry]:
        return {
            key: entries[place - 1]
            for key, entries in list(self._by_key.items())  # a copy, as the trainer's thread may add a key
            if key != STOP
            and key.startswith(ATTRIBUTE) == attributes
            and (place := bisect.bisect(entries, (horizon, with_users), key=_PLACE))
        }


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """`config` with the settings of these dotted names replaced, unchecked."""
    new: dict[str, Any] = {}
    for key, value in values.items():
        name, _, field = key.partition(".")
        new[name] = new.get(name, getattr(config, name)).model_copy(update={field: value}) if field else value
    return config.model_copy(update=new) if new else config
