"""Finds the class that `algo` names, and its tables of hyperparameters, which may follow schedules."""

import difflib
import functools
from collections.abc import Mapping
from typing import Any, Self, get_args

from pydantic import (
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    create_model,
    field_serializer,
    field_validator,
)

from rollcast_config.built_in import BUILT_IN, Configurable
from rollcast_proto.config import Config, Settings
from rollcast_proto.config_types import Table, read_count, read_number
from rollcast_proto.errors import UsageError
from rollcast_runtime.usercode import load_object


class Linear(float):
    """A linear schedule for a hyperparameter, such as a learning rate.

    The value moves from `start` to `end` over the first `fraction` of a run, and then stays constant. Used
    as a float, the schedule equals `start`.
    """

    end: float
    fraction: float

    def __new__(cls, start: float, end: float = 0.0, fraction: float = 1.0) -> Self:
        schedule = super().__new__(cls, start)
        schedule.end = float(end)
        schedule.fraction = float(fraction)
        return schedule

    def at(self, done: float) -> float:
        """Return the value once the share `done` of the run is complete."""
        return float(self) + (self.end - self) * min(1.0, done / self.fraction)

    def as_table(self) -> dict[str, float]:
        return {"start": float(self), "end": self.end, "fraction": self.fraction}


class AlgorithmSettings(Table):
    """The base class for an algorithm's hyperparameters, which become a table of the config.

    Declare each as an annotated attribute with a default. Any float also accepts a `Linear` schedule.
    If the class subclasses a parent algorithm's `Settings`, it extends the parent's table.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _read(cls, value: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if annotation is int:
            return check(read_count(value))
        if not _admits_float(annotation):
            return check(value)
        if isinstance(value, Linear):
            value = value.as_table()
        return _schedule(value, check) if isinstance(value, Mapping) else check(read_number(value))

    @field_serializer("*", mode="wrap")
    def _write(self, value: Any, write: SerializerFunctionWrapHandler) -> Any:
        return value.as_table() if isinstance(value, Linear) else write(value)


class OffPolicySettings(AlgorithmSettings):
    """The hyperparameters of every algorithm with a replay buffer."""

    gamma: float = Field(0.99, ge=0, le=1)
    """The discount factor."""
    n_step: int = Field(1, ge=1, le=10_000)
    """The number of rewards in an n-step return."""
    batch: int = Field(256, ge=1)
    """The batch size, in transitions."""
    buffer: int = Field(1_000_000, ge=1)
    """The capacity of the replay buffer, in transitions."""
    warmup_steps: int = Field(1000, ge=0)
    """The number of env steps with uniformly random actions before training starts."""
    updates_per_step: float = Field(1.0, gt=0, le=10_000)
    """The update-to-data ratio: gradient steps per env step."""
    recency: float = Field(0.0, ge=0, le=100)
    """Without `priority`, the newest transition is sampled exp(`recency`) times as often as the oldest."""
    priority: float = Field(0.0, ge=0, le=2)
    """The exponent of the TD error in prioritised replay. Try 0.5, or leave it at 0 to sample uniformly."""
    priority_correction: float = Field(Linear(0.4, 1.0), ge=0, le=1)
    """The exponent of the importance weights that correct the bias of prioritised replay."""
    hindsight: float = Field(0.0, ge=0, le=1)
    """In a goal env, the share of each batch that is relabelled with an achieved goal."""
    sequence: int = Field(16, ge=1, le=10_000)
    """The sequence length for recurrent training, in steps. The burn-in is equally long."""
    demonstrations: float = Field(Linear(0.9, 0.1), ge=0, le=1)
    """With `data`, the probability that a batch of demonstrations follows each replay batch."""


class OfflineSettings(AlgorithmSettings):
    """The hyperparameters of every offline algorithm, which trains on a dataset alone."""

    batch: int = Field(256, ge=1)
    """The batch size, in rows of the dataset."""
    lr: float = Field(Linear(1e-3, 0.0), ge=0)
    """Adam's learning rate."""


def _admits_float(annotation: Any) -> bool:
    if getattr(annotation, "__origin__", None) in (list, tuple, dict, set):
        return False
    return annotation is float or any(map(_admits_float, get_args(annotation)))


def _schedule(table: Mapping[str, Any], check: ValidatorFunctionWrapHandler) -> Linear:
    numbers = all(type(number) in (int, float) for number in table.values())
    if not (numbers and {"start", "end"} <= table.keys() <= {"start", "end", "fraction"}):
        raise ValueError("a schedule must look like { start = 1.0, end = 0.1, fraction = 0.5 }")
    if not 0 < table.get("fraction", 1) <= 1:
        raise ValueError("a schedule's fraction must be above 0, and at most 1")
    try:
        check(table["start"])
        if table["end"]:  # even a setting that must be positive may decay to 0
            check(table["end"])
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"]) from None
    return Linear(**table)


Tables = dict[str, type[AlgorithmSettings]]


def algorithm_class(algo: object) -> Any:
    """Load the subclass of `rollcast.Algorithm` that `algo` names."""
    if isinstance(algo, str) and algo in BUILT_IN:
        return BUILT_IN[algo].algorithm()
    if not isinstance(algo, str) or ":" not in algo:
        close = difflib.get_close_matches(str(algo).lower(), BUILT_IN, 1)
        raise UsageError(
            f"algo is {algo!r}, but it must be {', '.join(BUILT_IN)}, or your own as file.py:Class."
            + (f" Did you mean {close[0]}?" if close else "")
        )
    found = load_object(algo, "algo")
    if not (isinstance(found, type) and issubclass(found, Configurable)):
        raise UsageError(
            f"algo {algo} must be a subclass of rollcast.Algorithm, or of one such as rollcast.PPO."
        )
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise UsageError(f"algo {algo} lacks {' and '.join(missing)}, which it must define.")
    return found


@functools.cache
def tables_of(algorithm: type) -> Tables:
    """Return a table for each class in the algorithm's ancestry that defines `Settings`.

    The table's name is the class's `table`, or its name in lower case. `Settings` that subclass an
    ancestor's extend that ancestor's table.
    """
    tables: Tables = {}
    for ancestor in reversed(algorithm.__mro__):
        if (settings := vars(ancestor).get("Settings")) is None:
            continue
        if not (isinstance(settings, type) and issubclass(settings, AlgorithmSettings)):
            raise UsageError(
                f"{ancestor.__name__}.Settings must be a subclass of rollcast.AlgorithmSettings."
            )
        extended = [name for name, earlier in tables.items() if issubclass(settings, earlier)]
        name = extended[0] if extended else vars(ancestor).get("table", ancestor.__name__.lower())
        if not extended and (name in tables or hasattr(Config(), name)):
            raise UsageError(
                f"the settings of {ancestor.__name__} would be the table {name}, which is taken. "
                f'Give the class another name for it, as in: table = "my_{name}"'
            )
        tables[name] = settings
    return tables


@functools.cache
def replay_table(algorithm: type) -> str:
    for name, table in tables_of(algorithm).items():
        if issubclass(table, OffPolicySettings):
            return name
    raise UsageError(
        f"{algorithm.__name__} needs a nested class Settings, a subclass of rollcast.OffPolicySettings."
    )


def is_off_policy(algo: str) -> bool:
    return any(issubclass(table, OffPolicySettings) for table in tables_of(algorithm_class(algo)).values())


def is_offline(algo: str) -> bool:
    """Whether the algorithm trains on a dataset alone. For a built-in one, this does not import torch."""
    tables = [BUILT_IN[algo].table()] if algo in BUILT_IN else tables_of(algorithm_class(algo)).values()
    return any(issubclass(table, OfflineSettings) for table in tables)


def own_tables(config: Config) -> Settings:
    """The tables that the running algorithm reads. Defaults are left out, as in `worker_settings`."""
    tables = config.model_dump(include=set(tables_of(algorithm_class(config.algo))))
    defaults = type(config)().model_dump()
    return {
        name: {key: value for key, value in table.items() if value != defaults[name][key]}
        for name, table in tables.items()
    }


def config_model(algo: Any) -> type[Config]:
    """Return the config class for `algo`. A user's table replaces a built-in table of the same name.

    The class has every built-in algorithm's table, so that one file can serve several algorithms.
    """
    return _model(None if isinstance(algo, str) and algo in BUILT_IN else algorithm_class(algo))


@functools.cache
def _model(algorithm: type | None) -> type[Config]:
    tables = {name: built_in.table() for name, built_in in BUILT_IN.items()}
    fields: dict[str, Any] = {}
    for name, table in (tables | (tables_of(algorithm) if algorithm else {})).items():
        try:
            fields[name] = (table, table())
        except ValidationError as error:
            raise UsageError(f"the setting {name}.{error.errors()[0]['loc'][0]} needs a default.") from None
    return create_model("Config", __base__=Config, **fields)
