"""Flags that only the command line has, and the conversion of a function's `Flag`s for Typer."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from rollcast.flags import Flag, PlainFlag, parse_duration, with_groups
from rollcast.run_settings import RunKeys
from rollcast_config.reading import parse_assignments
from rollcast_runtime.address import Address
from rollcast_runtime.keys import Key
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.service import PEER_TIMEOUT, Lifetime, ServiceOptions
from rollcast_runtime.sockets import Security
from rollcast_runtime.streams import reserve_stdout, scrub_output
from rollcast_runtime.trust import trusting


class Format(StrEnum):
    text = "text"
    json = "json"


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"


def _trust_for_command(context: typer.Context, trust: bool) -> bool:
    context.with_resource(trusting(trust))
    return trust


RunPath = Annotated[Path, PlainFlag("A run's folder.", "RUN", name="RUN")]
Out = Annotated[Path | None, Flag("The run's folder. If it holds a run, that run resumes.", "DIR")]
Assignments = Annotated[
    list[str] | None, Flag("One setting, such as ppo.lr=1e-3.", "KEY=VALUE", name="set", repeatable=True)
]
Trust = Annotated[
    bool,
    Flag(
        "Allow the code that someone else's run or policy file names, and remember that.",
        callback=_trust_for_command,
    ),
]
LearnerAddress = Annotated[str, Flag("The learner's --bind address.", "HOST:PORT")]
LogFormat = Annotated[Format, Flag("The format of the logs.")]
LogLevel = Annotated[Level, Flag("The lowest level that is logged.")]
At = Annotated[
    str, PlainFlag("Which saved policy. STEPS picks the first at or after that step.", "best|last|STEPS")
]
EnvOverrides = Annotated[
    list[str] | None,
    PlainFlag("Override a setting of the env or the data, as in env.kwargs.size=9.", "KEY=VALUE", name="set"),
]
Baseline = Annotated[
    str | None, PlainFlag("Compare with this policy, on the same seeds.", "RUN|FILE|random|FILE.py:FUNCTION")
]
Data = Annotated[str | None, PlainFlag("Estimate the return from this dataset, with no env.", "DATA")]
AsJson = Annotated[bool, PlainFlag("Print JSON.", name="json")]


def address(text: str | None, name: str) -> Address | None:
    return None if text is None else Address.parse(text, name)


def result_printer(
    role: str, log_format: str = "text", log_level: str = "warning"
) -> Callable[[object], None]:
    """Reserve standard output for the returned function, so that user code cannot print among results."""
    configure_logging(role, log_format, log_level)
    return functools.partial(print, file=reserve_stdout())


@dataclass(frozen=True, kw_only=True)
class RunFlags(RunKeys):
    assignments: Assignments = None


@dataclass(kw_only=True)
class RolloutFlags:
    """The flags of a command that rolls out a trained policy."""

    seed: Annotated[int | None, PlainFlag("The episodes' seed. Default: the run's.", min=0)] = None
    sample: Annotated[bool, PlainFlag("Sample actions instead of acting deterministically.")] = False
    at: At = "last"
    env: Annotated[str | None, PlainFlag("Use another env with the same spaces.")] = None
    config: EnvOverrides = None

    def keywords(self) -> dict[str, Any]:
        """The flags as arguments of `rollcast.evaluate` and `rollcast.record`."""
        return vars(self) | {"config": parse_assignments(self.config or ())}


@dataclass(kw_only=True)
class LogFlags:
    log_format: LogFormat = Format.text
    log_level: LogLevel = Level.info

    def options(self) -> ServiceOptions:
        return ServiceOptions(log_format=self.log_format.value, log_level=self.log_level.value)


@dataclass(kw_only=True)
class ServiceFlags(LogFlags):
    http: Annotated[str | None, Flag("Serve /healthz, /readyz and /metrics here.", "HOST:PORT")] = None
    key: Annotated[Path | None, Flag("The run's key, from `rollcast keygen`.", "FILE")] = None
    insecure: Annotated[bool, Flag("Allow other hosts without a key.")] = False
    peer_timeout: Annotated[float, Flag("Timeout for a silent peer.", "SECONDS", min=0.5)] = PEER_TIMEOUT

    def options(self) -> ServiceOptions:
        security = Security(Key.read(self.key) if self.key else None, self.insecure)
        http = address(self.http, "--http")
        return ServiceOptions(http, security, self.peer_timeout, self.log_format.value, self.log_level.value)


@dataclass(kw_only=True)
class LifetimeFlags:
    patience: Annotated[str | None, Flag("Exit 1 after this long without a learner.", "TIME")] = None
    stay: Annotated[bool, Flag("When the run ends, wait for the next instead of exiting.")] = False
    until: Annotated[Path | None, Flag("Exit once this file exists and no learner is left.", "FILE")] = None

    def lifetime(self) -> Lifetime:
        return Lifetime(
            None if self.patience is None else parse_duration(self.patience), self.stay, self.until
        )


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """Expand the function's groups, and turn each `Flag` into Typer's option or argument."""
    grouped = with_groups(function)

    @functools.wraps(grouped)
    def command(**options: Any) -> None:
        scrub_output()
        grouped(**options)

    parameters = [p.replace(annotation=_for_typer(p)) for p in inspect.signature(command).parameters.values()]
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _for_typer(parameter: inspect.Parameter) -> Any:
    kind, flag = get_args(parameter.annotation)
    if flag.repeatable:
        kind = list[str] | None
    elif len(get_args(kind)) > 2:  # of the several types that Python may pass, a command line has only text
        kind = str | None
    name = flag.name or parameter.name
    details = {"envvar": f"ROLLCAST_{name.upper()}", "show_envvar": False, **flag.details}
    if name.isupper():
        return Annotated[kind, typer.Argument(**details)]
    usual = {int: "N", Path: "FILE", str: name.upper()}
    details["metavar"] = details["metavar"] or usual.get((get_args(kind) or [kind])[0])
    return Annotated[kind, typer.Option(f"--{name.replace('_', '-')}", **details)]
