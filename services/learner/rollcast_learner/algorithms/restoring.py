"""Restoring what `saving.Saver` has saved, into an algorithm whose `setup` has just run."""

import ast
import operator
import random
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_learner.algorithms.saving import (
    SEQUENCES,
    Snapshot,
    child_name,
    class_name,
    identity,
    module_entries,
)
from rollcast_learner.algorithms.views import as_view
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array

_HARMLESS = {"collections", "types", "math", "_operator", "operator"}
"""The only standard modules that a checkpoint may refer to, besides the built-in containers."""
_CONTAINERS = (bool, dict, float, int, list, set, str, tuple)


class Restorer:
    """Restores values in place where it can, since other objects may refer to those that `setup` made."""

    def __init__(
        self,
        snapshot: Snapshot,
        known: Mapping[int, tuple[str, Any]],
        device: torch.device,
        mentioned: Collection[str],
    ) -> None:
        """`mentioned` holds the names that occur in the algorithm's code."""
        self._mentioned = mentioned
        self._snapshot = snapshot
        self._device = device
        self.by_name = dict(known.values())
        self._taken = dict(known)
        self._storages = {_storage(item) for item in self.by_name.values() if isinstance(item, Tensor)}
        self._views: dict[str, Any] = {}

    def join_views(self) -> bool:
        """Recreate the views after a restore. If it returns True, restore again to put them in place."""
        for name, view in self._snapshot.values.get("self", {}).get("views", {}).items():
            copy, owner = self.by_name.get(name), self.by_name.get(view.get("of"))
            if copy is not None and owner is not None:
                self._views[name] = as_view(view, owner, copy)
        self._taken = {}
        self._storages = set()
        return any(view is not self.by_name[name] for name, view in self._views.items())

    def restore(self, name: str, current: Any) -> Any:
        """Return the saved value, or `current` if none was saved, as after a change to the code."""
        if name in self._views:
            self.by_name[name] = self._views[name]
            return self._views[name]
        default_kind = "tensor" if name in self._snapshot.arrays else "fixed"
        note = self._snapshot.values.get(name, {"kind": default_kind})
        if not isinstance(note, dict):
            return note
        if note["kind"] == "fixed":
            is_same = "is" not in note or note["is"] == identity(current)
            return current if is_same else self._routine(note, current)
        if note["kind"] == "alias":
            return self.by_name.get(note["of"], current)
        if id(current) in self._taken:  # `setup` gave one object two names, which have since come to differ
            current = None
        self._taken[id(current)] = name, current
        self.by_name[name] = current
        self.by_name[name] = value = self._content(name, note, current)
        return value

    def _content(self, name: str, note: dict[str, Any], current: Any) -> Any:
        match note["kind"]:
            case "tensor" | "bfloat16":
                return self._tensor(name, note["kind"], current)
            case "array":
                return self._array(self._snapshot.arrays[name], current)
            case "scalar":
                return self._snapshot.arrays[name].reshape(-1)[0]
            case "enum":
                return self._class_named(name, note["of"])[note["member"]]
            case "set":
                return set(map(ast.literal_eval, note["keys"]))
            case "list" | "deque" | "tuple":
                return self._sequence(name, note, current)
            case "dict":
                return self._dict(name, note, current)
            case "object":
                if current is None or class_name(current) != note["of"]:
                    kind = self._class_named(name, note["of"])
                    current = self.by_name[name] = kind.__new__(kind)
                self._entries(name, note, vars(current))
            case _ if current is None:
                raise UsageError(
                    f"the checkpoint has self.{name}, but `setup` no longer makes it. Undo that change."
                )
            case "module":
                self._module(name, note, current)
            case "generator":
                _set_generator_state(current, self.restore(f"{name}.state", None))
            case "stateful":
                made = {"sampler": current.sampler} if isinstance(current, ReplayBuffer) else {}
                current.load_state_dict(self._entries(name, note, made))
        return current

    def _routine(self, note: dict[str, Any], current: Any) -> Any:
        """Find a saved function that differs from `setup`'s. A failure shows when states are compared."""
        name = note["is"][0]
        owner = self.by_name.get(note["on"]) if note["on"] else sys.modules.get(note["in"])
        found = getattr(owner, name, None)
        allowed = found in _CONTAINERS or (
            name in self._mentioned and (note["on"] or _is_harmless(note["in"]))
        )
        return found if allowed and identity(found) == note["is"] else current

    def _class_named(self, name: str, named: list[str]) -> Any:
        """Find an imported class that runs no code by itself, so a checkpoint cannot call anything."""
        try:
            kind = operator.attrgetter(named[1])(sys.modules[named[0]])
        except (KeyError, AttributeError):
            kind = None
        if isinstance(kind, type) and _is_harmless(kind.__module__):
            runs_code = any("__del__" in vars(base) or "__call__" in vars(base) for base in kind.__mro__)
            if not runs_code or kind.__name__ in self._mentioned:
                return kind
        raise UsageError(f"the checkpoint's self.{name} is a {named[1]}, so make one there in `setup`.")

    def _dict(self, name: str, note: dict[str, Any], current: Any) -> dict[Any, Any]:
        if not isinstance(current, dict) or note.get("of", class_name(current)) != class_name(current):
            kind = self._class_named(name, note["of"]) if "of" in note else dict
            current = kind.__new__(kind)
        if isinstance(current, defaultdict):
            current.default_factory = self.restore(f"{name}:default", current.default_factory)
        return self._entries(name, note, current)

    def _module(self, name: str, note: dict[str, Any], module: nn.Module) -> None:
        entries = module_entries(module)
        keys = list(map(ast.literal_eval, note["keys"]))
        for key in entries.keys() - keys:
            if hasattr(type(module), key):  # when it was saved, the class attribute applied
                delattr(module, key)
        for key in keys:
            restored = self.restore(f"{name}.{key}", entries.get(key))
            if key not in entries or restored is not entries[key]:
                setattr(module, key, restored)

    def _tensor(self, name: str, kind: str, current: Any) -> Tensor:
        dtype = torch.bfloat16 if kind == "bfloat16" else None
        saved = torch.tensor(self._snapshot.arrays[name], dtype=dtype)
        if isinstance(current, Tensor) and (current.shape, current.dtype) == (saved.shape, saved.dtype):
            if _storage(current) in self._storages and not isinstance(current, nn.Parameter):
                current.data = current.data.clone()  # if it is still a view, `join_views` makes it one again
            self._storages.add(_storage(current))
            current.data.copy_(saved)
            return current
        if isinstance(current, nn.Parameter):
            raise UsageError(
                f"self.{name} is now {list(current.shape)}, but the checkpoint's is {list(saved.shape)}. "
                "Undo that change, or use another --out."
            )
        return saved.to(self._device)

    def _array(self, saved: Array, current: Any) -> Array:
        fits = isinstance(current, np.ndarray) and current.shape == saved.shape
        fits = fits and current.dtype == saved.dtype
        if not (fits and current.flags.owndata and current.flags.writeable):
            return saved.copy()
        current[...] = saved
        return np.asarray(current)

    def _entries(self, name: str, note: dict[str, Any], target: dict[Any, Any]) -> dict[Any, Any]:
        keys = map(ast.literal_eval, note["keys"])
        # Restore into a defaultdict's default value, which has the right class and its own factory.
        initial = target.__getitem__ if getattr(target, "default_factory", None) else target.get
        entries = {key: self.restore(child_name(name, key), initial(key)) for key in keys}
        target.clear()
        for key, item in entries.items():
            target[key] = item
        return target

    def _sequence(self, name: str, note: dict[str, Any], current: Any) -> Any:
        kind = SEQUENCES[note["kind"]]
        before = dict(enumerate(current)) if isinstance(current, kind) else {}
        items = note.get("items")
        if items is None:
            items = [self.restore(f"{name}[{place}]", before.get(place)) for place in range(note["length"])]
        if kind is tuple:
            return tuple.__new__(self._class_named(name, note["of"]) if "of" in note else tuple, items)
        if not isinstance(current, kind):
            current = deque(maxlen=note["maxlen"]) if kind is deque else []
        current.clear()
        current.extend(items)
        return current


def _is_harmless(module: str) -> bool:
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names or package in _HARMLESS


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)
