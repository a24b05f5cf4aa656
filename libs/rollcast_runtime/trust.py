"""A policy file or a run's folder names code, and runs only what this user has named or trusted.

Each piece of code is known by its name and by where it lies, so another's `env.py:Make` is not one's own.
It is remembered as a file in the user's own folder, which says what it is and may be deleted.
"""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollcast_proto.config import NETWORK_CODE
from rollcast_proto.errors import UsageError
from rollcast_runtime.source_files import is_installed
from rollcast_runtime.usercode import SCRIPT, also_look_in, find_file, search_folders

POLICY_KEYS = ("algo", *(f"policy.{key}" for key in NETWORK_CODE))
ENV_KEYS = ("env.id", "env.wrappers")
ALL_KEYS = (*POLICY_KEYS, *ENV_KEYS, "eval.wrappers", "callbacks")

_VARIABLE = "_ROLLCAST_TRUSTED"
_EVERYTHING = "*"
_OWN = re.compile(
    r"algo=rollcast(\.algorithms\.\w+\.algorithm)?:\w+|callbacks=rollcast\.sweeps\.search:prune"
)
"""Rollcast's own, each under the key that it is made for. Under another it could be called with anything."""

_trusting: list[bool] = []  # for each call or command in progress
_unwritten: set[str] = set()  # where the user's folder is read-only, as in a container


@contextlib.contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """With `trust`, whatever code a file names meanwhile is allowed, and remembered."""
    _trusting.append(trust)
    try:
        yield
    finally:
        _trusting.remove(trust)


def variables_for_children() -> dict[str, str]:
    """So that the processes of a run trust what this one does."""
    return {_VARIABLE: " ".join([*_handed_down(), *_unwritten, *[_EVERYTHING] * any(_trusting)])}


def remember(settings: Mapping[str, Any]) -> None:
    """The user has named the code in these settings."""
    for _, reference in _named_code(settings, ALL_KEYS):
        _write(_describe(reference, search_folders()))


def require_trust(
    settings: Mapping[str, Any], source: Path, origin: Path | None, keys: Sequence[str] = ALL_KEYS
) -> None:
    """Call this before loading the code that `source` names under `keys`.

    `origin` is where its relative names resolve. That is searched only once code there is trusted.
    """
    folders = [*search_folders(), *([origin] if origin else [])]
    named = [
        (key, reference)
        for key, reference in _named_code(settings, ALL_KEYS)
        if _locate(reference, folders) or not reference.rpartition(":")[0].endswith(".py")  # or it cannot run
    ]
    described = [(key, _describe(reference, folders)) for key, reference in named]
    unknown = [(key, text) for key, text in described if not _is_trusted(text)]
    if any(_trusting) or _EVERYTHING in _handed_down():
        for _, text in unknown:
            _write(text)
    elif any(key in keys for key, _ in unknown):
        lines = "".join(f"\n  {key} = {text}" for key, text in unknown)
        raise UsageError(
            f"{source} names code that you have not named yourself, and that would run:{lines}\n"
            "If you trust its source, add --trust, or trust=True in Python. That is remembered."
        )
    needed = [reference for key, reference in named if key in keys]
    if origin and any(
        _locate(reference, folders) != _locate(reference, folders[:-1]) for reference in needed
    ):
        also_look_in(origin)


def _named_code(settings: Mapping[str, Any], keys: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A name with no colon is one of Rollcast's algorithms, or an id in Gymnasium's registry."""
    for key in keys:
        table, _, name = key.rpartition(".")
        holder = settings.get(table) if table else settings
        value = holder.get(name) if isinstance(holder, Mapping) else None
        for entry in value if isinstance(value, list | tuple) else [value]:
            reference = str(entry.get("name") if isinstance(entry, Mapping) else entry)
            if ":" in reference and not _OWN.fullmatch(f"{key}={reference}"):
                yield key, reference


def _describe(reference: str, folders: Sequence[Path]) -> str:
    source, _, name = reference.rpartition(":")
    place = _locate(reference, folders)
    if place and source.endswith(".py"):
        return f"{place}:{name}"
    return f"{reference}, from {place}" if place else reference


def _locate(reference: str, folders: Sequence[Path]) -> str | None:
    """Its file or its package's, with nothing imported. None for what is installed, or is nowhere."""
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return str(path) if (path := find_file(source, folders)) else None
    package = source.partition(".")[0]
    if package == SCRIPT or not package.isidentifier():
        return None
    spec = importlib.machinery.PathFinder.find_spec(package, [*map(str, folders), *sys.path])
    with contextlib.suppress(ValueError):
        spec = spec or importlib.util.find_spec(package)
    place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    in_folders = place and any(Path(place).parent in (folder, folder / package) for folder in folders)
    if not place or place in ("built-in", "frozen") or (is_installed(place) and not in_folders):
        return None
    return str(Path(place).resolve())


def _is_trusted(described: str) -> bool:
    name = _file_name(described)
    return name in _unwritten or name in _handed_down() or os.access(_folder() / name, os.F_OK)


def _write(described: str) -> None:
    if not _is_trusted(described):
        try:
            _folder().mkdir(0o700, parents=True, exist_ok=True)
            (_folder() / _file_name(described)).write_bytes(os.fsencode(described) + b"\n")
        except OSError:
            _unwritten.add(_file_name(described))


def _file_name(described: str) -> str:
    return hashlib.sha256(os.fsencode(described)).hexdigest()[:32]


def _folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111  (it never raises)
    return Path(state, "rollcast", "trusted")


def _handed_down() -> list[str]:
    return os.environ.get(_VARIABLE, "").split()
