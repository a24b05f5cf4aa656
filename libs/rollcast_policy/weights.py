"""A policy's tensors as one vector of bytes, which is what the learner publishes and hashes."""

import hashlib
from collections.abc import Mapping
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor, nn

from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array


class FlatWeights:
    """Converts a policy's whole `state_dict`, including its buffers, to and from a vector of bytes."""

    def __init__(self, policy: nn.Module) -> None:
        self._policy = policy
        # The widest elements come first, so that each tensor's bytes are aligned for its dtype.
        ordered = sorted(policy.state_dict().items(), key=lambda item: -item[1].itemsize)
        self._layout = {name: (tensor.dtype, tensor.shape) for name, tensor in ordered}
        self._sizes = [tensor.nbytes for _, tensor in ordered]
        self.size = sum(self._sizes)
        by_dtype = groupby((tensor for _, tensor in ordered), lambda tensor: tensor.dtype)
        self._runs = [(dtype, sum(tensor.nbytes for tensor in tensors)) for dtype, tensors in by_dtype]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Looked up each time, since an algorithm may replace a buffer, or give a parameter other `data`."""
        found = self._policy.state_dict()
        if {name: (tensor.dtype, tensor.shape) for name, tensor in found.items()} != self._layout:
            raise UsageError(
                "the policy's tensors have changed in number, shape or dtype since make_policy built it, "
                "so the inference replicas could not load them. Create all of them in make_policy."
            )
        return {name: found[name] for name in self._layout}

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
        pieces = [named[name].reshape(-1).view(torch.uint8) for name in self._layout]
        return torch.cat(pieces).cpu().numpy()

    def frozen_ranges(self) -> dict[str, tuple[int, int]]:
        """The byte range of each parameter that currently requires no gradient."""
        frozen = {
            name
            for name, tensor in self._policy.state_dict(keep_vars=True).items()
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        }
        ranges = pairwise(accumulate(self._sizes, initial=0))
        return {name: own for name, own in zip(self._layout, ranges, strict=True) if name in frozen}

    def are_finite(self, values: Array) -> bool:
        pieces = torch.from_numpy(values).split([size for _, size in self._runs])
        return all(
            piece.view(dtype).isfinite().all() for piece, (dtype, _) in zip(pieces, self._runs, strict=True)
        )

    def _split(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = zip(self._layout.items(), flat.split(self._sizes), strict=True)
        return {name: piece.view(dtype).view(shape) for (name, (dtype, shape)), piece in pieces}


def mismatch(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> str | None:
    """Describe the first tensor whose name or shape differs, or return None if all match."""
    for name in [*ours, *theirs]:
        own, other = (list(side[name].shape) if name in side else "absent" for side in (ours, theirs))
        if own != other:
            return f"its {name} is {other}, and this run's is {own}"
    return None


def weights_sha256(values: Array) -> str:
    return hashlib.sha256(values.data).hexdigest()
