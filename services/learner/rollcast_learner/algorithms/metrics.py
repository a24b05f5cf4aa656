"""The values that an algorithm logs in one update, and the tensors that its losses hand back."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Metrics:
    """One update's logged values. Tensors stay on their device until `means`, so logging never blocks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._vectors: dict[tuple[str, ...], list[Tensor]] = {}
        self._numbers: dict[str, list[float]] = {}
        self._thread = threading.local()
        self.outside_steps: dict[str, Tensor] = {}
        """The tensors handed back outside `gradient_step`, by a loss that uses torch's own `backward`."""

    def add(self, name: str, value: Any) -> None:
        captured = getattr(self._thread, "captured", None)
        if captured is None and not isinstance(value, Tensor):
            return self._numbers.setdefault(name, []).append(float(np.mean(value)))
        if not isinstance(value, Tensor):  # `full` does not block, as a copy to a GPU would
            value = torch.full((), float(np.mean(value)), device=self._device)
        tensor = value.detach().to(self._device, torch.float32)
        scalar = tensor.mean() if tensor.ndim else tensor
        if captured is None:
            self.add_vector((name,), scalar[None].clone())
        else:
            captured[name] = scalar

    def add_vector(self, names: Sequence[str], values: Tensor) -> None:
        self._vectors.setdefault(tuple(names), []).append(values)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[dict[str, Tensor]]:
        """Collect what this thread logs, so that a slice's values can be averaged with the other slices'."""
        self._thread.captured = captured = dict[str, Tensor]()
        try:
            yield captured
        finally:
            self._thread.captured = None

    def hand_back(self, name: str, value: Tensor) -> None:
        received = getattr(self._thread, "received", None)
        (self.outside_steps if received is None else received)[name] = value.detach().float()

    @contextlib.contextmanager
    def receiving(self) -> Iterator[dict[str, Tensor]]:
        """Collect what this thread hands back."""
        self._thread.received = received = dict[str, Tensor]()
        try:
            yield received
        finally:
            self._thread.received = None

    def latest(self, name: str) -> float:
        for names, vectors in self._vectors.items():
            if name in names:
                return vectors[-1][names.index(name)].item()
        return self._numbers[name][-1]

    def means(self) -> dict[str, float]:
        logged = {name: list(numbers) for name, numbers in self._numbers.items()}
        for names, vectors in self._vectors.items():
            for name, column in zip(names, torch.stack(vectors).T.tolist(), strict=True):
                logged.setdefault(name, []).extend(column)
        return {name: sum(values) / len(values) for name, values in logged.items()}

    def clear(self) -> None:
        self._vectors.clear()
        self._numbers.clear()
        self.outside_steps.clear()
