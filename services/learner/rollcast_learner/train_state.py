"""All that an update changes, wholly or not at all: the policies, their statistics and the algorithms."""

import hashlib
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import structlog
import torch

from rollcast_config.algorithms import is_offline
from rollcast_config.roles import roles
from rollcast_config.timeline import Timeline
from rollcast_learner.algorithms.compiling import Compiling
from rollcast_learner.algorithms.ranks import ALONE, Ranks
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.data.agent_steps import AgentSteps
from rollcast_learner.data.episodes import Results, RunningReturns
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.datasets.loading import Loaded, data_by_policy, load_data
from rollcast_learner.league import League
from rollcast_learner.memory_needs import require_memory
from rollcast_learner.policy_learner import PolicyLearner
from rollcast_learner.storage.arrays import Arrays, Points, points_from_arrays, prefixed, within
from rollcast_learner.storage.checkpoints import Checkpoints, RunState
from rollcast_learner.storage.migrations import name_tensors, to_format_4
from rollcast_learner.warm_start import carry_over, start_from
from rollcast_policy.build import build_policy
from rollcast_policy.contract import check_policy, outputs_of
from rollcast_policy.devices import allowing_tf32
from rollcast_policy.multi_agent import MultiAgentPolicy, members_of, own_tensors
from rollcast_policy.saved import Learned
from rollcast_policy.weights import FlatWeights, mismatch
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.messages import Weights
from rollcast_proto.schema import Schema
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.variables import Marks

log = structlog.get_logger()

_DIGESTED = 1 << 14
_MOST_KEPT_BYTES = 1 << 28
_MOST_KEPT_NAMES = 20_000
"""A larger state is not copied after every update, so a failure goes back to the last checkpoint."""


class _Stateful(Protocol):
    def state(self) -> Arrays: ...

    def restore(self, state: Mapping[str, Array]) -> None: ...


class TrainState:
    def __init__(
        self,
        run: RunState,
        device: torch.device,
        new: bool,
        checkpoints: Checkpoints | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        """Unless it is `new`, call `load` next. Self-play keeps its past versions among the `checkpoints`."""
        assert run.provenance.spec is not None
        self.run = run
        self.config = run.config
        self.timeline = Timeline(run.config, run.changes)
        self.points: Points = [None] * run.config.groups
        """Where the envs stand after the last update's horizon."""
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
        self.learners = self._make_learners(device, data)
        self.columns = [own.prefix + name for own in self.learners for name in own.algorithm.columns]
        if source is not None:
            for learner in self.learners:
                learner.statistics.adopt(source.steps)
            heirs = {learner.prefix: learner.carry_on for learner in self.learners}
            carry_over(source, type(self.learners[0].algorithm), heirs)
        if new and not (source and source.steps):
            for learner, dataset in zip(self.learners, data, strict=False):
                learner.statistics.add_data(dataset.buffer)

        plays = spec.agents and not is_offline(config.algo)
        self._returns = RunningReturns(config.env.count, len(spec.agents)) if plays else None
        self._league = None
        if isinstance(self.policy, MultiAgentPolicy) and config.selfplay.pool and checkpoints:
            self._league = League(config, self.policy, run.pool, checkpoints)
            if new:
                self._league.begin()

        self.versions = {0: self.weights.read()}
        """The weights that replicas may still need."""
        own = own_tensors(self.policy)
        self._frozen = {name: place for name, place in self.weights.frozen_ranges().items() if name in own}
        """Those that no version has changed in this learner's life. A replica is sent them only once."""
        self.whole = True
        """False after a failed update that could not be undone."""
        self._kept: Snapshot | None = self._snapshot()

    @property
    def version(self) -> int:
        return self.run.version

    @property
    def done(self) -> bool:
        return self.version >= self.timeline.last_version

    @property
    def buffers(self) -> dict[str, ReplayBuffer]:
        """By the prefix of their policies."""
        return {own.prefix: own.buffer for own in self.learners if own.buffer is not None}

    def update(self, horizon: Horizon, check: Callable[[Horizon, Array], None]) -> dict[str, float]:
        """Train on one horizon, add the next version, and give the metrics.

        If that fails, or `check` raises for the new weights, it is undone.
        """
        try:
            metrics, weights = self._train(horizon)
            check(horizon, weights)
            self._kept = self._snapshot() if self._kept and _is_small(self._kept) else None
        except BaseException:
            self._undo()
            raise
        self.versions[self.version + 1] = weights
        self._thaw()
        self.run.version += 1
        self.versions.pop(self.version - self.config.rollout.lag - 1, None)
        return metrics

    def live_weights(self) -> dict[int, Weights]:
        """By version, what the replicas need. Each has the settings of the first horizon that it acts in."""
        lag = self.config.rollout.lag
        return {
            version: Weights(
                version=version,
                values=values,
                settings=self.timeline.values_at(version and version + lag),
                change=self.timeline.env_at(version + lag),
                compiled=self.compiling.acts_compiled(version),
                frozen=list(self._frozen.values()),
            )
            for version, values in self.versions.items()
        }

    def warnings(self) -> dict[str, str]:
        """The health warnings that hold now, by kind. With several policies, a kind has its one's prefix."""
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
        """With several policies, the settings that they have learned may differ, so there are none."""
        return self.learners[0].algorithm.handover() if len(self.learners) == 1 else {}

    def learned(self) -> Learned:
        """What the algorithms have learned beside the policy, for its file."""
        arrays: Arrays = {}
        for learner in self.learners:
            arrays |= prefixed(f"{learner.prefix}algorithm", learner.carried())
        return Learned(type(self.learners[0].algorithm).__name__, arrays)

    def save(self) -> Snapshot:
        """The arrays are named as in a checkpoint."""
        kept = self._kept or self._snapshot()
        arrays = dict(kept.arrays)
        for version, values in self.versions.items():
            named = self.weights.named(values).items()
            numpy = {name: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for name, t in named}
            arrays |= prefixed(f"weights/{version}", numpy)
        return Snapshot(arrays, kept.values)

    def frozen_names(self) -> list[str]:
        """Of the arrays in `save` that the next checkpoint is likely to hold again."""
        return [f"weights/{self.version}/{name}" for name in self._frozen]

    def load(self, arrays: Arrays) -> Snapshot:
        """Go on from a checkpoint's arrays. Gives what it had saved, in today's format."""
        assert self._checkpoints is not None
        saved = Snapshot(arrays, self.run.algorithm)
        if self.run.format == 1:
            saved = name_tensors(arrays, self.save(), self.policy)
        if self.run.format < 4:
            saved = to_format_4(saved, self.spec, type(self.learners[0].algorithm))
        self.restore(saved)
        if self.buffers:
            self._checkpoints.fill(self.buffers, self.run)
            self._kept = self._snapshot()
        self.points = points_from_arrays(arrays | saved.arrays, self.config.groups)
        return saved

    def restore(self, saved: Snapshot) -> None:
        live = range(max(0, self.version - self.config.rollout.lag), self.version + 1)
        self.versions = {kept: self._joined(within(f"weights/{kept}", saved.arrays)) for kept in live}
        self.weights.write(self.versions[self.version])
        self._thaw()
        self._restore(saved)
        self._kept = self._snapshot()

    def grow(self, spec: EnvSpec) -> None:
        """Go on with higher bounds, as a resume would: build everything for `spec`, and restore it.

        The overflow that asks for this comes at the same update in every repeat, so no checkpoint is needed.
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
            self._kept = self._snapshot()
        except BaseException as error:
            vars(self).update(before)
            if not isinstance(error, UsageError):
                raise
            raise UsageError(
                f"an observation was past its bound, and the run cannot go on with {spec}. Set env.max_items "
                f"to the most that an observation can have, in a new --out. The obstacle is that {error}"
            ) from None
        self.run.provenance.spec = spec
        self.run.provenance.probe = ""
        if names := self.unrestored(saved):
            self.run.provenance.note(f"a bound grew, which lost the algorithm's {names[0]}")
        self.points = [point and point.model_copy(update={"checksum": 0}) for point in self.points]
        log.info("an observation was past its bound, which has grown", bounds=spec.item_bounds)

    def digests(self) -> dict[str, int]:
        """By name, a quick check of what every learner must hold alike. Large arrays are only sampled."""
        weights = self.weights.named(self.versions[self.version])
        arrays = {
            f"policy.{name}": weights[name].reshape(-1).view(torch.uint8).numpy()
            for name in own_tensors(self.policy)
        }
        kept = self._kept or Snapshot()
        arrays |= {name: array for name, array in kept.arrays.items() if not name.startswith("league/")}
        return {name: zlib.crc32(repr(value).encode()) for name, value in kept.values.items()} | {
            name: zlib.crc32(array.reshape(-1)[:: array.size // _DIGESTED | 1].tobytes())
            for name, array in arrays.items()
        }

    def marks(self) -> Marks:
        return {name: mark for own in self.learners for name, mark in own.algorithm_state.marks().items()}

    def unrestored(self, saved: Snapshot) -> list[str]:
        """The algorithms' attributes that `restore` could not bring back as they were saved."""
        names = [name for own in self.learners for name in own.algorithm_state.unrestored(_share(own, saved))]
        return sorted(names, key="self".__eq__)

    def _train(self, horizon: Horizon) -> tuple[dict[str, float], Array]:
        """Gives the metrics and the new weights."""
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

    def _thaw(self) -> None:
        """An algorithm may still change a frozen parameter, or unfreeze it."""
        first, *others = self.versions.values()
        for name, (start, end) in list(self._frozen.items()):
            if not all(np.array_equal(first[start:end], other[start:end]) for other in others):
                del self._frozen[name]

    def _undo(self) -> None:
        self.whole = False
        self.weights.write(self.versions[self.version])
        if self._kept is not None:
            self._restore(self._kept)
            self.whole = True

    def _load_data(self, device: torch.device, new: bool) -> tuple[list[Loaded], str]:
        """Each policy's data set, and one hash of them all."""
        provenance = self.run.provenance
        sets = zip(data_by_policy(self.config, self.spec), members_of(self.policy), strict=True)
        began_with = None if new else provenance.data
        first, *others = loaded = [
            load_data(self.config.model_copy(update={"data": name}), spec, own.state_size, device, began_with)
            for (name, spec), own in sets
        ]
        if first.reread:
            provenance.note("the release that began the run took other steps from the same data set")
            provenance.data = first.sha256
        joined = hashlib.sha256("".join(own.sha256 for own in loaded).encode()).hexdigest()
        return loaded, joined if others else first.sha256

    def _make_learners(self, device: torch.device, data: list[Loaded]) -> list[PolicyLearner]:
        listed = roles(self.config, self.spec)
        learners = []
        hidden_column = 0
        for place, (role, policy) in enumerate(zip(listed, members_of(self.policy), strict=True)):
            plays = role.seats and not is_offline(self.config.algo)
            steps = AgentSteps(self.spec, role, policy, hidden_column) if plays else None
            prefix = f"{role.name}/" if len(listed) > 1 else ""
            own = data[place] if data else None
            learners.append(
                PolicyLearner(role, policy, prefix, device, steps, own, self.compiling, self._ranks)
            )
            hidden_column += len(role.seats) * policy.state_size
        return learners

    def _parts(self) -> dict[str, _Stateful]:
        parts: dict[str, _Stateful | None] = {"returns": self._returns, "league": self._league}
        for learner in self.learners:
            parts[f"{learner.prefix}observations"] = learner.statistics
            parts[f"{learner.prefix}open_steps"] = learner.steps
            parts[f"{learner.prefix}health"] = learner.health
            parts[f"{learner.prefix}limits"] = learner.limits
        return {name: part for name, part in parts.items() if part is not None}

    def _score_policies(self, games: Horizon, results: Results) -> None:
        """With several policies, each one's return goes into its games' infos, and so into the logs."""
        if len(self.learners) > 1:
            games.episode_infos = [dict(info) for info in games.episode_infos or [{}] * len(results.returns)]
            for learner in self.learners:
                means = results.returns[:, [seat.number for seat in learner.role.seats]].mean(1)
                for info, mean in zip(games.episode_infos, means.tolist(), strict=True):
                    info[f"{learner.prefix}mean_return"] = mean

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(values={"compiling": self.compiling.state()})
        for name, part in self._parts().items():
            snapshot.arrays |= prefixed(name, part.state())
        for learner in self.learners:
            own = learner.algorithm_state.snapshot()
            snapshot.arrays |= prefixed(f"{learner.prefix}algorithm", own.arrays)
            snapshot.values |= prefixed(f"{learner.prefix}algorithm", own.values)
        return snapshot

    def _restore(self, saved: Snapshot) -> None:
        self.compiling.restore(saved.values.get("compiling", {}))
        for name, part in self._parts().items():
            part.restore(within(name, saved.arrays))
        for learner in self.learners:
            learner.algorithm_state.restore(_share(learner, saved))

    def _joined(self, arrays: Arrays) -> Array:
        named = {name: torch.tensor(array) for name, array in arrays.items()}
        if difference := mismatch(self.weights.tensors, named):
            raise UsageError(
                f"{self.config.network_code} now builds another network than the checkpoint's: {difference}. "
                "Undo that change, or use another --out."
            )
        return self.weights.join({name: named[name].to(t.dtype) for name, t in self.weights.tensors.items()})


def _share(learner: PolicyLearner, saved: Snapshot) -> Snapshot:
    """The part of a snapshot that is this learner's algorithm's."""
    name = f"{learner.prefix}algorithm"
    return Snapshot(within(name, saved.arrays), within(name, saved.values))


def _is_small(snapshot: Snapshot) -> bool:
    size = sum(array.nbytes for array in snapshot.arrays.values())
    return size <= _MOST_KEPT_BYTES and len(snapshot.arrays) + len(snapshot.values) <= _MOST_KEPT_NAMES
