"""Implements `Algorithm.gradient_step`. A loss is traced once, and again when what it reads is replaced."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import structlog
import torch
from torch import Tensor

from rollcast_config.built_in import BUILT_IN
from rollcast_config.timeline import with_values
from rollcast_learner.algorithms.base import Algorithm, Forward, Loss
from rollcast_learner.algorithms.compiling import Compiling
from rollcast_learner.algorithms.gradient_step import (
    Forms,
    GradientStep,
    Objective,
    slice_count,
    with_input_gradients,
)
from rollcast_learner.algorithms.metrics import Metrics
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.algorithms.ranks import ALONE, Ranks
from rollcast_learner.algorithms.thread_pool import thread_pool
from rollcast_learner.data.batch import Batch, Sliceable, sliced
from rollcast_policy.compiler.guard import Guard, Trace
from rollcast_policy.compiler.program import LiveSettings
from rollcast_policy.randomness import borrowed_globals, watching_globals
from rollcast_proto.config import Config
from rollcast_proto.config_types import Table
from rollcast_proto.errors import UsageError
from rollcast_proto.seeding import Purpose, stream
from rollcast_runtime.csv_files import require_free
from rollcast_runtime.variables import is_library

log = structlog.get_logger()

_MAX_RECORDINGS = 3
"""The most recordings of one loss in an update. A loss that needs more is quicker in plain torch."""

Undoing = Callable[[], Callable[[], bool]]
"""Snapshots all state. The function that it returns restores that, and says whether any had changed."""


class _Prepared(NamedTuple):
    step: GradientStep | None  # None while all of its parameters are frozen
    guard: Guard


@contextlib.contextmanager
def _jittered(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Perturbs the weights for a while, since a term of a loss may be 0 at first, as a new critic is."""
    kept, generator = [own.detach().clone() for own in parameters], torch.Generator().manual_seed(0)
    for own in parameters:
        own.data.add_(torch.randn(own.shape, generator=generator).to(own), alpha=0.01)
    try:
        yield
    finally:
        for own, before in zip(parameters, kept, strict=True):
            own.data.copy_(before)


class Losses:
    """The `Backend` of one algorithm."""

    algorithm: Algorithm

    def __init__(
        self, config: Config, device: torch.device, undoing: Undoing, compiling: Compiling, ranks: Ranks
    ) -> None:
        self.metrics = Metrics(device)
        self._config = config
        self._device = device
        self._undoing = undoing
        self._compiling = compiling
        self._ranks = ranks
        self._live = LiveSettings(config, device)
        self._prepared: dict[Any, _Prepared] = {}
        self._taken: dict[GradientStep, None] = {}  # in this update, the latest last
        self._update = 0
        self._steps_in_update = 0
        self._is_users = config.algo not in BUILT_IN
        self._recordings: Counter[Any] = Counter()  # in this update; the first step counts as one

    def begin_update(self, number: int, values: Mapping[str, float]) -> None:
        """`values` are those of the scheduled settings."""
        if self._live.set(values):
            self._prepared.clear()
        self._show(with_values(self._config, values))
        self.metrics.clear()
        self._update = number
        self._steps_in_update = 0
        self._recordings.clear()
        self._taken.clear()

    def undoing(self) -> Callable[[], bool]:
        return self._undoing()

    def log(self, name: str, value: Any) -> None:
        require_free(name)
        self.metrics.add(name, value)

    def latest(self, name: str) -> float:
        return self.metrics.latest(name)

    def hand_back(self, name: str, value: Tensor) -> None:
        if not (isinstance(value, Tensor) and value.ndim):
            raise UsageError(
                f"hand_back takes a tensor with a row for each of the batch's, but {name} is not one."
            )
        self.metrics.hand_back(name, value)

    def handed_back(self, name: str) -> Tensor | None:
        for step in reversed(self._taken):
            if (value := step.handed_back(name)) is not None:
                return value
        return self.metrics.outside_steps.get(name)

    def for_each_slice(self, function: Forward, batch: Sliceable) -> None:
        slices = batch.slices(slice_count(self._config, self._device))
        thread_pool.run([partial(function, part) for part in slices])

    def gradient_step(
        self,
        optimiser: Optimiser,
        loss: Loss,
        batch: Sliceable,
        lr: float,
        max_norm: float | None,
        forward: Forward | None,
    ) -> None:
        objective = partial(_objective, forward, loss)
        name = getattr(loss, "__qualname__", "the loss")
        promised = _is_compiled(loss) and (forward is None or _is_compiled(forward))
        promised = promised and name not in self._compiling.record.unmarked
        key = (id(optimiser), loss, forward) if promised else (id(optimiser), getattr(loss, "__code__", None))
        prepared = self._prepared.get(key)
        first = key not in self._recordings
        # Between the steps of a built-in algorithm, none of the user's code runs.
        stale = prepared is None or ((first or self._is_users) and not prepared.guard.holds())
        if stale or first:
            self._recordings[key] += 1
        if promised and self._recordings[key] > _MAX_RECORDINGS:
            self._unmark(name, "what it reads is replaced from step to step")
            return self.gradient_step(optimiser, loss, batch, lr, max_norm, forward)
        if prepared is None or stale:
            prepared = self._prepared[key] = self._prepare(optimiser, objective, batch, promised)
            if promised and prepared.guard.unwatched:
                self._unmark(name, f"a change to {prepared.guard.unwatched} that it reads could go unnoticed")
                return self.gradient_step(optimiser, loss, batch, lr, max_norm, forward)
            is_cut = prepared.step is not None and prepared.step.logged is not None
            if is_cut and not (is_library(loss) or self._is_sliceable(name, optimiser, objective, batch)):
                self._unmark(name, "it is no mean over rows")
                return self.gradient_step(optimiser, loss, batch, lr, max_norm, forward)
        self._steps_in_update += 1
        step = prepared.step
        if step is None:
            return
        self._taken[step] = self._taken.pop(step, None)
        if step.logged is None:
            return step.take(name, objective, batch, lr, max_norm)
        usual = self.algorithm.config
        self._show(self._live.config)
        try:
            step.take(name, objective, batch, lr, max_norm)
        finally:
            self._show(usual)

    def _unmark(self, name: str, why: str) -> None:
        self._compiling.record.unmarked.append(name)
        log.info(f"{name} runs in plain torch, since {why}")

    def _is_sliceable(self, name: str, optimiser: Optimiser, objective: Objective, batch: Sliceable) -> bool:
        """Whether the slices' losses add up to the batch's. The verdict is saved, so a resume keeps it."""
        count = slice_count(self._config, self._device)
        judged = self._compiling.record.sliceable
        if count == 1 or name in judged:
            return True
        slices = sliced(batch, count)
        with self.metrics.capturing(), self.metrics.receiving(), _jittered(optimiser.parameters):
            whole, *losses = (
                objective(with_input_gradients(part.to(self._device))).item()
                for part in [*sliced(batch, 1), *slices]
            )
        parts = [part.share * loss for part, loss in zip(slices, losses, strict=True)]
        if not abs(whole - sum(parts)) <= 1e-4 * sum(map(abs, parts)) + 1e-6:
            return False
        judged.append(name)
        return True

    def _prepare(
        self, optimiser: Optimiser, objective: Objective, batch: Sliceable, promised: bool
    ) -> _Prepared:
        if not (isinstance(optimiser, Optimiser) and optimiser.started and hasattr(batch, "slices")):
            raise UsageError(
                "gradient_step takes a rollcast.Optimiser that `setup` has put on self, a loss, "
                "and a rollcast.Batch."
            )
        guard = Guard(optimiser.parameters, Trace(), self._device)
        if not any(parameter.requires_grad for parameter in optimiser.parameters):
            return _Prepared(None, guard)
        logged, forms = None, None
        ranks = self._ranks
        if promised or ranks.size > 1:
            trace, undo = Trace(), self._undoing()
            names, forms, draws = self._try(objective, batch, trace)
            changes = undo()
            if promised:
                opaque = (Table, Losses, np.random.Generator)
                guard = Guard([objective, *optimiser.parameters], trace, self._device, opaque)
                logged = None if draws or changes else names
            if changes and ranks.size > 1:
                ranks = ALONE
                if not self._ranks.rank:
                    log.warning(
                        "a loss changes some state, so every learner computes all of its shards. "
                        "To share that work, change the state in `update` instead"
                    )
        parts = self.algorithm.spec.observation
        step = GradientStep(
            self._config, optimiser, self.metrics, logged, self._seeded, self._compiling, ranks, forms, parts
        )
        return _Prepared(step, guard)

    def _try(self, objective: Objective, batch: Sliceable, trace: Trace) -> tuple[list[str], Forms, bool]:
        """What the loss logs and hands back, and whether it draws random numbers, as dropout does."""
        random = self.algorithm.random.bit_generator
        random_before = random.state
        slices = self._config.learner.shards * slice_count(self._config, self._device)
        sample = with_input_gradients(batch.slices(slices)[0].to(self._device))
        with (
            watching_globals() as drew,
            self.metrics.capturing() as captured,
            self.metrics.receiving() as handed,
        ):
            with trace.during():
                objective(sample)
            draws = drew() or repr(random.state) != repr(random_before)
        random.state = random_before
        forms = {name: (-1 if len(x) == len(sample) else len(x), *x.shape[1:]) for name, x in handed.items()}
        return list(captured), forms, draws

    @contextlib.contextmanager
    def _seeded(self, shard: int) -> Iterator[None]:
        """A shard's random numbers are the same on any rank, and leave the update's own as they were."""
        place = self._steps_in_update * self._config.learner.shards + shard
        usual = self.algorithm.random
        self.algorithm.random = stream(self._config.seed, Purpose.SHARDS, place, self._update)
        try:
            with borrowed_globals(self.algorithm.random):
                yield
        finally:
            self.algorithm.random = usual

    def _show(self, config: Config) -> None:
        self.algorithm.config = vars(self.algorithm.policy)["config"] = config


def _is_compiled(method: Any) -> bool:
    return getattr(method, "compiled", False) is True and hasattr(method, "__self__")


def _objective(forward: Forward | None, loss: Loss, batch: Batch) -> Tensor:
    if forward is not None:
        forward(batch)
    value = loss(batch)
    name = getattr(loss, "__qualname__", "the loss")
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} must give a tensor with one number, but it gave {type(value).__name__}.")
    if value.numel() != 1:
        raise UsageError(
            f"{name} must give one number, but it gave the shape {list(value.shape)}. Take its mean."
        )
    if not value.requires_grad:
        raise UsageError(
            f"{name} gave a tensor with no gradient. Compute it from the modules, with no detach."
        )
    return value
