"""Where a sweep's runs are trained: each is a `rollcast train`, here or on a node of a Ray cluster."""

import contextlib
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Protocol

from rollcast.launch.children import Child
from rollcast.launch.nursery import WITHOUT_TORCH, Nursery
from rollcast.launch.on_ray import RayCluster
from rollcast_runtime.streams import write_line

_SAVING_SECONDS = 60.0


class Job(Protocol):
    def is_over(self) -> bool:
        """Raises the run's error, if it ended with one."""

    def stop(self) -> None:
        """Ask it to save and end."""

    def close(self) -> None: ...


Starter = Callable[[list[str]], Job]


class _LocalJob:
    def __init__(self, nursery: Nursery, arguments: list[str]) -> None:
        self._child = Child(nursery, "run", lambda: arguments, relay=partial(write_line, sys.stderr))

    def is_over(self) -> bool:
        self._child.keep_alive()
        return self._child.done

    def stop(self) -> None:
        self._child.signal(signal.SIGTERM)

    def close(self) -> None:
        self._child.close(_SAVING_SECONDS)


class _RayJob:
    def __init__(self, cluster: RayCluster, arguments: list[str], cores: int, gpus: float) -> None:
        self._cluster = cluster
        self._task = cluster.submit(arguments, None, cores, gpus)

    def is_over(self) -> bool:
        over, error = self._cluster.outcome(self._task)
        if error is not None:
            raise error
        return over

    def stop(self) -> None:
        self._cluster.cancel(self._task)

    def close(self) -> None:
        """The cluster cleans up after its tasks."""


def local_starter(stack: contextlib.ExitStack) -> Starter:
    nursery = stack.enter_context(contextlib.closing(Nursery(WITHOUT_TORCH)))
    return lambda arguments: _LocalJob(nursery, arguments)


def ray_starter(cluster: RayCluster, cores: int, gpus: float) -> Starter:
    return lambda arguments: _RayJob(cluster, arguments, cores, gpus)
