"""Merging and checking the settings that a user gives."""

import difflib
import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from pydantic import BaseModel, ValidationError

from rollcast_config.algorithms import Linear, config_model
from rollcast_proto.arguments import is_tagged, tagged
from rollcast_proto.config import FACTS, Config, Settings, is_under
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import learn_secrets, scrubbed
from rollcast_runtime.runfolder import FORMAT

MAX_DEPTH = 32
FACTS_TABLE = "resolved"
"""The table of a config.toml that holds the keys which Rollcast sets (`FACTS`)."""
_OTHER_NAMES = {
    "learning_rate": "lr", "n_steps": "horizon", "batch_size": "minibatch", "n_envs": "count",
    "num_envs": "count", "n_timesteps": "steps", "total_timesteps": "steps", "n_epochs": "epochs",
    "clip_range": "clip", "ent_coef": "entropy_coef", "vf_coef": "value_coef", "buffer_size": "buffer",
    "learning_starts": "warmup_steps", "net_arch": "hidden", "env_wrapper": "wrappers",
    "env_kwargs": "kwargs", "normalize": "normalize_obs",
}  # fmt: skip
"""What Stable-Baselines3 and its Zoo call our keys."""


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_tagged(value)


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Merge nested settings recursively. A later layer overrides an earlier one."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = _is_table(value) and _is_table(merged.get(key))
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if _is_table(value):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def check_settings(settings: Mapping[str, Any]) -> Settings:
    """Check each key and value separately, and return them converted to their proper types."""
    return _typed(_plain(_without_blanks(settings), "", 0)).model_dump(exclude_unset=True)


def validate(settings: Mapping[str, Any]) -> Config:
    """Build a config, with the tables of the built-in algorithms and of the one that `settings` names."""
    config = _typed(settings)
    # An env server is not sent the policy's table.
    following = {"gives_state": config.policy.central_critic, "points_at": config.policy.points_at}
    return config.model_copy(update={"env": config.env.model_copy(update=following)})


def _typed(settings: Mapping[str, Any]) -> Config:
    learn_secrets(settings)
    model = config_model(settings.get("algo", "ppo"))
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        keys = list(known_keys(model))
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                problems[key] = f"{key} is not a config key. {_suggestion(key, keys)}"
            else:
                key = max((known for known in [*keys, *FACTS] if is_under(key, known)), key=len)
                problems.setdefault(key, _explain(key, problem["type"], problem["msg"], problem["input"]))
        raise UsageError(" ".join(list(problems.values())[:5])) from None


def value_of(config: Config, key: str) -> Any:
    """The setting with this dotted name."""
    return operator.attrgetter(key)(config)


def entry(settings: Any, path: Sequence[str], default: Any = None) -> Any:
    """The value at `path` in nested settings, which need not have been checked."""
    for name in path:
        if not isinstance(settings, Mapping) or name not in settings:
            return default
        settings = settings[name]
    return settings


def split(settings: Mapping[str, Any], pattern: Mapping[str, Any]) -> tuple[Settings, Settings]:
    """Split `settings` in two: the keys that `pattern` lacks, and the keys that it has."""
    outside, inside = dict(settings), {}
    for name in [name for name in settings if name in pattern]:
        if _is_table(settings[name]) and _is_table(pattern[name]):
            outside[name], inside[name] = split(settings[name], pattern[name])
        else:
            inside[name] = outside.pop(name)
    return outside, inside


def split_facts(settings: Mapping[str, Any]) -> tuple[Settings, Settings]:
    """Split `settings` into the user's keys and those that Rollcast sets."""
    own, facts = split(settings, unflatten(FACTS))
    return own, {name: value for name, value in facts.items() if value != {}}


def refuse_facts(settings: Settings) -> Settings:
    """Return a user's settings, or raise if they include a key that only Rollcast sets."""
    for key, advice in FACTS.items():
        if entry(settings, key.split(".")) is not None:
            raise UsageError(f"{key} is not a setting, since Rollcast resolves it. Remove it. {advice}")
    return settings


def unflatten(values: Mapping[str, Any]) -> Settings:
    return merge(*map(nested, values, values.values()))


def nested(key: str, value: Any) -> Settings:
    """The settings in which the dotted `key` has this value."""
    for name in reversed(key.split(".")):
        value = {name: value}
    return dict(value)


def _without_blanks(settings: Mapping[str, Any]) -> Settings:
    """An empty YAML value for a key or a table leaves it unset."""
    return {
        key: {k: v for k, v in value.items() if v is not None} if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if value is not None
    }


def _plain(value: Any, key: str, depth: int) -> Any:
    """Reduce a value to what config.toml and the wire can both hold."""
    if depth > MAX_DEPTH:
        raise UsageError(f"{key[:60]} nests more than {MAX_DEPTH} levels deep.")
    if key.startswith(("env.kwargs.", "env.wrappers.", "env.attributes.", "eval.kwargs.", "eval.wrappers.")):
        value = tagged(value) or value
    if isinstance(value, Linear):
        return value.as_table()
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(k): _plain(v, f"{key}.{k}".lstrip("."), depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, key, depth + 1) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    raise UsageError(
        f"{key} is {value!r}, which config.toml cannot hold. Use text, numbers, booleans, None, dates, "
        "arrays, or containers of those."
    )


def storable(key: str, value: Any) -> Any:
    """The value of a dotted `key`, in the form that files and the wire hold."""
    learn_secrets({key: value})
    return _plain(value, key, 0)


def known_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """The dotted keys that a user may set, and the names of their tables."""
    for name, field in model.model_fields.items():
        if prefix + name not in FACTS:
            yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from known_keys(type(field.default), f"{prefix}{name}.")


def _explain(key: str, kind: str, message: str, value: Any) -> str:
    if kind == "model_type":
        message = "it must be a table of keys"
    if isinstance(value, str) and value.startswith("lin_"):
        return (
            f"{key} is {value!r}, but it must be a number. For a schedule, write "
            f"{{ start = {value[4:]}, end = 0 }}; ppo.anneal_lr already does that for ppo.lr."
        )
    message = message.removeprefix("Value error, ").replace("Input should", "it must")
    return f"{key} is {scrubbed(repr(value))[:80]}, but {message}."


def _suggestion(key: str, keys: list[str]) -> str:
    table, _, name = key.lower().replace("-", "_").rpartition(".")
    name = _OTHER_NAMES.get(name, name)
    key = f"{table}.{name}".lstrip(".")
    if key in keys and table and "." not in table:
        return f"Did you mean {key}, with `{name}` inside the table `{table}`?"
    close = [k for k in keys if k.rpartition(".")[2] == name] or difflib.get_close_matches(key, keys, 1, 0.7)
    return f"Did you mean {' or '.join(close)}?" if close else "`rollcast config ENV` prints them all."


def to_toml(config: Config | Settings) -> str:
    """Format a config, or its dump with no None in it, as a file that `--config` can read."""
    own, facts = split_facts(config.model_dump(exclude_none=True) if isinstance(config, Config) else config)
    return tomli_w.dumps({"format": FORMAT} | own | ({FACTS_TABLE: facts} if facts else {}))
