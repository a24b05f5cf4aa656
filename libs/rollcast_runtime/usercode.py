"""Loading the user's code from `module:name` or `path/to/file.py:name`, as plain Python would.

A class or a function that is passed as an object gets such a reference if it is importable. Otherwise it is
named `__main__:Name`, and is pickled through a pipe to the run's processes on this machine. No pickle crosses
a network or enters a run folder.
"""

import ast
import contextlib
import difflib
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rollcast_proto.errors import RollcastError, UsageError, advice_in_image
from rollcast_runtime.source_files import ROLLCAST, source_files
from rollcast_runtime.variables import Reach

_folders: list[Path] = []
_importing: list[str] = []


SCRIPT = "__main__"

_given: dict[str, Any] = {}
_received: dict[str, bytes] = {}  # from this process's parent


def name_object(value: Any, role: str) -> str:
    """The reference by which `load_object` finds `value`, here and in the processes that `train` starts.

    `role` stands for its name if it has none, as a lambda.
    """
    name = getattr(value, "__name__", "")
    module = sys.modules.get(getattr(value, "__module__", None) or SCRIPT)
    file = getattr(module, "__file__", None)
    if module is None or module.__name__ == SCRIPT or getattr(module, name, None) is not value:
        return give(name if name.isidentifier() else role, value)
    if file is None or Path(file).is_relative_to(sysconfig.get_path("purelib")) or "." in module.__name__:
        return f"{module.__name__}:{name}"
    path = Path(file).resolve()
    return f"{(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()}:{name}"


def give(name: str, value: Any) -> str:
    _given[name] = value
    return f"{SCRIPT}:{name}"


def registered(env_id: str) -> str:
    """The name under which an id's entry in Gymnasium's registry is given."""
    return f"the id {env_id}"


def find_given(name: str) -> Any:
    """The object that was given under this name, or else the script's own, or else None."""
    if name not in _given and name in _received:
        _given[name] = cloudpickle.loads(_received[name])
    return _given.get(name, getattr(sys.modules[SCRIPT], name, None))


def all_given() -> list[str]:
    return [*(_given | _received)]


def pickle_given(names: Iterable[str]) -> dict[str, bytes]:
    """Pickle objects for a child's `receive_given`, one by one, so that it loads only those that it uses."""
    pickled = {}
    for name in names:
        try:
            if name in _received:
                pickled[name] = _received[name]
            elif (value := find_given(name)) is not None:
                pickled[name] = cloudpickle.dumps(value)
        except Exception as error:
            raise UsageError(
                f"{name} cannot be sent to Rollcast's processes: {error}. Create files, locks and "
                "connections inside it, or move it to a file and name it as file.py:Name."
            ) from None
    return pickled


def receive_given(pickled: dict[str, bytes]) -> None:
    _received.update(pickled)


def also_look_in(folder: Path) -> None:
    """Let relative names resolve from `folder` too, such as the one that a run was started in."""
    if folder not in _folders:
        _folders.append(folder)


def search_folders() -> list[Path]:
    """Where relative names resolve, in order."""
    return [Path.cwd(), *_folders]


def being_imported() -> str | None:
    """The user's module whose top level is running now, because Rollcast is loading it."""
    return _importing[-1] if _importing else None


def load_module(name: str) -> ModuleType:
    also_look_in(Path.cwd())  # the user's code may change it
    folders = search_folders()
    _importing.append(name)
    try:
        if name.endswith(".py"):
            module = _load_file(name, folders)
        else:
            for folder in reversed(folders):
                _search_first(folder)
            module = importlib.import_module(name)
    except RollcastError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"there is no module {name!r}. Check its spelling, install it, or run from its folder."
                + advice_in_image()
            ) from None
        fix = advice_in_image().lstrip() if isinstance(error, ModuleNotFoundError) else ""
        raise RollcastError(f"importing {name} failed:\n{traceback.format_exc()}{fix}") from None
    finally:
        _importing.pop()
    source_files.claim(module)
    return module


def find_file(name: str, folders: Iterable[Path]) -> Path | None:
    """Find a file in the first folder that has it. Backslashes count as separators on every system."""
    paths = (folder / name.replace("\\", "/") for folder in folders)
    return next((path.resolve() for path in paths if path.is_file()), None)


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _load_file(name: str, folders: list[Path]) -> ModuleType:
    """Import a file under the name that `import` would use, so that pickle and spawned processes find it."""
    if (path := find_file(name, folders)) is None:
        raise UsageError(f"there is no file {name} in {Path.cwd()}. Check the path.")
    alias = f"_rollcast_user_{hashlib.sha256(bytes(path)).hexdigest()[:8]}.{path.stem}"
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    for known in (_dotted(path, root), path.stem, alias):
        if _is_from(sys.modules.get(known), path):
            return sys.modules[known]

    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    if levels := max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0):
        root = min(
            root, path.parents[min(levels, len(path.parents) - 1)], key=lambda folder: len(folder.parts)
        )
        _search_first(root)
        module = importlib.import_module(_dotted(path, root))
        if not _is_from(module, path):
            raise UsageError(
                f"{name} is hidden by {module.__file__}, which has the same name. Rename its package."
            )
        return module

    importlib.invalidate_caches()
    taken = _names_another(path)
    for folder in (root, path.parent):
        if not taken:
            _search_first(folder)
        elif str(folder) not in sys.path:  # last, so that the file can import the library whose name it has
            sys.path.append(str(folder))
    spec = importlib.util.spec_from_file_location(alias if taken else path.stem, path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def _names_another(path: Path) -> bool:
    if not path.stem.isidentifier() or path.stem in sys.modules:
        return True
    found = importlib.util.find_spec(path.stem)
    return found is not None and found.origin is not None and Path(found.origin).resolve() != path


def _dotted(path: Path, root: Path) -> str:
    return ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _is_from(module: ModuleType | None, path: Path) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and Path(file).resolve() == path


def load_object(reference: str, key: str) -> Any:
    """Load a class or a function. `key` is the setting that holds the reference, for error messages."""
    source, _, name = reference.rpartition(":")
    if not source or not name or name.endswith(".py"):  # the colon may be that of a drive
        raise UsageError(f"{key} is {reference!r}, but it must be `module:name` or `path/to/file.py:name`.")
    if source == SCRIPT:
        if (found := find_given(name)) is None:
            raise UsageError(
                f"{key} is {name}, which a script or a notebook gave to rollcast.train, so no file holds it. "
                "Pass it again from Python, or put it in a file and name it as file.py:Name."
            )
        note_scripted(name, found)
        return found
    module = load_module(source)
    if not callable(found := getattr(module, name, None)):
        raise UsageError(f"{key}: {source} has no function or class {name!r}.{close_name(name, dir(module))}")
    return found


def note_scripted(name: str, given: Any) -> None:
    """Add the hash of a script's object to the run's code hashes, the first time that it is loaded."""
    if (key := f"the script's {name}") not in source_files.scripted:
        source_files.scripted[key] = Reach([given]).code_digest()


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turn an exception into an error that ends the run, with a traceback from the user's first frame."""
    try:
        yield
    except RollcastError:
        raise
    except (Exception, SystemExit) as error:
        trace = traceback.TracebackException.from_exception(error)
        theirs = [place for place, frame in enumerate(trace.stack) if not _is_rollcasts(frame.filename)]
        del trace.stack[: theirs[0] if theirs else 0]
        raise RollcastError(f"{what} raised:\n{''.join(trace.format())}") from error


def _is_rollcasts(file: str) -> bool:
    packages = [sys.modules[name].__path__[0] for name in ROLLCAST if name in sys.modules]
    return file == contextlib.__file__ or any(Path(file).is_relative_to(folder) for folder in packages)


def close_name(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names, 1)
    return f" Did you mean {close[0]}?" if close else ""
