"""Rollcast commands as child processes, which are restarted when they die and never outlive their parent."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import structlog

from rollcast.launch.nursery import Nursery
from rollcast.launch.parentage import REPORT_BYTES
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.address import LOOPBACK, Address
from rollcast_runtime.machine import GPUS_STATUS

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
        self._reports, self._reporter = os.pipe()
        os.set_blocking(self._reports, False)
        self._reader: threading.Thread | None = None
        self._restart_at: float | None = None
        self.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def start(self) -> None:
        self._read_report()
        self._report: str | None = None
        printed, output = os.pipe() if self._relay else (None, None)
        arguments = [str(word) for word in self._arguments()]
        self._process = self._nursery.fork(_COMMAND_LINE, arguments, self._reporter, output)
        self._started = time.monotonic()
        self._restart_at = None
        if output is not None:
            os.close(output)
            self._reader = threading.Thread(target=self._read, args=(printed,), daemon=True)
            self._reader.start()

    def poll(self) -> int | None:
        return self._process.poll()

    @property
    def done(self) -> bool:
        """Whether it has ended because its work is over."""
        return self._last_words() == "0"

    def error(self) -> RollcastError | None:
        """The error that the child ended with, if it ended with a message."""
        words = self._last_words()
        kind = {"1": RollcastError, "2": UsageError}.get(words[:1])
        return kind and kind(words[1:])

    def keep_alive(self) -> None:
        """Restart the child if it has died. If it ended with an error, raise that."""
        if error := self.error():
            raise error
        if self.poll() is not None and not self.done and not self.error():
            self._revive()

    def _revive(self) -> None:
        """Call this while the child is dead: it starts again after a short, growing pause."""
        now = time.monotonic()
        if self._restart_at is None:
            self.deaths = 1 if now - self._started > _HEALTHY_SECONDS else self.deaths + 1
            status = self.poll() or 0
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            if self.deaths > MOST_DEATHS:
                raise RollcastError(
                    f"the {self.role} died {self.deaths} times in a row with no progress, last with {how}. "
                    f"Its output is above.{' Signal 9 often means that memory ran out.' * (status == -9)}"
                )
            log.warning(f"restarting the {self.role}", pid=self.pid, ended_with=how)
            self._restart_at = now + min(0.05 * (self.deaths - 1), 0.5)
        if now >= self._restart_at:
            self.start()

    def signal(self, number: int) -> None:
        self._process.signal(number)
        self._process.signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.signal_group(signal.SIGKILL)
        self._process.poll(10.0)

    def close(self, patience: float = 0.0) -> None:
        """Give the child `patience` seconds to end, then kill it and whatever it started."""
        if self._process.poll(patience) is None:
            self.kill()
        if self._reader:
            self._reader.join(1.0)
        if self._reporter >= 0:
            os.close(self._reports)
            os.close(self._reporter)
            self._reports = self._reporter = -1

    def _last_words(self) -> str:
        """Once it has ended: the exit status that it meant, and its message. Empty if it died."""
        if self.poll() is None:
            return ""
        if self._report is None:
            self._report = self._read_report()
        return self._report

    def _read_report(self) -> str:
        try:
            return os.read(self._reports, REPORT_BYTES).decode(errors="replace")
        except BlockingIOError:
            return ""

    def _read(self, printed: int) -> None:
        assert self._relay is not None
        with os.fdopen(printed, "rb") as output:
            for line in output:
                self._relay(line.decode(errors="replace").rstrip("\r\n"))


def count_gpus(nursery: Nursery) -> int:
    """A child looks, since a process that has looked for a GPU cannot be forked."""
    status = nursery.fork("rollcast_policy.devices:exit_with_gpus", [], 2, None).poll(60.0)
    return max(0, (status or 0) - GPUS_STATUS)


def close_all(children: Iterable[Child], patience: float) -> None:
    deadline = time.monotonic() + patience
    for child in children:
        child.close(max(0.0, deadline - time.monotonic()))
