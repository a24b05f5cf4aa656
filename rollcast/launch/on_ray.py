"""`rollcast train --ray`: a Ray cluster places and restarts the workers. Data still flows over ZeroMQ."""

import contextlib
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollcast.launch.children import Child
from rollcast.launch.nursery import Nursery
from rollcast.launch.signals import keeping_handlers
from rollcast_proto.errors import RollcastError, UsageError, missing_extra
from rollcast_runtime.address import Address
from rollcast_runtime.keys import generate_key

MOST_RESTARTS = 100
"""How often Ray starts one worker again, after its process or its node has died."""
_RESERVING_SECONDS = 60.0


def _run_worker(arguments: list[str], key: str | None, folder: str) -> RollcastError | None:
    """One worker's life on a Ray node. Raising makes Ray start it again; an error returned is final."""
    if Path(folder).is_dir():
        os.chdir(folder)
    with tempfile.NamedTemporaryFile("w") as key_file, contextlib.closing(Nursery(())) as nursery:
        key_file.write(key or "")
        key_file.flush()
        child = Child(nursery, arguments[0], lambda: [*arguments, *(["--key", key_file.name] if key else [])])
        try:
            while child.poll() is None:
                time.sleep(0.2)
            if not (child.done or child.error()):
                raise ChildProcessError(f"the {child.role} ended with status {child.poll()}")
            return child.error()
        finally:
            child.close()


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
        self._tasks: list[Any] = []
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
        """Keep Ray's tasks off that much of one of this machine's GPUs, and give its id."""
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

    def make_key(self, folder: Path) -> Path:
        """A key for this run alone. It reaches the workers inside their Ray tasks."""
        generate_key(folder / "run.key")
        return folder / "run.key"

    def start(
        self, learner: Address, key: Path | None, command: Sequence[object], count: int, gpus: float
    ) -> None:
        if learner.wildcard:
            learner = Address(self.own_host, learner.port)
        arguments = [str(word) for word in (*command, "--learner", learner)]
        self._tasks += [
            self.submit(arguments, key.read_text() if key else None, 1, gpus) for _ in range(count)
        ]

    def submit(
        self, arguments: list[str], key: str | None, cores: int, gpus: float, restarts: int = MOST_RESTARTS
    ) -> Any:
        """A task that runs one `rollcast` command, and runs it again if its process or its node dies."""
        task = self._ray.remote(_run_worker).options(
            name=f"rollcast {arguments[0]}",
            num_cpus=cores,
            num_gpus=gpus,
            max_retries=restarts,
            retry_exceptions=[ChildProcessError],
            scheduling_strategy="SPREAD",
        )
        return task.remote(arguments, key, str(Path.cwd()))

    def outcome(self, task: Any) -> tuple[bool, RollcastError | None]:
        """Whether the task has ended for good, and the error that its command ended with."""
        if not self._ray.wait([task], timeout=0)[0]:
            return False, None
        try:
            return True, self._ray.get(task)
        except self._ray.exceptions.RayError as failure:
            raise RollcastError(f"Ray could not keep a worker running: {failure}") from None

    def cancel(self, task: Any) -> None:
        self._ray.cancel(task, force=True)

    def check(self) -> None:
        """Raise if a worker has ended for good with an error."""
        for task in list(self._tasks):
            over, error = self.outcome(task)
            if over:
                self._tasks.remove(task)
            if isinstance(error, UsageError):  # the learner reports a failed run itself
                raise error

    def close(self) -> None:
        for task in self._tasks:
            self.cancel(task)
        self._ray.shutdown()


class RayFollower:
    """A learner other than rank 0. Ray does not restart it, since all must start together."""

    def __init__(self, cluster: RayCluster, command: Sequence[object], gpus: float) -> None:
        self._cluster = cluster
        self._arguments = [str(word) for word in command]
        self._gpus = gpus
        self.start()

    def start(self) -> None:
        self._error: RollcastError | None = None
        self._task = self._cluster.submit(self._arguments, None, 1, self._gpus, restarts=0)

    def poll(self) -> int | None:
        try:
            over, self._error = self._cluster.outcome(self._task)
        except RollcastError:
            return 1
        return int(bool(self._error)) if over else None

    def error(self) -> RollcastError | None:
        return self._error

    def kill(self) -> None:
        self._cluster.cancel(self._task)
