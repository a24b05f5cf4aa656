"""Saving whatever an algorithm keeps on `self`, by name and without pickle.

A name is the path to a value, such as `optimiser.means.policy.actor.weight`. Tensors and arrays go in
`Snapshot.arrays`. Numbers, strings and the structure of containers go in `Snapshot.values`, which is JSON.
"""

import ast
import copyreg
import enum
import functools
import inspect
import logging
import random
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_proto.config_types import Table
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec, Part
from rollcast_runtime.variables import code_mark, mark_of

_PLAIN = {type(None), bool, int, float, str}
_FIXED = (
    type, functools.partial, ModuleType, logging.Logger, PurePath, range, slice, np.dtype, np.ufunc,
    torch.dtype, torch.device, Table, EnvSpec, Part,
)  # fmt: skip
"""The types that, like functions, hold no training state."""
SEQUENCES: dict[str, Any] = {"list": list, "deque": deque, "tuple": tuple}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_MADE_BY_SETUP = {"module", "stateful", "generator"}
_MODULE_ATTRIBUTES = vars(nn.Module()).keys() - {"training"}


@dataclass
class Snapshot:
    arrays: dict[str, Array] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def needs_setup(self) -> set[str]:
        """The names of the values that can be restored only into an object that `setup` has made."""
        return {k for k, v in self.values.items() if isinstance(v, dict) and v["kind"] in _MADE_BY_SETUP}

    def differences(self, other: "Snapshot") -> list[str]:
        """The names whose values are different or missing in `other`."""
        values = [name for name, value in self.values.items() if repr(value) != repr(other.values.get(name))]
        return values + [
            name
            for name, array in self.arrays.items()
            if name not in other.arrays or array.tobytes() != other.arrays[name].tobytes()
        ]


def unsaveable(name: str, why: str) -> UsageError:
    return UsageError(
        f"self.{name} cannot be checkpointed: {why}. If training does not depend on it, "
        f'give the class `transient = ("{name.partition(".")[0].partition("[")[0]}",)`.'
    )


class Saver:
    def __init__(self, known: Mapping[int, tuple[str, Any]]) -> None:
        """`known` maps the id of each object that is saved elsewhere to its name and the object."""
        self.snapshot = Snapshot()
        self.seen = dict(known)
        self.routines: list[Any] = []

    def save(self, name: str, value: Any) -> None:
        if type(value) in _PLAIN:
            self.snapshot.values[name] = value
        elif id(value) in self.seen:
            self._note(name, "alias", of=self.seen[id(value)][0])
        elif isinstance(value, Tensor):
            self.seen[id(value)] = name, value
            self._save_tensor(name, value)
        elif isinstance(value, enum.Enum):
            self._note(name, "enum", of=class_name(value), member=value.name)
        elif isinstance(value, np.generic) and value.dtype.kind in "biuf":
            self.snapshot.arrays[name] = np.array(value)
            self._note(name, "scalar")
        elif isinstance(value, float):
            self.snapshot.values[name] = float(value)
        elif isinstance(value, _FIXED) or inspect.isroutine(value):
            self._save_fixed(name, value)
        else:
            if not isinstance(value, tuple):
                self.seen[id(value)] = name, value
            self._save_content(name, value)

    def _save_content(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self.snapshot.arrays[name] = value.copy()
            self._note(name, "array")
        elif isinstance(value, nn.Module):
            self._note(name, "module")
            self._save_entries(name, module_entries(value))
        elif isinstance(value, _GENERATORS):
            self._note(name, "generator")
            self.save(f"{name}.state", _generator_state(value))
        elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
            self._note(name, "stateful")
            self._save_entries(name, value.state_dict())
        elif isinstance(value, dict):
            self._note(name, "dict")
            if type(value) is not dict:
                self.snapshot.values[name]["of"] = class_name(value)
            if isinstance(value, defaultdict):
                self.save(f"{name}:default", value.default_factory)
            self._save_entries(name, value)
        elif isinstance(value, set):
            self._note(name, "set", keys=sorted(_key_text(name, key) for key in value))
        elif isinstance(value, list | deque | tuple):
            self._save_sequence(name, value)
        elif _is_plain_object(value):
            self._note(name, "object", of=class_name(value))
            self._save_entries(name, vars(value))
        else:
            raise unsaveable(name, f"it is a {type(value).__name__}")

    def _save_fixed(self, name: str, value: Any) -> None:
        """Save only the value's identity, since `setup` creates it or the code names it."""
        self._note(name, "fixed")
        if (which := identity(value)) is not None:
            owner = self.seen.get(id(getattr(value, "__self__", None)), [None])[0]
            self.routines += [] if owner else [value]
            module = getattr(value, "__module__", None) or type(value).__module__
            self.snapshot.values[name] |= {"is": which, "in": module, "on": owner}

    def _save_tensor(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype == torch.bfloat16:  # which NumPy lacks
            self._note(name, "bfloat16")
            tensor = tensor.float()
        self.snapshot.arrays[name] = tensor.numpy(force=True).copy()

    def _save_entries(self, name: str, entries: Mapping[Any, Any]) -> None:
        self.snapshot.values[name]["keys"] = [_key_text(name, key) for key in entries]
        for key, item in entries.items():
            self.save(child_name(name, key), item)

    def _save_sequence(self, name: str, items: Any) -> None:
        kind = next(kind for kind, base in SEQUENCES.items() if isinstance(items, base))
        self._note(name, kind, length=len(items))
        if hasattr(items, "_fields"):
            self.snapshot.values[name]["of"] = class_name(items)
        if kind == "deque":
            self.snapshot.values[name]["maxlen"] = items.maxlen
        if all(type(item) in _PLAIN for item in items):
            self.snapshot.values[name]["items"] = list(items)
        else:
            for place, item in enumerate(items):
                self.save(f"{name}[{place}]", item)

    def _note(self, name: str, kind: str, **details: Any) -> None:
        self.snapshot.values[name] = {"kind": kind, **details}


def module_entries(module: nn.Module) -> dict[str, Any]:
    """A module's tensors and children, plus its other attributes if its class is the user's."""
    registered = {**module._parameters, **module._buffers, **module._modules}
    entries = {key: item for key, item in registered.items() if item is not None}
    if type(module).__module__.startswith(("torch.", "rollcast_policy.", "rollcast.")):
        return entries
    return entries | {key: value for key, value in vars(module).items() if key not in _MODULE_ATTRIBUTES}


def child_name(name: str, key: Any) -> str:
    return f"{name}.{key}" if type(key) is str else f"{name}[{_literal(key)!r}]"


def _literal(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_literal, key))
    return key.item() if isinstance(key, np.generic) else key


def _key_text(name: str, key: Any) -> str:
    if type(key) is not str:
        try:
            ast.literal_eval(repr(key := _literal(key)))
        except (ValueError, SyntaxError):
            raise unsaveable(name, f"it has a {type(key).__name__} as a key") from None
    return repr(key)


def _is_plain_object(value: Any) -> bool:
    """Whether the object's whole state is in its `__dict__`."""
    try:
        maker, arguments, *_ = value.__reduce_ex__(2)
    except TypeError:
        return False
    usual = maker is vars(copyreg)["__newobj__"] and len(arguments) == 1
    return hasattr(value, "__dict__") and (usual or isinstance(value, SimpleNamespace))


def class_name(value: Any) -> list[str]:
    return [type(value).__module__, type(value).__qualname__]


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def identity(value: Any) -> list[Any] | None:
    """An identifier of a function or class that is stable across processes, name first, or else None."""
    if isinstance(value, functools.partial):
        return ["partial", identity(value.func), mark_of([value.args, value.keywords])]
    if isinstance(value, range | slice | np.dtype | torch.dtype):
        return [repr(value)]
    if not (isinstance(value, type | np.ufunc) or inspect.isroutine(value)):
        return None
    code = getattr(value, "__code__", None)
    is_lambda = code is not None and value.__name__ == "<lambda>"
    return [getattr(value, "__name__", ""), *([code_mark(code)] if code and is_lambda else [])]


def flags(found: Mapping[str, Any]) -> dict[str, Any]:
    """By name: each module's mode and other plain attributes, and whether each tensor requires gradients."""
    listed = {}
    for name, value in found.items():
        if isinstance(value, Tensor):
            listed[f"{name}.requires_grad"] = value.requires_grad and value.is_leaf
        elif isinstance(value, nn.Module):
            plain = (
                item
                for item in vars(value).items()
                if type(item[1]) in _PLAIN and item[0] not in _MODULE_ATTRIBUTES
            )
            listed |= {f"{name}.{key}": item for key, item in plain}
    return listed
