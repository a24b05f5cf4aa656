"""Rollcast commands as child processes, which are restarted when they die and never outlive their parent."""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import structlog

from rollcast.launch.nursery import WITH_TORCH, WITHOUT_TORCH, Nursery
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.address import LOOPBACK, Address

log = structlog.get_logger()

MOST_DEATHS = 20
"""Deaths of one child in a row that are survived. Progress, or a minute of life, clears the count."""
_HEALTHY_SECONDS = 60.0
_COMMAND_LINE = "rollcast.cli.main:main"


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
        nursery: Nursery,
        role: str,
        arguments: Callable[[], Iterable[object]],
        http: Address | None = None,
        relay: Callable[[str], None] | None = None,
    ) -> None:
        """`arguments` gives the command line after `rollcast`. `relay` takes each line that it prints."""
        self._nursery = nursery
        self.role = role
        self.http = http
        self._arguments = arguments
        self._relay = relay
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
        printed, output = os.pipe() if self._relay else (None, None)
        arguments = [str(word) for word in self._arguments()]
        self._process = self._nursery.fork(_COMMAND_LINE, arguments, self._errors.fileno(), output)
        self._started, self._restart_at = time.monotonic(), None
        if output is not None:
            os.close(output)
            self._reader = threading.Thread(target=self._read, args=(printed,), daemon=True)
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
            status = self.poll() or 0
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
        self._process.signal(number)
        self._process.signal(signal.SIGCONT)

    def close(self, patience: float = 0.0) -> None:
        """Give the child `patience` seconds to end, then kill it and whatever it started."""
        if self._process.poll(patience) is None:
            self._process.signal_group(signal.SIGKILL)
            self._process.poll(10.0)
        if self._reader:
            self._reader.join(1.0)
        self._errors.close()

    def _read(self, printed: int) -> None:
        assert self._relay is not None
        with os.fdopen(printed, "rb") as output:
            for line in output:
                self._relay(line.decode(errors="replace").rstrip("\r\n"))


def has_gpu(nursery: Nursery) -> bool:
    """A child looks, since a process that has looked for a GPU cannot be forked."""
    return nursery.fork("rollcast_policy.devices:exit_0_with_gpu", [], 2, None).poll(60.0) == 0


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


def supervise_workers(commands: Sequence[Sequence[object]], with_torch: bool) -> int:
    """Keep env servers running until their run ends or a signal comes, and give the exit status."""
    with caught_signals() as caught, contextlib.ExitStack() as stack:
        nursery = stack.enter_context(
            contextlib.closing(Nursery(WITH_TORCH if with_torch else WITHOUT_TORCH))
        )
        workers = []
        for command in commands:
            workers.append(Child(nursery, "env-server", command.__iter__))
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
