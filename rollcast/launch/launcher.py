"""`rollcast train`: the three services on this machine, supervised until the run ends."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog
import tomli_w

from rollcast.launch.children import Child, close_all, has_gpu, reserved_port
from rollcast.launch.nursery import WITH_TORCH, WITHOUT_TORCH, Nursery
from rollcast.launch.on_ray import RayCluster
from rollcast.launch.progress import Display
from rollcast.launch.signals import caught_signals, pausing_together
from rollcast_proto.config import Settings
from rollcast_proto.errors import RollcastError, disk_trouble
from rollcast_runtime.address import LOOPBACK, Address
from rollcast_runtime.machine import usable_cores
from rollcast_runtime.runfolder import RunFolder, read_json, write_json
from rollcast_runtime.service import PEER_TIMEOUT

log = structlog.get_logger()

_POLL_SECONDS = 0.05
_STATUS_SECONDS = 0.5


@dataclass(frozen=True)
class Launch:
    """How a run is laid out. None of it changes the weights."""

    env_servers: int | None = None  # unset, one for each core, as far as there are groups for them
    inference_servers: int | None = None  # unset, one on a GPU, and on a CPU each env server has its own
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
    folder.require_ours()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(folder.lock("launcher"))
            with folder.lock("learner"):  # refuse now, before services.json is touched
                pass
            stack.enter_context(folder.undoing_if_idle("services.json"))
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
        self._folder = folder
        self._plan = plan
        self._display = display
        self._stack = stack
        self._began = time.monotonic()
        self._listed: list[dict[str, Any]] = []
        self._status: dict[str, Any] = {}
        self._workers: list[Child] = []
        self._evaluator: Child | None = None
        self._evaluation_failed = False
        self._children: list[Child] = []
        stack.enter_context(pausing_together(lambda: self._children))
        self._nursery = stack.enter_context(contextlib.closing(Nursery(WITH_TORCH)))
        self._bare_nursery: Nursery | None = None
        try:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollcast-")))
            (scratch / "settings.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        except OSError as error:
            raise RollcastError(
                disk_trouble(error, f"the temporary folder {tempfile.tempdir or ''}")
            ) from None
        self._bind, self._key = plan.bind or Address(LOOPBACK, 0), plan.key
        self._cluster: RayCluster | None = None
        if plan.ray is not None:
            self._cluster = cluster = stack.enter_context(contextlib.closing(RayCluster(plan.ray)))
            self._bind = plan.bind or Address(cluster.own_host, 0)
            self._key = plan.key or cluster.make_key(scratch)
        if self._bind.port == 0:
            self._bind = stack.enter_context(reserved_port(self._bind.host))

        self._own_inference = plan.inference_servers is None and not self._acts_on_gpu()
        replicas = plan.inference_servers
        if replicas is None:  # beside servers with their own, one is there for the torch-free that may join
            replicas = int(not self._own_inference or plan.bind is not None)
        cores = self._cluster.resources("CPU") if self._cluster else usable_cores()
        self._most_servers = max(1, cores - replicas * (not self._own_inference))
        if plan.env_servers is not None:
            self._most_servers = plan.env_servers
        self._servers = 0

        learner = [
            "learner",
            "--config",
            scratch / "settings.toml",
            "--out",
            folder.path,
            "--bind",
            self._bind,
        ]
        learner += ["--device", plan.device, "--log-level", plan.log_level, "--linger", 0]
        learner += ["--expect-env-servers", self._most_servers, "--expect-replicas", replicas]
        learner += [*self._common_flags(), *self._security_flags()]
        self._learner = self._spawn(
            self._nursery, "learner", lambda: [*learner, *self._time_left()], plan.http
        )
        # Until the first server has seen the env, nobody knows how many groups there will be.
        first = min(2, self._most_servers, settings["env"].get("count", 2))
        self._add_servers(first if plan.env_servers is None else plan.env_servers)
        self._add_workers(self._nursery, ["inference", "--device", plan.device], replicas)

    def supervise(self, caught: list[int]) -> int:
        learner = self._learner
        try:
            self._watch(caught)
        except BaseException:
            self._stop_learner(caught)  # whatever has gone wrong, it saves first
            if error := learner.error():
                raise error from None
            raise
        stopped_by = caught[0] if caught else None
        self._stop_learner(caught)
        self._read_status()
        if error := learner.error():
            raise error
        # Servers that the learner has not yet met cannot hear from it that the run is over.
        close_all(self._workers, 2.0 if self._status.get("updates") and not stopped_by else 0.0)
        if stopped_by is None:
            stopped_by = self._finish_evaluating(caught)
        return 128 + stopped_by if stopped_by else 0

    def _watch(self, caught: list[int]) -> None:
        next_status = 0.0
        while not caught and not self._learner.done:
            for child in (self._learner, *self._workers):
                child.keep_alive()
            self._keep_evaluating()
            if time.monotonic() >= next_status or not self._status.get("groups"):
                next_status = time.monotonic() + _STATUS_SECONDS
                self._read_status()
                if self._cluster:
                    self._cluster.check()
            if self._status:  # a finished run that is asked for again has none, and is left as it is
                self._list_services()
            time.sleep(_POLL_SECONDS)

    def _acts_on_gpu(self) -> bool:
        if self._plan.device != "auto":
            return self._plan.device == "cuda"
        return bool(self._cluster.resources("GPU")) if self._cluster else has_gpu(self._nursery)

    def _common_flags(self) -> list[object]:
        return ["--log-format", self._plan.log_format, "--peer-timeout", self._plan.peer_timeout]

    def _security_flags(self) -> list[object]:
        return [
            *(["--key", self._key] if self._key else []),
            *(["--insecure"] if self._plan.insecure else []),
        ]

    def _add_servers(self, total: int) -> None:
        if total <= self._servers:
            return
        if self._own_inference:
            self._add_workers(self._nursery, ["env-server", "--own-inference"], total - self._servers)
        else:
            if self._bare_nursery is None:
                self._bare_nursery = self._stack.enter_context(contextlib.closing(Nursery(WITHOUT_TORCH)))
            self._add_workers(self._bare_nursery, ["env-server"], total - self._servers)
        self._servers = total

    def _add_workers(self, nursery: Nursery, command: list[Any], count: int) -> None:
        plan, role = self._plan, command[0]
        command = [*command, "--log-level", "debug" if plan.log_level == "debug" else "warning"]
        command += self._common_flags()
        if self._cluster:
            return self._cluster.start(
                self._bind, self._key, command, count, role == "inference" and plan.device == "cuda"
            )
        command += ["--learner", self._bind.local(), *self._security_flags()]
        if role == "inference":
            command += ["--bind", Address(self._bind.host, 0)]
        self._workers += [self._spawn(nursery, role, lambda: command) for _ in range(count)]

    def _spawn(
        self, nursery: Nursery, role: str, arguments: Callable[[], list[Any]], http: Address | None = None
    ) -> Child:
        if http is None or http.port == 0:
            http = self._stack.enter_context(reserved_port(http.host if http else LOOPBACK))
        child = Child(nursery, role, lambda: [*arguments(), "--http", http], http, self._display.relay)
        return self._adopt(child)

    def _adopt(self, child: Child) -> Child:
        self._children.append(child)
        self._stack.callback(child.close)
        return child

    def _time_left(self) -> list[Any]:
        limit = self._plan.max_seconds
        return (
            [] if limit is None else ["--max-time", f"{max(0.0, limit - time.monotonic() + self._began):.3f}"]
        )

    def _stop_learner(self, caught: list[int]) -> None:
        """Let it finish its update and its checkpoint. A further signal gives up on that."""
        self._learner.signal(signal.SIGTERM)
        while self._learner.poll() is None and len(caught) < 2:
            time.sleep(_POLL_SECONDS / 5)

    def _list_services(self) -> None:
        listed = []
        for child in (self._learner, *self._workers):
            also_replica = child.role == "env-server" and self._own_inference
            for role in (child.role, "inference") if also_replica else (child.role,):
                listed.append(
                    {"role": role, "pid": child.pid, "http": str(child.http and child.http.local())}
                )
        if listed != self._listed:
            with contextlib.suppress(OSError):  # the learner reports a full disk
                write_json(self._folder / "services.json", listed, durable=False)
                self._listed = listed

    def _read_status(self) -> None:
        status = read_json(self._folder / "status.json")
        if not isinstance(status, dict) or status.get("pid") != self._learner.pid:
            return
        if status["steps"] > self._status.get("steps", 0):
            for child in (self._learner, *self._workers):
                child.deaths = 0
        self._status = status
        self._display.update(status)
        if status["groups"] and status["status"] == "running":
            self._add_servers(min(status["groups"], self._most_servers))
        if status["evaluates"] and self._evaluator is None and status["status"] == "running":
            self._start_evaluator()

    def _start_evaluator(self) -> None:
        arguments = ["eval", self._folder.path, "--watch", "--log-format", self._plan.log_format]
        arguments += ["--log-level", self._plan.log_level]
        self._evaluator = self._adopt(
            Child(self._nursery, "evaluator", lambda: arguments, relay=self._display.relay)
        )

    def _keep_evaluating(self) -> bool:
        """Whether the evaluator is at work. Nothing that happens to it ends the run."""
        if self._evaluator is None or self._evaluator.done or self._evaluation_failed:
            return False
        try:
            self._evaluator.keep_alive()
        except RollcastError as error:
            self._evaluation_failed = True
            log.warning(f"evaluation has stopped, and training is not affected: {error}")
        return True

    def _finish_evaluating(self, caught: list[int]) -> int | None:
        status = read_json(self._folder / "status.json") or {}
        if status.get("status") != "finished":
            return None
        if status.get("evaluates") and (self._evaluator is None or self._evaluator.done):
            self._start_evaluator()
        while self._keep_evaluating() and not caught:
            time.sleep(_POLL_SECONDS)
        return caught[0] if caught else None
