"""Child processes. Each runs a function through `multiprocessing`, and dies with its parent.

A child is spawned, or forked from a `ForkServer` or from this process. With ROLLCAST_START_METHOD=spawn,
every child is spawned, as on Windows and macOS.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import forkserver, spawn
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import cloudpickle
import structlog

from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime import system
from rollcast_runtime.event_loops import forget_parents_loop
from rollcast_runtime.machine import QUIET_THREADS
from rollcast_runtime.streams import scrub_output, use_utf8
from rollcast_runtime.trust import variables_for_children
from rollcast_runtime.usercode import pickle_given, receive_given

log = structlog.get_logger()

Work = Callable[[], int | None]
"""A child's main function, which returns its exit status."""

MOST_DEATHS = 20
"""How often in a row a child is restarted. Progress, or a minute of running, resets the count."""
_HEALTHY_SECONDS = 60.0
_REPORT_BYTES = 7500
"""The size limit of a child's error message. It fits in a pipe on any system, so sending never blocks."""
_STARTS = 3

_starting = threading.Lock()
_parents: list["_Parent"] = []
"""The last entry is this process's parent. Earlier entries were inherited through a fork."""


class ForkServer:
    """A process that imports `modules` once, so that its children share their memory and start quickly."""

    def __init__(self, modules: Sequence[str]) -> None:
        # The default fork server is left to the user, who may want other imports and a longer lifetime.
        self.server: Any = forkserver.ForkServer()
        self.server.set_forkserver_preload(["rollcast_runtime.fork_server_setup", __name__, *modules])
        self.usable = _can_use("forkserver")
        try:
            if self.usable:
                with _for_a_child(self):
                    self.server.ensure_running()
        except OSError:  # its socket is in the temporary folder, which may be full or have too long a name
            self.usable = False

    def close(self) -> None:
        if pid := self.server._forkserver_pid:
            system.kill(pid)
            with contextlib.suppress(OSError):
                self.server._stop()


class Child:
    """A child process that leads a `system.Family`. Its `to_parent()` is the other end of `connection`."""

    def __init__(
        self,
        role: str,
        work: Work,
        origin: ForkServer | Literal["fork", "spawn"] = "spawn",
        *,
        given: Iterable[str] = (),
        variables: Mapping[str, str] | None = None,
        relay: Callable[[str], None] | None = None,
        outlives: bool = False,
    ) -> None:
        """`given` names the user's objects that the child needs, and `relay` takes each line that it prints.

        A child that `outlives` this process must exit by itself once its connection closes.
        """
        self.role = role
        self.deaths = 0
        self._server = origin if isinstance(origin, ForkServer) and origin.usable else None
        self._method: str = "forkserver" if self._server else "spawn"
        if origin == "fork" and _can_use("fork"):
            self._method = "fork"
        self._work = work if self._method == "fork" else cloudpickle.dumps(work)
        self._given = {} if self._method == "fork" else pickle_given(given)
        self._variables = variables_for_children() | dict(variables or {})
        self._relay = relay
        self._outlives = outlives
        self._reader: threading.Thread | None = None
        self._family: system.Family | None = None
        self._earlier_ports: dict[str, int] = {}
        self.start()

    def start(self) -> None:
        if self._family:
            self._family.close()
        self.connection, theirs = multiprocessing.Pipe()
        self._reports, reporter = multiprocessing.Pipe(duplex=False)
        printed, output = system.byte_pipe() if self._relay else (None, None)
        with theirs, reporter, output or contextlib.nullcontext():
            self._process = self._launch(theirs, reporter, output)
        self.pid: int = self._process.pid
        self._family = system.Family(self.pid, self._outlives)
        self._report: tuple[int, str] | None = None
        self._ports: dict[str, int] = {}
        self._told_port = 0
        self._started = time.monotonic()
        self._restart_at: float | None = None
        if printed is not None:
            self._reader = threading.Thread(target=self._read, args=(printed,), daemon=True)
            self._reader.start()

    def poll(self, patience: float = 0.0) -> int | None:
        """The exit status or the negated signal, or None if it is still running after `patience` seconds."""
        if patience:
            self._process.wait(patience)
        status: int | None = self._process.poll()
        return status

    def has_spoken(self, patience: float = 0.0) -> bool:
        """Whether `connection.recv` would return at once, or raise EOFError."""
        return bool(wait([self.connection], patience))

    def port(self, purpose: str) -> int:
        """The port that the child has reported for this purpose, or 0 if it has none or has ended."""
        self._read_reports()
        return self._ports.get(purpose, 0) if self.poll() is None else 0

    def tell_port(self, port: int) -> None:
        """Send the child the port to connect to, or 0 while there is none. Only changes are sent."""
        if port != self._told_port:
            self._told_port = port
            with contextlib.suppress(OSError):  # it has died, and is told again once it has restarted
                self.connection.send(port)

    @property
    def done(self) -> bool:
        """Whether the child has finished its work and exited."""
        return self._exit_report() == (0, "")

    def error(self) -> RollcastError | None:
        """The error that the child ended with, if it ended with a message."""
        status, text = self._exit_report() or (0, "")
        return (UsageError if status == UsageError.exit_status else RollcastError)(text) if status else None

    def keep_alive(self) -> None:
        """Restart a dead child after a short pause. If it ended with an error message, raise that instead."""
        if (status := self.poll()) is None or self.done:
            return
        if error := self.error():
            raise error
        now = time.monotonic()
        if self._restart_at is None:
            self.deaths = 1 if now - self._started > _HEALTHY_SECONDS else self.deaths + 1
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

    def stop(self) -> None:
        """Ask it to finish, as SIGTERM does."""
        if self.poll() is None:
            system.send_signal(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        """Kill the child, and every process that it has started."""
        if self._family and self.poll() is None:
            self._family.kill()
            self.poll(10.0)

    def kill_family(self) -> None:
        """Kill the processes that a dead child left behind. Call this as soon as the death is seen."""
        if self._family:
            self._family.kill_rest()

    def close(self, patience: float = 0.0) -> None:
        """Give the child `patience` seconds to end, and then kill it."""
        self.poll(patience)
        self.kill()
        if self._family:
            self._family.close()
        if self._reader:
            self._reader.join(1.0)
        self.connection.close()

    def _launch(self, *ends: object) -> Any:
        """Start the process. `Process.start` would fail in a pool's worker, and join the child at exit."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        context: Any = multiprocessing.get_context(self._method)
        for _ in range(_STARTS):
            with contextlib.nullcontext() if self._method == "fork" else _for_a_child(self._server):
                parent = os.getpid()
                if self._server:
                    self._server.server.ensure_running()
                    parent = self._server.server._forkserver_pid
                dies_with = None if self._outlives else parent
                start = _StartInfo(self.role, self._method, dies_with, in_main_thread, self._earlier_ports)
                process = context.Process(
                    target=_main, args=(start, self._work, self._given, self._variables, *ends)
                )
                try:
                    return process._Popen(process)
                except (EOFError, ConnectionError):
                    if self._server:  # it has been killed, so the next attempt restarts it
                        self._server.close()
        raise RollcastError(f"the {self.role} could not be started. The cause is in the output above.")

    def _exit_report(self) -> tuple[int, str] | None:
        """The status and message that the child reported as it exited. None if it runs or has crashed."""
        if self.poll() is None:
            return None
        self._read_reports()
        self._reports.close()
        return self._report

    def _read_reports(self) -> None:
        with contextlib.suppress(EOFError, OSError):  # it has ended
            while self._reports.poll():
                if isinstance(report := self._reports.recv(), dict):
                    self._ports |= report
                    self._earlier_ports |= report
                else:
                    self._report = report

    def _read(self, printed: int) -> None:
        assert self._relay is not None
        with os.fdopen(printed, encoding="utf-8", errors="replace", newline="\n") as lines:
            for line in lines:
                self._relay(line.rstrip("\r\n"))


def to_parent() -> Connection:
    """In a `Child`, the other end of its `connection`."""
    return _parents[-1].connection


def is_child() -> bool:
    return bool(_parents)


def report_port(purpose: str, port: int) -> None:
    """In a `Child`, report a listening port, which the parent reads with `Child.port`."""
    if _parents:
        _parents[-1].reports.send({purpose: port})


def earlier_port(purpose: str) -> int:
    """In a `Child` that has been restarted, the port that it last reported. Otherwise 0."""
    return _parents[-1].earlier_ports.get(purpose, 0) if _parents else 0


def pass_breakpoint(*_: object, **__: object) -> None:
    """The `breakpoint()` hook of a child, which only warns, since it has no terminal for a debugger."""
    warnings.warn("breakpoint() is ignored here. To stop at it, train with --debug.", stacklevel=2)


def _can_use(method: str) -> bool:
    """Whether a start method is safe here. Neither JAX's threads nor a GPU driver survive a fork."""
    if not system.CAN_FORK or os.environ.get("ROLLCAST_START_METHOD") == "spawn":
        return False
    return method != "fork" or not ("jax" in sys.modules or _has_touched_gpu())


def _has_touched_gpu() -> bool:
    """Whether this process has opened a GPU driver, which even `torch.cuda.is_available()` does."""
    opened = (os.path.realpath(file) for file in Path("/proc/self/fd").glob("*"))
    return any(name.startswith(("/dev/nvidia", "/dev/dxg")) for name in opened) or (
        "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
    )


@contextlib.contextmanager
def _for_a_child(server: ForkServer | None) -> Iterator[None]:
    """Temporarily give new interpreters Rollcast's environment variables and this process's import path.

    They also skip `multiprocessing`'s re-run of the main script, so that script needs no `__main__` guard.
    """
    path = [entry or str(Path.cwd()) for entry in sys.path]
    usual, starter = spawn.get_preparation_data, threading.get_ident()

    def preparation(name: str) -> dict[str, Any]:
        own = {"sys_path": path, "sys_argv": ["rollcast"], "dir": str(Path.cwd())}
        return own if threading.get_ident() == starter else usual(name)

    with _starting, contextlib.ExitStack() as stack:
        # Parallelism comes from processes. SPT_NOENV keeps setproctitle from overwriting the environment.
        defaults = QUIET_THREADS | {"OMP_NUM_THREADS": "1", "SPT_NOENV": "1", "PYTHONSAFEPATH": "rollcast"}
        defaults["PYTHONBREAKPOINT"] = f"{__name__}.pass_breakpoint"
        wanted = {name: value for name, value in defaults.items() if name not in os.environ}
        for name, value in (wanted | {"PYTHONPATH": os.pathsep.join(path)}).items():
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name)
            os.environ[name] = value
        stack.enter_context(patch.object(spawn, "get_preparation_data", preparation))
        if server is not None:
            connect = server.server.connect_to_new_process
            stack.enter_context(patch.object(forkserver, "connect_to_new_process", connect))
        yield


@dataclass(frozen=True)
class _StartInfo:
    role: str
    method: str
    parent: int | None  # the process that it dies with, if any
    from_main_thread: bool
    earlier_ports: dict[str, int]


@dataclass(frozen=True)
class _Parent:
    connection: Connection  # for the child's work
    reports: Connection  # for its ports and its exit report
    earlier_ports: dict[str, int]


def _main(
    start: _StartInfo,
    work: Work | bytes,
    given: dict[str, bytes],
    variables: dict[str, str],
    connection: Connection,
    reporter: Connection,
    output: Connection | None,
) -> None:
    system.start_family()
    if start.parent is not None:
        system.die_with(start.parent, by_thread=start.method == "spawn" and not start.from_main_thread)
    _parents.append(_Parent(connection, reporter, start.earlier_ports))
    if start.method != "fork":
        _reset_process(start.role, variables, output)
        receive_given(given)
    else:
        forget_parents_loop()
    scrub_output()
    for end in (connection, reporter):
        system.keep_from_children(end)
    own = os.getpid()
    text = ""
    try:
        status = (cloudpickle.loads(work) if isinstance(work, bytes) else work)() or 0
    except RollcastError as error:  # the parent prints it once, even if several children hit it
        status, text = error.exit_status, str(error)
    if len(data := text.encode(errors="replace")) > _REPORT_BYTES:  # a traceback's cause is at its end
        head, tail = data[: _REPORT_BYTES // 4], data[-_REPORT_BYTES // 4 * 3 :]
        text = (head + b"\n...\n" + tail).decode(errors="ignore")
    if os.getpid() == own and (text or not status):  # no report means that an env called exit()
        with contextlib.suppress(OSError):
            reporter.send((status, text))
    if start.method == "forkserver":  # which would skip `atexit`, and leave the user's files unflushed
        ctypes.pythonapi.Py_Exit(status)
    sys.exit(status)


def _reset_process(role: str, variables: dict[str, str], output: Connection | None) -> None:
    """Undo the start-up settings, so that the user's code sees an ordinary process."""
    gc.freeze()
    gc.enable()
    system.hear_signals()
    system.set_title(role)
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.current_process().daemon = False
    if os.environ.get("PYTHONSAFEPATH") == "rollcast":
        del os.environ["PYTHONSAFEPATH"]
    os.environ.update(variables)
    os.dup2(sys.stdin.fileno(), 0)
    use_utf8()
    if output is not None:
        with output, os.fdopen(system.descriptor_of(output), "wb") as pipe:
            system.redirect(1, pipe.fileno())
            system.redirect(2, pipe.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()  # or every child of a fork server would draw the same numbers
