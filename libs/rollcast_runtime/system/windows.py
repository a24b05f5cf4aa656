"""Windows. `posix` says what each name is for."""

import _winapi
import contextlib
import ctypes
import functools
import msvcrt
import os
import selectors
import shutil
import signal
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

assert sys.platform == "win32"

CAN_FORK = False
FAMILIES_END_ALONE = False
HAS_COLLECTIVES = False  # torch has no NCCL here, and its gloo fails under Wine
OPEN_FILES_BLOCK = True
PYTHON: str = vars(sys)["_base_executable"]  # a virtual environment's python.exe only starts this one
REUSES_ADDRESSES = False  # here that option would let two listen on one port
SIGNALS_INTERRUPT = False
Selector = selectors.SelectSelector

_KILLED = 137
_SENT = (signal.SIGTERM, signal.SIGABRT)
_EVENT_MODIFY_STATE = 0x2
_SET_QUOTA_AND_TERMINATE = 0x101
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
_LIMITS = struct.Struct("16xI124x")  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set

_kernel = ctypes.WinDLL("kernel32")
_Handle = ctypes.c_void_p
for _maker in (_kernel.CreateEventW, _kernel.OpenEventW, _kernel.CreateJobObjectW):
    _maker.restype = _Handle


def stop_signals() -> list[signal.Signals]:
    return [signal.SIGINT, signal.SIGTERM, signal.SIGBREAK]


@functools.cache
def hear_signals() -> None:
    """Emulate signals between processes: the sender sets a named event, and a thread raises the signal."""
    events = [_kernel.CreateEventW(None, False, False, _event_name(os.getpid(), n)) for n in _SENT]

    def listen() -> None:
        while True:
            signal.raise_signal(_SENT[_winapi.WaitForMultipleObjects(events, False, _winapi.INFINITE)])

    threading.Thread(target=listen, name="signals", daemon=True).start()


def send_signal(pid: int, number: int) -> None:
    if not (event := _kernel.OpenEventW(_EVENT_MODIFY_STATE, False, _event_name(pid, number))):
        return kill(pid)  # it has no handlers yet
    _kernel.SetEvent(_Handle(event))
    _winapi.CloseHandle(event)


def _event_name(pid: int, number: int) -> str:
    return f"rollcast-{pid}-{number:d}"


def block_signals() -> None:
    pass


def pause_handlers(leaders: Callable[[], list[int]]) -> dict[int, Any]:
    return {}


class Family:
    """A job object. Windows kills its processes when this process closes it or dies."""

    def __init__(self, pid: int, outlives: bool) -> None:
        self._pid = pid
        self._job = _Handle(_kernel.CreateJobObjectW(None, None))
        limits = _LIMITS.pack(0 if outlives else _KILL_ON_JOB_CLOSE)
        _kernel.SetInformationJobObject(self._job, _EXTENDED_LIMITS, limits, len(limits))
        process = _winapi.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid)
        _kernel.AssignProcessToJobObject(self._job, _Handle(process))
        _winapi.CloseHandle(process)

    def kill(self) -> None:
        _kernel.TerminateJobObject(self._job, _KILLED)
        kill(self._pid)

    def kill_rest(self) -> None:
        _kernel.TerminateJobObject(self._job, _KILLED)

    def close(self) -> None:
        job, self._job = self._job, _Handle()
        if job:
            _kernel.CloseHandle(job)


def start_family() -> None:
    _kernel.SetConsoleCtrlHandler(None, True)


def end_family() -> None:
    """The parent's `Family` does that."""


def kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, _KILLED)


def kill_children_of(thread: threading.Thread) -> None:
    """They end with this process's `Family`."""


def die_with(parent: int, by_thread: bool = False) -> None:
    """The parent's `Family` does that."""


def is_orphan(parent: int) -> bool:
    """Windows cannot tell. A closed pipe suffices here, since no fork can hold the parent's end open."""
    return False


def leave_pid_1() -> None:
    pass


def set_title(title: str) -> None:
    pass


def user_id() -> int:
    return 0


def physical_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def queued_seconds() -> float:
    return 0.0


def allow_many_files() -> None:
    pass


def byte_pipe() -> tuple[int, Any]:
    from multiprocessing.connection import PipeConnection

    reading, writing = _winapi.CreatePipe(None, 1 << 16)
    return msvcrt.open_osfhandle(reading, os.O_RDONLY | os.O_NOINHERIT), PipeConnection(
        writing, readable=False
    )


def descriptor_of(connection: Any) -> int:
    from multiprocessing.reduction import duplicate

    return msvcrt.open_osfhandle(duplicate(connection.fileno()), os.O_WRONLY)


def keep_from_children(connection: Any) -> None:
    pass


def redirect(stream: int, to: int) -> None:
    """Redirect a stream and reopen it, since Python uses a special API for a Windows console."""
    os.dup2(to, stream)
    anew = os.fdopen(stream, "w", 1, "utf-8", "backslashreplace", closefd=False)
    setattr(sys, "stdout" if stream == 1 else "stderr", anew)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Do nothing. Python cannot open a folder here, and NTFS journals renames."""


def link_file(source: Path, link: Path) -> None:
    shutil.copyfile(source, link)  # a symbolic link needs a privilege
