"""Finding what a user names as `module:thing` or `path/to/file.py:thing`."""

import difflib
import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from rollcast_proto.errors import RollcastError, UsageError

_folders: list[Path] = []


def also_look_in(folder: Path) -> None:
    """Let relative names resolve from `folder` too, such as the one that a run was started in."""
    if folder not in _folders:
        _folders.append(folder)


def load_module(name: str) -> ModuleType:
    folders = [Path.cwd(), *_folders]
    try:
        if name.endswith(".py"):
            return _load_file(name, folders)
        sys.path.extend(str(folder) for folder in folders if str(folder) not in sys.path)
        return importlib.import_module(name)
    except RollcastError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"there is no module {name!r}. Check its spelling, install it, or run from its folder."
            ) from None
        raise RollcastError(f"importing {name} failed:\n{traceback.format_exc()}") from None


def _load_file(name: str, folders: list[Path]) -> ModuleType:
    path = next((path.resolve() for folder in folders if (path := folder / name).is_file()), None)
    if path is None:
        raise UsageError(f"there is no file {name} in {Path.cwd()}. Check the path.")
    known = sys.modules.get(path.stem)
    if known is not None and getattr(known, "__file__", None) == str(path):
        return known
    key = f"_rollcast_user_{hashlib.sha256(bytes(path)).hexdigest()[:8]}_{path.stem}"
    if key not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its neighbours
        spec = importlib.util.spec_from_file_location(key, path)
        assert spec is not None and spec.loader is not None
        sys.modules[key] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[key]
            raise
    return sys.modules[key]


def load_object(reference: str, key: str) -> Any:
    """`key` is the setting that holds the reference, for the error message."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UsageError(f"{key} is {reference!r}, but it must be `module:name` or `path/to/file.py:name`.")
    module = load_module(source)
    if not callable(found := getattr(module, name, None)):
        raise UsageError(f"{key}: {source} has no function or class {name!r}.{close_name(name, dir(module))}")
    return found


def close_name(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, 1)
    return f" Did you mean {close[0]}?" if close else ""
