"""The cores and memory that this process may use, within any container quotas."""

import contextlib
import ctypes
import math
import os
import sys
from pathlib import Path

from rollcast_proto.mapping import LARGE_BYTES
from rollcast_runtime import system

QUIET_THREADS = {"OPENBLAS_NUM_THREADS": "1", "GOMP_SPINCOUNT": "20000", "KMP_BLOCKTIME": "1"}
"""Defaults for services that share cores: one BLAS thread, and OpenMP threads that sleep soon when idle."""

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _limits(controller: str, *names: str) -> list[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it that sets a limit.

    `controller` is that of cgroups v1, or empty for v2.
    """
    own = "/"
    with contextlib.suppress(OSError):
        lines = (line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines())
        own = next((path for _, controllers, path in lines if controller in controllers.split(",")), own)
    found = []
    for group in (Path(own), *Path(own).parents):
        folder = _CGROUPS / controller / group.relative_to("/")
        with contextlib.suppress(OSError, ValueError):
            found.append([int(word) for name in names for word in (folder / name).read_text().split()])
    return [numbers for numbers in found if all(number > 0 for number in numbers)]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    limits = _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    return min([system.physical_memory(), *(limit for [limit] in limits)])


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def tune_process() -> None:
    """Raise the limit on open files, and stop glibc from unmapping each large array that is freed.

    Call this before any thread starts, since a thread keeps the malloc arena that it was given.
    """
    system.allow_many_files()
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        mallopt(_M_TRIM_THRESHOLD, 1 << 29)
        mallopt(_M_ARENA_MAX, 1)  # another thread's arena would still unmap its 64 MB heaps


def give_back(handled_bytes: int) -> None:
    """After handling a lot of data, return to the system the freed memory that glibc has kept."""
    if handled_bytes > LARGE_BYTES and sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
