"""Ends a worker whose env or network hangs. It is a process of its own, so a held GIL cannot stop it.

It runs as a script on the standard library alone, and reads the server's flight record: a file that
starts with the int64 fields below, followed by whatever `faulthandler` wrote as the server died.
"""

import contextlib
import os
import select
import signal
import struct
import sys
from pathlib import Path

ROW, BEAT, LIMIT_MS, INCARNATION, GROUP, HORIZON, STEP = range(7)
"""LIMIT_MS is 0 unless the user's code is executing. STEP is -1 unless an env is being stepped."""
HEADER = struct.Struct("7q")

INSPECTION, NETWORK = -1, -2
"""In place of a GROUP."""
NO_ROW = -1
"""In place of a ROW, when all of a group's envs are at work."""

_TICK_MS = 100
_GRACE_MS = 5000


def _paused(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
    except OSError:
        return False


def watch(record: int, server: int, leads_group: bool) -> None:
    # Ticks are counted, not clock time, so that a pause of the server or of the machine is no hang.
    last, still_ms, aborted = (), 0, False
    while not select.select([sys.stdin], [], [], _TICK_MS / 1000)[0] and os.getppid() == server:
        fields = HEADER.unpack(os.pread(record, HEADER.size, 0))
        limit_ms = fields[LIMIT_MS]
        if fields != last or not limit_ms:
            last, still_ms = fields, 0
        elif not _paused(server):
            still_ms += _TICK_MS
        if still_ms > limit_ms + _GRACE_MS:
            os.kill(server, signal.SIGKILL)
        elif still_ms > limit_ms and not aborted:
            what = (
                (b"network", b"--peer-timeout") if fields[GROUP] == NETWORK else (b"env", b"env.step_timeout")
            )
            with contextlib.suppress(OSError):
                os.write(
                    record,
                    b"The %s hung for more than %d s: see %s.\n" % (what[0], limit_ms // 1000, what[1]),
                )
            os.kill(server, signal.SIGABRT)  # faulthandler adds the traceback
            aborted = True
    with contextlib.suppress(OSError):
        if trace := os.pread(record, 1 << 16, HEADER.size):
            fields = HEADER.unpack(os.pread(record, HEADER.size, 0))
            in_env = fields[LIMIT_MS] and fields[GROUP] != NETWORK
            os.write(2, b"An env hung or crashed its server.\n" * bool(in_env) + trace)
    if leads_group:
        os.killpg(0, signal.SIGKILL)  # whatever the env started goes with the server


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    watch(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "True")
