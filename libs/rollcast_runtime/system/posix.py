"""Linux and macOS."""

import contextlib
import ctypes
import fcntl
import os
import resource
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

assert sys.platform != "win32"

CAN_FORK = sys.platform == "linux"
"""macOS can, but its own libraries may then crash in the child."""
FAMILIES_END_ALONE = True
"""Whether a family must call `end_family` itself when its parent dies."""
HAS_COLLECTIVES = True
"""Whether several learners can exchange their gradients."""
OPEN_FILES_BLOCK = False
"""Whether a file that is open somewhere cannot be replaced or removed."""
PYTHON = sys.executable
"""Started from here, the interpreter is this process's own child."""
REUSES_ADDRESSES = True
"""Whether a listener needs SO_REUSEADDR to come back at once."""
SIGNALS_INTERRUPT = True
"""Whether a signal arrives in the main thread, so that its traceback is the one to show."""
Selector = selectors.PollSelector

_PR_SET_PDEATHSIG = 1
_MOST_FILES = 65536, 10240  # the second is all that some versions of macOS allow


def stop_signals() -> list[signal.Signals]:
    """SIGHUP is one of them unless it is being ignored, as under `nohup`."""
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def hear_signals() -> None:
    """Let `send_signal` reach this process's handlers."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # which a fork server has blocked


def send_signal(pid: int, number: int) -> None:
    """It also wakes a process that is paused."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)


def block_signals() -> None:
    """Keep them from this thread, so that they wake the main one."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def pause_handlers(leaders: Callable[[], list[int]]) -> dict[int, Any]:
    """With these, Ctrl-Z also pauses the families of these processes."""

    def pause(*_: object) -> None:
        for pid in leaders():
            _tell_group(pid, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for pid in leaders():
            _tell_group(pid, signal.SIGCONT)

    return {signal.SIGTSTP: pause}


def _tell_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS's answer if all are zombies
        os.killpg(leader, number)


class Family:
    """A child that calls `start_family`, and whatever it starts."""

    def __init__(self, pid: int, outlives: bool) -> None:
        self._pid = pid

    def kill(self) -> None:
        """Only while the child lives, since its number may then go to another."""
        _tell_group(self._pid, signal.SIGKILL)
        kill(self._pid)  # it may not have its group yet

    def kill_rest(self) -> None:
        """Only just after the child has died."""
        _tell_group(self._pid, signal.SIGKILL)

    def close(self) -> None:
        """The child has ended."""


def start_family() -> None:
    """Ctrl-C then reaches the parent alone, which stops its children in order."""
    os.setpgid(0, 0)


def end_family() -> None:
    """From within it, once its leader has died."""
    os.killpg(0, signal.SIGKILL)


def kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def kill_children_of(thread: threading.Thread) -> None:
    """The processes that one of this process's threads has started, and theirs. Only Linux tells."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        for pid in Path(f"/proc/self/task/{thread.native_id}/children").read_text().split():
            for process in (child := psutil.Process(int(pid)), *child.children(recursive=True)):
                kill(process.pid)


def die_with(parent: int, by_thread: bool = False) -> None:
    """Have this process killed when `parent` dies.

    Linux's signal works even if this process is stuck, but it fires when the parent's *thread* ends.
    Where that thread may be short-lived, ask for the watching thread that macOS gets.
    """

    def watch() -> None:
        while not is_orphan(parent):
            time.sleep(0.2)
        kill(os.getpid())

    if sys.platform == "linux" and not by_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if not is_orphan(parent):
            return
    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def is_orphan(parent: int) -> bool:
    return os.getppid() != parent


def leave_pid_1() -> None:
    """Linux drops the watchdog's signals to a container's first process, so that one only minds a child."""
    if os.getpid() != 1 or (child := os.fork()) == 0:
        return
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(child, received))
    while (ended := os.wait())[0] != child:
        pass  # orphans are this process's to reap
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def set_title(title: str) -> None:
    """For `ps`. Not on macOS, where it loads libraries that would make a fork in the user's code crash."""
    if sys.platform == "linux":
        from setproctitle import setproctitle

        setproctitle(f"rollcast {title}")


def user_id() -> int:
    """As a file's `st_uid` has it."""
    return os.getuid()


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def queued_seconds() -> float:
    """How long this thread has been ready to run while others had the cores. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


def allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in _MOST_FILES:
        with contextlib.suppress(ValueError, OSError):
            wanted = most if hard == resource.RLIM_INFINITY else min(hard, most)
            return resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def byte_pipe() -> tuple[int, Any]:
    """A descriptor to read, and a connection that can be handed to a child, for `descriptor_of`."""
    from multiprocessing.connection import Connection

    reading, writing = os.pipe()
    return reading, Connection(writing, readable=False)


def descriptor_of(connection: Any) -> int:
    """A new one, for the caller to close."""
    return os.dup(connection.fileno())


def keep_from_children(connection: Any) -> None:
    os.set_inheritable(connection.fileno(), False)


def redirect(stream: int, to: int) -> None:
    """Send standard output (1) or error (2) to another descriptor."""
    os.dup2(to, stream)


def sync_file(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        with contextlib.suppress(OSError):  # a network's drive may not know the request
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        sync_file(descriptor)
    finally:
        os.close(descriptor)


def link_file(source: Path, link: Path) -> None:
    """For reading only."""
    link.symlink_to(source)
