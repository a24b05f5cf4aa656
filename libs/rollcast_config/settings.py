"""Reading, merging and checking the settings that a user gives in files and flags."""

import ast
import codecs
import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import yaml
from pydantic import BaseModel, ValidationError

from rollcast_proto.arguments import is_tagged, tagged
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import UsageError

MAX_FILE_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
_CHARACTERS_PER_VALUE = 16


def read_settings(path: Path) -> Settings:
    """Read and check a TOML or YAML file."""
    try:
        if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
            raise UsageError("a config's name must end in .toml, .yaml or .yml.")
        settings = _parse(_read_text(path), toml=path.suffix.lower() == ".toml")
        if not isinstance(settings, dict | None):
            raise UsageError("a config must be a table of keys and values.")
        return check_settings(settings or {})
    except OSError as error:
        raise UsageError(f"{path}: cannot read the config: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"{path}: it nests more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from None


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"a config may be at most {MAX_FILE_BYTES // 1024} KiB.")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is neither UTF-8 nor UTF-16. Save the file as UTF-8.") from None


def _parse(text: str, toml: bool) -> Any:
    try:
        return _parse_toml(text) if toml else _parse_yaml(text)
    except (tomllib.TOMLDecodeError, yaml.YAMLError) as error:
        cause = str(error).replace('"<unicode string>", ', "")
        if (place := text.find("\N{NO-BREAK SPACE}")) >= 0:  # it comes from web pages, and looks right
            line = text.count("\n", 0, place) + 1
            cause += f" Line {line} has a no-break space: type a plain one there."
        raise UsageError(cause) from None


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time over a long dotted key.
    key = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')"""
    if re.search(rf"(?m)(?:^|[\[{{,])[ \t]*+(?:{key}[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}", text):
        raise RecursionError
    return tomllib.loads(text)


class _YamlLoader(yaml.SafeLoader):
    """Reads `3e-4` as a number, as YAML 1.2 does, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise UsageError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}.")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def _parse_yaml(text: str) -> Any:
    # Aliases can stand for exponentially many values, so count those before building any.
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, _YamlLoader):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.ScalarEvent):  # long text counts as many values
            values += len(event.value) // _CHARACTERS_PER_VALUE
            sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        if len(open_nodes) > MAX_DEPTH:
            raise RecursionError
        if values > MAX_VALUES:
            raise UsageError(f"a config may hold at most {MAX_VALUES:,} values, aliases expanded.")
    return yaml.load(text, _YamlLoader)


def parse_assignment(text: str) -> Settings:
    """Read `--set KEY=VALUE`. The value is TOML, a Python literal, or else a bare word."""
    key, equals, raw = (piece.strip() for piece in text.partition("="))
    if not equals or not key:
        raise UsageError(f"--set takes KEY=VALUE, such as ppo.lr=3e-4, not {text!r}.")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = _literal(key, raw)
    for name in reversed(key.split(".")):
        value = {name: value}
    return dict(value)


class _Words(ast.NodeTransformer):
    """Reads TOML's and YAML's words inside a Python literal."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        words = {"null": None, "true": True, "false": False, "inf": float("inf")}
        return ast.Constant(words[node.id]) if node.id in words else node


def _literal(key: str, raw: str) -> Any:
    bracketed = raw.startswith(("[", "{", "("))
    try:
        value = ast.literal_eval(_Words().visit(ast.parse(raw, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if bracketed and not raw.startswith("("):
            raise UsageError(
                f'--set {key}: {raw[:80]} is neither TOML nor Python. Quote the words in it, as in ["a", '
                '"b"].'
            ) from None
        return raw
    return value if bracketed or isinstance(value, bool | float | None) else raw


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Lay each layer over those before it, table by table."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            both_tables = all(isinstance(side, Mapping) and not is_tagged(side) for side in (value, below))
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and not is_tagged(value):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def check_settings(settings: Mapping[str, Any]) -> Settings:
    """Check each key and value alone, and give them back in their proper types."""
    return validate(_plain(_without_blanks(settings), "", 0)).model_dump(exclude_unset=True)


def validate(settings: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = _key_of(problem["loc"], problem["type"] == "extra_forbidden")
            problems.setdefault(key, _explain(key, problem["type"], problem["msg"], problem["input"]))
        raise UsageError(" ".join(list(problems.values())[:5])) from None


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
    if key.startswith(("env.kwargs.", "env.wrappers.")):
        value = tagged(value) or value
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


def known_keys(model: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        if isinstance(field.default, BaseModel):
            yield from known_keys(type(field.default), f"{prefix}{name}.")


def _key_of(location: tuple[int | str, ...], unknown: bool) -> str:
    key = ".".join(map(str, location))
    return key if unknown else max((k for k in known_keys() if f"{key}.".startswith(f"{k}.")), key=len)


def _explain(key: str, kind: str, message: str, value: Any) -> str:
    if kind == "extra_forbidden":
        return f"{key} is not a config key. {_suggestion(key)}"
    if kind == "model_type":
        message = "it must be a table of keys"
    if isinstance(value, str) and value.startswith("lin_"):
        return (
            f"{key} is {value!r}, but it must be a number. Give {value[4:]}: "
            "ppo.anneal_lr lowers ppo.lr in a line."
        )
    message = message.removeprefix("Value error, ").replace("Input should", "it must")
    return f"{key} is {repr(value)[:80]}, but {message}."


_OTHER_NAMES = {
    "learning_rate": "lr", "n_steps": "horizon", "batch_size": "minibatch", "n_envs": "count",
    "num_envs": "count", "n_timesteps": "steps", "total_timesteps": "steps", "n_epochs": "epochs",
    "clip_range": "clip", "ent_coef": "entropy_coef", "vf_coef": "value_coef", "buffer_size": "buffer",
    "learning_starts": "warmup_steps", "net_arch": "hidden", "env_wrapper": "wrappers",
    "env_kwargs": "kwargs", "normalize": "normalize_obs",
}  # fmt: skip
"""What Stable-Baselines3 and its Zoo call our keys."""


def _suggestion(key: str) -> str:
    keys = list(known_keys())
    table, _, name = key.lower().replace("-", "_").rpartition(".")
    name = _OTHER_NAMES.get(name, name)
    key = f"{table}.{name}".lstrip(".")
    if key in keys and table and "." not in table:
        return f"Did you mean {key}, with `{name}` inside the table `{table}`?"
    close = [k for k in keys if k.rpartition(".")[2] == name] or difflib.get_close_matches(key, keys, 1, 0.7)
    return f"Did you mean {' or '.join(close)}?" if close else "`rollcast config ENV` prints them all."


def to_toml(config: Config) -> str:
    return tomli_w.dumps(config.model_dump(exclude_none=True))
