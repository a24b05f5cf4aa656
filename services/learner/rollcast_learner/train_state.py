"""The training state: policies, normalisation statistics and algorithms. An update changes it atomically."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import structlog
import torch

from rollcast_config.algorithms import is_offline
from rollcast_config.timeline import Timeline
from rollcast_learner.algorithms.compiling import Compiling
from rollcast_learner.algorithms.ranks import ALONE, Ranks
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.data.episodes import Results, RunningReturns
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.datasets.loading import Loaded, data_by_policy, load_data
from rollcast_learner.league import League
from rollcast_learner.memory_needs import require_memory
from rollcast_learner.policy_learner import make_learners
from rollcast_learner.storage.arrays import Arrays, Points, points_from_arrays, prefixed, within
from rollcast_learner.storage.checkpoints import Checkpoints, RunState
from rollcast_learner.storage.migrations import name_tensors, to_format_4
from rollcast_learner.storage.versions import LiveVersions
from rollcast_learner.warm_start import carry_over, start_from
from rollcast_policy.build import build_policy
from rollcast_policy.contract import check_policy, outputs_of
from rollcast_policy.devices import allowing_tf32
from rollcast_policy.multi_agent import MultiAgentPolicy, members_of
from rollcast_policy.saved import Learned
from rollcast_policy.weights import FlatWeights
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.messages import Weights
from rollcast_proto.schema import Schema
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.variables import Marks

log = structlog.get_logger()

_MOST_KEPT_BYTES = 1 << 28
_MOST_KEPT_NAMES = 20_000
"""A larger state is not copied after each update, so after a failure the run resumes from a checkpoint."""


class TrainState:
    def __init__(
        self,
        run: RunState,
        device: torch.device,
        new: bool,
        checkpoints: Checkpoints | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        """Unless the run is `new`, call `load` next. Self-play stores past versions in `checkpoints`."""
        assert run.provenance.spec is not None
        self.run = run
        self.config = run.config
        self.timeline = Timeline(run.config, run.changes)
        self.points: Points = [None] * run.config.groups
        """The restart points of the envs after the last update's horizon."""
        self._ranks = ranks
        self._checkpoints = checkpoints
        self._device = device
        self._build(run.provenance.spec, new)

    def _build(self, spec: EnvSpec, new: bool) -> None:
        run, config, device, checkpoints = self.run, self.config, self._device, self._checkpoints
        self.spec = spec
        self.policy = build_policy(config, spec, initialise=new, opponents=True).to(device)
        for member in members_of(self.policy):
            check_policy(member)
        self.schema = Schema(config, spec, outputs_of(self.policy))
        self.weights = FlatWeights(self.policy)
        source = start_from(config.init_from, self.policy) if new and config.init_from else None
        self.compiling = Compiling(config)
        data, self.data_sha256 = self._load_data(device, new) if config.data else ([], "")
        self.data_sketch = data[0].sketch if len(data) == 1 else np.zeros(0, np.uint32)
        self.learners = make_learners(config, spec, self.policy, device, data, self.compiling, self._ranks)
        self.columns = [own.prefix + name for own in self.learners for name in own.algorithm.columns]
        if source is not None:
            for learner in self.learners:
                learner.statistics.adopt(source.steps)
            carry_over(source, self.learners)
        if new and not (source and source.steps):
            for learner, dataset in zip(self.learners, data, strict=False):
                learner.statistics.add_data(dataset.buffer)

        plays = spec.agents and not is_offline(config.algo)
        self._returns = RunningReturns(config.env.count, len(spec.agents)) if plays else None
        self._league = None
        if isinstance(self.policy, MultiAgentPolicy) and config.selfplay.pool and checkpoints:
            self._league = League(config, self.policy, run.pool, checkpoints.chunks)
            if new:
                self._league.begin()

        self.versions = LiveVersions(config, self.policy, self.weights)
        self.whole = True
        """False after a failed update that could not be undone."""
        self.undo_point: Snapshot | None = self._snapshot()
        """The state after the last update, without the weights. None once that is too large to copy."""

    @property
    def version(self) -> int:
        return self.run.version

    @property
    def done(self) -> bool:
        return self.version >= self.timeline.last_version

    @property
    def buffers(self) -> dict[str, ReplayBuffer]:
        """The replay buffers, by the prefix of their policies."""
        return {own.prefix: own.buffer for own in self.learners if own.buffer is not None}

    def update(self, horizon: Horizon, check: Callable[[Horizon, Array], None]) -> dict[str, float]:
        """Train on one horizon, add the next version of the weights, and return the metrics.

        The update is undone if it fails, or if `check` raises for the new weights.
        """
        try:
            metrics, weights = self._train(horizon)
            check(horizon, weights)
            self.undo_point = self._snapshot() if self.undo_point and _is_small(self.undo_point) else None
        except BaseException:
            self._undo()
            raise
        self.versions.add(self.version + 1, weights)
        self.run.version += 1
        return metrics

    def live_weights(self) -> dict[int, Weights]:
        """The replicas' messages, by version. Each has the settings of the first horizon that it acts in."""
        lag = self.config.rollout.lag
        return {
            version: Weights(
                version=version,
                values=values,
                settings=self.timeline.values_at(version and version + lag),
                change=self.timeline.env_at(version + lag),
                compiled=self.compiling.acts_compiled(version),
                frozen=list(self.versions.frozen.values()),
            )
            for version, values in self.versions.items()
        }

    def warnings(self) -> dict[str, str]:
        """The current health warnings, by kind. With several policies, each kind has its policy's prefix."""
        fault = self.compiling.record.suspect or self.compiling.record.fault
        slower = {"compiled_step": f"{fault}. Plain torch has taken over, which is slower"} if fault else {}
        limits, late = self.learners[0].limits, self.done or self.version >= 0.8 * self.config.horizons
        return (
            slower
            | (limits.warnings(late) if limits else {})
            | {
                learner.prefix + kind: f"{learner.role.name}: {text}" if learner.prefix else text
                for learner in self.learners
                for kind, text in learner.health.current().items()
            }
        )

    def handover(self) -> dict[str, float]:
        """The learned settings that `--init-from` inherits. Several policies may disagree, so give none."""
        return self.learners[0].algorithm.handover() if len(self.learners) == 1 else {}

    def learned(self) -> Learned:
        """What the algorithms have learned besides the policy, to store in a policy file."""
        arrays: Arrays = {}
        for learner in self.learners:
            arrays |= prefixed(f"{learner.prefix}algorithm", learner.carried())
        return Learned(type(self.learners[0].algorithm).__name__, arrays)

    def save(self) -> Snapshot:
        """A snapshot of the whole state, with the array names of a checkpoint."""
        kept = self.undo_point or self._snapshot()
        return Snapshot(kept.arrays | self.versions.to_arrays(), kept.values)

    def frozen_names(self) -> list[str]:
        """The names of the arrays in `save` that will probably be unchanged in the next checkpoint."""
        return [f"weights/{self.version}/{name}" for name in self.versions.frozen]

    def load(self, arrays: Arrays) -> Snapshot:
        """Resume from a checkpoint's arrays, and return its snapshot in the current format."""
        assert self._checkpoints is not None
        saved = Snapshot(arrays, self.run.algorithm)
        if self.run.format == 1:
            saved = name_tensors(arrays, self.save(), self.policy)
        if self.run.format < 4:
            saved = to_format_4(saved, self.spec, type(self.learners[0].algorithm))
        self.restore(saved)
        if self.buffers:
            self._checkpoints.fill(self.buffers, self.run)
            self.undo_point = self._snapshot()
        self.points = points_from_arrays(arrays | saved.arrays, self.config.groups)
        return saved

    def restore(self, saved: Snapshot) -> None:
        self.versions.restore(self.version, saved.arrays)
        self.weights.write(self.versions[self.version])
        self._restore(saved)
        self.undo_point = self._snapshot()

    def grow(self, spec: EnvSpec) -> None:
        """Rebuild everything for a `spec` with larger size bounds, and restore the state into it.

        The overflow that causes this comes at the same update in every repeat, so no checkpoint is needed.
        """
        saved, buffers, before = self.save(), self.buffers, dict(vars(self))
        try:
            require_memory(self.config, spec, self.run.provenance.time_limit)
            self._build(spec, new=False)
            self.restore(saved)
            for rows, buffer in zip(buffers.values(), self.buffers.values(), strict=True):
                buffer.empty(rows.oldest, keeps_last_frames=True)
                for _, stretch in rows.stretches(rows.oldest):
                    buffer.load(stretch)
            self.undo_point = self._snapshot()
        except BaseException as error:
            vars(self).update(before)
            if not isinstance(error, UsageError):
                raise
            raise UsageError(
                f"an observation was past its bound, and the run cannot go on with {spec}. Set env.max_items "
                f"to the most that an observation can have, in a new --out. Growing failed because {error}"
            ) from None
        self.run.provenance.spec = spec
        self.run.provenance.probe = ""
        if names := self.unrestored(saved):
            self.run.provenance.note(f"growing a size bound lost the algorithm's {names[0]}")
        self.points = [point and point.model_copy(update={"checksum": 0}) for point in self.points]
        log.info("raised a size bound that an observation exceeded", bounds=spec.item_bounds)

    def marks(self) -> Marks:
        return {name: mark for own in self.learners for name, mark in own.algorithm_state.marks().items()}

    def unrestored(self, saved: Snapshot) -> list[str]:
        """The algorithms' attributes that `restore` could not bring back as they were saved."""
        lost = (own.algorithm_state.unrestored(own.algorithm_part(saved)) for own in self.learners)
        return sorted((name for names in lost for name in names), key="self".__eq__)

    def _train(self, horizon: Horizon) -> tuple[dict[str, float], Array]:
        """Run every policy's update, and return the metrics and the new weights."""
        values = self.timeline.values_at(self.version)
        change = self.timeline.env_at(self.version)
        horizon.env_attributes = change.values if change else {}
        metrics: dict[str, float] = {}
        self.compiling.begin_update(horizon.number, horizon.acting_difference)
        with allowing_tf32(self.config.learner.tf32):
            for learner in self.learners:
                metrics |= learner.update(horizon, values)
        self._ranks.confirm()
        self.compiling.end_update()
        if self.compiling.record.suspect:
            self.run.provenance.note(self.compiling.record.suspect)
        weights = self.weights.read()
        losses = [metrics[name] for name in self.columns if name in metrics]
        if not (all(map(math.isfinite, losses)) and self.weights.are_finite(weights)):
            raise RollcastError(
                f"the loss is not finite in update {self.version + 1}, at {self.run.steps} steps. "
                "Try a lower learning rate, or smaller rewards, in a new --out."
            )
        if self._returns is not None:
            results = self._returns.add(horizon)
            self._score_policies(horizon, results)
            if self._league is not None:
                metrics |= self._league.advance(horizon, results)
                weights = self.weights.read()
        return metrics, weights

    def _undo(self) -> None:
        self.whole = False
        self.weights.write(self.versions[self.version])
        if self.undo_point is not None:
            self._restore(self.undo_point)
            self.whole = True

    def _load_data(self, device: torch.device, new: bool) -> tuple[list[Loaded], str]:
        """Each policy's dataset, and one hash of them all."""
        provenance = self.run.provenance
        sets = zip(data_by_policy(self.config, self.spec), members_of(self.policy), strict=True)
        began_with = None if new else provenance.data
        first, *others = loaded = [
            load_data(self.config.model_copy(update={"data": name}), spec, own.state_size, device, began_with)
            for (name, spec), own in sets
        ]
        if first.reread:
            provenance.note("the release that began the run took other steps from the same dataset")
            provenance.data = first.sha256
        joined = hashlib.sha256("".join(own.sha256 for own in loaded).encode()).hexdigest()
        return loaded, joined if others else first.sha256

    def _score_policies(self, games: Horizon, results: Results) -> None:
        """With several policies, add each one's return to the episode infos, so that it is logged."""
        if len(self.learners) > 1:
            games.episode_infos = [dict(info) for info in games.episode_infos or [{}] * len(results.returns)]
            for learner in self.learners:
                means = results.returns[:, [seat.number for seat in learner.role.seats]].mean(1)
                for info, mean in zip(games.episode_infos, means.tolist(), strict=True):
                    info[f"{learner.prefix}mean_return"] = mean

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(values={"compiling": self.compiling.state()})
        for name, part in self._game_parts().items():
            snapshot.arrays |= prefixed(name, part.state())
        for learner in self.learners:
            own = learner.snapshot()
            snapshot.arrays |= own.arrays
            snapshot.values |= own.values
        return snapshot

    def _restore(self, saved: Snapshot) -> None:
        self.compiling.restore(saved.values.get("compiling", {}))
        for name, part in self._game_parts().items():
            part.restore(within(name, saved.arrays))
        for learner in self.learners:
            learner.restore(saved)

    def _game_parts(self) -> dict[str, RunningReturns | League]:
        parts: dict[str, RunningReturns | League | None] = {"returns": self._returns, "league": self._league}
        return {name: part for name, part in parts.items() if part is not None}


def _is_small(snapshot: Snapshot) -> bool:
    size = sum(array.nbytes for array in snapshot.arrays.values())
    return size <= _MOST_KEPT_BYTES and len(snapshot.arrays) + len(snapshot.values) <= _MOST_KEPT_NAMES
