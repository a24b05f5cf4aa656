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
"""Whether forking is safe. On macOS, system libraries may crash in the child."""
FAMILIES_END_ALONE = True
"""Whether a family must call `end_family` itself when its parent dies."""
HAS_COLLECTIVES = True
"""Whether several learners can exchange their gradients."""
OPEN_FILES_BLOCK = False
"""Whether a file that is open somewhere cannot be replaced or removed."""
PYTHON = sys.executable
"""The interpreter's path, with no launcher process in between."""
REUSES_ADDRESSES = True
"""Whether a listener needs SO_REUSEADDR to come back at once."""
SIGNALS_INTERRUPT = True
"""Whether a signal arrives in the main thread, so that its traceback is the one to show."""
Selector = selectors.PollSelector

_PR_SET_PDEATHSIG = 1
_MOST_FILES = 65536, 10240  # the second is all that some versions of macOS allow


def stop_signals() -> list[signal.Signals]:
    """The signals that ask for a stop. SIGHUP is included unless it is ignored, as under `nohup`."""
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def hear_signals() -> None:
    """Let `send_signal` reach this process's handlers."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # which a fork server has blocked


def send_signal(pid: int, number: int) -> None:
    """Send a signal, and resume the process if it is paused."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
        os.kill(pid, signal.SIGCONT)


def block_signals() -> None:
    """Block all signals in this thread, so that they are delivered to the main thread."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def pause_handlers(leaders: Callable[[], list[int]]) -> dict[int, Any]:
    """Signal handlers that make Ctrl-Z also pause the families of these processes."""

    def pause(*_: object) -> None:
        for pid in leaders():
            _signal_group(pid, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        for pid in leaders():
            _signal_group(pid, signal.SIGCONT)

    return {signal.SIGTSTP: pause}


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS's answer if all are zombies
        os.killpg(leader, number)


class Family:
    """A child that has called `start_family`, with all its descendants: a process group."""

    def __init__(self, pid: int, outlives: bool) -> None:
        self._pid = pid

    def kill(self) -> None:
        """Kill the family. Call this only while the child is alive, since its pid may be reused."""
        _signal_group(self._pid, signal.SIGKILL)
        kill(self._pid)  # it may not have its group yet

    def kill_rest(self) -> None:
        """Kill the descendants. Call this only just after the child has died."""
        _signal_group(self._pid, signal.SIGKILL)

    def close(self) -> None:
        """Release the family's resources, once the child has ended."""


def start_family() -> None:
    """Lead a new process group. Ctrl-C then reaches only the parent, which stops its children in order."""
    os.setpgid(0, 0)


def end_family() -> None:
    """Kill the calling process's own family, once its leader has died."""
    os.killpg(0, signal.SIGKILL)


def kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def kill_children_of(thread: threading.Thread) -> None:
    """Kill the processes that a thread has started, and their descendants. This works only on Linux."""
    import psutil

    with contextlib.suppress(OSError, psutil.Error):
        for pid in Path(f"/proc/self/task/{thread.native_id}/children").read_text().split():
            for process in (child := psutil.Process(int(pid)), *child.children(recursive=True)):
                kill(process.pid)


def die_with(parent: int, by_thread: bool = False) -> None:
    """Have this process killed when `parent` dies.

    Linux's death signal works even if this process is stuck, but it fires when the parent's *thread* ends. If
    that thread may be short-lived, pass `by_thread` to poll from a thread instead, as on macOS.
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
    """As a container's first process, fork and only supervise, since PID 1 ignores the watchdog's signals."""
    if os.getpid() != 1 or (child := os.fork()) == 0:
        return
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(child, received))
    while (ended := os.wait())[0] != child:
        pass  # orphans are this process's to reap
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else 128 - status)


def set_title(title: str) -> None:
    """Set the title that `ps` shows. On macOS, that would load libraries that make a user's fork crash."""
    if sys.platform == "linux":
        from setproctitle import setproctitle

        setproctitle(f"rollcast {title}")


def user_id() -> int:
    """The current user, as in a file's `st_uid`."""
    return os.getuid()


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def queued_seconds() -> float:
    """The total time that this thread has waited for a free core. It is 0 except on Linux."""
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
    """A duplicate of the connection's descriptor, which the caller must close."""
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
    """Make `source` readable at `link`. Do not write through the link, since on Windows it is a copy."""
    link.symlink_to(source)
