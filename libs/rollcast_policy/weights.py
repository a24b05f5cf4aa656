"""A policy's tensors as one vector of bytes, which is how they travel and what the run's hash covers."""

import hashlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_proto.spaces import Array


class FlatWeights:
    """It holds the policy's `state_dict`, so integer buffers and the normaliser's statistics too."""

    def __init__(self, policy: nn.Module) -> None:
        # The widest elements come first, so that each tensor's bytes are aligned for its dtype.
        self.tensors = dict(sorted(policy.state_dict().items(), key=lambda item: -item[1].itemsize))
        self._sizes = [tensor.nbytes for tensor in self.tensors.values()]
        self.size = sum(self._sizes)

    def read(self) -> Array:
        return self.join(self.tensors)

    def write(self, values: Array) -> None:
        targets = list(self.tensors.values())
        pieces = self._split(torch.tensor(values).to(targets[0].device))
        for target, piece in zip(targets, pieces.values(), strict=True):
            target.copy_(piece)

    def named(self, values: Array) -> dict[str, Tensor]:
        return self._split(torch.from_numpy(values))

    def join(self, named: Mapping[str, Tensor]) -> Array:
        pieces = [named[name].reshape(-1).view(torch.uint8) for name in self.tensors]
        return torch.cat(pieces).cpu().numpy()

    def are_finite(self, values: Array) -> bool:
        if all(tensor.dtype == torch.float32 for tensor in self.tensors.values()):
            return bool(np.isfinite(values.view(np.float32)).all())
        return all(tensor.isfinite().all() for tensor in self.named(values).values())

    def _split(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = zip(self.tensors.items(), flat.split(self._sizes), strict=True)
        return {name: piece.view(tensor.dtype).view(tensor.shape) for (name, tensor), piece in pieces}


def mismatch(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> str | None:
    """How their tensors differ from ours in names or shapes, if they do."""
    for name in [*ours, *theirs]:
        own, other = (list(side[name].shape) if name in side else "absent" for side in (ours, theirs))
        if own != other:
            return f"its {name} is {other}, and this run's is {own}"
    return None


def weights_sha256(values: Array) -> str:
    return hashlib.sha256(values.data).hexdigest()
