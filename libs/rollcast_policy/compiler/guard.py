"""The Python state that a function reads, found from the names in the code that it runs."""

import array
import contextlib
import enum
import numbers
import operator
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    EllipsisType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_runtime.variables import is_library

_PLAIN = (numbers.Number, str, bytes, np.generic)
_INERT = (
    *_PLAIN, NoneType, EllipsisType, range, slice, frozenset, enum.Enum, PurePath, re.Pattern, np.dtype,
    np.ufunc, torch.dtype, torch.device, torch.memory_format, torch.Generator, type(threading.Lock()),
    type(threading.RLock()),
)  # fmt: skip
"""What cannot change, or not in a way that a recording could depend on."""
_WITH_ATTRIBUTES_ALONE = (object, SimpleNamespace, threading.local)
_LOOKS_UP_BY_VALUE = {"getattr", "vars", "__dict__", "attrgetter", "globals"}
_MODULE_REGISTERS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_MAX_ITEMS = 4096
_MAX_BYTES = 1 << 20
"""Looking through a larger container or array before each step would cost more than compiling gains."""


class Trace:
    """The attributes and variables that the code run `during` it has named, and where it looked for them."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.variables: dict[CodeType, dict[str, Any]] = {}
        self.builds_names = False  # the user's code may have read attributes whose names it does not spell

    @contextlib.contextmanager
    def during(self) -> Iterator[None]:
        other: Any = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            other.enable() if hasattr(other, "enable") else sys.setprofile(other)  # as cProfile needs

    def _note(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if event != "call" or code in self.variables:
            return
        module = frame.f_globals.get("__name__", "")
        is_users = module not in sys.modules or not is_library(sys.modules[module])
        self.variables[code] = frame.f_globals if is_users else {}
        self.builds_names |= is_users and not _LOOKS_UP_BY_VALUE.isdisjoint(code.co_names)
        if code.co_name == "forward" or not module.startswith("torch."):
            self.names.update(code.co_names, (text for text in code.co_consts if isinstance(text, str)))


class Guard:
    """Tells whether what a recording has read is still the same object, with its numbers at one address."""

    def __init__(
        self, roots: Sequence[object], trace: Trace, device: torch.device, opaque: tuple[type, ...] = ()
    ) -> None:
        """Attributes that hold an instance of an `opaque` class may change freely."""
        self.unwatched: str | None = None
        """Something that the function may read, and whose changes this cannot see."""
        self._trace = trace
        self._device = device
        self._opaque = opaque
        self._seen: dict[int, object] = {}
        self._objects: list[Callable[[], Any]] = []  # each gives the same object every time
        self._numbers: list[Callable[[], Any]] = []  # and each of these an equal value
        for code, variables in trace.variables.items():
            for name in variables.keys() & code.co_names:
                self._watch(partial(variables.get, name))
        for root in roots:
            self._enter(root)
        self._objects_then = [read() for read in self._objects]
        self._numbers_then = [read() for read in self._numbers]

    def holds(self) -> bool:
        if list(map(operator.call, self._numbers)) != self._numbers_then:
            return False
        now = list(map(operator.call, self._objects))
        return all(map(operator.is_, now, self._objects_then)) or all(map(_alike, now, self._objects_then))

    def _watch(self, read: Callable[[], Any]) -> None:
        if not isinstance(value := read(), self._opaque):
            self._objects.append(read)
            self._enter(value)

    def _enter(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, _INERT + self._opaque):
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self._numbers += [value.data_ptr, partial(getattr, value, "requires_grad")]
            if value.device.type != self._device.type:  # a CUDA graph keeps the number that it had
                self._enter_buffer(value.detach().reshape(-1).view(torch.uint8).numpy(force=True))
        elif isinstance(value, np.ndarray | array.array | bytearray):
            self._enter_buffer(value)
        elif isinstance(value, dict | MappingProxyType | list | tuple | deque | set):
            self._enter_container(value)
            self._enter_attributes(value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            self._enter((value.__self__, getattr(value, "__func__", None)))
        elif isinstance(value, FunctionType):
            for cell in value.__closure__ or ():
                self._watch(partial(_contents, cell))
            self._enter((value.__defaults__, value.__kwdefaults__, vars(value) or None))
        elif isinstance(value, partial):
            self._enter((value.func, value.args, value.keywords))
        elif isinstance(value, ModuleType) and is_library(value):
            for name in vars(value).keys() & self._trace.names:
                if isinstance(vars(value)[name], numbers.Number):
                    self._watch(partial(vars(value).get, name))
        elif isinstance(value, type):
            self._enter_class(value, value)
        elif isinstance(value, ModuleType) or _has_attributes_alone(type(value)):
            self._enter_attributes(value)
        else:
            self.unwatched = f"a {type(value).__qualname__}"

    def _enter_buffer(self, buffer: Any) -> None:
        values = np.asarray(buffer)
        if values.nbytes > _MAX_BYTES or values.dtype == object:
            self.unwatched = f"an array of {values.size:,} {values.dtype}"
        else:
            self._numbers.append(buffer.tobytes if isinstance(buffer, np.ndarray) else partial(bytes, buffer))

    def _enter_container(self, container: Any) -> None:
        if len(container) > _MAX_ITEMS:
            self.unwatched = f"a {type(container).__name__} of {len(container):,} items"
        elif isinstance(container, tuple):
            for item in container:
                self._enter(item)
        elif isinstance(container, set):
            self._numbers.append(container.copy)
        else:
            self._numbers.append(container.__len__)  # which is compared first, so the places below exist
            is_mapping = hasattr(container, "keys")
            for key in container if is_mapping else range(len(container)):
                self._watch(partial(container.get if is_mapping else container.__getitem__, key))

    def _enter_attributes(self, owner: Any) -> None:
        own = getattr(owner, "__dict__", None)
        if own is not None:
            self._numbers.append(own.__len__)  # for an attribute that the code asked for and did not find
            for name in self._named(own, type(owner)) - {*_MODULE_REGISTERS}:
                self._watch(partial(own.get, name))
        self._enter_class(type(owner), owner)
        if isinstance(owner, nn.Module):
            for register in _MODULE_REGISTERS:
                self._enter_container(vars(owner)[register])

    def _enter_class(self, kind: type, owner: Any) -> None:
        for base in kind.__mro__:
            members = vars(base)
            for name in self._named(members, base) if is_library(base) else members.keys() - {"__dict__"}:
                member = members[name]
                if isinstance(member, MemberDescriptorType):  # a slot
                    if owner is not kind and not name.startswith("__"):
                        self._watch(partial(getattr, owner, name, None))
                elif not hasattr(member, "__get__"):
                    if not name.startswith(("__", "_abc_")) and name in self._named(members, base):
                        self._watch(partial(members.get, name))
                elif not is_library(base):  # a method, which may have a closure, or be replaced
                    self._objects.append(partial(members.get, name))
                    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                    if getattr(function, "__code__", None) in self._trace.variables:
                        self._enter(function)

    def _named(self, names: Iterable[str], kind: type) -> set[str]:
        """Those of these attributes that the code may have read."""
        if self._trace.builds_names and (kind is SimpleNamespace or not is_library(kind)):
            return {name for name in names if not name.startswith("_")} | self._trace.names.intersection(
                names
            )
        return self._trace.names.intersection(names)


def _has_attributes_alone(kind: type) -> bool:
    """Whether Python's attributes are all of an instance's state. A class that is written in C has more."""
    bases = [vars(base) for base in kind.__mro__ if base not in _WITH_ATTRIBUTES_ALONE]
    return not any(
        "__module__" not in own or isinstance(own.get("__new__"), BuiltinFunctionType) for own in bases
    )


def _contents(cell: Any) -> Any:
    with contextlib.suppress(ValueError):  # it is still empty
        return cell.cell_contents


def _alike(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then) or not isinstance(now, (*_PLAIN, tuple)):
        return False
    return (
        len(now) == len(then) and all(map(_alike, now, then)) if isinstance(now, tuple) else bool(now == then)
    )
