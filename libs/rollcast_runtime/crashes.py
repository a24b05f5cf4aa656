"""Flight records: files that show which env was executing when a server hung or crashed.

The next server to join from the same machine reports a dead server's record to the learner. If a server was
killed from outside, or its env called `exit`, the record has the step but no traceback.
"""

import contextlib
import faulthandler
import mmap
import os
import secrets
import struct
import subprocess
import tempfile
import time
from array import array
from collections.abc import Callable
from functools import partial
from pathlib import Path

from filelock import FileLock

from rollcast_proto.errors import RollcastError, UsageError, disk_trouble
from rollcast_proto.messages import CrashReport
from rollcast_runtime import system, watchdog
from rollcast_runtime.faults import read_history
from rollcast_runtime.watchdog import BEAT, GROUP, HEADER, HORIZON, INCARNATION, LIMIT_MS, NO_ROW, ROW, STEP

BUILD_SECONDS = 300.0
"""The minimum time allowed for building an env or a network, however short the other timeouts are."""
PASS_TIMEOUTS = 2
"""A forward pass may take this many times `--peer-timeout`. Env servers try another replica after one."""

_KEEP_SECONDS = 24 * 3600


def _folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"rollcast-flight-records-{system.user_id()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != system.user_id():
        raise UsageError(f"{folder} belongs to another user. Remove it, or set TMPDIR.")
    return folder


class FlightRecord:
    def __init__(self, leads_family: bool) -> None:
        """With `leads_family`, the processes that this server has started are killed if it dies."""
        try:
            self._path = _folder() / secrets.token_hex(8)
            self._lock = _liveness_lock(self._path)
            self._lock.acquire()
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            with os.fdopen(descriptor, "ab", closefd=False) as file:
                file.write(bytes(HEADER.size))
        except OSError as error:
            where = f"the temporary folder {tempfile.tempdir or ''}"
            raise RollcastError(disk_trouble(error, where)) from None
        self.fields = memoryview(mmap.mmap(descriptor, HEADER.size)).cast("q")
        faulthandler.enable(descriptor, all_threads=not system.SIGNALS_INTERRUPT)
        with self._path.open("ab+") as shared:
            self._watchdog = subprocess.Popen(
                watchdog.command(leads_family), stdin=subprocess.PIPE, stdout=shared
            )

    def joined(self, incarnation: int) -> None:
        self.fields[INCARNATION] = incarnation

    def enter(self, group: int, horizon: int, seconds: float, step: int = -1) -> None:
        """Record that this group's envs are about to execute, with a timeout of `seconds` for each."""
        fields = self.fields
        fields[BEAT] += 1
        fields[STEP] = step
        fields[ROW] = NO_ROW
        fields[GROUP], fields[HORIZON], fields[LIMIT_MS] = group, horizon, int(min(seconds, 1e9) * 1000) + 1

    def announcer(self, group: int, horizon: int) -> Callable[[], None]:
        """A cheap callback that records this group and horizon as executing, and keeps the timeout."""
        return partial(self.fields.__setitem__, slice(GROUP, HORIZON + 1), array("q", [group, horizon]))

    def action_log_path(self, group: int) -> Path:
        return _action_log_path(self._path, group)

    def enter_network(self, seconds: float) -> None:
        self.enter(watchdog.NETWORK, 0, seconds)

    def leave(self) -> None:
        self.fields[LIMIT_MS] = 0

    def close(self) -> None:
        self.leave()
        self._watchdog.kill()
        self._watchdog.communicate()
        self._lock.release()
        _remove(self._path)


def _action_log_path(record: Path, group: int) -> Path:
    return record.with_suffix(f".{group}")


def _liveness_lock(record: Path) -> FileLock:
    """The lock that a record's server holds for as long as it is alive."""
    return FileLock(record.with_suffix(".lock"), timeout=0, thread_local=False)


def _remove(record: Path) -> None:
    """Delete a record's files. Any that Windows still has mapped are left for the next server."""
    with contextlib.suppress(OSError):
        record.unlink(missing_ok=True)
        for path in record.parent.glob(f"{record.name}.*"):
            path.unlink(missing_ok=True)


def collect_crashes(incarnation: int) -> list[CrashReport]:
    """Report the crashes of this run's dead servers on this machine, and delete empty records."""
    crashes = []
    for path in [path for path in _folder().iterdir() if not path.suffix]:
        with contextlib.suppress(OSError, struct.error):
            with _liveness_lock(path):
                crash = _take(path, incarnation)
            crashes += [crash] if crash else []
            if not path.exists():
                _remove(path)
    return crashes


def _take(path: Path, incarnation: int) -> CrashReport | None:
    """Read a dead server's record and delete it, unless it holds a recent crash of another run."""
    with path.open("rb") as file:
        fields, trace = HEADER.unpack(file.read(HEADER.size)), file.read(1 << 16).decode(errors="replace")
    in_env = fields[LIMIT_MS] and fields[GROUP] != watchdog.NETWORK and (trace or fields[STEP] >= 0)
    ours = fields[INCARNATION] == incarnation
    if ours or not in_env or time.time() - path.stat().st_mtime > _KEEP_SECONDS:
        path.unlink()
    if not (in_env and ours):
        return None
    return CrashReport(
        incarnation=incarnation,
        group=None if fields[GROUP] == watchdog.INSPECTION else fields[GROUP],
        horizon=fields[HORIZON],
        traceback=trace,
        place=(fields[STEP], fields[ROW]) if fields[STEP] >= 0 else None,
        history=read_history(
            _action_log_path(path, fields[GROUP]), None if fields[ROW] == NO_ROW else fields[ROW]
        ),
    )
