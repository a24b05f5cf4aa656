"""What this process may use of the machine, container quotas included."""

import contextlib
import ctypes
import math
import os
import resource
import sys
from pathlib import Path

GPUS_STATUS = 100
"""A process that has counted the GPUs ends with this status, plus their number."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _cgroup(*names: str) -> list[int]:
    """The numbers in cgroup files, or none if a file is missing or sets no limit."""
    try:
        numbers = [int(word) for name in names for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota := _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        return min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def usable_memory() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_cgroup("memory.max"), *_cgroup("memory/memory.limit_in_bytes")])


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def tune_process() -> None:
    """Allow a socket per env server, and keep glibc from unmapping each large array that is freed.

    Call it before any thread starts, since an arena that one has been given stays in use.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        mallopt(_M_TRIM_THRESHOLD, 1 << 29)
        mallopt(_M_ARENA_MAX, 1)  # another thread's arena would still unmap its 64 MB heaps
