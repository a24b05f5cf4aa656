"""The versions of the weights that replicas may still need, and their form in a checkpoint."""

import numpy as np
import torch

from rollcast_learner.storage.arrays import Arrays, prefixed, within
from rollcast_policy.multi_agent import own_tensors
from rollcast_policy.policy import Policy
from rollcast_policy.weights import FlatWeights, mismatch
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array


class LiveVersions(dict[int, Array]):
    """The flat weights of the newest `rollout.lag + 1` versions, by version number."""

    def __init__(self, config: Config, policy: Policy, weights: FlatWeights) -> None:
        super().__init__({0: weights.read()})
        self._config = config
        self._weights = weights
        own = own_tensors(policy)
        self.frozen = {name: place for name, place in weights.frozen_ranges().items() if name in own}
        """Byte ranges of the parameters that no version has changed. A replica is sent them only once."""

    def add(self, version: int, values: Array) -> None:
        self[version] = values
        self._unfreeze_changed()
        self.pop(version - self._config.rollout.lag - 1, None)

    def to_arrays(self) -> Arrays:
        arrays: Arrays = {}
        for version, values in self.items():
            named = self._weights.named(values).items()
            numpy = {name: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for name, t in named}
            arrays |= prefixed(f"weights/{version}", numpy)
        return arrays

    def restore(self, newest: int, arrays: Arrays) -> None:
        live = range(max(0, newest - self._config.rollout.lag), newest + 1)
        restored = {version: self._flatten(within(f"weights/{version}", arrays)) for version in live}
        self.clear()
        self.update(restored)
        self._unfreeze_changed()

    def _unfreeze_changed(self) -> None:
        """An algorithm may modify a frozen parameter in place, or unfreeze it."""
        first, *others = self.values()
        for name, (start, end) in list(self.frozen.items()):
            if not all(np.array_equal(first[start:end], other[start:end]) for other in others):
                del self.frozen[name]

    def _flatten(self, arrays: Arrays) -> Array:
        named, own = {name: torch.tensor(array) for name, array in arrays.items()}, self._weights.tensors
        if difference := mismatch(own, named):
            raise UsageError(
                f"{self._config.network_code} now builds another network than the checkpoint's: "
                f"{difference}. Undo that change, or use another --out."
            )
        return self._weights.join({name: named[name].to(tensor.dtype) for name, tensor in own.items()})
