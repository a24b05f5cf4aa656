"""Rollcast commands as child processes, which are restarted when they die and never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import structlog

from rollcast.launch.threads import QUIET_THREADS
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.address import LOOPBACK, Address

log = structlog.get_logger()

PARENT_VARIABLE = "_ROLLCAST_PARENT"
ERROR_VARIABLE = "_ROLLCAST_ERROR_FILE"
MOST_DEATHS = 20
"""Deaths of one child in a row that are survived. Progress, or a minute of life, clears the count."""
_OWN_FLAGS = "HTTP BIND ADVERTISE WORKERS CONFIG SET STEPS SEED ALGO ENV INIT_FROM"
_OWN_VARIABLES = {f"ROLLCAST_{flag}" for flag in _OWN_FLAGS.split()}
"""These have had their effect in this process, and would mean something else to a child."""

_HEALTHY_SECONDS = 60.0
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


def child_environment() -> dict[str, str]:
    """A child can import whatever this process can."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    return {**QUIET_THREADS, **inherited, "PYTHONPATH": path}


@contextlib.contextmanager
def reserved_port(host: str = LOOPBACK) -> Iterator[Address]:
    """A free port for a child to listen on. On Linux it stays ours while the child restarts."""
    address = Address(host, 0)
    with socket.socket(address.family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(address)
        except OSError as error:
            raise UsageError(f"cannot listen on {host}: {error.strerror}.") from None
        address = Address(host, holder.getsockname()[1])
        if sys.platform != "linux":
            holder.close()
        yield address


class Child:
    def __init__(
        self,
        role: str,
        arguments: Callable[[], Iterable[object]],
        http: Address | None = None,
        relay: Callable[[str], None] | None = None,
    ) -> None:
        """`arguments` gives the command line after `rollcast`. `relay` takes each line that it prints."""
        self.role, self.http, self._arguments, self._relay = role, http, arguments, relay
        self.deaths = 0
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._reader: threading.Thread | None = None
        self._restart_at: float | None = None
        self.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def start(self) -> None:
        self._errors.seek(0)
        self._errors.truncate()
        own = {PARENT_VARIABLE: str(os.getpid()), ERROR_VARIABLE: str(self._errors.fileno())}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rollcast", *map(str, self._arguments())],
            env=child_environment() | own,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if self._relay else None,
            stderr=subprocess.STDOUT if self._relay else None,
            pass_fds=[self._errors.fileno()],
            process_group=0,  # so Ctrl-C reaches the parent alone, which stops them in order
        )
        self._started, self._restart_at = time.monotonic(), None
        if self._relay:
            self._reader = threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True)
            self._reader.start()

    def poll(self) -> int | None:
        return self._process.poll()

    def error(self) -> RollcastError | None:
        """The error that the child ended with, if it ended with a message."""
        if self.poll() not in (1, 2):
            return None
        self._errors.seek(0)
        text = self._errors.read().decode(errors="replace")
        return (UsageError if self.poll() == 2 else RollcastError)(text) if text else None

    def revive(self) -> None:
        """Call this while the child is dead: it starts again after a short, growing pause."""
        now = time.monotonic()
        if self._restart_at is None:
            self.deaths = 1 if now - self._started > _HEALTHY_SECONDS else self.deaths + 1
            status = self._process.returncode
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            if self.deaths > MOST_DEATHS:
                raise RollcastError(
                    f"the {self.role} died {self.deaths} times in a row with no progress, last with {how}. "
                    "Its output is above; signal 9 often means that memory ran out."
                )
            log.warning(f"restarting the {self.role}", pid=self.pid, ended_with=how)
            self._restart_at = now + min(0.05 * (self.deaths - 1), 0.5)
        if now >= self._restart_at:
            self.start()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)
        self._process.send_signal(signal.SIGCONT)

    def close(self, patience: float = 0.0) -> None:
        """Give the child `patience` seconds to end, then kill it and whatever it started."""
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        if self._reader:
            self._reader.join(1.0)
        self._errors.close()

    def _read(self, output: IO[bytes]) -> None:
        assert self._relay is not None
        with output:
            for line in output:
                self._relay(line.decode(errors="replace").rstrip("\r\n"))


def close_all(children: Iterable[Child], patience: float) -> None:
    deadline = time.monotonic() + patience
    for child in children:
        child.close(max(0.0, deadline - time.monotonic()))


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM in a list, in the main thread. Elsewhere the list stays empty."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda n, _: caught.append(n)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def supervise_workers(commands: Sequence[Sequence[object]]) -> int:
    """Keep env servers running until their run ends or a signal comes, and give the exit status."""
    with caught_signals() as caught, contextlib.ExitStack() as stack:
        workers = []
        for command in commands:
            workers.append(Child("env-server", command.__iter__))
            stack.callback(workers[-1].close)
        while not caught and all(worker.poll() != 0 for worker in workers):
            for worker in workers:
                if error := worker.error():
                    raise error
                if worker.poll() not in (None, 0):
                    worker.revive()
            time.sleep(0.05)
        for worker in workers:
            worker.signal(signal.SIGTERM)
        close_all(workers, 10.0)
        return 128 + caught[0] if caught else 0
