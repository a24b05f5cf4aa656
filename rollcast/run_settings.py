"""The settings of a run, from its flags, its file and the user's objects. Flags beat the file."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rollcast_config.algorithms import algorithm_class, is_offline
from rollcast_config.built_in import BUILT_IN
from rollcast_config.migrations import migrate_file
from rollcast_config.reading import parse_assignment, read_settings, split_assignment
from rollcast_config.resolve import resolve, with_exclusive_size
from rollcast_config.settings import check_settings, merge, validate
from rollcast_proto.config import NETWORK_CODE, Config, Settings, Whole
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import Report
from rollcast_proto.secrets import HIDDEN, find_secrets
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.trust import remember
from rollcast_runtime.usercode import SCRIPT, find_given, give, name_object, registered

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def gather_settings(
    env: Any,
    config: Mapping[str, Any] | str | Path | None,
    assignments: Iterable[str] = (),
    teacher: str | os.PathLike[str] | None = None,
    **flags: Any,
) -> Settings:
    """`flags` are top-level keys; one that is None was not given."""
    given = with_names(
        merge(
            *map(parse_assignment, assignments),
            {} if teacher is None else {"distil": {"teacher": os.fspath(teacher)}},
            {
                key: os.fspath(value) if isinstance(value, os.PathLike) else value
                for key, value in flags.items()
                if value is not None
            },
            {} if env is None else {"env": {"id": env}},
        )
    )
    if isinstance(config, str | Path):
        base = read_settings(Path(config), given.get("algo"))
    else:
        base = migrate_file(config or {})
    settings = check_settings(merge(with_names(base), given))
    algo = settings.get("algo", "ppo")
    if teacher is not None and algo in BUILT_IN and algo != "distil":
        raise UsageError(f"--teacher is for --algo distil, and {algo} would not use it. Add that.")
    if "data" in settings and Path(settings["data"]).exists():  # so that the run goes on from any folder
        settings["data"] = str(Path(settings["data"]).absolute())
    if is_offline(algo):
        settings = merge({"env": {"id": ""}}, settings)
    elif not settings.get("env", {}).get("id"):
        raise UsageError(
            "no env is named. Give one, such as CartPole-v1, or a --config file that has env.id."
            + " Without one, --data needs --algo bc or iql." * ("data" in settings)
        )
    for key, text in find_secrets(settings):
        if text == HIDDEN:
            raise UsageError(
                f"{key} has {HIDDEN} in place of its secret. Give that, as in --set {key}=VALUE."
            )
    remember(settings)
    return settings


def first_look(settings: Settings) -> tuple[Settings, Report]:
    """The settings of a new run, and its env's report. It takes no step, so it may use more generators."""
    from rollcast_policy.inheritance import with_inherited_network

    settings = with_exclusive_size(with_inherited_network(settings))
    return settings, describe_run(validate(settings))


def describe_run(config: Config) -> Report:
    """Its env's report, with no step taken, or without an env its data set's spaces."""
    from rollcast_env_server.inspection.report import inspect_env
    from rollcast_learner.datasets.loading import spec_of
    from rollcast_policy.saved import read_source

    if config.env.id:
        return inspect_env(config.env, config.atari, probe=False, may_step=False)
    if not config.data:
        raise UsageError(f"{config.algo} trains on a data set. Give one with --data.")
    earlier = read_source(config.init_from).spec.views[0] if config.init_from else None
    return Report(spec=spec_of(config.data, config.columns, earlier, config.env), versions={})


def resolve_for_env(settings: Settings, cuda: bool) -> tuple[Config, EnvSpec]:
    """What a new run would make of these settings."""
    settings, report = first_look(settings)
    return resolve(settings, report.spec, cuda=cuda, inspected=report), report.spec


def new_folder(settings: Settings) -> Path:
    """Where a run goes without `--out`. It is made here, so that no other command can choose it too."""
    named = settings["env"]["id"] or Path(settings.get("data", "data")).stem
    name = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\]", named)[-1].removeprefix(f"{SCRIPT}:")).strip("-.")
    number = 1
    while True:
        path = Path("runs", f"{name}-{number}")
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not os.path.lexists(path):
                raise UsageError(
                    f"cannot make {path}: {error.strerror}. Choose a folder with --out."
                ) from None
            number += 1
        else:
            return path


def parse_changes(assignments: Iterable[str] | None) -> dict[str, Any]:
    """By key, the values of the `--change` flags."""
    return dict(split_assignment(text, "--change") for text in assignments or ())


def parse_count(value: int | float | str | None, name: str) -> int | None:
    try:
        return None if value is None else TypeAdapter(Whole).validate_python(value)
    except ValidationError:
        raise UsageError(
            f"{name} must be a whole number of steps, such as 5000 or 1M, not {value!r}."
        ) from None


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


def with_names(settings: Mapping[str, Any]) -> Settings:
    """`settings` with a name for each object in `algo`, `env.id`, the network's parts and the wrappers."""
    named: Settings = {}
    if isinstance(algorithm := settings.get("algo"), type):
        built_in = [name for name in BUILT_IN if algorithm_class(name) is algorithm]
        named["algo"] = built_in[0] if built_in else name_object(algorithm, "algo")
    if (env := _entry(settings, "env", "id")) is not None:
        named["env"] = {"id": name_env(env)}
    for key in NETWORK_CODE:
        if callable(part := _entry(settings, "policy", key)):
            named = merge(named, {"policy": {key: name_object(part, key)}})
    for table in ("env", "eval"):
        wrappers = _entry(settings, table, "wrappers")
        if isinstance(wrappers := [wrappers] if callable(wrappers) else wrappers, list | tuple):
            entries = [
                _named_wrapper(entry, f"{table}_wrapper_{place}") for place, entry in enumerate(wrappers)
            ]
            named = merge(named, {table: {"wrappers": entries}})
    return merge(settings, named)


def name_env(env: Any) -> Any:
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is not None and isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        raise UsageError(
            "Rollcast makes many copies of the env, so give it what makes one: the class, "
            "or a function such as `lambda: MyEnv(size=5)`."
        )
    if callable(env):
        return name_object(env, "env")
    if gymnasium is not None and isinstance(env, str) and (spec := gymnasium.registry.get(env)):
        source, _, name = str(spec.entry_point).partition(":")
        found = {"entry_point": find_given(name)} if source == SCRIPT else {}
        give(registered(env), dataclasses.replace(spec, **found))  # the script may have registered it
    return env


def given_names(settings: Settings) -> list[str]:
    """The objects that the processes of a run with these settings must be handed."""
    wrappers = [entry for table in ("env", "eval") for entry in _entry(settings, table, "wrappers") or ()]
    references = [settings.get("algo"), settings["env"]["id"]]
    references += [_entry(settings, "policy", key) for key in NETWORK_CODE]
    references += [*(entry["name"] for entry in wrappers), *settings.get("callbacks", ())]
    own = [text.partition(":")[2] for text in map(str, references) if text.startswith(f"{SCRIPT}:")]
    return [*own, registered(settings["env"]["id"])]


def _entry(settings: Mapping[str, Any], table: str, key: str) -> Any:
    return settings[table].get(key) if isinstance(settings.get(table), Mapping) else None


def _named_wrapper(entry: Any, role: str) -> Any:
    if callable(entry):
        return name_object(entry, role)
    if isinstance(entry, Mapping) and callable(entry.get("name")):
        return {**entry, "name": name_object(entry["name"], role)}
    return entry
