"""The batch that a loss is computed over, and its slices."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

from rollcast_policy.cuda import narrowed, on_device
from rollcast_policy.networks.sequences import Arrays, Observed
from rollcast_policy.networks.trimming import Extents, extents_of
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import FLOAT32_INTEGERS, Array, Part

_FIELDS = {
    "observations", "masks", "actions", "rewards", "discounts", "next_observations", "next_masks", "rows",
    "weights", "infos", "extras", "features", "values", "targets", "q_values", "log_probs", "old_log_probs",
    "entropy", "advantages", "heads", "relevance", "noise", "next_noise", "first_heads",
}  # fmt: skip
"""What the built-in algorithms put in their batches."""
_SOURCES = "rollcast_sources"
"""An attribute of a derived tensor, and not of its batch, so that a copy of the batch keeps it."""


class Batch(SimpleNamespace):
    """A minibatch: named arrays [B, ...], or lists or dictionaries of them, as attributes.

    A loss receives the arrays as tensors on the learner's device.
    """

    def __len__(self) -> int:
        return next((len(leaf) for leaf in self.leaves() if getattr(leaf, "ndim", 0)), 0)

    def to(self, device: torch.device) -> "Batch":
        """A copy with tensors on `device`, in the dtypes of `inputs`."""
        return self.with_leaves(on_device(self.inputs(), device))

    def slices(self, count: int) -> list["Batch"]:
        """The batch, split by rows into up to `count` parts."""
        return [self] if count == 1 else [self.with_leaves(own) for own, _ in _cut(self.leaves(), count)]

    def mark_derived(self, name: str, *sources: str) -> None:
        """Record that the column `name` was computed from the columns `sources`, as they are now."""
        marks = {source: _marks(getattr(self, source, None)) for source in sources}
        for tensor in _tensors(getattr(self, name)):
            vars(tensor)[_SOURCES] = marks

    def require_current(self, *names: str) -> None:
        """Raise if one of these columns is stale, because a column that it was computed from has changed."""
        for name in names:
            for tensor in _tensors(getattr(self, name, None)):
                for source, marks in vars(tensor).get(_SOURCES, {}).items():
                    if hasattr(self, source) and not _are_same(marks, _marks(getattr(self, source))):
                        raise UsageError(
                            f"batch.{source} was changed after `evaluate` had computed batch.{name}, which "
                            f"the loss reads in its place. Change batch.{name} itself, or override "
                            "`evaluate(self, batch)`, and make the change before super().evaluate(batch)."
                        )

    def leaves(self) -> list[Any]:
        """Every value, with lists and dictionaries flattened."""
        return [leaf for value in vars(self).values() for leaf in _opened(value)]

    def inputs(self) -> list[Any]:
        """Its `leaves` as a loss gets them, where doubles are float32.

        A list is an observation's parts, which keep their digits until the policy centres them. So does an
        info that holds ids too large for float32.
        """
        leaves: list[Any] = []
        for value in vars(self).values():
            if type(value) is dict:
                leaves += [x if _holds_large_ids(x) else narrowed(x) for x in value.values()]
            else:
                leaves += _opened(value) if isinstance(value, list) else (narrowed(value),)
        return leaves

    def with_leaves(self, leaves: Iterable[Any]) -> "Batch":
        """A batch with the same names, and these values."""
        rest, fields = iter(leaves), dict(vars(self))
        for name, value in fields.items():
            if type(value) is dict:
                fields[name] = {key: next(rest) for key in value}
            elif type(value) is Observed:
                fields[name] = Observed([next(rest) for _ in value], past=next(rest))
            else:
                fields[name] = [next(rest) for _ in value] if type(value) is list else next(rest)
        return Batch(**fields)


def _cut(leaves: list[Any], count: int) -> list[tuple[list[Any], int]]:
    """The leaves of up to `count` slices, each with its number of rows."""
    lengths = [len(leaf) if getattr(leaf, "ndim", 0) else None for leaf in leaves]
    rows = next((length for length in lengths if length is not None), 0)
    if count == 1 or not rows:
        return [(leaves, rows)]
    if others := {length for length in lengths if length not in (None, rows)}:
        raise UsageError(
            f"a Batch is cut by rows, but this one has arrays of {rows} rows and of {min(others)}. "
            "Give each array the same first axis."
        )
    count = min(count, rows)
    edges = [rows * number // count for number in range(count + 1)]
    return [
        ([x[first:end] if length else x for x, length in zip(leaves, lengths, strict=True)], end - first)
        for first, end in pairwise(edges)
    ]


def _opened(value: Any) -> Iterable[Any]:
    if type(value) is Observed:
        return [*value, value.past]
    return value if type(value) is list else value.values() if type(value) is dict else (value,)


def _holds_large_ids(value: Any) -> bool:
    is_doubles = isinstance(value, np.ndarray) and value.dtype == np.float64
    return is_doubles and abs(value).max(initial=0) > FLOAT32_INTEGERS and not (value % 1).any()


def _tensors(column: Any) -> list[torch.Tensor]:
    parts = column if isinstance(column, list | tuple) else [column]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _marks(column: Any) -> list[tuple[torch.Tensor, int]]:
    """A tensor's version counts the changes that were made to it in place."""
    return [(tensor, 0 if tensor.is_inference() else tensor._version) for tensor in _tensors(column)]


def _are_same(then: list[tuple[torch.Tensor, int]], now: list[tuple[torch.Tensor, int]]) -> bool:
    return [(id(tensor), version) for tensor, version in then] == [(id(t), version) for t, version in now]


class Sliceable(Protocol):
    def slices(self, count: int) -> list[Batch]: ...


class Slice:
    """Some rows of a minibatch, as the `inputs` of a loss. Making no `Batch` of them saves time."""

    def __init__(self, form: Batch, leaves: list[Any], rows: int, share: float) -> None:
        """`form` has the names, and `share` is that of its rows in the minibatch."""
        self.form = form
        self.leaves = self.arrays = leaves
        self.rows = rows
        self.share = share
        if any(isinstance(leaf, Arrays) for leaf in leaves):
            self.arrays = [
                x for leaf in leaves for x in (leaf.arrays() if isinstance(leaf, Arrays) else [leaf])
            ]
        self.extents: Extents = {}
        self.shapes: tuple[Any, ...] = tuple([getattr(array, "shape", None) for array in self.arrays])

    def from_arrays(self, arrays: Iterable[Any]) -> list[Any]:
        """Its `leaves`, with these in place of its `arrays`, among which each past is opened."""
        rest = iter(arrays)
        return [leaf.with_arrays(rest) if isinstance(leaf, Arrays) else next(rest) for leaf in self.leaves]

    def to(self, device: torch.device) -> Batch:
        return self.form.with_leaves(on_device(self.leaves, device))


def sliced(batch: Sliceable, count: int, padded: Sequence[Part] = ()) -> list[Slice]:
    """The extents of the `padded` parts of observations count among each slice's shapes."""
    if type(batch) is Batch:
        parts = [(batch, leaves, rows) for leaves, rows in _cut(batch.inputs(), count)]
    else:
        parts = [(own, own.inputs(), len(own)) for own in batch.slices(count)]
    total = sum([rows for _, _, rows in parts])
    slices = [Slice(*part, part[2] / total if total else 1.0) for part in parts]
    if padded:
        extents = extents_of([array for own in slices for array in own.arrays], padded)
        for own in slices:
            own.extents = extents
            own.shapes += (tuple(extents.values()),)
    return slices


def require_columns(
    columns: Mapping[str, Any], shape: tuple[int, ...], taken: Collection[str] = ()
) -> dict[str, Array]:
    """A user's columns for a horizon of this `shape`, as arrays in which doubles are float32."""
    arrays = {}
    for name, column in columns.items():
        array = column.numpy(force=True) if isinstance(column, torch.Tensor) else np.asarray(column)
        if not name.isidentifier() or name in _FIELDS or name in taken or hasattr(Batch, name):
            raise UsageError(
                f"a column cannot be called {name!r}, which is taken or no name. Choose another."
            )
        if array.shape[:2] != shape or array.dtype.kind not in "biuf":
            raise UsageError(
                f"the column {name} must hold numbers of the shape [steps, envs, ...], which begins with "
                f"{list(shape)}, but it has {array.dtype} of the shape {list(array.shape)}."
            )
        arrays[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
    return arrays
