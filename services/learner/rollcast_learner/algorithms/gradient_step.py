"""Gradient steps whose bits follow from the config, however many learners and cores share the work.

A minibatch is cut into `learner.shards` shards, and each of those into `learner.threads` slices. One thread
computes a slice's gradient, and one learner adds up a shard's. The shards are then added in their order.
"""

import copy
import enum
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.algorithms.compiling import Compiling, Recordings
from rollcast_learner.algorithms.metrics import Metrics
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.algorithms.ranks import ALONE, Ranks
from rollcast_learner.algorithms.thread_pool import Job, thread_pool
from rollcast_learner.data.batch import Batch, Slice, Sliceable, sliced
from rollcast_policy.compiler.comparison import Difference, difference
from rollcast_policy.compiler.program import run_in_torch
from rollcast_policy.cuda import on_device, quick_view
from rollcast_policy.cuda_graphs import captured
from rollcast_policy.networks.trimming import trimming_to
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array, Part

Objective = Callable[[Batch], Tensor]
Seeding = Callable[[int], AbstractContextManager[None]]
"""A context in which the shard with this number has its own random numbers."""
Forms = Mapping[str, tuple[int, ...]]
"""The shape of each tensor that a loss hands back. -1 stands for a slice's rows."""


def slice_count(config: Config, device: torch.device) -> int:
    """A GPU shares the work out by itself."""
    return config.learner.threads if device.type == "cpu" else 1


class Mode(enum.Enum):
    PLAIN = enum.auto()
    COMPILED = enum.auto()
    COMPARED = enum.auto()  # both ways, and torch's result stands


class Sums:
    """A gradient and its metrics in one flat tensor, so that one operation adds or measures all of it."""

    def __init__(self, parameters: Sequence[Tensor], metrics: int, parts: int) -> None:
        """It is padded, so that it can be cut into equal `parts`."""
        sizes = [parameter.numel() for parameter in parameters]
        used = sum(sizes) + metrics
        self.flat = torch.zeros(used + -used % parts, device=parameters[0].device)
        self.array = quick_view(self.flat)
        self.gradient = self.flat[: sum(sizes)]
        self.metrics = self.flat[sum(sizes) : used]
        self.by_parameter = [
            piece.as_strided(parameter.shape, torch.empty_like(parameter).stride())
            for piece, parameter in zip(self.gradient.split(sizes), parameters, strict=True)
        ]
        self.outputs = [*self.by_parameter, self.metrics] if metrics else self.by_parameter


class GradientStep:
    def __init__(
        self,
        config: Config,
        optimiser: Optimiser,
        metrics: Metrics,
        logged: Sequence[str] | None,
        seeding: Seeding,
        compiling: Compiling,
        ranks: Ranks = ALONE,
        forms: Forms | None = None,
        observation: Sequence[Part] = (),
    ) -> None:
        """`logged` are the names that a compiled loss logs. With None, torch runs the loss just as it is.

        `forms` are those of what a compiled loss hands back.
        It trains those of the optimiser's parameters that require gradients now.
        """
        self._adam = optimiser.bind()
        parameters = self._adam.parameters
        self._compiling = compiling
        self.logged = logged
        self._forms = {} if logged is None else forms or {}
        self._outputs: dict[tuple[int, int], list[Tensor]] = {}  # by thread and rows
        self._handed: list[tuple[int, dict[str, Tensor]]] = []  # for each slice, with its shard
        self._shard = 0
        self._metrics = metrics
        self._seeding = seeding
        self._ranks = ranks
        self._device = parameters[0].device
        self._padded = [part for part in observation if part.padded and self._device.type == "cpu"]
        self._shards = config.learner.shards
        self._threads = 1 if logged is None else slice_count(config, self._device)
        self._halves = config.learner.precision == "bfloat16"
        compilable = not self._halves and all(parameter.is_contiguous() for parameter in parameters)
        self._can_replay = logged is not None and (self._device.type == "cuda" or compilable)
        self._recordings = Recordings(self._device)
        self._differences: list[Difference] = []  # that the slices of a compared step have shown
        self._sums = [Sums(parameters, len(logged or ()), self._shards) for _ in range(self._threads)]
        self._total = self._sums[0]
        self._own_part = torch.zeros(
            len(self._total.flat) // ranks.size if self._shards > 1 else 0, device=self._device
        )
        self._graphs: dict[bool, Callable[[], None]] = {}  # by whether the gradient is clipped
        self._rates = [torch.zeros((), device=self._device) for _ in range(2)]  # which those read
        self._divisor = torch.ones((), device=self._device)
        self._ratio = quick_view(self._divisor)
        self._rates_now: tuple[float, float | None] | None = None

    def take(
        self, name: str, objective: Objective, batch: Sliceable, lr: float, max_norm: float | None
    ) -> None:
        """One step of the optimiser, with the gradient scaled down to `max_norm`. `name` is the loss's."""
        slices = sliced(batch, self._shards * self._threads, self._padded)
        if not (self._can_replay and self._compiling.on):
            self._add(objective, slices, Mode.PLAIN)
        elif self._compiling.is_due(name, shapes := _checksum(tuple([part.shapes for part in slices]))):
            self._compare(name, shapes, objective, slices)
        else:
            self._add(objective, slices, Mode.COMPILED)
            # Looking would wait for a GPU, whose graphs replay torch's own kernels.
            if self._device.type == "cpu" and not _is_finite(self._total.array):
                self._compare(name, shapes, objective, slices)
        if self._device.type == "cuda":
            self._descend_by_graph(lr, max_norm)
        else:
            self._descend(float(lr), max_norm)
        if self.logged:
            self._metrics.add_vector(self.logged, self._total.metrics.clone())

    def handed_back(self, name: str) -> Tensor | None:
        """What the loss handed back in the latest step. Every rank must call this."""
        pieces = [(shard, own[name]) for shard, own in self._handed if name in own]
        if self._ranks.size > 1:
            every = self._ranks.gather([(shard, piece.tolist()) for shard, piece in pieces])
            ordered = sorted((entry for entries in every for entry in entries), key=lambda entry: entry[0])
            pieces = [(shard, torch.tensor(values, device=self._device)) for shard, values in ordered]
        return torch.cat([piece for _, piece in pieces]) if pieces else None

    def _compare(self, name: str, shapes: int, objective: Objective, slices: list[Slice]) -> None:
        """Run the step both compiled and in torch. The largest difference on any rank counts."""
        self._differences.clear()
        self._add(objective, slices, Mode.COMPARED)
        largest = max(self._ranks.gather(max(self._differences, default=0)))
        self._compiling.note(name, shapes, Difference(largest))

    def _add(self, objective: Objective, slices: list[Slice], mode: Mode) -> None:
        """Leave the minibatch's gradient in `_total`."""
        self._handed = []
        (self._add_slices if self._shards == 1 else self._add_shards)(objective, slices, mode)

    def _add_slices(self, objective: Objective, slices: list[Slice], mode: Mode) -> None:
        work = list(zip(slices, self._sums, strict=False))
        thread_pool.run([self._job(objective, part, sums, mode) for part, sums in work])
        for _, other in work[1:]:
            _add_quietly(self._total.array, other.array)
        for part, sums in work if self._forms else ():
            kept = self._outputs_for(part, sums)[len(sums.outputs) :]
            kept = kept if self._shards == 1 else [tensor.clone() for tensor in kept]
            self._handed.append((self._shard, dict(zip(self._forms, kept, strict=True))))

    def _add_shards(self, objective: Objective, slices: list[Slice], mode: Mode) -> None:
        """Each rank computes every size-th shard, and adds up its own part of all the shards' gradients.

        An all-reduce would move as many bytes, but its order of addition changes with the number of ranks.
        """
        ranks, flat = self._ranks, self._total.flat
        logs = []
        self._own_part.zero_()
        for shard in range(ranks.rank, self._shards, ranks.size):
            self._shard = shard
            own = slice(shard * self._threads, (shard + 1) * self._threads)
            if not slices[own]:
                flat.zero_()
            elif self.logged is not None:
                self._add_slices(objective, slices[own], mode)
            else:
                with self._seeding(shard), self._metrics.capturing() as values:
                    self._add_slices(objective, slices[own], mode)
                logs.append((shard, slices[own][0].share, values))
            for part in ranks.deal(flat):
                self._own_part.add_(part)
        ranks.join(self._own_part, flat)
        if self.logged is None:
            self._log_means(logs)

    def _job(self, objective: Objective, part: Slice, sums: Sums, mode: Mode) -> Job:
        """What fills `sums` with one slice's share of the gradient. Several may run at once."""
        outputs, function = self._outputs_for(part, sums), partial(self._differentiate, objective, part.form)
        replay = None if mode is Mode.PLAIN else self._recordings.find(function, part, outputs)
        replayed = replay and partial(_replayed, replay(part.share, part.arrays), sums)
        if replayed and mode is Mode.COMPILED:
            return replayed
        plain = partial(run_in_torch, function, [part.share, *on_device(part.leaves, self._device)], outputs)
        return partial(self._run_both, replayed, plain, part, outputs) if replayed else plain

    def _outputs_for(self, part: Slice, sums: Sums) -> list[Tensor]:
        """Those of `sums`, and then room for what the loss hands back."""
        if not self._forms:
            return sums.outputs
        if (key := (id(sums), rows := part.rows)) not in self._outputs:
            shapes = ([rows if size < 0 else size for size in form] for form in self._forms.values())
            self._outputs[key] = [
                *sums.outputs,
                *(torch.zeros(shape, device=self._device) for shape in shapes),
            ]
        return self._outputs[key]

    def _run_both(self, replayed: Job, plain: Job, part: Slice, outputs: list[Tensor]) -> None:
        replayed()
        compiled = [output.numpy(force=True).copy() for output in outputs]
        with trimming_to(part.extents, fixed=False) as trimming:
            plain()
        if trimming.outgrown:  # so the replay was right to fail
            return
        expected = [output.numpy(force=True) for output in outputs]
        count = len(self._adam.parameters)
        self._differences.append(difference(compiled[:count], expected[:count]))
        self._differences.append(difference(compiled[count:], expected[count:]))

    def _differentiate(
        self, objective: Objective, form: Batch, share: Tensor | float, *leaves: Any
    ) -> list[Tensor]:
        """The gradients, and then what the loss logs and hands back."""
        batch = form.with_leaves(leaves)
        logged = []
        if self.logged is None:
            with self._metrics.receiving() as handed:
                loss = self._loss(objective, with_input_gradients(batch))
            self._handed.append((self._shard, handed))
        else:
            with self._metrics.capturing() as values, self._metrics.receiving() as handed:
                loss = self._loss(objective, batch)
            if self.logged:
                logged.append(torch.stack([values[name] for name in self.logged]) * share)
        gradients = torch.autograd.grad(loss * share, self._adam.parameters, materialize_grads=True)
        return [
            *(gradient.float() for gradient in gradients),
            *logged,
            *(handed[name] for name in self._forms),
        ]

    def _loss(self, objective: Objective, batch: Batch) -> Tensor:
        if not self._halves:
            return objective(batch)
        with torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False):
            return objective(batch)

    def _log_means(self, logs: list[tuple[int, float, dict[str, Tensor]]]) -> None:
        """A plain loss may log other names at each call, so they travel with their values."""
        tensors = [tensor for _, _, values in logs for tensor in values.values()]
        numbers = iter(torch.stack(tensors).tolist() if tensors else ())
        own = [(shard, share, {name: next(numbers) for name in values}) for shard, share, values in logs]
        weighed: dict[str, list[tuple[float, float]]] = {}
        for _, share, values in sorted(entry for entries in self._ranks.gather(own) for entry in entries):
            for name, number in values.items():
                weighed.setdefault(name, []).append((share, number))
        for name, pairs in weighed.items():
            self._metrics.add(name, sum(share * x for share, x in pairs) / sum(share for share, _ in pairs))

    @np.errstate(all="ignore")
    def _descend(self, lr: float | Tensor, max_norm: float | Tensor | None) -> None:
        divisor = None
        if max_norm is not None:
            divisor = torch.linalg.vector_norm(self._total.gradient, out=self._divisor)
            self._ratio[...] = (self._ratio / max_norm).clip(1.0)
        self._adam.step(self._total.by_parameter, lr, divisor)

    def _descend_by_graph(self, lr: float, max_norm: float | None) -> None:
        if self._rates_now != (lr, max_norm):
            self._rates_now = lr, max_norm
            self._rates[0].fill_(lr)
            self._rates[1].fill_(max_norm or 0.0)
        clips = max_norm is not None
        if clips not in self._graphs:
            descend = partial(self._descend, self._rates[0], self._rates[1] if clips else None)
            changes = [self._total.flat, *self._adam.tensors()]
            self._graphs[clips] = captured(descend, changes) if self._compiling.on else descend
        self._graphs[clips]()


def _replayed(replay: Job, sums: Sums) -> None:
    try:
        replay()
    except Exception:  # the NaN has the step compared, and torch raises too if the loss is at fault
        for output in sums.outputs:
            output.fill_(math.nan)


@np.errstate(all="ignore")
def _add_quietly(total: Any, other: Any) -> None:
    total += other


def with_input_gradients(batch: Batch) -> Batch:
    """A copy of the batch, so that a loss may penalise its gradient with respect to the observations."""

    def marked(part: Any) -> Any:
        if isinstance(part, list):
            parts = copy.copy(part)
            parts[:] = map(marked, part)
            return parts
        is_input = isinstance(part, Tensor) and part.is_floating_point() and part.is_leaf
        return part.detach().requires_grad_() if is_input else part

    return Batch(**{name: marked(x) if name == "observations" else x for name, x in vars(batch).items()})


@lru_cache(maxsize=1024)
def _checksum(shapes: Any) -> int:
    return zlib.crc32(
        repr([[None if shape is None else list(shape) for shape in own] for own in shapes]).encode()
    )


@np.errstate(all="ignore")
def _is_finite(vector: Array) -> bool:
    """One quick pass, in which a huge norm counts as not finite. That only costs a comparison."""
    return math.isfinite(vector.dot(vector))
