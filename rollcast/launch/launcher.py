"""`rollcast train`: the three services on this machine, supervised until the run ends."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from rollcast.launch.children import Child, caught_signals, close_all, reserved_port
from rollcast.launch.progress import Display
from rollcast_proto.config import Settings
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.address import LOOPBACK, Address
from rollcast_runtime.machine import usable_cores
from rollcast_runtime.runfolder import RunFolder, read_json, write_json
from rollcast_runtime.service import PEER_TIMEOUT

_POLL_SECONDS = 0.05
_STATUS_SECONDS = 0.5


@dataclass(frozen=True)
class Launch:
    """How a run is laid out. None of it changes the weights."""

    env_servers: int | None = None
    inference_servers: int = 1
    device: str = "auto"
    max_seconds: float | None = None
    bind: Address | None = None
    http: Address | None = None
    key: Path | None = None
    insecure: bool = False
    peer_timeout: float = PEER_TIMEOUT
    log_format: str = "text"
    log_level: str = "info"
    progress: bool = True
    ray: str | None = None


def launch(settings: Settings, folder: RunFolder, plan: Launch) -> int:
    """Run to the end or to a signal, and give the exit status."""
    made_here = not folder.path.exists()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(folder.lock("launcher"))
            with folder.lock("learner"):  # refuse now, before services.json is touched
                pass
            caught = stack.enter_context(caught_signals())
            display = stack.enter_context(
                contextlib.closing(Display(plan.progress, plan.log_format == "json"))
            )
            return _Launcher(settings, folder, plan, display, stack).supervise(caught)
    finally:
        if made_here and not (folder / "checkpoints").exists():
            _remove_empty(folder)


def _remove_empty(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        for name in (".launcher.lock", ".learner.lock", "services.json", "status.json"):
            (folder / name).unlink(missing_ok=True)
        folder.path.rmdir()


class _Launcher:
    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        plan: Launch,
        display: Display,
        stack: contextlib.ExitStack,
    ) -> None:
        self._folder, self._plan, self._display, self._stack = folder, plan, display, stack
        self._began = time.monotonic()
        self._listed: list[dict[str, Any]] = []
        self._status: dict[str, Any] = {}
        self._evaluator: Child | None = None
        self._check_cluster: Callable[[], None] = lambda: None
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollcast-")))
        (scratch / "settings.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        servers = max(1, min(usable_cores() - 1, 4)) if plan.env_servers is None else plan.env_servers
        bind, key, cluster = plan.bind or Address(LOOPBACK, 0), plan.key, None
        if plan.ray is not None:
            from rollcast.launch.on_ray import RayCluster

            cluster = stack.enter_context(contextlib.closing(RayCluster(plan.ray)))
            bind, key = plan.bind or Address(cluster.own_host, 0), key or cluster.make_key(scratch)
        if bind.port == 0:
            bind = stack.enter_context(reserved_port(bind.host))
        logging = ["--log-format", plan.log_format, "--peer-timeout", plan.peer_timeout]
        common = [*logging, *(["--key", key] if key else []), *(["--insecure"] if plan.insecure else [])]
        learner = ["learner", "--config", scratch / "settings.toml", "--out", folder.path, "--bind", bind]
        learner += ["--device", plan.device, "--log-level", plan.log_level, *common, "--linger", 0]
        learner += ["--expect-env-servers", servers, "--expect-replicas", plan.inference_servers]
        self._learner = self._spawn("learner", lambda: [*learner, *self._time_left()], plan.http)
        self._workers: list[Child] = []
        quiet = ["--log-level", "debug" if plan.log_level == "debug" else "warning"]
        replica: list[object] = ["inference", "--device", plan.device, *quiet]
        if cluster is not None:
            cluster.start(bind, key, [*replica, *logging], plan.inference_servers, plan.device == "cuda")
            cluster.start(bind, key, ["env-server", *quiet, *logging], servers, False)
            self._check_cluster = cluster.check
            return
        joining = ["--learner", bind.local(), *common]
        replica += [*joining, "--bind", Address(bind.host, 0)]
        self._workers += [self._spawn("inference", lambda: replica) for _ in range(plan.inference_servers)]
        self._workers += [
            self._spawn("env-server", lambda: ["env-server", *quiet, *joining]) for _ in range(servers)
        ]

    def supervise(self, caught: list[int]) -> int:
        learner, next_status = self._learner, 0.0
        while not caught and learner.poll() != 0:
            for child in (learner, *self._workers, *filter(None, [self._evaluator])):
                if child.poll() in (None, 0):
                    continue
                if error := child.error():
                    self._stop_learner(signal.SIGTERM if isinstance(error, UsageError) else None, caught)
                    raise learner.error() or error
                child.revive()
            self._list_services()
            if time.monotonic() >= next_status:
                next_status = time.monotonic() + _STATUS_SECONDS
                self._read_status()
                self._check_cluster()
            time.sleep(_POLL_SECONDS)
        stopped_by = caught.pop(0) if caught else None
        self._stop_learner(stopped_by, caught)
        self._read_status()
        if error := learner.error():
            raise error
        close_all(self._workers, 0.0 if stopped_by else 2.0)
        if stopped_by is None and self._status.get("status") == "finished":
            stopped_by = self._finish_evaluating(caught)
        return 128 + stopped_by if stopped_by else 0

    def _spawn(self, role: str, arguments: Callable[[], list[Any]], http: Address | None = None) -> Child:
        if http is None or http.port == 0:
            http = self._stack.enter_context(reserved_port(http.host if http else LOOPBACK))
        child = Child(role, lambda: [*arguments(), "--http", http], http, self._display.relay)
        self._stack.callback(child.close)
        return child

    def _time_left(self) -> list[Any]:
        limit = self._plan.max_seconds
        return (
            [] if limit is None else ["--max-time", f"{max(0.0, limit - time.monotonic() + self._began):.3f}"]
        )

    def _stop_learner(self, number: int | None, caught: list[int]) -> None:
        """Let it finish its update and its checkpoint. A further signal gives up on that."""
        if number is not None:
            self._learner.signal(number)
        deadline = time.monotonic() + 5 if number is None else float("inf")
        while self._learner.poll() is None and not caught and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)

    def _list_services(self) -> None:
        children = [self._learner, *self._workers]
        listed = [{"role": c.role, "pid": c.pid, "http": str(c.http and c.http.local())} for c in children]
        if listed != self._listed:
            with contextlib.suppress(OSError):  # the learner reports a full disk
                write_json(self._folder / "services.json", listed, durable=False)
                self._listed = listed

    def _read_status(self) -> None:
        status = read_json(self._folder / "status.json")
        if not status or status["pid"] != self._learner.pid:
            return
        if status["steps"] > self._status.get("steps", 0):
            for child in (self._learner, *self._workers):
                child.deaths = 0
        self._status = status
        self._display.update(status)
        if status["evaluates"] and self._evaluator is None:
            arguments = ["eval", self._folder.path, "--watch", "--log-format", self._plan.log_format]
            arguments += ["--log-level", self._plan.log_level]
            self._evaluator = Child("evaluator", lambda: arguments, relay=self._display.relay)
            self._stack.callback(self._evaluator.close)

    def _finish_evaluating(self, caught: list[int]) -> int | None:
        while self._evaluator and self._evaluator.poll() != 0 and not caught:
            if error := self._evaluator.error():
                raise RollcastError(f"training has finished, but evaluation failed: {error}")
            if self._evaluator.poll() not in (None, 0):
                self._evaluator.revive()
            time.sleep(_POLL_SECONDS)
        return caught[0] if caught else None
