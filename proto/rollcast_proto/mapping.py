"""Memory-mapped arrays for large data, which occupy memory only while they need it."""

import contextlib
import math
import mmap
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast_proto.spaces import Array

LARGE_BYTES = 1 << 26
"""Freed memory of this size is worth giving back to the system, though it must then be mapped again."""
LARGE_LOG_BYTES = 1 << 22
"""A log of actions is read only after a fault, so from this size on it is left to the system's file cache."""


def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Like `np.zeros`, but a large array takes memory as it is written, and returns it to the system."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, mmap.mmap(-1, size)) if size > LARGE_BYTES else np.zeros(shape, dtype)


def joined_log(pieces: Sequence[Array]) -> Array:
    """`np.concatenate`, into a temporary file if the result is large and there is room for one."""
    if sum(piece.nbytes for piece in pieces) > LARGE_LOG_BYTES:
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
            for piece in pieces:
                file.write(np.ascontiguousarray(piece).data)
                page_out(piece)
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.ndarray((sum(map(len, pieces)), *pieces[0].shape[1:]), pieces[0].dtype, mapped)
    return np.concatenate(pieces)


def page_out(array: Array) -> None:
    """If the array is a view of a mapped file, release that file's pages. The values stay readable."""
    while isinstance(base := array.base, np.ndarray):
        array = base
    if isinstance(base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        base.madvise(mmap.MADV_DONTNEED)
