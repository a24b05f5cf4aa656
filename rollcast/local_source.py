"""Experience from envs in this process: the services' own groups and engine, with no sockets between them."""

import math
import time
from functools import partial

import torch

from rollcast_env_server.envs.base import Watch
from rollcast_env_server.group import Group
from rollcast_env_server.inspection.report import inspect_env
from rollcast_inference.engine import Engine
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.run import EnvSource
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.train_state import TrainState
from rollcast_learner.workers.coordinator import start_message
from rollcast_learner.workers.rollouts import changes_for
from rollcast_proto import codec, restart
from rollcast_proto.checks import Checks
from rollcast_proto.config import Config
from rollcast_proto.errors import TooManyItems, UsageError
from rollcast_proto.messages import ActionHistory, Fault, Fragment, Grant, Weights
from rollcast_runtime.runfolder import RunFolder


class LocalSource(EnvSource):
    def __init__(
        self, folder: RunFolder, device: torch.device, deadline: float = math.inf, probe: bool = True
    ) -> None:
        """Collection stops at `deadline`. Without `probe`, a new run's env is assumed to be repeatable."""
        super().__init__(folder)
        self.groups: list[Group] = []
        self._device = device
        self._deadline = deadline
        self._probe = probe

    def inspect(self, config: Config, provenance: Provenance) -> None:
        report = inspect_env(config.env, config.atari, probe=self._probe and provenance.spec is None)
        if refusal := provenance.admit(report, config.env.accept_new_code):
            raise UsageError(f"this process cannot serve the run: {refusal}")

    def acts_on_gpu(self) -> bool:
        return self._device.type == "cuda"

    def start(self, state: TrainState) -> None:
        self._state = state
        self.points = state.points
        if state.done:
            return
        self._checks = Checks(state.schema)
        self.engine = Engine(start_message(state.schema, replica=True), self._device)
        self.publish(state.live_weights())
        self.rebuild_groups()

    def next(self) -> Horizon | None:
        if self.is_stopping():
            return None
        fragments = self.collect()
        for note in (note for fragment in fragments for note in fragment.notes):
            self._state.run.provenance.note(note)
        return Horizon(self._state.config, self._state.spec, fragments)

    def is_stopping(self) -> bool:
        return time.monotonic() > self._deadline

    def one_more(self) -> Horizon | None:
        fragments = self.collect()
        if any(fragment.notes for fragment in fragments):
            return None
        return Horizon(self._state.config, self._state.spec, fragments)

    def publish(self, weights: dict[int, Weights]) -> None:
        for version in weights.values():
            self.engine.load(version)

    def rebuild_groups(self) -> None:
        """Recreate every env and replay its actions, as after the loss of all env servers."""
        self.close()
        state, horizon = self._state, self._state.version
        self._overflows: dict[int, TooManyItems] = {}  # by group
        for number, point in enumerate(self.points):
            changes = changes_for(state.timeline, state.config, horizon, point)
            grant = Grant(group=number, lease=1, horizon=horizon, point=point, changes=changes)
            if horizon and not (point or state.config.rollout.whole_episodes):
                grant.note = "a group started fresh episodes, since it had no log to replay"
            watch = Watch(on_fault=partial(self._note_fault, number))
            gpu = self._device if self.acts_on_gpu() and state.run.provenance.on_gpu else None
            self.groups.append(Group(state.schema, grant, watch, gpu))
            try:
                list(self.groups[-1].prepare())
            except TooManyItems as error:
                self._overflows[number] = error

    def collect(self) -> list[Fragment]:
        """Step every group through one horizon."""
        batcher = self.engine.make_batcher()
        self.points = list(self.points)
        fragments, overflows = {}, self._overflows
        for _ in range(self._state.config.rollout.horizon):
            for group in self.groups:
                if group.number not in overflows and group.number not in fragments:
                    batcher.add(group.exchange)
            while batch := self.engine.answer(batcher):
                for group in (self.groups[exchange.group] for exchange in batch):
                    try:
                        if fragment := group.act():
                            fragments[group.number] = self._receive(fragment)
                            list(group.between_horizons())
                    except TooManyItems as error:
                        overflows[group.number] = error
        if overflows:
            names = {name for error in overflows.values() for name in error.names}
            raise TooManyItems(str(overflows[min(overflows)]), names)
        return [fragments[number] for number in sorted(fragments)]

    def close(self) -> None:
        while self.groups:
            self.groups.pop().close()

    def _note_fault(self, group: int, traceback: str, history: ActionHistory) -> None:
        self._keep_fault(self._state, Fault(group=group, traceback=traceback, history=history))

    def _receive(self, sent: Fragment) -> Fragment:
        fragment = codec.decode([bytes(frame) for frame in codec.encode(sent)])
        assert isinstance(fragment, Fragment)
        self._checks.fragment(fragment)
        if self._state.config.env.replay and self._state.run.provenance.repeatable:
            self.points[fragment.group] = restart.advance(self.points[fragment.group], fragment)
        return fragment
