"""Compiled gradient steps: whether a run has them, when they are compared with torch, and their recordings.

A step that is compared goes on with torch's result. So a fault that is found in the first update leaves the
run in the very weights of `policy.compile = false`.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.algorithms.thread_pool import Job
from rollcast_learner.data.batch import Slice
from rollcast_policy.compiler.comparison import TRIES, Difference, first_trained_horizon, is_compared
from rollcast_policy.compiler.program import Program, run_in_torch
from rollcast_policy.cuda import PinnedUpload, on_device
from rollcast_policy.cuda_graphs import captured
from rollcast_policy.networks.trimming import trimming_to
from rollcast_proto.config import Config

Differentiate = Callable[..., list[Tensor]]
"""From a slice's share and its batch's leaves to the gradients."""
Replay = Callable[[float, Sequence[Any]], Job]
"""Copies a slice's share and its arrays into place, and returns the job that computes on them.

NumPy lets go of the GIL for each copy, so threads that copied side by side would keep waking each other.
"""
_MAX_SHAPES = {"cpu": 64, "cuda": 8}
"""Each graph keeps the memory of a whole backward pass."""
_REPLAYABLE = {type(None), np.ndarray, Tensor}


@dataclass
class _Record:
    """The decisions about compiling. They are checkpointed, since each changes the bits that follow."""

    fault: str | None = None  # why torch has taken over
    good_updates: int = 0  # up to the latest in which every comparison agreed
    suspect: str | None = None  # the updates that a fault may have spoilt
    plain_versions: list[int] = field(default_factory=list)  # the latest of those that act in torch
    agreed: dict[str, int] = field(default_factory=dict)  # by loss and shapes, since comparing last began
    doubts: dict[str, int] = field(default_factory=dict)  # by loss, its differences in a row
    unmarked: list[str] = field(default_factory=list)  # losses that torch runs whole, in spite of their mark
    sliceable: list[str] = field(default_factory=list)  # losses that were seen to be a mean over rows


class Compiling:
    def __init__(self, config: Config) -> None:
        self._wanted = config.policy.compile
        self._first = first_trained_horizon(config)
        self._horizon = 0
        self._all_in_torch = False  # in this update so far, every result that stands is torch's
        self.record = _Record()

    @property
    def on(self) -> bool:
        return self._wanted and self.record.fault is None

    def acts_compiled(self, version: int) -> bool:
        return self._wanted and version not in self.record.plain_versions

    def begin_update(self, horizon: int, acting_difference: int) -> None:
        """`acting_difference` is the most that the replies to one group added up to."""
        self._horizon = horizon
        self._all_in_torch = horizon == self._first or horizon in self.record.plain_versions
        if is_compared(horizon - self._first):
            self.record.agreed.clear()
        if acting_difference >= TRIES:
            self._give_up("the policy's forward pass")

    def is_due(self, loss: str, shapes: int) -> bool:
        """Each checksum of `shapes` is a program of its own. While one loss is in doubt, all are compared."""
        needed = TRIES if self._horizon == self._first else 1
        due = self.on and (self.record.agreed.get(f"{loss} {shapes}", 0) < needed or bool(self.record.doubts))
        self._all_in_torch &= due
        return due

    def note(self, loss: str, shapes: int, difference: Difference) -> None:
        record, step = self.record, f"{loss} {shapes}"
        if not difference:
            record.agreed[step] = record.agreed.get(step, 0) + 1
            record.doubts.pop(loss, None)
        elif (total := record.doubts.get(loss, 0) + difference) < TRIES:
            record.doubts[loss] = total
        else:
            self._give_up(loss)

    def end_update(self) -> None:
        record = self.record
        if record.fault or record.doubts:
            record.plain_versions = [*record.plain_versions[-1:], self._horizon + 1]
            if self._all_in_torch and max(record.good_updates, self._first) == self._horizon:
                record.good_updates = self._horizon + 1
        elif is_compared(self._horizon - self._first):
            record.good_updates = self._horizon + 1

    def state(self) -> dict[str, Any]:
        return asdict(self.record)

    def restore(self, state: dict[str, Any]) -> None:
        self.record = _Record(**copy.deepcopy(state))

    def _give_up(self, what: str) -> None:
        record, update = self.record, self._horizon + 1
        if self.on:
            record.fault = f"in update {update}, {what} gave other numbers compiled than in torch"
            if update - 1 > (good := max(record.good_updates, self._first)):
                record.suspect = (
                    f"updates {good + 1} to {update - 1} may be wrong, since {record.fault}. To compute them "
                    "again, train with policy.compile=false"
                )


class Recordings:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._programs: dict[Any, Program] = {}  # by shapes
        self._bound: dict[Any, Replay | None] = {}  # by outputs and shapes

    def find(self, function: Differentiate, part: Slice, outputs: list[Tensor]) -> Replay | None:
        """What writes the results of `function` into `outputs`, or None if torch must run it."""
        values = part.leaves if self._on_gpu else part.arrays  # a GPU has kernels for whole sequences
        if not _REPLAYABLE.issuperset(kinds := tuple(map(type, values))):
            return None
        shapes = part.shapes, kinds, tuple([None if value is None else value.dtype for value in values])
        key = id(outputs), shapes
        if key not in self._bound and self._make_room():
            if self._on_gpu:
                self._bound[key] = self._capture(function, part.share, values, outputs)
            else:
                self._bound[key] = self._compile(function, shapes, part, outputs)
        return self._bound.get(key)

    def _make_room(self) -> bool:
        """Make room for one more shape. On a GPU the first graphs stay, as torch gives the same bits."""
        most = _MAX_SHAPES[self._device.type]
        if self._on_gpu:
            return len(self._bound) < most
        if len(self._programs) >= most:
            self._programs.clear()
            self._bound.clear()
        return True

    def _compile(
        self, function: Differentiate, shapes: Any, part: Slice, outputs: list[Tensor]
    ) -> Replay | None:
        tensors = on_device(part.arrays, self._device)
        staged = [torch.ones(()), *(x if x is None else _own_copy(x) for x in tensors)]
        if shapes not in self._programs:
            with trimming_to(part.extents):
                self._programs[shapes] = Program(
                    lambda share, *x: function(share, *part.from_arrays(x)), staged
                )
        if not self._programs[shapes].compiled:
            return None
        call = self._programs[shapes].bind(staged, outputs)
        views = [None if tensor is None else tensor.numpy() for tensor in staged]

        def replay(share: float, leaves: Sequence[Any]) -> Job:
            for view, values in zip(views, (share, *leaves), strict=True):
                if view is not None:
                    view[...] = values
            return call

        return replay

    def _capture(
        self, function: Differentiate, share: float, example: list[Any], outputs: list[Tensor]
    ) -> Replay:
        def arrays(share: float, leaves: Sequence[Any]) -> list[Any]:
            return [np.array(share, np.float32), *(leaf for leaf in leaves if isinstance(leaf, np.ndarray))]

        upload = PinnedUpload(arrays(share, example), self._device)
        sent = iter(upload.send(arrays(share, example)))
        staged: list[Any] = [next(sent)]
        for leaf in example:
            staged.append(leaf if leaf is None else _own_copy(leaf) if type(leaf) is Tensor else next(sent))
        call = captured(partial(run_in_torch, function, staged, outputs))

        def replay(share: float, leaves: Sequence[Any]) -> Job:
            upload.send(arrays(share, leaves))
            for target, leaf in zip(staged[1:], leaves, strict=True):
                if type(leaf) is Tensor:
                    target.copy_(leaf.detach())  # or each step would add to one autograd graph
            return call

        return replay


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
