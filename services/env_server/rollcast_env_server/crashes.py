"""Flight records, which tell the learner whose env was executing when a server hung or crashed.

A dead server cannot speak, so the next one to join from the same machine reports for it. A server
killed from outside leaves no traceback, and so blames nobody.
"""

import contextlib
import faulthandler
import fcntl
import mmap
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollcast_env_server import watchdog
from rollcast_env_server.watchdog import BEAT, GROUP, HEADER, HORIZON, INCARNATION, LIMIT_MS
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import Blame

_KEEP_SECONDS = 24 * 3600


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"rollcast-records-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UsageError(f"{folder} belongs to another user. Remove it, or set TMPDIR.")
    return folder


class FlightRecord:
    def __init__(self, owns_group: bool) -> None:
        """With `owns_group`, everything in the process group is killed if this server dies."""
        descriptor, name = tempfile.mkstemp(dir=_folder())
        self._path = Path(name)
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # held for life, which is how others know that we live
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
        os.write(descriptor, bytes(HEADER.size))
        self.fields = memoryview(mmap.mmap(descriptor, HEADER.size)).cast("q")
        faulthandler.enable(descriptor, all_threads=False)
        with self._path.open("ab+") as shared:
            arguments = shared.fileno(), os.getpid(), owns_group
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog.__file__, *map(str, arguments)],
                stdin=subprocess.PIPE,
                pass_fds=[shared.fileno()],
            )

    def joined(self, incarnation: int) -> None:
        self.fields[INCARNATION] = incarnation

    def enter(self, group: int, horizon: int, seconds: float) -> None:
        """Envs are about to execute, and each may take `seconds`."""
        fields = self.fields
        fields[BEAT] += 1
        fields[GROUP], fields[HORIZON], fields[LIMIT_MS] = group, horizon, int(min(seconds, 1e9) * 1000) + 1

    def leave(self) -> None:
        self.fields[LIMIT_MS] = 0

    def close(self) -> None:
        self._watchdog.kill()
        self._watchdog.communicate()
        self._path.unlink(missing_ok=True)


def collect_blame(incarnation: int) -> list[Blame]:
    """Take the records that this run's dead servers left on this machine, and clear away empty ones."""
    blames = []
    for path in _folder().iterdir():
        with contextlib.suppress(OSError), path.open("rb") as file:
            if path.stat().st_size < HEADER.size:
                continue  # its server is only now making it
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fields, trace = HEADER.unpack(file.read(HEADER.size)), file.read(1 << 16).decode(errors="replace")
            guilty, ours = bool(trace and fields[LIMIT_MS]), fields[INCARNATION] == incarnation
            if ours or not guilty or time.time() - path.stat().st_mtime > _KEEP_SECONDS:
                path.unlink()
            if guilty and ours:
                group = None if fields[GROUP] < 0 else fields[GROUP]
                blames.append(
                    Blame(incarnation=incarnation, group=group, horizon=fields[HORIZON], traceback=trace)
                )
    return blames
