"""Observations as rectangular arrays of the env's own values, for exported policies and datasets.

A Sequence, or a Graph's nodes or edges, is several arrays: its `length` [B], for edges their `links`
[B, bound, 2], and each field of its `items` [B, bound, ...]. Any other part is one array.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from rollcast_proto.spaces import Array, Part

LENGTH, LINKS, ITEMS = "length", "links", "items"


def label(role: str, part: Part) -> str:
    """The name of a part's array, such as `observations.position`."""
    return f"{role}.{part.name}" if part.path else role


@cache
def array_parts(part: Part) -> tuple[Part, ...]:
    """Describe each of a part's arrays, by its path in the observation and the shape of one item."""
    if part.kind != "items":
        return (part,)
    outer = tuple("dict" if holder == "graph" else holder for holder in part.nesting)
    length, links = (Part(kind="vector", shape=shape, dtype="int32") for shape in ((), (2,)))
    keyed = [(LENGTH, length), *[(LINKS, links)] * part.is_edges, *((ITEMS, field) for field in part.fields)]
    return tuple(
        own.changed(path=(*part.path, key, *own.path), nesting=(*outer, "dict", *own.nesting))
        for key, own in keyed
    )


def to_wire(part: Part, arrays: Sequence[Any], frames: int = 1, torch: Any = None) -> Any:
    """Join a part's arrays, or tensors if `torch` is given, into its wire form, with zeros as padding."""
    library, constant = (np, np.array) if torch is None else (torch, torch.tensor)
    first, *others = arrays
    if part.kind != "items":
        first = library.moveaxis(first, -1, -3) if part.channels_last else first
        first = first.reshape(-1, *part.stacked_shape(frames))
        return first - constant(part.starts * frames) if part.kind == "choice" else first
    bound, dtype = part.shape[0], getattr(library, part.wire_dtype.name)
    present = (library.arange(bound) < first[:, None])[..., None]
    columns = [present] + [
        to_wire(own, [array], 1, torch).reshape(-1, bound, own.size)
        for own, array in zip(array_parts(part)[1:], others, strict=True)
    ]
    columns = [column.astype(dtype) if torch is None else column.to(dtype) for column in columns]
    return library.where(present, library.concatenate(columns, 2), 0.0)


def from_wire(part: Part, frames: Array) -> list[Array]:
    """The inverse of `to_wire`, for any part."""
    if part.kind == "items":
        return from_tables(part, frames)
    if part.kind == "text":
        return [np.array([row.tobytes().rstrip(b"\0").decode(errors="replace") for row in frames])]
    if part.channels_last:
        frames = np.moveaxis(frames.reshape(-1, *part.shape[:-3], part.shape[-1], *part.shape[-3:-1]), -3, -1)
    return [(frames + part.starts if part.kind == "choice" else frames).reshape(-1, *part.shape)]


def from_tables(part: Part, tables: Array) -> list[Array]:
    """The inverse of `to_wire` for items. The arrays are only as wide as the longest row needs."""
    length, *others = array_parts(part)
    lengths = item_counts(part, tables).astype(length.dtype)
    tables = tables[:, : max(1, lengths.max())]
    return [lengths] + [
        (tables[..., columns] + (np.array(own.starts) if own.discrete else 0))
        .astype(own.dtype)
        .reshape(*tables.shape[:2], *own.shape)
        for own, columns in zip(others, [slice(1, 3)] * part.is_edges + part.field_columns, strict=True)
    ]


def item_counts(part: Part, wire: Array) -> Array:
    """Count the items, or the non-zero bytes of a text, in each row of a padded part."""
    counts: Array = np.count_nonzero(wire if part.kind == "text" else wire[..., 0], -1)
    return counts
