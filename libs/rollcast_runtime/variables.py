"""Finding the functions and variables that the user's code can reach, and checksumming them.

Checkpoints do not hold module or closure variables. Their checksums ("marks") show if a resume lost any.
"""

import asyncio
import contextlib
import dis
import functools
import inspect
import pickle
import sys
import zlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from rollcast_runtime.source_files import ROLLCAST, is_installed, source_files

Marks = dict[str, int]
"""By a variable's name, a checksum of its value."""

_MOST_OBJECTS = 2000
_MOST_BYTES = 1 << 18
"""A checksum covers this many bytes of a value."""


class Reach:
    """The code and the variables that are reachable from some functions, classes or callable objects."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.codes: list[CodeType] = []
        self.variables: dict[str, Any] = {}
        self._seen: dict[int, Any] = {}
        roots = list(roots)
        self._packages = {_package(root) for root in roots} - ROLLCAST - {"torch", "builtins", "functools"}
        for root in roots:
            self._visit(type(root).__qualname__, root)

    @property
    def names(self) -> set[str]:
        """Every global and attribute that the code mentions."""
        return {name for code in self.codes for name in code.co_names}

    def marks(self) -> Marks:
        return {name: mark_of(value) for name, value in self.variables.items()}

    def code_digest(self) -> str:
        """A checksum of the code, and of the numbers that it reads but never assigns."""
        steps = (step for code in self.codes for step in dis.get_instructions(code))
        assigned = {
            step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
        }
        numbers = {
            name: value
            for name, value in self.variables.items()
            if isinstance(value, int | float) and name.rpartition(".")[2] not in assigned
        }
        text = repr([sorted(map(code_mark, self.codes)), sorted(numbers.items())])
        return f"{zlib.crc32(text.encode()):08x}"

    def _visit(self, name: str, value: Any) -> None:
        if not isinstance(value, FunctionType | type | ModuleType | MethodType | functools.partial):
            self.variables[name] = value
            value = type(value)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, MethodType):
            self._visit(f"{value.__func__.__qualname__}.self", value.__self__)
            self._visit(name, value.__func__)
        elif isinstance(value, functools.partial):
            owner = getattr(value.func, "__qualname__", name)
            self.variables[f"{owner}.arguments"] = value.args, value.keywords
            self._visit(name, value.func)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            for kind in filter(self._is_users, value.__mro__):
                for key, member in vars(kind).items():
                    self._visit_member(kind, key, member)

    def _visit_member(self, kind: type, key: str, member: Any) -> None:
        member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(member, FunctionType) or not key.startswith(("__", "_abc_", "model_")):
            self._visit(f"{kind.__name__}.{key}", member)

    def _visit_function(self, function: FunctionType) -> None:
        own = function.__qualname__.replace(".<locals>", "")
        if "__wrapped__" in vars(function):
            self._visit(own, vars(function)["__wrapped__"])
        if not self._is_users(function):
            return
        codes = list(_codes(function.__code__))
        self.codes += codes
        names = sorted({name for code in codes for name in code.co_names})
        for name in [name for name in names if name in function.__globals__ and not name.startswith("__")]:
            found = function.__globals__[name]
            self._visit(f"{function.__module__.rpartition('.')[2]}.{name}", found)
            if isinstance(found, ModuleType) and not is_installed(vars(found).get("__file__")):
                for inner in [inner for inner in names if inner in vars(found) and self._is_users(found)]:
                    self._visit(f"{name}.{inner}", vars(found)[inner])
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                self._visit(f"{own}.{name}", cell.cell_contents)
        kept = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {}) | vars(function)
        for key, value in kept.items():
            self._visit(f"{own}.{key}", value)

    def _is_users(self, thing: Any) -> bool:
        return _package(thing) in self._packages or not is_library(thing)


def is_library(thing: Any) -> bool:
    """Whether a class, a function or a module is Rollcast's, or installed and not named by the settings."""
    name = _module_name(thing)
    if name == "__main__" or name in source_files.by_module:
        return False
    return _package(thing) in ROLLCAST or is_installed(getattr(sys.modules.get(name), "__file__", None))


def code_mark(code: CodeType) -> int:
    """A checksum of a code object, which does not depend on its line numbers."""
    constants = [sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in code.co_consts]
    plain = [code_mark(c) if isinstance(c, CodeType) else c for c in constants]
    return zlib.crc32(code.co_code + repr([plain, code.co_names]).encode())


def mark_of(value: Any) -> int:
    """A checksum of a value that is the same in any process. An opaque object counts only by its class."""
    marker = _Marker()
    with contextlib.suppress(Exception):
        marker.dump(value)
    return marker.mark


def changed(before: Marks, after: Marks) -> list[str]:
    return [name for name, mark in after.items() if before.get(name) != mark]


class _Marker(pickle.Pickler):
    """Uses pickle to traverse a value and checksum its parts. The pickled bytes are discarded."""

    def __init__(self) -> None:
        self.mark = 0
        self._objects = 0
        super().__init__(self)

    def write(self, data: Any) -> None:
        pass

    def persistent_id(self, value: Any) -> Any:
        self._objects += 1
        if self._objects > _MOST_OBJECTS:
            raise OverflowError
        whole, content = _content(value)
        self.mark = zlib.crc32(content[:_MOST_BYTES], self.mark)
        return 0 if whole else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, GeneratorType):
            frame = value.gi_frame
            return tuple, (frame and [frame.f_lasti, *frame.f_locals.values()],)
        try:
            return value.__reduce_ex__(2)
        except Exception:
            return tuple, ()


def _content(value: Any) -> tuple[bool, bytes]:
    """Whether the value is a leaf that pickle need not traverse, and the bytes to checksum for it."""
    if value is None or isinstance(value, str | bytes | int | float):
        return True, repr(value[:_MOST_BYTES] if isinstance(value, str | bytes) else value).encode()
    if isinstance(value, type | ModuleType) or inspect.isroutine(value):
        return True, getattr(value, "__name__", "").encode()
    if isinstance(value, set | frozenset):
        return True, repr([len(value), len(value) < _MOST_OBJECTS and sorted(map(mark_of, value))]).encode()
    if hasattr(type(value), "__dlpack__"):  # an array or a tensor, of which a large one is sampled
        flat = value.reshape(-1)
        sample = flat[:: len(flat) // _MOST_OBJECTS | 1]
        return True, repr([tuple(value.shape), sample.tolist(), flat.sum().item()]).encode()
    attributes = getattr(value, "__dict__", {}).values()
    if any(isinstance(own, asyncio.AbstractEventLoop) for own in attributes) and is_library(type(value)):
        return True, type(value).__name__.encode()  # a client, whose counters and buffers are not the user's
    length = len(value) if isinstance(value, list | tuple | dict) else ""
    return False, f"{type(value).__name__}{length}".encode()


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _module_name(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return name or "builtins"


def _package(thing: Any) -> str:
    return _module_name(thing).partition(".")[0]
