"""Mid-run changes: which keys may change, the log of changes, and the callbacks' input and output."""

import difflib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from rollcast_config.algorithms import Linear, algorithm_class, tables_of
from rollcast_config.settings import known_keys, nested, storable, validate, value_of
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import has_secrets
from rollcast_runtime.files import replace_file

LOG_NAME = "changes.jsonl"
ATTRIBUTE = "env.attributes."
"""The prefix of a key that sets an attribute on every env."""
STOP = "stop"
"""The key of an early stop. Its value is the run's `steps` at the time, so an extended run ignores it."""


class Change(BaseModel):
    step: int  # the first step to which the change applies
    key: str
    value: Any
    by: Literal["callback", "user"] = "user"


def stop_at_step(step: int) -> Change:
    """Make a change that ends any run at this step, while the schedules still span the full run."""
    return Change(step=step, key=STOP, value=2**63 - 1, by="callback")


def checked_value(config: Config, key: str, value: Any) -> Any:
    """Return `value` in its logged form. Raises UsageError unless `key` can be changed to it in mid-run."""
    if key.startswith(ATTRIBUTE) and key != ATTRIBUTE:
        return storable(key, value)
    if key not in (changeable := changeable_keys(config)):
        close = [] if key in known_keys(type(config)) else difflib.get_close_matches(key, changeable, 1, 0.8)
        raise UsageError(
            f"{key} cannot change in mid-run.{f' Did you mean {close[0]}?' if close else ''} "
            f"These can: {', '.join(changeable)}, and {ATTRIBUTE}NAME for an attribute of the envs."
        )
    number = value_of(validate({"algo": config.algo} | nested(key, storable(key, value))), key)
    if not isinstance(number, float) or isinstance(number, Linear):
        raise UsageError(f"in mid-run {key} can only become a number, not {value!r}.")
    return number


def changeable_keys(config: Config) -> list[str]:
    """The algorithm's float hyperparameters, such as its learning rate, including those that are unset."""
    return [
        f"{name}.{key}"
        for name, table in tables_of(algorithm_class(config.algo)).items()
        for key, value in getattr(config, name)
        if isinstance(value, float) or (value is None and table.model_fields[key].annotation == float | None)
    ]


def read_changes(path: Path) -> list[Change]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"the config's `changes` cannot be read: {error}. Copy that file from the run, or remove the key."
        ) from None
    changes = []
    for number, line in enumerate(lines, 1):
        try:
            changes += [Change.model_validate(json.loads(line))] if line.strip() else []
        except ValueError:
            raise UsageError(
                f"{path}, line {number}: a change must look like "
                '{"step": 1024, "key": "ppo.lr", "value": 0.001}.'
            ) from None
    return changes


def change_lines(changes: Iterable[Change]) -> bytes:
    return "".join(json.dumps(change.model_dump()) + "\n" for change in changes).encode()


def hold_secrets(changes: Iterable[Change]) -> bool:
    return has_secrets([{change.key: change.value} for change in changes])


def write_changes(path: Path, changes: list[Change]) -> None:
    replace_file(path, change_lines(changes), private=hold_secrets(changes))


@dataclass
class UpdateResult:
    metrics: dict[str, Any]  # the row of progress.csv
    episodes: list[Any]  # each has its env, its return, its length and its info
    state: dict[str, Any]
    values: dict[str, float]  # as from `Timeline.values_at`
    rehearsal: bool = False  # only this update's digest is kept, so only callbacks that steer are called


@dataclass
class CallbackAnswer:
    state: dict[str, Any]
    changes: dict[str, Any] = field(default_factory=dict)
    logs: dict[str, Any] = field(default_factory=dict)
    stop: bool = False
    # For the callbacks that can change the run: checksums of their code, and of their variables.
    steering: dict[str, int] = field(default_factory=dict)
    marks_before: dict[str, int] = field(default_factory=dict)
    marks_after: dict[str, int] = field(default_factory=dict)


Callbacks = Callable[[UpdateResult], CallbackAnswer]
CallbacksMaker = Callable[[Config], Callbacks | None]
"""Builds a run's callbacks, or returns None if it has none."""
