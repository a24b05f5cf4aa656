"""`rollcast train --ray`: a Ray cluster places and restarts the workers. Data still flows over ZeroMQ."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rollcast.launch.signals import keeping_handlers
from rollcast_proto.errors import RollcastError, UsageError, missing_extra
from rollcast_runtime.processes import Child, Work

MOST_RESTARTS = 100
"""How often Ray starts one worker again, after its process or its node has died."""
_RESERVING_SECONDS = 60.0


def _run_on_node(role: str, work: Work, folder: str, port: int) -> RollcastError | None:
    """Run a worker on a Ray node. Raising makes Ray restart it, while a returned error is final."""
    if Path(folder).is_dir():
        os.chdir(folder)
    with contextlib.closing(Child(role, work)) as child:
        child.tell_port(port)
        while child.poll(1.0) is None:
            pass
        if not (child.done or child.error()):
            raise ChildProcessError(f"the {role} ended with status {child.poll()}")
        return child.error()


class RayTask:
    """A worker on whichever node Ray chooses, with the interface of a `Child`."""

    def __init__(self, ray: Any, submit: Callable[[int], Any], needs_port: bool) -> None:
        """With `needs_port`, the task is not submitted until `tell_port` is called."""
        self._ray = ray
        self._submit = submit
        self._needs_port = needs_port
        self.start()

    def start(self) -> None:
        self._port = 0
        self._task = None if self._needs_port else self._submit(0)
        self._error: RollcastError | None = None
        self.done = False
        """Whether `keep_alive` has seen the task finish."""

    def tell_port(self, port: int) -> None:
        """Submit the task again if the port has changed, since a running task cannot receive messages."""
        if port not in (0, self._port):
            self.kill()
            self._port = port
            self._task = self._submit(port)

    def poll(self) -> int | None:
        try:
            self.keep_alive()
        except RollcastError:
            return 1
        return 0 if self.done else None

    def error(self) -> RollcastError | None:
        """The error that its work ended with, as far as `poll` has seen."""
        return self._error

    def keep_alive(self) -> None:
        """Raise the task's final error, if it has one. Ray itself does the restarting."""
        if self._task is None or not self._ray.wait([self._task], timeout=0)[0]:
            return
        try:
            self._error = self._ray.get(self._task)
        except self._ray.exceptions.RayError as failure:
            raise RollcastError(f"Ray could not keep a worker running: {failure}") from None
        if self._error:
            raise self._error
        self.done = True

    def stop(self) -> None:
        self.kill()

    def kill(self) -> None:
        if self._task is not None:
            self._ray.cancel(self._task, force=True)

    def close(self, patience: float = 0.0) -> None:
        """The cluster cleans up after its tasks."""


class _GpuHolder:
    def gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


class RayCluster:
    def __init__(self, address: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise missing_extra("--ray", "ray") from None
        self._ray: Any = ray
        self.workers: list[RayTask] = []
        try:
            with keeping_handlers():
                self._ray.init(address=address, logging_level="error", log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise UsageError(f"no Ray cluster answers at {address}: {error}") from None
        self.own_host: str = self._ray.util.get_node_ip_address()

    def resources(self, kind: str) -> int:
        """How many of `CPU` or `GPU` the cluster has."""
        return int(self._ray.cluster_resources().get(kind, 0))

    def has_gpu_here(self) -> bool:
        own = self._ray.get_runtime_context().get_node_id()
        return any(node["NodeID"] == own and node["Resources"].get("GPU") for node in self._ray.nodes())

    def reserve_gpu_here(self, share: float) -> str:
        """Reserve a share of one of this machine's GPUs against Ray's tasks, and return the GPU's id."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(self._ray.get_runtime_context().get_node_id(), soft=False)
        holder = self._ray.remote(_GpuHolder).options(num_cpus=0, num_gpus=share, scheduling_strategy=here)
        self._holder = holder.remote()
        try:
            return str(self._ray.get(self._holder.gpu.remote(), timeout=_RESERVING_SECONDS))
        except self._ray.exceptions.GetTimeoutError:
            raise UsageError(
                "the learner runs on this machine, but other work on Ray holds all its GPUs. "
                "Wait for that, or start the run on another node."
            ) from None

    def submit(
        self,
        role: str,
        work: Work,
        cores: int,
        gpus: float,
        restarts: int = MOST_RESTARTS,
        needs_port: bool = True,
    ) -> RayTask:
        """Submit a task, which Ray restarts up to `restarts` times if its process or its node dies."""
        task = self._ray.remote(_run_on_node).options(
            name=f"rollcast {role}",
            num_cpus=cores,
            num_gpus=gpus,
            max_retries=restarts,
            retry_exceptions=[ChildProcessError],
            scheduling_strategy="SPREAD",
        )
        return RayTask(self._ray, partial(task.remote, role, work, str(Path.cwd())), needs_port)

    def check(self) -> None:
        """Raise if a worker cannot be kept running. The learner reports a failed run itself."""
        for task in self.workers:
            if task.poll() and (task.error() is None or isinstance(task.error(), UsageError)):
                task.keep_alive()

    def close(self) -> None:
        for task in self.workers:
            task.kill()
        self._ray.shutdown()
