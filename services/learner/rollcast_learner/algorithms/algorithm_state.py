"""Preparing, saving and restoring everything that an algorithm keeps on `self` and on its classes."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_config.built_in import BUILT_IN
from rollcast_learner.algorithms.base import Algorithm
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.algorithms.restoring import Restorer
from rollcast_learner.algorithms.saving import Saver, Snapshot, flags, unsaveable
from rollcast_learner.algorithms.views import find_views
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_proto.errors import UsageError
from rollcast_runtime.variables import Marks, Reach, is_library

Found = Mapping[str, Any]
"""Every object that can be reached from the algorithm, by name."""

_BASE_ATTRIBUTES = {
    "config",
    "spec",
    "policy",
    "device",
    "random",
    "_backend",
    "_base_set_up",
    "_agent_names",
}
"""The attributes that `Algorithm` itself sets."""


class AlgorithmState:
    def __init__(self, algorithm: Algorithm) -> None:
        """Create it after the algorithm's `setup` has run."""
        self._algorithm = algorithm
        policy = algorithm.policy
        saved_elsewhere = [
            *policy.named_modules(prefix="policy"),
            *policy.named_parameters("policy"),
            *policy.named_buffers("policy"),
            ("self", algorithm),
        ]
        self._known = {id(item): (name, item) for name, item in saved_elsewhere}
        self._users_classes = [kind for kind in type(algorithm).__mro__ if not is_library(kind)]
        self._first_shared = self._class_attributes()
        found = dict(self._save().seen.values())
        for name in (name for name, item in found.items() if isinstance(item, ReplayBuffer)):
            if found[name] is not vars(algorithm).get("buffer"):
                raise UsageError(
                    f"self.{name} is a ReplayBuffer, but only self.buffer is saved. Keep just that."
                )
        _move_tensors(found, algorithm.device)
        _start_optimisers(found)
        _seed_generators(found, algorithm.random)
        self._first_shared = {
            path: item for path, item in self._first_shared.items() if not _is_mutable(item)
        }
        saver = self._save()
        self._made_by_setup = saver.snapshot.needs_setup()
        self._first_flags = flags(dict(saver.seen.values()))
        self._first_attributes = set(self._attributes())

    def snapshot(self) -> Snapshot:
        saver = self._save()
        snapshot, found = saver.snapshot, dict(saver.seen.values())
        if late := sorted(snapshot.needs_setup() - self._made_by_setup):
            raise unsaveable(late[0], "modules, optimisers and generators must first be made in `setup`")
        if self._algorithm.config.algo in BUILT_IN:  # these change no modes, and keep no views
            found = {}
        changed = {
            name: flag for name, flag in flags(found).items() if flag != self._first_flags.get(name, False)
        }
        snapshot.values["self"] |= {"flags": changed, "views": find_views(found)}
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        mentioned = Reach([type(self._algorithm)]).names
        restorer = Restorer(snapshot, self._known, self._algorithm.device, mentioned)
        self._restore_attributes(restorer, snapshot.values["self"])
        if restorer.join_views():
            self._restore_attributes(restorer, snapshot.values["self"])
        if (changed := snapshot.values["self"].get("flags")) is None:
            return
        for path, now in flags(restorer.by_name).items():
            if (wanted := changed.get(path, self._first_flags.get(path, now and False))) != now:
                name, _, key = path.rpartition(".")
                setattr(restorer.by_name[name], key, wanted)

    def unrestored(self, saved: Snapshot) -> list[str]:
        """The attributes that `restore` could not bring back as they were saved."""
        if "flags" not in saved.values["self"]:  # snapshots before format 3 cannot be compared
            return []
        lost_views = [name for name, view in saved.values["self"]["views"].items() if not view]
        now = self.snapshot()
        now.values["self"]["keys"] = saved.values["self"]["keys"]  # `setup` may have gained attributes since
        return saved.differences(now) + lost_views

    def marks(self) -> Marks:
        """Checksums of the variables that the user's code keeps where no checkpoint holds them."""
        saver = self._save()
        kinds = dict.fromkeys(type(item) for _, item in saver.seen.values())
        own = [kind for kind in kinds if kind is type(self._algorithm) or not is_library(kind)]
        return Reach([*own, *(routine for routine in saver.routines if not is_library(routine))]).marks()

    def _restore_attributes(self, restorer: Restorer, saved: dict[str, Any]) -> None:
        attributes = vars(self._algorithm)
        for name in self._attributes().keys() - {*saved["keys"], *self._first_attributes}:
            del attributes[name]
        for name in saved["keys"]:
            attributes[name] = restorer.restore(name, attributes.get(name))
        classes = {kind.__name__: kind for kind in self._users_classes}
        for path in saved.get("shared", ()):
            owner, _, name = path.partition(":")
            if owner in classes and not name.startswith("__"):
                setattr(classes[owner], name, restorer.restore(path, vars(classes[owner]).get(name)))
                self._first_shared.pop(path, None)

    def _attributes(self) -> dict[str, Any]:
        left_out = _BASE_ATTRIBUTES.union(
            self._algorithm.transient, ["dataset", "held_out"] if self._algorithm.config.data else []
        )
        return {name: value for name, value in vars(self._algorithm).items() if name not in left_out}

    def _class_attributes(self) -> dict[str, Any]:
        """The data that the user's classes hold, by `Class:name`."""
        left_out = {*vars(Algorithm), *self._algorithm.transient, "table"}
        return {
            f"{kind.__name__}:{name}": value
            for kind in self._users_classes
            for name, value in vars(kind).items()
            if not (name in left_out or name.startswith("__") or callable(value) or hasattr(value, "__get__"))
        }

    def _save(self) -> Saver:
        saver, attributes = Saver(self._known), self._attributes()
        first = self._first_shared
        shared = {
            path: item
            for path, item in self._class_attributes().items()
            if item is not first.get(path, first)
        }
        saver.snapshot.values["self"] = {
            "kind": "algorithm",
            "keys": list(attributes),
            "shared": list(shared),
        }
        for name, value in (attributes | shared).items():
            saver.save(name, value)
        return saver


def _is_mutable(value: Any) -> bool:
    """Whether a class attribute is mutable, and so always saved. Others are saved once they are replaced."""
    try:
        Saver({}).save("", value)
    except UsageError:
        return False
    return not isinstance(value, int | float | str | tuple | None)


def _move_tensors(found: Found, device: torch.device) -> None:
    """Move tensors to `device`. Modules already there are skipped, since `to` reallocates an LSTM."""
    for value in found.values():
        if isinstance(value, torch.nn.Module):
            if any(tensor.device.type != device.type for tensor in (*value.parameters(), *value.buffers())):
                value.to(device)
        elif isinstance(value, Tensor) and value.device.type != device.type:
            value.data = value.data.to(device)


def _start_optimisers(found: Found) -> None:
    """Give each `Optimiser` its named parameters, plus any unclaimed ones if it `adopts`."""
    names = {id(value): name for name, value in found.items() if isinstance(value, Tensor)}
    ours = {name: value for name, value in found.items() if isinstance(value, Optimiser)}
    claimed = {id(tensor) for optimiser in ours.values() for tensor in optimiser.parameters}
    for value in found.values():
        for group in value.param_groups if isinstance(value, torch.optim.Optimizer) else ():
            claimed.update(map(id, group["params"]))
    unclaimed = [
        value
        for name, value in found.items()
        if isinstance(value, Tensor) and id(value) not in claimed and not name.startswith("policy.")
        if value.requires_grad or isinstance(value, torch.nn.Parameter)
    ]
    for name, optimiser in ours.items():
        tensors = [*optimiser.parameters, *(unclaimed if optimiser.adopts else ())]
        trained = [
            tensor for tensor in tensors if tensor.is_leaf and (tensor.requires_grad or id(tensor) in names)
        ]
        if not any(tensor.requires_grad for tensor in trained):
            raise UsageError(f"self.{name} has nothing to train. Give it a module that requires gradients.")
        if any(id(tensor) not in names for tensor in trained):
            raise UsageError(
                f"self.{name} trains a module that would not be checkpointed. Keep that on self too."
            )
        optimiser.start({names[id(tensor)]: tensor for tensor in trained})


def _seed_generators(found: Found, source: np.random.Generator) -> None:
    """Seed from the run every generator that was seeded by the operating system.

    `random.Random` and `RandomState` do not record their seed's origin, so they are always reseeded.
    """
    for value in found.values():
        if isinstance(value, random.Random | np.random.RandomState):
            value.seed(int(source.integers(2**32)))
        elif isinstance(value, np.random.Generator):
            entropy = getattr(value.bit_generator.seed_seq, "entropy", 0)
            if isinstance(entropy, int) and entropy >= 2**64:
                value.bit_generator.state = type(value.bit_generator)(int(source.integers(2**63))).state
