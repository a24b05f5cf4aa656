"""Flags that several commands share. Each can also be set as `ROLLCAST_<FLAG>`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rollcast.run_settings import gather_settings, parse_device, parse_duration
from rollcast_proto.config import Settings
from rollcast_runtime.address import Address
from rollcast_runtime.keys import Key
from rollcast_runtime.service import PEER_TIMEOUT, Lifetime, ServiceOptions
from rollcast_runtime.sockets import Security
from rollcast_runtime.trust import trusting


class Format(StrEnum):
    text = "text"
    json = "json"


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"


def flag(name: str, text: str, metavar: str | None = None, **more: Any) -> Any:
    variable = "ROLLCAST_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", help=text, metavar=metavar, envvar=variable, show_envvar=False, **more)


def _trust_for_command(context: typer.Context, trust: bool) -> bool:
    context.with_resource(trusting(trust))
    return trust


EnvName = Annotated[
    str | None,
    typer.Argument(
        help="A Gymnasium id, module:Id, module:factory or path/to/file.py:factory.",
        metavar="ENV",
        envvar="ROLLCAST_ENV",
        show_envvar=False,
    ),
]
RunPath = Annotated[Path, typer.Argument(help="A run's folder.", metavar="RUN")]
Steps = Annotated[str | None, flag("steps", "Steps to train for: 1e6, 1_000_000 or 1M.", "N")]
Algo = Annotated[
    str | None,
    flag("algo", "The algorithm; ppo unless set.", "ppo|sac|crossq|oac|dqn|bc|iql|distil|FILE.py:CLASS"),
]
Out = Annotated[Path | None, flag("out", "The run's folder. The same one resumes.", "DIR")]
ConfigFile = Annotated[Path | None, flag("config", "A TOML or YAML file of settings.", "FILE")]
Assignments = Annotated[
    list[str] | None, flag("set", "One setting, such as ppo.lr=1e-3. Repeatable.", "KEY=VALUE")
]
Changes = Annotated[
    list[str] | None,
    flag("change", "From here on, another rate, coefficient or clip. Repeatable.", "KEY=VALUE"),
]
Trust = Annotated[
    bool,
    flag(
        "trust",
        "Run the code that a run or a policy file names, though you never have. It is remembered.",
        callback=_trust_for_command,
    ),
]
Debug = Annotated[bool, flag("debug", "Run everything in this process, so that breakpoint() works.")]
EnvServers = Annotated[
    int | None, flag("env-servers", "One a core, and at most one a group, unless set.", "N", min=0)
]
InferenceServers = Annotated[
    int | None,
    flag("inference-servers", "Replicas to start. Unset, env servers on a CPU host their own.", "N", min=0),
]
MaxTime = Annotated[str | None, flag("max-time", "Save and stop after this long, such as 8h.", "TIME")]
Learners = Annotated[
    int, flag("learners", "Learners that share the gradient steps. N must divide learner.shards.", "N", min=1)
]
Device = Annotated[
    str, flag("device", "Where the network runs.", "auto|cpu|cuda|cuda:N", callback=parse_device)
]
LearnerAddress = Annotated[str, flag("learner", "The learner's --bind address.", "HOST:PORT")]
LogFormat = Annotated[Format, flag("log-format", "How logs are written.")]
LogLevel = Annotated[Level, flag("log-level", "The least level that is logged.")]
At = Annotated[str, typer.Option("--at", help="Which policy.", metavar="best|last|STEPS")]
EpisodesSeed = Annotated[int | None, typer.Option(help="Chooses the episodes; the run's unless set.", min=0)]
Sample = Annotated[bool, typer.Option("--sample", help="Sample actions instead of the likeliest.")]
OtherEnv = Annotated[str | None, typer.Option(help="Play another env with the same spaces.")]
EnvForm = Annotated[
    list[str] | None,
    typer.Option("--set", help="Another form of the env, such as env.kwargs.size=9.", metavar="KEY=VALUE"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def seconds(text: str | None) -> float | None:
    return None if text is None else parse_duration(text)


def address(text: str | None, name: str) -> Address | None:
    return None if text is None else Address.parse(text, name)


@dataclass
class RunFlags:
    """Those that make a run's settings."""

    env: EnvName = None
    steps: Steps = None
    seed: Annotated[str | None, flag("seed", "The run's seed; 0 unless set.", "S")] = None
    algo: Algo = None
    config: ConfigFile = None
    assignments: Assignments = None
    init_from: Annotated[
        str | None, flag("init-from", "Start from this run's last weights, or a policy file.", "RUN")
    ] = None
    data: Annotated[
        str | None,
        flag("data", "A Minari data set or an .npz: for bc and iql, or as demonstrations.", "DATA"),
    ] = None
    teacher: Annotated[
        str | None, flag("teacher", "The run or the policy file that --algo distil learns from.", "RUN")
    ] = None
    stop_at: Annotated[float | None, flag("stop-at", "Stop once the mean return reaches this.", "RETURN")] = (
        None
    )
    track: Annotated[
        list[str] | None, flag("track", "Send the curves to a tracker. Repeatable.", "mlflow|wandb")
    ] = None

    def settings(self) -> Settings:
        names = "steps", "seed", "algo", "init_from", "data", "teacher", "stop_at"
        keys = {name: getattr(self, name) for name in names}
        return gather_settings(
            self.env, self.config, self.assignments or (), track=self.track or None, **keys
        )


@dataclass
class ServiceFlags:
    http: Annotated[str | None, flag("http", "Serve /healthz, /readyz and /metrics here.", "HOST:PORT")] = (
        None
    )
    key: Annotated[Path | None, flag("key", "The run's key, from `rollcast keygen`.", "FILE")] = None
    insecure: Annotated[bool, flag("insecure", "Allow other hosts without a key.")] = False
    peer_timeout: Annotated[
        float, flag("peer-timeout", "Seconds of silence that lose a peer.", "SECONDS", min=0.5)
    ] = PEER_TIMEOUT
    log_format: LogFormat = Format.text
    log_level: LogLevel = Level.info

    def options(self) -> ServiceOptions:
        security = Security(Key.read(self.key) if self.key else None, self.insecure)
        http = address(self.http, "--http")
        return ServiceOptions(http, security, self.peer_timeout, self.log_format.value, self.log_level.value)


@dataclass
class LifetimeFlags:
    patience: Annotated[str | None, flag("patience", "Exit 1 after this long without a learner.", "TIME")] = (
        None
    )
    stay: Annotated[bool, flag("stay", "When the run ends, wait for the next instead of exiting.")] = False
    until: Annotated[
        Path | None, flag("until", "Exit once this file exists and no learner is left.", "FILE")
    ] = None

    def lifetime(self) -> Lifetime:
        return Lifetime(seconds(self.patience), self.stay, self.until)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it: each parameter that is one of these dataclasses becomes its flags."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    flags = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]]
        )
    ]

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            )
        command(**values)

    vars(call)["__signature__"] = inspect.Signature(flags)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flags}
    return call
