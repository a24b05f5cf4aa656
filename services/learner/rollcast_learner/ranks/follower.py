"""A rank other than 0. It makes the same updates as rank 0, and has no workers and no folder."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import safetensors.numpy
import structlog
import torch
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from rollcast_config.changes import Change
from rollcast_config.settings import validate
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.loop import Source, Writer, train
from rollcast_learner.ranks.broadcaster import Broadcaster
from rollcast_learner.ranks.group import RankGroup, RankLost
from rollcast_learner.ranks.leader import compare
from rollcast_learner.storage.checkpoints import RunState
from rollcast_learner.train_state import TrainState
from rollcast_policy.devices import choose_device, describe_device, work_on
from rollcast_proto.errors import RollcastError
from rollcast_proto.messages import Weights
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.address import Place
from rollcast_runtime.health import Health, serve_http
from rollcast_runtime.service import ServiceOptions
from rollcast_runtime.source_files import source_files
from rollcast_runtime.system import stop_signals
from rollcast_runtime.usercode import also_look_in

log = structlog.get_logger()


def follow(options: ServiceOptions, place: Place, device_name: str) -> NoReturn:
    """Train until rank 0 ends. A stop signal is forwarded to rank 0, so that it saves first."""
    work_on(device := choose_device(device_name, place.local_rank))
    registry = CollectorRegistry()
    ProcessCollector(namespace="rollcast", registry=registry)
    version = Gauge("rollcast_version", "The newest version of the weights.", registry=registry)
    health = Health(registry)
    if options.http:
        serve_http(options.http, health, registry)
    health.wait_for("the other learners")
    try:
        group = RankGroup(place, device, options.peer_timeout)
        broadcaster = Broadcaster(group, _exit)
    except RankLost as error:
        _exit(error)
    for number in stop_signals():
        signal.signal(number, lambda number, _: setattr(broadcaster, "stop_signal", number))
    health.wait_for("rank 0 to start the run")
    try:
        state = _FollowerState(group, device, broadcaster.receive()[1])
        source = _RankZero(broadcaster, state, device)
        health.wait_for(None)
        for _ in train(state, source, Writer()):
            version.set(state.version)
        while True:  # rank 0 may still send its state, and then ends this process
            source.next()
    except RankLost as error:
        _exit(error)
    except RollcastError as error:
        group.fail(error)
        _exit(error.exit_status)
    except Exception:
        log.exception("this learner has crashed", rank=place.rank)
        _exit(1)


def _exit(end: int | RollcastError) -> NoReturn:
    """Exit immediately, since another thread may be stuck in a collective."""
    if isinstance(end, RollcastError):
        log.info("another learner is gone, so this one ends too", cause=str(end))
    os._exit(end if isinstance(end, int) else 1)


class _FollowerState(TrainState):
    def __init__(self, group: RankGroup, device: torch.device, begun: dict[str, Any]) -> None:
        for folder in begun["folders"]:  # in which rank 0 has found code that is trusted
            also_look_in(Path(folder))
        self._group = group
        run = RunState.model_validate(begun["run"] | {"config": validate(begun["run"]["config"])})
        super().__init__(run, device, new=False, ranks=group)

    def update(self, horizon: Horizon, check: Callable[[Horizon, Array], None]) -> dict[str, float]:
        metrics = super().update(horizon, check)
        compare(self._group, self)
        return metrics


class _RankZero(Source):
    """Experience from rank 0, which `LeaderState` sends among its other orders."""

    def __init__(self, broadcaster: Broadcaster, state: TrainState, device: torch.device) -> None:
        super().__init__()
        self._broadcaster = broadcaster
        self._state = state
        self._device = device

    def next(self) -> Horizon:
        while True:
            kind, details, data = self._broadcaster.receive()
            arrays = safetensors.numpy.load(data[0]) if data else {}
            if kind == "update":
                for change in details["changes"]:
                    self._state.timeline.add(Change(**change))
                return Horizon.from_parts(arrays, details["horizon"])
            self._broadcaster.group.gather(self._handle_order(kind, details, arrays))

    def start(self, state: TrainState) -> None:
        """Rank 0 alone has envs."""

    def publish(self, weights: dict[int, Weights]) -> None:
        """Rank 0 alone has workers."""

    def _handle_order(self, kind: str, details: Any, arrays: dict[str, Array]) -> Any:
        """Carry out an order other than an update, and return the reply for rank 0."""
        if kind == "report":
            return describe_device(self._device), source_files.hashes(), self._state.data_sha256
        if kind == "state":
            self._state.restore(Snapshot(arrays, details))
        elif kind == "grow":
            self._state.grow(EnvSpec(**details))
        elif kind == "transitions":
            buffer, first = self._state.buffers[details[0]], details[1]
            if first is not None:
                buffer.empty(first, keeps_last_frames=True)
            buffer.load(arrays)
        return None
