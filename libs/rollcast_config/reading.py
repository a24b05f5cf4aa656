"""Reads settings from TOML and YAML files, and from `KEY=VALUE` on the command line."""

import ast
import contextlib
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from rollcast_config.migrations import migrate_file
from rollcast_config.settings import MAX_DEPTH, check_settings, merge, nested, refuse_facts
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import DIGESTS

MAX_FILE_BYTES = 128 * 1024
MAX_VALUES = 50_000
_CHARACTERS_PER_VALUE = 16


def read_settings(path: Path, algo: str | None = None) -> Settings:
    """Read and check a file. An `algo` from a flag replaces the file's, and so decides its tables."""
    try:
        if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
            raise UsageError("a config's name must end in .toml, .yaml or .yml.")
        settings = _parse(_read_text(path), toml=path.suffix.lower() == ".toml")
        if not isinstance(settings, dict | None):
            raise UsageError("a config must be a table of keys and values.")
        if blank := [key for key in ("algo", "data", "init_from") if (settings or {}).get(key, "") is None]:
            raise UsageError(f"`{blank[0]}` is empty. Give it a value, or remove that line.")
        settings = check_settings(migrate_file(settings or {}) | ({"algo": algo} if algo else {}))
        return _with_logs_found(settings, path.absolute())
    except OSError as error:
        raise UsageError(f"{path}: cannot read the config: {error.strerror}.") from None
    except RecursionError:
        raise UsageError(f"{path}: it nests more than {MAX_DEPTH} levels deep.") from None
    except ValueError as error:
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from None


def read_saved_settings(folder: Path) -> Settings:
    """Read a run's config.toml without checking it, so that the algorithm's code is not needed."""
    return migrate_file(_parse(_read_text(folder / "config.toml"), toml=True))


def find_saved_settings(folder: Path) -> Settings:
    """Like `read_saved_settings`, but return nothing if the file is missing, damaged or unreadable."""
    with contextlib.suppress(OSError, ValueError):
        return read_saved_settings(folder)
    return {}


def _with_logs_found(settings: Settings, path: Path) -> Settings:
    """Find the run's digests and log of changes. The stored path is wrong once the folder has moved."""
    is_runs = path.name == "config.toml"
    if is_runs and path.with_name(DIGESTS).is_file():
        settings = settings | {"repeats": str(path.with_name(DIGESTS))}
    if "changes" not in settings:
        return settings
    named = path.parent / settings["changes"]
    beside = path.with_name(named.name)
    return settings | {"changes": str(beside if is_runs and beside.is_file() else named)}


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"a config may be at most {MAX_FILE_BYTES // 1024} KiB.")
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is neither UTF-8 nor UTF-16. Save the file as UTF-8.") from None


def _parse(text: str, toml: bool) -> Any:
    try:
        return _parse_toml(text) if toml else _parse_yaml(text)
    except (tomllib.TOMLDecodeError, yaml.YAMLError) as error:
        cause = str(error).replace('"<unicode string>", ', "")
        if (place := text.find("\N{NO-BREAK SPACE}")) >= 0:  # invisible, and pasted from web pages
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
    """Read `--set KEY=VALUE`."""
    return refuse_facts(nested(*split_assignment(text, "--set")))


def parse_assignments(texts: Iterable[str]) -> Settings:
    return merge(*map(parse_assignment, texts))


def split_assignment(text: str, flag: str) -> tuple[str, Any]:
    """Split `KEY=VALUE`. The value is read as TOML, as a Python literal, or else as a bare word."""
    key, equals, raw = (piece.strip() for piece in text.partition("="))
    if not equals or not key:
        raise UsageError(f"{flag} takes KEY=VALUE, such as ppo.lr=3e-4, not {text!r}.")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = _literal(f"{flag} {key}", raw)
    return key, value


class _Words(ast.NodeTransformer):
    """Reads TOML's and YAML's constants, such as `true`, inside a Python literal."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        words = {"null": None, "true": True, "false": False, "inf": float("inf")}
        return ast.Constant(words[node.id]) if node.id in words else node


def _literal(label: str, raw: str) -> Any:
    bracketed = raw.startswith(("[", "{", "("))
    try:
        value = ast.literal_eval(_Words().visit(ast.parse(raw, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if bracketed and not raw.startswith("("):
            raise UsageError(
                f'{label}: {raw[:80]} is neither TOML nor Python. Quote the words in it, as in ["a", "b"].'
            ) from None
        return raw
    return value if bracketed or isinstance(value, bool | float | None) else raw
