"""The user's source files, as they were when this process loaded them."""

import contextlib
import hashlib
import sys
import sysconfig
from os.path import normcase
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

Hashes = dict[str, str]
"""File hashes by name. A name derives from the module's, so it is the same on every host."""

_LIBRARIES = {"gymnasium", "ale_py", "envpool", "pettingzoo", "mpe2", "torch"}
"""Libraries that are compared by their versions or their results, and not by their source."""
ROLLCAST = {
    "rollcast", "rollcast_env_server", "rollcast_inference", "rollcast_learner",
    "rollcast_config", "rollcast_policy", "rollcast_proto", "rollcast_runtime",
}  # fmt: skip
_STANDARD = (normcase(sysconfig.get_path("stdlib")), normcase(Path(sys.base_prefix, "DLLs")), "<frozen")
_INSTALLED = {"site-packages", "dist-packages"}


class SourceFile(NamedTuple):
    path: Path
    text: bytes
    digest: str


class SourceFiles:
    """Tracks the user's code: modules that are not installed, and packages that the config names."""

    def __init__(self) -> None:
        self.by_module: dict[str, SourceFile] = {}
        self.scripted: Hashes = {}
        """Hashes of the classes and functions that were passed from a script, and so have no file."""
        self._by_path: dict[Path, SourceFile] = {}
        self._claimed: set[str] = set()
        self._passed: set[str] = set()
        self._modules_seen = 0

    def claim(self, module: ModuleType | None) -> None:
        """Count a module's package as the user's, even if it is installed."""
        package = getattr(module, "__name__", "").partition(".")[0]
        if package not in self._claimed | _LIBRARIES:
            self._claimed.add(package)
            self._passed = {name for name in self._passed if name.partition(".")[0] != package}
            self._modules_seen = 0
        self.read_new()

    def read_new(self) -> bool:
        """Read the user's modules imported since the last call, and return whether there were any."""
        if len(sys.modules) == self._modules_seen:
            return False
        self._modules_seen = len(sys.modules)
        before = len(self.by_module)
        for name in sys.modules.keys() - self._passed:
            self._passed.add(name)
            module, package = sys.modules[name], name.partition(".")[0]
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if not isinstance(file, str) or name in self.by_module or _is_ours(package):
                continue
            if package in self._claimed or not is_installed(file):
                with contextlib.suppress(OSError):
                    self.by_module[name] = self._source(Path(file).absolute())
        return len(self.by_module) > before

    def hashes(self) -> Hashes:
        self.read_new()
        files = {_file_name(name, source.path): source.digest for name, source in self.by_module.items()}
        return files | self.scripted

    def python_texts(self) -> list[bytes]:
        self.read_new()
        return [source.text for source in self.by_module.values() if source.path.suffix == ".py"]

    def edited(self) -> list[str]:
        """The files that have changed on disk since they were loaded."""
        sources = self._by_path.values()
        return [str(s.path) for s in sources if s.path.is_file() and _read(s.path) != s.text]

    def _source(self, path: Path) -> SourceFile:
        """Read and hash a file only once, since one native library can hold hundreds of modules."""
        if path not in self._by_path:
            text = _read(path)
            self._by_path[path] = SourceFile(path, text, hashlib.sha256(text).hexdigest()[:16])
        return self._by_path[path]


def is_installed(file: str | None) -> bool:
    """Whether this file is Python's own or an installed package's. A built-in module has none."""
    return file is None or normcase(file).startswith(_STANDARD) or any(part in file for part in _INSTALLED)


def _is_ours(package: str) -> bool:
    """Whether a package is Rollcast, one of `_LIBRARIES`, or a hook of the interpreter."""
    return package in ROLLCAST | _LIBRARIES or package.startswith("__") or package.endswith("customize")


def _read(path: Path) -> bytes:
    return path.read_bytes().replace(b"\r\n", b"\n")


def _file_name(module: str, path: Path) -> str:
    packages = [name for name in module.split(".") if not name.startswith("_rollcast_user_")]
    return "/".join([*(packages if path.stem == "__init__" else packages[:-1]), path.name])


source_files = SourceFiles()
