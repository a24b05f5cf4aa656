"""Kills a worker whose env or network hangs. It is a separate process, so a held GIL cannot block it.

It imports little. Its standard output is the worker's flight record: a file that starts with the int64 fields
below, followed by whatever `faulthandler` wrote as the worker died.
"""

import contextlib
import os
import signal
import struct
import sys
import threading
from typing import BinaryIO

from rollcast_runtime import system

ROW, BEAT, LIMIT_MS, INCARNATION, GROUP, HORIZON, STEP = range(7)
"""LIMIT_MS is 0 unless the user's code is executing. STEP is -1 unless an env is being stepped."""
HEADER = struct.Struct("7q")

INSPECTION, NETWORK = -1, -2
"""Values of GROUP while an env is being inspected, and during a forward pass."""
NO_ROW = -1
"""The value of ROW while all of a group's envs are stepping."""

_TICK_MS = 100
_GRACE_MS = 5000


def command(leads_family: bool) -> list[str]:
    """The command line of this process's watchdog, which exits when its standard input closes."""
    start = (
        f"import sys; sys.path += sys.argv[1:]; import {__name__} as w; w.main({os.getpid()}, {leads_family})"
    )
    return [system.PYTHON, "-I", "-S", "-c", start, *sys.path]


def main(server: int, leads_family: bool) -> None:
    for number in system.stop_signals():
        signal.signal(number, signal.SIG_IGN)
    with os.fdopen(1, "r+b", buffering=0, closefd=False) as record:
        _watch(record, server)
        with contextlib.suppress(OSError):
            fields = _fields(record)
            if trace := record.read(1 << 16):
                in_env = fields[LIMIT_MS] and fields[GROUP] != NETWORK
                os.write(2, b"An env hung or crashed its server.\n" * bool(in_env) + trace)
    if leads_family:
        system.end_family()  # whatever the env started goes with the server


def _watch(record: BinaryIO, server: int) -> None:
    """Watch until the server ends. Counting ticks keeps a paused server or machine from looking hung."""
    ended = threading.Event()

    def wait_for_end() -> None:
        os.read(0, 1)
        ended.set()

    threading.Thread(target=wait_for_end, daemon=True).start()
    last: tuple[int, ...] = ()
    still_ms, aborted = 0, False
    while not ended.wait(_TICK_MS / 1000) and not system.is_orphan(server):
        fields = _fields(record)
        limit_ms = fields[LIMIT_MS]
        if fields != last or not limit_ms:
            last, still_ms = fields, 0
        elif not _is_paused(server):
            still_ms += _TICK_MS
        if still_ms > limit_ms + _GRACE_MS:
            system.kill(server)
        elif still_ms > limit_ms and not aborted:
            what, key = (
                ("network", "--peer-timeout") if fields[GROUP] == NETWORK else ("env", "env.step_timeout")
            )
            with contextlib.suppress(OSError):
                record.seek(0, os.SEEK_END)
                record.write(f"The {what} hung for more than {limit_ms // 1000} s: see {key}.\n".encode())
            system.send_signal(server, signal.SIGABRT)  # faulthandler adds the traceback
            aborted = True


def _fields(record: BinaryIO) -> tuple[int, ...]:
    record.seek(0)
    return HEADER.unpack(record.read(HEADER.size))


def _is_paused(pid: int) -> bool:
    import psutil  # most watchdogs never need it

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except (psutil.Error, OSError):
        return False
