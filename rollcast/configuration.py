"""`rollcast config`: the config that a run would get, and the origin of each value."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from rollcast.flags import parse_device, with_groups
from rollcast.placement import device_for
from rollcast.run_settings import RunKeys, gather_layers, resolve_new_run
from rollcast_config.layers import FILE, FLAG, Layer, Layers, merged
from rollcast_config.reading import read_saved_settings
from rollcast_config.resolve import resume_layers
from rollcast_config.settings import entry, known_keys, split, to_toml, unflatten, validate, value_of
from rollcast_env_server.factory.exclusive import keeping_exclusive_envs
from rollcast_policy.devices import choose_device
from rollcast_proto.config import FACTS, Config
from rollcast_proto.config_types import Table
from rollcast_proto.secrets import without_secrets
from rollcast_runtime.event_loops import outside_event_loop
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.trust import require_trust, trusting


@dataclass(frozen=True)
class ResolvedConfig:
    """The result of `rollcast.config`."""

    config: Config
    """Every setting."""
    origins: dict[str, str] = field(repr=False)
    """Where each value came from, by dotted key: for example `default`, `flag`, or a preset."""
    text: str = field(repr=False)
    """The TOML that `rollcast config` prints, without secrets. `str()` returns it too."""

    def __str__(self) -> str:
        return self.text


@with_groups
def config(
    keys: RunKeys,
    *,
    out: str | Path | None = None,
    device: str = "auto",
    why: bool = False,
    trust: bool = False,
) -> ResolvedConfig:
    """Resolve the settings that `train` would use with the same arguments, without training.

    Args:
        config: Settings, as a nested dictionary or a TOML or YAML file.
        out: A run's folder. If it has a checkpoint, the result is what resuming would use.
        device: The device to resolve the defaults for, as for `train`.
        why: Add each value's origin to the text.
        trust: Allow code that a saved run names, but that you have never named yourself.
    """
    with trusting(trust), outside_event_loop():
        return describe_config(
            gather_layers(**vars(keys)), None if out is None else Path(out), parse_device(device), why
        )


def describe_config(given: list[Layer], out: Path | None, device: str, why: bool) -> ResolvedConfig:
    if out and (checkpoints := RunFolder(out).checkpoints()) and (out / "config.toml").exists():
        saved = read_saved_settings(out)
        require_trust(saved, out, RunFolder(out).origin(), ["algo"])
        layers = resume_layers(validate(saved), given, int(checkpoints[-1].name.removeprefix("step-")))
        unknown = []
    else:
        with keeping_exclusive_envs():
            cuda = choose_device(device_for(device, merged(given), None)).type == "cuda"
            layers, _ = resolve_new_run(given, cuda)
        # These are left out, since only stepping the env reveals all its random generators and item counts.
        unknown = [
            key for key in ("env.generators", *FACTS) if layers.origin(key.split(".")) not in (FILE, FLAG)
        ]
    dump = without_secrets(layers.config.model_dump(exclude_none=True))
    shown, _ = split(dump, unflatten(dict.fromkeys(unknown)))
    origins, lines = {}, []
    for path in _paths(layers):
        if (value := entry(shown, path)) is not None:
            origins[key := ".".join(map(_toml_key, path))] = layers.origin(path)
            lines.append(f"{key} = {_toml_value(value)}  # {origins[key]}")
    return ResolvedConfig(layers.config, origins, "\n".join(lines) if why else to_toml(shown).rstrip())


def _paths(layers: Layers) -> Iterator[list[str]]:
    """The path of each setting, or of each entry in one such as `env.kwargs`, whose origins may differ."""
    for key in known_keys(type(layers.config)):
        if isinstance(value := value_of(layers.config, key), dict) and value:
            yield from ([*key.split("."), str(name)] for name in value)
        elif not isinstance(value, Table):
            yield key.split(".")


def _toml_key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n")


def _toml_value(value: Any) -> str:
    """The value as one line of TOML. `tomli_w` would spread tables and lists over several."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml_key(key)} = {_toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml_value, value))}]"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").removesuffix("\n")
