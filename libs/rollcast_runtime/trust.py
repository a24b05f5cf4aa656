"""The trust check: code that a policy file or a run names runs only if this user has named or trusted it.

Code is identified by its name and its path, so someone else's `env.py:Make` differs from one's own. Each
trusted entry is a readable file in the user's state folder, and deleting the file revokes the trust.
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
"""Built-in code, which is trusted only under its own key. Another key could call it with any arguments."""

_trusting: list[bool] = []  # for each call or command in progress
_unwritten: set[str] = set()  # where the user's folder is read-only, as in a container


@contextlib.contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """With `trust`, allow and remember any code that a file names inside this context."""
    _trusting.append(trust)
    try:
        yield
    finally:
        _trusting.remove(trust)


def variables_for_children() -> dict[str, str]:
    """The environment variables that make child processes trust what this process does."""
    return {_VARIABLE: " ".join([*_inherited(), *_unwritten, *[_EVERYTHING] * any(_trusting)])}


def remember(settings: Mapping[str, Any]) -> None:
    """Trust the code in these settings, because the user has named it."""
    for _, reference in _named_code(settings, ALL_KEYS):
        _write(_describe(reference, search_folders()))


def require_trust(
    settings: Mapping[str, Any], source: Path, origin: Path | None, keys: Sequence[str] = ALL_KEYS
) -> None:
    """Raise unless the code that `source` names under `keys` is trusted. Call this before loading it.

    `origin` is the folder where relative names resolve. It joins the search path only once its code is
    trusted.
    """
    folders = [*search_folders(), *([origin] if origin else [])]
    named = [
        (key, reference)
        for key, reference in _named_code(settings, ALL_KEYS)
        if _locate(reference, folders) or not reference.rpartition(":")[0].endswith(".py")  # or it cannot run
    ]
    described = [(key, _describe(reference, folders)) for key, reference in named]
    unknown = [(key, text) for key, text in described if not _is_trusted(text)]
    if any(_trusting) or _EVERYTHING in _inherited():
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
    """Each key with its code reference. A name with no colon is a built-in algorithm or a Gymnasium id."""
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
    """The path of a reference's file or package, without importing it. None if it is installed or missing."""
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
    return name in _unwritten or name in _inherited() or os.access(_folder() / name, os.F_OK)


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


def _inherited() -> list[str]:
    return os.environ.get(_VARIABLE, "").split()
