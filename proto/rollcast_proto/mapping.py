"""Memory-mapped arrays for large data, which occupy memory only while they need it."""

import contextlib
import math
import mmap
import tempfile
import weakref
from typing import IO, Any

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


class _LogFile(mmap.mmap):
    """A mapped temporary file that is only ever appended to, so earlier views of it stay valid."""

    file: IO[bytes]
    end: int  # the address after its last row


def joined_log(earlier: Array, new: Array) -> Array:
    """`np.concatenate`. A large result lies in a temporary file if there is room, and grows in place."""
    size = earlier.nbytes + new.nbytes
    if size > LARGE_LOG_BYTES:
        with contextlib.suppress(OSError):
            log, first = _base(earlier), earlier.ctypes.data
            is_tail = isinstance(log, _LogFile) and log.end == first + earlier.nbytes
            if not (is_tail and first + size <= _address(log) + len(log)):
                log = _new_log(2 * size)
                first = log.end
                _append(log, earlier)
            _append(log, new)
            return np.ndarray(
                (len(earlier) + len(new), *new.shape[1:]), new.dtype, log, first - _address(log)
            )
    return np.concatenate([earlier, new])


def _new_log(capacity: int) -> _LogFile:
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile())
        file.truncate(capacity)
        log = _LogFile(file.fileno(), capacity, access=mmap.ACCESS_READ)
        on_error.pop_all()
    weakref.finalize(log, file.close)
    log.file, log.end = file, _address(log)
    return log


def _append(log: _LogFile, rows: Array) -> None:
    """Write through the file, since a full disk would crash a write to the mapping."""
    log.file.seek(log.end - _address(log))
    log.file.write(np.ascontiguousarray(rows).data)
    log.file.flush()
    log.end += rows.nbytes
    page_out(rows)


def _address(log: _LogFile) -> int:
    return int(np.frombuffer(log, np.uint8).ctypes.data)


def _base(array: Array) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base


def page_out(array: Array) -> None:
    """If the array is a view of a mapped file, release that file's pages. The values stay readable."""
    if isinstance(base := _base(array), mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        base.madvise(mmap.MADV_DONTNEED)
