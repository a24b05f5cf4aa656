"""What a child process inherits from the one that starts it, and how it is kept from outliving it."""

import ctypes
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from rollcast.launch.threads import QUIET_THREADS

PARENT_VARIABLE = "_ROLLCAST_PARENT"
ERROR_VARIABLE = "_ROLLCAST_ERROR_FILE"
REPORT_BYTES = 1 << 14
"""Less than a pipe holds, so that a report never waits, and needs no disk."""
_OWN_FLAGS = (
    "HTTP BIND ADVERTISE WORKERS CONFIG SET STEPS SEED ALGO ENV INIT_FROM OWN_INFERENCE "
    "CHANGE TRACK STOP_AT DEBUG LEARNERS"
)
_OWN_VARIABLES = {f"ROLLCAST_{flag}" for flag in _OWN_FLAGS.split()}
"""These have had their effect in this process, and would mean something else to a child."""

_PR_SET_PDEATHSIG = 1


def die_with(parent: int, by_thread: bool = False) -> None:
    """Have this process killed when `parent` dies.

    Linux's signal works even if this process is stuck, but it fires when the parent's *thread* ends.
    Where that thread may be short-lived, ask for the watching thread that other systems get.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.platform == "linux" and not by_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            return
    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def is_child() -> bool:
    """Whether a `Child` started this very process."""
    return os.environ.get(PARENT_VARIABLE) == str(os.getppid())


def report_to_parent() -> Callable[[int, str], None] | None:
    """In a `Child`, what takes the exit status and the message that it ends with."""
    if (descriptor := os.environ.pop(ERROR_VARIABLE, None)) is None:
        return None
    os.set_inheritable(int(descriptor), False)
    own = os.getpid()

    def report(status: int, text: str) -> None:
        data = f"{status}{text}".encode(errors="replace")
        if len(data) > REPORT_BYTES:  # a traceback's cause is at its end
            data = data[: REPORT_BYTES // 4] + b"\n...\n" + data[-REPORT_BYTES // 2 :]
        if os.getpid() == own:
            os.write(int(descriptor), data)

    return report


def child_environment() -> dict[str, str]:
    """A child can import whatever this process can."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    return {
        **QUIET_THREADS,
        "PYTHONBREAKPOINT": f"{__name__}.pass_breakpoint",
        **inherited,
        "PYTHONPATH": path,
    }


def pass_breakpoint(*_: object, **__: object) -> None:
    """A child has no terminal, so a debugger there would only fail."""
    warnings.warn("breakpoint() is passed over here. To stop at it, train with --debug.", stacklevel=2)
