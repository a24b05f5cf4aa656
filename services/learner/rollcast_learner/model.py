"""All that an update changes, wholly or not at all: the policy, its statistics and the algorithm's state."""

import math
from collections.abc import Mapping

import torch

from rollcast_learner.algorithms.runner import Runner
from rollcast_learner.algorithms.state import Snapshot
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.observations import ObservationStatistics
from rollcast_learner.storage.arrays import Arrays, prefixed, within
from rollcast_policy.build import build_policy
from rollcast_policy.contract import check_policy
from rollcast_policy.saved import read_source
from rollcast_policy.weights import FlatWeights
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.spaces import Array, EnvSpec

_MOST_KEPT_BYTES = 1 << 28
_MOST_KEPT_NAMES = 20_000
"""A larger state is not copied after every update, so a failure goes back to the last checkpoint."""


class Model:
    def __init__(self, config: Config, spec: EnvSpec, device: torch.device, new: bool) -> None:
        """Unless it is `new`, call `restore` next."""
        self._config = config
        self.policy = build_policy(config, spec, initialise=new)
        check_policy(self.policy)
        self.weights = FlatWeights(self.policy.to(device))
        self._statistics = ObservationStatistics(config, spec, self.policy)
        if new and config.init_from is not None:
            self._start_from(config.init_from)
        self.runner = Runner(config, self.policy, device)
        self.version = 0
        self.versions = {0: self.weights.read()}
        """The weights that replicas may still need."""
        self.whole = True
        """False after a failed update that could not be undone."""
        self._kept: Snapshot | None = self.runner.snapshot()

    def update(self, horizon: Horizon, values: Mapping[str, float]) -> dict[str, float]:
        """Train on one horizon, add the next version, and give the metrics. If that fails, it is undone."""
        statistics = self._statistics.state()
        try:
            metrics = self.runner.update(horizon, values)
            self._statistics.add(horizon)
            weights = self.weights.read()
            losses = [metrics[name] for name in self.runner.algorithm.columns if name in metrics]
            if not (all(map(math.isfinite, losses)) and self.weights.are_finite(weights)):
                raise RollcastError(
                    f"the loss is not finite in update {self.version + 1}, "
                    f"at {self.version * self._config.horizon_steps} steps. "
                    "Try a lower learning rate, or smaller rewards, in a new --out."
                )
            self._kept = self.runner.snapshot() if self._kept and _is_small(self._kept) else None
        except BaseException:
            self.whole = False
            self.weights.write(self.versions[self.version])
            self._statistics.restore(statistics)
            if self._kept is not None:
                self.runner.restore(self._kept)
                self.whole = True
            raise
        self.version += 1
        self.versions = {
            v: w for v, w in self.versions.items() if v >= self.version - self._config.rollout.lag
        }
        self.versions[self.version] = weights
        return metrics

    def save(self) -> Snapshot:
        """The arrays are named as in a checkpoint."""
        algorithm = self._kept or self.runner.snapshot()
        arrays = prefixed("algorithm", algorithm.arrays) | prefixed("observations", self._statistics.state())
        for version, values in self.versions.items():
            named = self.weights.named(values).items()
            numpy = {name: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for name, t in named}
            arrays |= prefixed(f"weights/{version}", numpy)
        return Snapshot(arrays, algorithm.values)

    def restore(self, saved: Snapshot, version: int) -> None:
        self.version = version
        self.versions = {}
        for kept in range(max(0, version - self._config.rollout.lag), version + 1):
            self.versions[kept] = self._joined(within(f"weights/{kept}", saved.arrays))
        self.weights.write(self.versions[version])
        self._statistics.restore(within("observations", saved.arrays))
        self.runner.restore(Snapshot(within("algorithm", saved.arrays), saved.values))

    def keep(self) -> None:
        """Take the state as it is now for the one that a failed update goes back to."""
        self._kept = self.runner.snapshot()

    def _joined(self, arrays: Arrays) -> Array:
        named = {name: torch.tensor(array) for name, array in arrays.items()}
        if mismatch := self.weights.mismatch(named):
            maker = self._config.policy.factory or self._config.algo
            raise UsageError(
                f"{maker} now builds another network than the checkpoint's: {mismatch}. "
                "Undo that change, or use another --out."
            )
        return self.weights.join({name: named[name].to(t.dtype) for name, t in self.weights.tensors.items()})

    def _start_from(self, run: str) -> None:
        source = read_source(run)
        if mismatch := self.weights.mismatch(source.policy.state_dict()):
            raise UsageError(
                f"--init-from {run} has another network: {mismatch}. "
                "Use the same algorithm, spaces and policy settings."
            )
        self.policy.load_state_dict(source.policy.state_dict())
        self._statistics.adopt(source.steps)


def _is_small(snapshot: Snapshot) -> bool:
    size = sum(array.nbytes for array in snapshot.arrays.values())
    return size <= _MOST_KEPT_BYTES and len(snapshot.arrays) + len(snapshot.values) <= _MOST_KEPT_NAMES
