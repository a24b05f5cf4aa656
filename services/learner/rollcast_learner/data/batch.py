"""What a loss is computed over."""

from collections.abc import Iterable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_policy.devices import on_device


class Batch(SimpleNamespace):
    """Named arrays [B, ...], or lists of them such as `observations`. A loss gets them as tensors."""

    def __len__(self) -> int:
        return next(
            len(leaf) for leaf in self.leaves() if isinstance(leaf, np.ndarray | Tensor) and leaf.ndim
        )

    def to(self, device: torch.device) -> "Batch":
        """The same with tensors on `device`, where doubles are float32."""
        return self.with_leaves(on_device(self.leaves(), device))

    def slices(self, count: int) -> list["Batch"]:
        """Its rows in up to `count` batches."""
        if count == 1:
            return [self]
        rows, leaves = len(self), self.leaves()
        count = min(count, rows)
        edges = [rows * number // count for number in range(count + 1)]
        return [
            self.with_leaves(x[first:end] if getattr(x, "ndim", 0) else x for x in leaves)
            for first, end in pairwise(edges)
        ]

    def leaves(self) -> list[Any]:
        """Every value, with lists opened."""
        leaves: list[Any] = []
        for value in vars(self).values():
            leaves += value if type(value) is list else (value,)
        return leaves

    def with_leaves(self, leaves: Iterable[Any]) -> "Batch":
        """A batch with the same names, and these values."""
        rest = iter(leaves)
        fields = vars(self).items()
        return Batch(**{k: [next(rest) for _ in v] if type(v) is list else next(rest) for k, v in fields})
