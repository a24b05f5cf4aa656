"""Options that a command and its Python function share. Each is declared once, as a field of a dataclass."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from rollcast_config.reading import split_assignment
from rollcast_config.settings import flatten
from rollcast_proto.config_types import Whole
from rollcast_proto.errors import UsageError

T = TypeVar("T")

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Flag:
    """An annotation that makes a parameter a command-line flag, and the variable `ROLLCAST_<NAME>`.

    The flag has the parameter's name, unless `name` gives another. A name in capitals makes a positional
    argument. `more` is passed to Typer.
    """

    def __init__(
        self, help: str, metavar: str | None = None, *, name: str = "", repeatable: bool = False, **more: Any
    ) -> None:
        self.name = name
        self.repeatable = repeatable
        self.details = {"help": help + " Repeatable." * repeatable, "metavar": metavar, **more}

    def __repr__(self) -> str:
        """The help text, which `help(rollcast.train)` then shows in the signature."""
        return repr(self.details["help"])


PlainFlag = functools.partial(Flag, envvar=None)
"""A flag with no environment variable."""


def with_groups(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` so that callers pass the fields of each dataclass parameter in its place.

    Every parameter after a keyword-only field becomes keyword-only too.
    """
    own = inspect.signature(function)
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.parameters.items() if dataclasses.is_dataclass(p.annotation)
    }
    parameters: list[inspect.Parameter] = []
    for name, parameter in own.parameters.items():
        for new in inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]:
            parameters.append(new.replace(kind=max([new.kind, *(earlier.kind for earlier in parameters)])))
    signature = own.replace(parameters=parameters)

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        values = signature.bind(*arguments, **keywords).arguments
        for name, group in groups.items():
            given = [field.name for field in dataclasses.fields(group) if field.name in values]
            values[name] = group(**{field: values.pop(field) for field in given})
        return function(**values)

    vars(call)["__signature__"] = signature
    return call


def parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise UsageError(f"the device must be auto, cpu, cuda or cuda:N, not {text!r}.")
    return text


def parse_duration(text: str) -> float:
    """Seconds from `90`, `45s`, `30m`, `8h`, `2d` or `1h30m`."""
    piece = r"(\d+(?:\.\d+)?)\s*([smhd]|$)\s*"
    if not re.fullmatch(f"(?:{piece})+", text.strip().lower()):
        raise UsageError(f"a time must look like 90s, 30m, 8h or 1h30m, not {text!r}.")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(piece, text.strip().lower()))


def parse_count(value: int | float | str | None, name: str) -> int | None:
    try:
        return None if value is None else TypeAdapter(Whole).validate_python(value)
    except ValidationError:
        raise UsageError(
            f"{name} must be a whole number of steps, such as 5000 or 1M, not {value!r}."
        ) from None


def parse_changes(change: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """The `--change` flags, or a nested dictionary, as values by dotted key."""
    if isinstance(change, Mapping):
        return dict(flatten(change))
    return dict(split_assignment(text, "--change") for text in change or ())


EnvName = Annotated[
    str | Callable[..., Any] | None,
    Flag("A Gymnasium id, module:Id, module:factory or path/to/file.py:factory.", "ENV", name="ENV"),
]
Steps = Annotated[int | float | str | None, Flag("Env steps to train for: 1e6, 1_000_000 or 1M.", "N")]
Algo = Annotated[
    str | type | None,
    Flag("The algorithm. Default: ppo.", "ppo|sac|crossq|oac|dqn|bc|iql|distil|FILE.py:CLASS"),
]
ConfigFile = Annotated[
    Mapping[str, Any] | str | Path | None, Flag("A TOML or YAML file of settings.", "FILE")
]
Changes = Annotated[
    Mapping[str, Any] | Sequence[str] | None,
    Flag("Change a hyperparameter from now on, as in ppo.lr=1e-4.", "KEY=VALUE", repeatable=True),
]
EnvServers = Annotated[
    int | None, Flag("Env servers. Default: one per core, at most one per group.", "N", min=0)
]
MaxTime = Annotated[float | str | None, Flag("Save and stop after this long, such as 8h.", "TIME")]
Device = Annotated[str, Flag("Where the network runs.", "auto|cpu|cuda|cuda:N", callback=parse_device)]
