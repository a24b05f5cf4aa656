"""Flags that only the command line has, and the step from a function's signature to Typer's."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from rollcast.flags import Flag, parse_duration, with_groups
from rollcast.run_settings import RunKeys
from rollcast_config.reading import parse_assignments
from rollcast_runtime.address import Address
from rollcast_runtime.keys import Key
from rollcast_runtime.logs import configure_logging
from rollcast_runtime.service import PEER_TIMEOUT, Lifetime, ServiceOptions
from rollcast_runtime.sockets import Security
from rollcast_runtime.streams import reserve_stdout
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


RunPath = Annotated[Path, typer.Argument(help="A run's folder.", metavar="RUN")]
Out = Annotated[Path | None, Flag("The run's folder. The same one resumes.", "DIR")]
Assignments = Annotated[
    list[str] | None, Flag("One setting, such as ppo.lr=1e-3.", "KEY=VALUE", name="set", repeatable=True)
]
Trust = Annotated[
    bool,
    Flag(
        "Run the code that a run or a policy file names, though you never have. It is remembered.",
        callback=_trust_for_command,
    ),
]
LearnerAddress = Annotated[str, Flag("The learner's --bind address.", "HOST:PORT")]
LogFormat = Annotated[Format, Flag("How logs are written.")]
LogLevel = Annotated[Level, Flag("The least level that is logged.")]
At = Annotated[str, typer.Option("--at", help="Which policy.", metavar="best|last|STEPS")]
EnvForm = Annotated[
    list[str] | None,
    typer.Option(
        "--set", help="Another form of the env or the data, as in env.kwargs.size=9.", metavar="KEY=VALUE"
    ),
]
Baseline = Annotated[
    str | None,
    typer.Option(
        help="Play this on the same seeds, and compare.", metavar="RUN|FILE|random|FILE.py:FUNCTION"
    ),
]
Data = Annotated[
    str | None,
    typer.Option("--data", help="Estimate from these logged episodes, with no env.", metavar="DATA"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def address(text: str | None, name: str) -> Address | None:
    return None if text is None else Address.parse(text, name)


def result_printer(
    role: str, log_format: str = "text", log_level: str = "warning"
) -> Callable[[object], None]:
    """For a command that runs a user's code. From now on, only what this prints reaches standard output."""
    configure_logging(role, log_format, log_level)
    return functools.partial(print, file=reserve_stdout())


@dataclass(frozen=True, kw_only=True)
class RunFlags(RunKeys):
    assignments: Assignments = None


@dataclass(kw_only=True)
class PlayFlags:
    """The episodes that a trained policy plays."""

    seed: Annotated[int | None, typer.Option(help="Chooses the episodes; the run's unless set.", min=0)] = (
        None
    )
    sample: Annotated[bool, typer.Option("--sample", help="Sample actions instead of the likeliest.")] = False
    at: At = "last"
    env: Annotated[str | None, typer.Option(help="Play another env with the same spaces.")] = None
    config: EnvForm = None

    def keywords(self) -> dict[str, Any]:
        """As `rollcast.evaluate` and `rollcast.record` take them."""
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
    peer_timeout: Annotated[float, Flag("Seconds of silence that lose a peer.", "SECONDS", min=0.5)] = (
        PEER_TIMEOUT
    )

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
    """The function as Typer needs it."""
    command = with_groups(function)
    parameters = [p.replace(annotation=_for_typer(p)) for p in inspect.signature(command).parameters.values()]
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _for_typer(parameter: inspect.Parameter) -> Any:
    kind, flag = get_args(parameter.annotation)
    if not isinstance(flag, Flag):
        return parameter.annotation
    if flag.repeatable:
        kind = list[str] | None
    elif len(get_args(kind)) > 2:  # of the several types that Python may pass, a command line has only text
        kind = str | None
    name = flag.name or parameter.name
    details = {"envvar": f"ROLLCAST_{name.upper()}", "show_envvar": False, **flag.details}
    if name.isupper():
        return Annotated[kind, typer.Argument(**details)]
    return Annotated[kind, typer.Option(f"--{name.replace('_', '-')}", **details)]
