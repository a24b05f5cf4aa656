"""The settings of a run, from its flags, its config file and the user's objects. Flags override the file."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from rollcast.flags import Algo, ConfigFile, EnvName, Flag, Steps
from rollcast_config.algorithms import algorithm_class, is_offline
from rollcast_config.built_in import BUILT_IN
from rollcast_config.layers import DEFAULT, FILE, FLAG, Layer, Layers, merged
from rollcast_config.migrations import migrate_file
from rollcast_config.reading import parse_assignments, read_settings
from rollcast_config.resolve import resolve_layers
from rollcast_config.settings import check_settings, entry, merge, split, validate
from rollcast_proto.config import NETWORK_CODE, Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import Report
from rollcast_proto.secrets import HIDDEN, find_secrets
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.trust import remember
from rollcast_runtime.usercode import SCRIPT, find_given, give, name_object, registered


@dataclass(frozen=True)
class RunKeys:
    """The options that make a run's settings."""

    env: EnvName = None
    _: KW_ONLY
    steps: Steps = None
    seed: Annotated[int | str | None, Flag("The run's seed. Default: 0.", "S")] = None
    algo: Algo = None
    config: ConfigFile = None
    init_from: Annotated[
        str | Path | None, Flag("Start from this run's last weights, or a policy file.", "RUN")
    ] = None
    data: Annotated[
        str | Path | None,
        Flag("A dataset (table, .npz, HDF5 or Minari) for bc and iql, or as demonstrations.", "DATA"),
    ] = None
    teacher: Annotated[
        str | Path | None, Flag("The run or the policy file that --algo distil learns from.", "RUN")
    ] = None
    stop_at: Annotated[float | None, Flag("Stop once the mean return reaches this.", "RETURN")] = None
    track: Annotated[
        str | Sequence[str] | None,
        Flag("Log metrics to an experiment tracker.", "mlflow|wandb", repeatable=True),
    ] = None

    def settings(self, **flags: Any) -> Settings:
        return gather_settings(**vars(self), **flags)


def gather_settings(*arguments: Any, **flags: Any) -> Settings:
    """`gather_layers`, merged."""
    return merged(gather_layers(*arguments, **flags))


def gather_layers(
    env: Any,
    config: Mapping[str, Any] | str | Path | None,
    assignments: Iterable[str] | None = None,
    teacher: str | os.PathLike[str] | None = None,
    **flags: Any,
) -> list[Layer]:
    """The checked settings of the file and of the flags. `flags` are top-level keys, and None means unset."""
    given = with_names(
        merge(
            parse_assignments(assignments or ()),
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
        raise UsageError(f"--teacher is for --algo distil, and {algo} would not use it. Add --algo distil.")
    if "data" in settings and Path(settings["data"]).exists():  # so the run can resume from any folder
        settings["data"] = str(Path(settings["data"]).absolute())
    if not (is_offline(algo) or entry(settings, ["env", "id"])):
        raise UsageError(
            "no env is named. Give one, such as CartPole-v1, or a --config file that has env.id."
            + " Without one, --data needs --algo bc or iql." * ("data" in settings)
        )
    for key, text in find_secrets(settings):
        if text == HIDDEN:
            raise UsageError(
                f"{key} has {HIDDEN} in place of its secret. Supply it, as in --set {key}=VALUE."
            )
    remember(settings)
    return [
        Layer(DEFAULT, {"env": {"id": ""}}),
        Layer(FILE, settings),
        Layer(FLAG, split(settings, given)[1]),
    ]


def first_look(settings: Settings) -> tuple[Settings, Report]:
    """A new run's settings, and its env's report. The env is not stepped, so generators may be missed."""
    from rollcast_policy.inheritance import new_run_layers

    settings = merged(new_run_layers([Layer(FILE, settings)]))
    return settings, describe_run(validate(settings))


def describe_run(config: Config) -> Report:
    """Inspect the run's env without stepping it. With no env, report the dataset's spaces."""
    from rollcast_env_server.inspection.report import inspect_env
    from rollcast_learner.datasets.loading import spec_of
    from rollcast_policy.saved import read_source

    if config.env.id:
        return inspect_env(config.env, config.atari, probe=False, may_step=False)
    if not config.data:
        raise UsageError(f"{config.algo} trains on a dataset. Give one with --data.")
    earlier = read_source(config.init_from).spec.views[0] if config.init_from else None
    return Report(spec=spec_of(config.data, config.columns, earlier, config.env), versions={})


def resolve_for_env(settings: Settings, cuda: bool) -> tuple[Config, EnvSpec]:
    """The config and the spaces that a new run would have with these settings."""
    layers, report = resolve_new_run([Layer(FILE, settings)], cuda)
    return layers.config, report.spec


def resolve_new_run(given: Sequence[Layer], cuda: bool) -> tuple[Layers, Report]:
    from rollcast_policy.inheritance import new_run_layers

    given = new_run_layers(given)
    report = describe_run(validate(merged(given)))
    return resolve_layers(given, report.spec, cuda, report), report


def new_folder(settings: Settings) -> Path:
    """The folder of a run without `--out`. It is created at once, so that no other command chooses it."""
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


def with_names(settings: Mapping[str, Any]) -> Settings:
    """`settings` with a name for each object in `algo`, `env.id`, the network's parts and the wrappers."""
    named: Settings = {}
    if isinstance(algorithm := settings.get("algo"), type):
        built_in = [name for name in BUILT_IN if algorithm_class(name) is algorithm]
        named["algo"] = built_in[0] if built_in else name_object(algorithm, "algo")
    if (env := entry(settings, ["env", "id"])) is not None:
        named["env"] = {"id": name_env(env)}
    for key in NETWORK_CODE:
        if callable(part := entry(settings, ["policy", key])):
            named = merge(named, {"policy": {key: name_object(part, key)}})
    for table in ("env", "eval"):
        wrappers = entry(settings, [table, "wrappers"])
        if isinstance(wrappers := [wrappers] if callable(wrappers) else wrappers, list | tuple):
            entries = [_named_wrapper(own, f"{table}_wrapper_{place}") for place, own in enumerate(wrappers)]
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
        give(registered(env), replace(spec, **found))  # the script may have registered it
    return env


def given_names(settings: Settings) -> list[str]:
    """The names of the script's objects that must be sent to the run's processes."""
    wrappers = [own for table in ("env", "eval") for own in entry(settings, [table, "wrappers"]) or ()]
    references = [settings.get("algo"), settings["env"]["id"]]
    references += [entry(settings, ["policy", key]) for key in NETWORK_CODE]
    references += [*(wrapper["name"] for wrapper in wrappers), *settings.get("callbacks", ())]
    own = [text.partition(":")[2] for text in map(str, references) if text.startswith(f"{SCRIPT}:")]
    return [*own, registered(settings["env"]["id"])]


def _named_wrapper(wrapper: Any, role: str) -> Any:
    if callable(wrapper):
        return name_object(wrapper, role)
    if isinstance(wrapper, Mapping) and callable(wrapper.get("name")):
        return {**wrapper, "name": name_object(wrapper["name"], role)}
    return wrapper
