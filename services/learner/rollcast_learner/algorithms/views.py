"""Finding the tensors and arrays that are views of others, so that a resume shares their memory again."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

View = dict[str, Any]
"""The name of the array that it is a view `of`, and its `offset` and `strides` in bytes. It is empty for an
array that only partly overlaps another, which cannot be restored."""


def find_views(found: Mapping[str, Any]) -> dict[str, View]:
    arrays = {name: value for name, value in found.items() if isinstance(value, Tensor | np.ndarray)}
    spans = [(*_span(value), name) for name, value in arrays.items() if 0 not in value.shape]
    # Of two arrays with the same start, the longer is the owner. On a tie, the one found first is.
    spans.sort(key=lambda entry: (entry[0], -entry[1], -arrays[entry[2]].nbytes))
    views: dict[str, View] = {}
    owner, owner_start, owner_end = "", 0, 0
    for start, end, name in spans:
        if end <= owner_end and _is_dense(found[owner]):
            views[name] = {
                "of": owner,
                "offset": _address(found[name]) - owner_start,
                "strides": _strides(found[name]),
            }
            continue
        if start < owner_end and _share(found[name], found[owner]):
            views[name] = {}
        owner, owner_start, owner_end = name, start, end
    return dict(sorted(views.items()))  # and not by address, which differs between processes


def as_view(view: View, owner: Any, copy: Any) -> Any:
    """Return a view into `owner` with the shape and dtype of `copy`. It may be `copy` itself."""
    if _address(copy) == _span(owner)[0] + view["offset"] and _strides(copy) == view["strides"]:
        return copy
    length = _span(owner)[1] - _span(owner)[0]
    if isinstance(owner, Tensor):
        memory = owner.detach().as_strided([length // owner.itemsize], [1]).view(torch.uint8)
    else:
        memory = torch.from_numpy(owner.ravel("K").view(np.uint8))
    if isinstance(copy, np.ndarray):
        return np.ndarray(copy.shape, copy.dtype, memory.numpy(), view["offset"], view["strides"])
    strides = [stride // copy.itemsize for stride in view["strides"]]
    copy.data = memory[view["offset"] :].view(copy.dtype).as_strided(copy.shape, strides)
    return copy


def _span(value: Any) -> tuple[int, int]:
    """The array's lowest address, and the address just past its highest."""
    start = _address(value)
    if 0 in value.shape:
        return start, start
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, _strides(value), strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    above = sum(reach for reach in reaches if reach > 0)
    return start + below, start + above + value.itemsize


def _address(value: Any) -> int:
    """The address of the first element, which in a reversed view is the highest."""
    return int(value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr())


def _strides(value: Any) -> list[int]:
    if isinstance(value, np.ndarray):
        return list(value.strides)
    return [n * value.itemsize for n in value.stride()]


def _is_dense(value: Any) -> bool:
    start, end = _span(value)
    return bool(end - start == value.nbytes)


def _share(one: Any, other: Any) -> bool:
    """Whether the two share any element. Columns of one table interleave, but do not."""
    first, second = (x.numpy(force=True) if isinstance(x, Tensor) else x for x in (one, other))
    return bool(np.shares_memory(first, second))
