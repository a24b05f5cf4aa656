"""Checks and converts every action on its way from a policy to an env, or to the policy's caller."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rollcast_proto.errors import ForbiddenAction
from rollcast_proto.spaces import Array, EnvSpec, Part

_LARGEST_INTEGER = 2.0**62
"""An int64's own limit would round up as a float, and then overflow."""


class ActionGate:
    """Turns wire actions [n, width] into the env's own, inside its space and its mask.

    A Box is clipped to its bounds. A number that is not finite, an index that the space lacks and an action
    that the mask forbids have no nearest valid action, so they are refused.
    """

    def __init__(self, spec: EnvSpec, torch: Any = None, device: Any = None) -> None:
        """The gate works on NumPy arrays, or on tensors on the `device` if the module `torch` is given."""
        self._spec = spec
        self._boxes = spec.continuous
        self._elements = len(spec.choices)
        self._nested = bool(spec.action[0].path)
        self._library = np if torch is None else torch
        self._constant = np.asarray if torch is None else partial(torch.tensor, device=device)
        sizes = spec.choices
        # For each option of every discrete element: the element's column, and the option's index.
        self._columns: Any = self._constant(spec.continuous + np.repeat(np.arange(len(sizes)), sizes))
        if len(sizes) == 1:  # a view that broadcasts is quicker than a gather
            self._columns = slice(spec.continuous, None)
        self._options = self._constant(np.array([option for size in sizes for option in range(size)], "f"))
        self._readers = []
        next_column = {False: 0, True: spec.continuous}
        for part in spec.action:
            first = next_column[part.discrete]
            next_column[part.discrete] += part.size
            self._readers.append(self._reader(part, slice(first, first + part.size)))

    def __deepcopy__(self, memo: object) -> "ActionGate":
        return self  # a gate is immutable

    def __call__(self, actions: Any, masks: Any) -> list[Any]:
        """Return an action for each of n envs. `masks` is [n, options], or None if all are allowed."""
        self._require_allowed(actions, masks)
        parts = self._spec.action
        if not self._nested:
            return _rows(parts[0], self._readers[0](actions))
        columns = [_rows(part, read(actions)) for part, read in zip(parts, self._readers, strict=True)]
        return [nest(list(zip(parts, row, strict=True))) for row in zip(*columns, strict=True)]

    def batch(self, actions: Any, masks: Any) -> Any:
        """Return one action for a vector env, whose leaves are [n, ...]."""
        self._require_allowed(actions, masks)
        if not self._nested:
            return self._readers[0](actions)
        return nest(list(zip(self._spec.action, self.leaves(actions), strict=True)))

    def allows(self, actions: Any, masks: Any) -> Any:
        """Return which rows [n] are valid actions."""
        finite = self._library.isfinite(actions).all(1)
        if not self._spec.choices:
            return finite
        return finite & (self._chosen(actions, masks).sum(1) == len(self._spec.choices))

    def leaves(self, actions: Any) -> list[Any]:
        """Split valid actions into their parts, each as [n, ...] in the env's dtype."""
        return [read(actions) for read in self._readers]

    def _chosen(self, actions: Any, masks: Any) -> Any:
        """One-hot encode the discrete elements as [n, options], with zeros for a forbidden choice."""
        chosen = actions[:, self._columns] == self._options
        return chosen if masks is None else chosen & masks

    def _require_allowed(self, actions: Any, masks: Any) -> None:
        """Raise unless `allows(...).all()`, which would take twice as long."""
        spec, count = self._spec, self._library.count_nonzero
        rows, width = actions.shape
        if (not self._boxes or count(self._library.isfinite(actions)) == rows * width) and (
            not self._elements or count(self._chosen(actions, masks)) == rows * self._elements
        ):
            return
        row = self.allows(actions, masks).tolist().index(False)
        if not self._library.isfinite(actions[row]).all():
            why = "is not finite. Look for an overflow in the network, or in a huge observation"
        elif self.allows(actions, None)[row]:
            why = "its mask forbids. A policy must choose among the actions that are true in `masks`"
        else:
            why = f"is outside the space. Each choice is an index from 0, of {list(spec.choices)} options"
        raise ForbiddenAction(f"the policy chose the action {actions[row].tolist()}, which {why}.")

    def _reader(self, part: Part, columns: slice) -> Callable[[Any], Any]:
        shape, library = (-1, *part.shape), self._library

        def cast(values: Any, dtype: str) -> Any:
            return values.astype(dtype, copy=False) if library is np else values.to(getattr(library, dtype))

        if part.discrete and not any(part.starts):
            return lambda actions: cast(actions[:, columns], part.dtype).reshape(shape)
        if part.discrete:
            starts = self._constant(np.array(part.starts))
            return lambda actions: cast(cast(actions[:, columns], "int64") + starts, part.dtype).reshape(
                shape
            )
        is_float = "float" in part.dtype
        largest = float(np.finfo(part.dtype).max) if is_float else _LARGEST_INTEGER
        exact = np.float32 if part.dtype == "float32" else np.float64  # in which its bounds are not rounded
        low, high = (self._constant(bound.clip(-largest, largest).astype(exact)) for bound in part.bounds())

        def read_box(actions: Any) -> Any:
            values = actions[:, columns] if is_float else actions[:, columns].round()
            return cast(library.minimum(library.maximum(values, low), high), part.dtype).reshape(shape)

        return read_box


def _rows(part: Part, batch: Array) -> list[Any]:
    if part.shape or part.discrete:  # iterating ends in an IndexError, which costs more than one row
        return [batch[0]] if len(batch) == 1 else list(batch)
    return [np.asarray(value) for value in batch]


def nest(leaves: list[tuple[Part, Any]], depth: int = 0) -> Any:
    """Nest the parts' values in the dictionaries and tuples of the env's space."""
    first, value = leaves[0]
    if depth == len(first.path):
        return value
    branches: dict[str | int, list[tuple[Part, Any]]] = {}
    for leaf in leaves:
        branches.setdefault(leaf[0].path[depth], []).append(leaf)
    nested = {key: nest(branch, depth + 1) for key, branch in branches.items()}
    return nested if first.nesting[depth] == "dict" else tuple(nested.values())
