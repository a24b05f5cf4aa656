"""The training loop. The learner's service, its other ranks, `--debug` and `verify` all run this one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.storage.arrays import Points
from rollcast_learner.train_state import TrainState
from rollcast_proto.bounds import grown
from rollcast_proto.errors import TooManyItems
from rollcast_proto.messages import Weights
from rollcast_proto.spaces import Array

Row = dict[str, Any]
"""One update's row of progress.csv."""


def train(state: TrainState, source: "Source", writer: "Writer") -> Iterator[Row]:
    """Train until the run is done or the source stops, and yield after each update."""
    while not state.done:
        try:
            horizon = source.next()
        except TooManyItems as overflow:
            state.grow(grown(state.spec, state.config.env, overflow))
            source.start(state)
            continue
        if horizon is None:
            return
        writer.begin_update()
        metrics = state.update(horizon, writer.check) | source.times
        state.points = source.points
        try:
            writer.run_callbacks(horizon, metrics)  # their changes travel with the weights
            source.publish(state.live_weights())
        finally:
            row = writer.record(horizon, metrics)  # log and checkpoint while the next rollout runs
        del horizon  # or it would stay in memory beside the next
        yield row


class Source(ABC):
    """Where experience comes from."""

    def __init__(self) -> None:
        self.points: Points = []
        """Each group's restart point, which rebuilds its envs as they were after the latest horizon."""
        self.times: dict[str, float] = {}
        """The seconds that the latest horizon spent on stepping, inference and transfer."""

    @abstractmethod
    def start(self, state: TrainState) -> None:
        """Rebuild the envs from `state.points`, and act with the state's weights."""

    @abstractmethod
    def next(self) -> Horizon | None:
        """The horizon that the next update trains on, or None if the run is to stop."""

    @abstractmethod
    def publish(self, weights: dict[int, Weights]) -> None:
        """Act with these versions from now on."""


class Writer:
    """Hooks that run around each update. These defaults do nothing, as ranks other than 0 require."""

    def begin_update(self) -> None:
        pass

    def check(self, horizon: Horizon, weights: Array) -> None:
        """Check the weights that an update produced. Raising undoes the update."""

    def run_callbacks(self, horizon: Horizon, metrics: Mapping[str, float]) -> None:
        pass

    def record(self, horizon: Horizon, metrics: Mapping[str, float]) -> Row:
        return dict(metrics)
