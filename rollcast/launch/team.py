"""The processes of a run: how many of each kind there are, and how each is started."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

from rollcast.given import given_names
from rollcast.launch.children import Child, has_gpu, reserved_port
from rollcast.launch.nursery import WITH_TORCH, WITHOUT_TORCH, Nursery
from rollcast.launch.on_ray import RayCluster
from rollcast.launch.plan import Launch
from rollcast.launch.signals import pausing_together
from rollcast.steering.caller import CallbackHost
from rollcast_config.assignments import assignment_text
from rollcast_proto.config import Settings
from rollcast_proto.errors import RollcastError, disk_trouble
from rollcast_runtime.address import LOOPBACK, Address
from rollcast_runtime.machine import usable_cores
from rollcast_runtime.objects import FILE_VARIABLE, write_given
from rollcast_runtime.runfolder import RunFolder


class Team:
    """Whatever it starts is ended by `stack`. `relay` takes each line that a child prints."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        plan: Launch,
        relay: Callable[[str], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self._folder = folder
        self._plan = plan
        self._relay = relay
        self._stack = stack
        self._began = time.monotonic()
        self._children: list[Child] = []
        self.workers: list[Child] = []
        stack.enter_context(pausing_together(lambda: self._children))
        settings_file = self._write_settings(settings)
        self._variables = {FILE_VARIABLE: str(settings_file.with_name("objects"))}
        self._nursery = stack.enter_context(contextlib.closing(Nursery(WITH_TORCH, self._variables)))
        self._bare_nursery: Nursery | None = None

        self.host: CallbackHost | None = None
        self._steering: list[object] = [
            f"--change={assignment_text(*change)}" for change in plan.changes.items()
        ]
        if plan.callbacks:
            socket = settings_file.with_name("callbacks")
            self.host = stack.enter_context(
                contextlib.closing(CallbackHost(plan.callbacks, folder.pinned(), socket))
            )
            self._steering += ["--caller", socket]

        self._bind = plan.bind or Address(LOOPBACK, 0)
        self._key = plan.key
        self.cluster: RayCluster | None = None
        if plan.ray is not None:
            self.cluster = stack.enter_context(contextlib.closing(RayCluster(plan.ray)))
            self._bind = plan.bind or Address(self.cluster.own_host, 0)
            self._key = plan.key or self.cluster.make_key(settings_file.parent)
        if self._bind.port == 0:
            self._bind = stack.enter_context(reserved_port(self._bind.host))

        self._own_inference = plan.inference_servers is None and not self._acts_on_gpu()
        replicas = plan.inference_servers
        if replicas is None:  # beside servers with their own, one is there for the torch-free that may join
            replicas = int(not self._own_inference or plan.bind is not None)
        cores = self.cluster.resources("CPU") if self.cluster else usable_cores()
        spare_cores = max(1, cores if self._own_inference else cores - replicas)
        self._most_servers = spare_cores if plan.env_servers is None else plan.env_servers
        self._servers = 0

        self.learner = self._start_learner(settings_file, replicas)
        # Until the first server has seen the env, nobody knows how many groups there will be.
        self.staff_groups(
            min(2, settings["env"].get("count", 2)) if plan.env_servers is None else plan.env_servers
        )
        self._add_workers(self._nursery, ["inference", "--device", plan.device], replicas)

    def staff_groups(self, groups: int) -> None:
        """Start env servers until there is one for each group, or as many as the run may have."""
        if (more := min(groups, self._most_servers) - self._servers) <= 0:
            return
        self._servers += more
        if self._own_inference:
            return self._add_workers(self._nursery, ["env-server", "--own-inference"], more)
        if self._bare_nursery is None:
            self._bare_nursery = self._stack.enter_context(
                contextlib.closing(Nursery(WITHOUT_TORCH, self._variables))
            )
        self._add_workers(self._bare_nursery, ["env-server"], more)

    def start_evaluator(self) -> Child:
        arguments = ["eval", self._folder.path, "--watch", "--log-format", self._plan.log_format]
        arguments += ["--log-level", self._plan.log_level]
        return self._adopt(Child(self._nursery, "evaluator", lambda: arguments, relay=self._relay))

    def listing(self) -> list[dict[str, Any]]:
        """The content of services.json."""
        listed = []
        for child in (self.learner, *self.workers):
            also_replica = child.role == "env-server" and self._own_inference
            http = str(child.http and child.http.local())
            for role in (child.role, "inference") if also_replica else (child.role,):
                listed.append({"role": role, "pid": child.pid, "http": http})
        return listed

    def _write_settings(self, settings: Settings) -> Path:
        try:
            scratch = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="rollcast-"))
            (file := Path(scratch, "settings.toml")).write_text(tomli_w.dumps(settings), encoding="utf-8")
            write_given(file.with_name("objects"), given_names(settings))
        except OSError as error:
            where = f"the temporary folder {tempfile.tempdir or ''}"
            raise RollcastError(disk_trouble(error, where)) from None
        return file

    def _acts_on_gpu(self) -> bool:
        if self._plan.device != "auto":
            return self._plan.device == "cuda"
        return bool(self.cluster.resources("GPU")) if self.cluster else has_gpu(self._nursery)

    def _start_learner(self, settings_file: Path, replicas: int) -> Child:
        plan = self._plan
        command = ["learner", "--config", settings_file, "--out", self._folder.path, "--bind", self._bind]
        command += ["--device", plan.device, "--log-level", plan.log_level, "--linger", 0]
        command += ["--expect-env-servers", self._most_servers, "--expect-replicas", replicas]
        command += [*self._common_flags(), *self._security_flags(), *self._steering]
        return self._spawn(self._nursery, "learner", lambda: [*command, *self._time_left()], plan.http)

    def _add_workers(self, nursery: Nursery, command: list[Any], count: int) -> None:
        plan, role = self._plan, command[0]
        command = [*command, "--log-level", "debug" if plan.log_level == "debug" else "warning"]
        command += self._common_flags()
        if self.cluster:
            gpu = role == "inference" and plan.device == "cuda"
            return self.cluster.start(self._bind, self._key, command, count, gpu)
        command += ["--learner", self._bind.local(), *self._security_flags()]
        if role == "inference":
            command += ["--bind", Address(self._bind.host, 0)]
        self.workers += [self._spawn(nursery, role, lambda: command) for _ in range(count)]

    def _spawn(
        self, nursery: Nursery, role: str, arguments: Callable[[], list[Any]], http: Address | None = None
    ) -> Child:
        if http is None or http.port == 0:
            http = self._stack.enter_context(reserved_port(http.host if http else LOOPBACK))
        return self._adopt(Child(nursery, role, lambda: [*arguments(), "--http", http], http, self._relay))

    def _adopt(self, child: Child) -> Child:
        self._children.append(child)
        self._stack.callback(child.close)
        return child

    def _common_flags(self) -> list[object]:
        return ["--log-format", self._plan.log_format, "--peer-timeout", self._plan.peer_timeout]

    def _security_flags(self) -> list[object]:
        key: list[object] = ["--key", self._key] if self._key else []
        return [*key, "--insecure"] if self._plan.insecure else key

    def _time_left(self) -> list[object]:
        if self._plan.max_seconds is None:
            return []
        return ["--max-time", f"{max(0.0, self._plan.max_seconds - time.monotonic() + self._began):.3f}"]
