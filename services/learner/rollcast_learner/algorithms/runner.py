"""Runs an algorithm: seeds it, takes its gradient steps, and turns its mistakes into one message."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import structlog
import torch
from torch import Tensor

from rollcast_config.algorithms import algorithm_class
from rollcast_config.timeline import with_values
from rollcast_learner.algorithms import setting_up
from rollcast_learner.algorithms.base import Algorithm, Forward, Loss
from rollcast_learner.algorithms.descent import Descent, slice_count
from rollcast_learner.algorithms.gradients import Objective, with_input_gradients
from rollcast_learner.algorithms.metrics import Metrics
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.algorithms.ranks import ALONE, Ranks
from rollcast_learner.algorithms.state import Restorer, Saver, Snapshot, unsaveable
from rollcast_learner.data.batch import Batch, Sliceable
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.live_settings import LiveSettings
from rollcast_policy.policy import Policy
from rollcast_policy.randomness import borrowed_globals, watching_globals
from rollcast_policy.weights import FlatWeights
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array
from rollcast_runtime.sources import ROLLCAST
from rollcast_runtime.tables import require_free
from rollcast_runtime.usercode import users_code

log = structlog.get_logger()

_GIVEN = {"config", "spec", "policy", "device", "random", "_learner", "_base_set_up"}
"""The attributes that `Algorithm` itself sets."""


class _Trial(NamedTuple):
    """What a loss did when it was tried."""

    logged: list[str]
    draws: bool  # random numbers, as dropout does
    changes: bool  # some state, as batch norm does


class Runner:
    def __init__(self, config: Config, policy: Policy, device: torch.device, ranks: Ranks = ALONE) -> None:
        self._ranks = ranks
        self._update = 0
        self._steps_in_update = 0
        self._config = config
        self._policy = policy
        self._device = device
        self._metrics = Metrics(device)
        self._live = LiveSettings(config, device)
        self._slices = slice_count(config, device)
        self._descents: dict[Any, Descent] = {}
        kind = algorithm_class(config.algo)
        self._name = kind.__name__
        with borrowed_globals(stream(config.seed, Purpose.GLOBALS)), users_code(f"{self._name}.setup"):
            self.algorithm: Algorithm = kind(config, policy, device, self)
            self._set_up()

    @property
    def buffer(self) -> ReplayBuffer | None:
        buffer = getattr(self.algorithm, "buffer", None)
        return buffer if isinstance(buffer, ReplayBuffer) else None

    def update(self, horizon: Horizon, values: Mapping[str, float]) -> dict[str, float]:
        """Train on a horizon, with `values` for the settings that move. Gives the logged means."""
        algorithm, seed = self.algorithm, self._config.seed
        if self._live.set(values):
            self._descents.clear()
        self._show(with_values(self._config, values))
        self._metrics.clear()
        self._update = horizon.number
        self._steps_in_update = 0
        algorithm.random = stream(seed, Purpose.UPDATE, counter=horizon.number)
        with borrowed_globals(stream(seed, Purpose.GLOBALS, counter=horizon.number + 1)):
            with users_code(f"{self._name}.rewards"):
                horizon.rewards = self._checked_rewards(algorithm.rewards(horizon), horizon)
            with users_code(f"{self._name}.update"):
                algorithm.update(horizon)
        return self._metrics.means()

    def snapshot(self) -> Snapshot:
        snapshot = self._save().snapshot
        if late := sorted(snapshot.needs_setup() - self._made_by_setup):
            raise unsaveable(late[0], "modules, optimisers and generators must first be made in `setup`")
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        restorer = Restorer(snapshot, self._known, self._device)
        attributes = vars(self.algorithm)
        saved = snapshot.values["self"]["keys"]
        for name in self._attributes().keys() - {*saved, *self._first_attributes}:
            del attributes[name]
        for name in saved:
            attributes[name] = restorer.restore(name, attributes.get(name))

    def log(self, name: str, value: Any) -> None:
        require_free(name)
        self._metrics.add(name, value)

    def latest(self, name: str) -> float:
        return self._metrics.latest(name)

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
        promised = _is_compiled(loss) and (forward is None or _is_compiled(forward))
        key = (id(optimiser), loss, forward) if promised else (id(optimiser), getattr(loss, "__code__", None))
        usual = self.algorithm.config
        if (descent := self._descents.get(key)) is None:
            if not (isinstance(optimiser, Optimiser) and optimiser.started and hasattr(batch, "slices")):
                raise UsageError(
                    "gradient_step takes a rollcast.Optimiser that `setup` has put on self, a loss, "
                    "and a rollcast.Batch."
                )
            descent = self._descents[key] = self._descent(optimiser, objective, batch, promised)
        self._steps_in_update += 1
        if descent.logged is None:
            return descent.step(objective, batch, lr, max_norm)
        self._show(self._live.config)
        try:
            descent.step(objective, batch, lr, max_norm)
        finally:
            self._show(usual)

    def _descent(
        self, optimiser: Optimiser, objective: Objective, batch: Sliceable, promised: bool
    ) -> Descent:
        logged, ranks = None, self._ranks
        if promised or ranks.size > 1:
            trial = self._try(objective, batch)
            if promised and not (trial.draws or trial.changes):
                logged = trial.logged
            if trial.changes and ranks.size > 1:
                ranks = ALONE
                if not self._ranks.rank:
                    log.warning(
                        "a loss changes some state, so every learner computes all of its shards. "
                        "To share that work, change the state in `update` instead"
                    )
        return Descent(self._config, optimiser, self._metrics, logged, self._seeded, ranks)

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

    def _set_up(self) -> None:
        algorithm, policy = self.algorithm, self._policy
        tensors = policy.state_dict(keep_vars=True)
        algorithm.random = stream(self._config.seed, Purpose.UPDATE, index=1)
        algorithm.setup()
        now = algorithm.policy.state_dict(keep_vars=True)
        if algorithm.policy is not policy or list(map(id, now.values())) != list(map(id, tensors.values())):
            raise UsageError(
                f"{self._name}.setup changed the modules of self.policy, which the replicas would not have. "
                "Build them in make_policy, or keep them on self."
            )
        self._require_super_setup()
        shared = [
            *policy.named_modules(prefix="policy"),
            *policy.named_parameters("policy"),
            *policy.named_buffers("policy"),
        ]
        self._known = {id(item): (name, item) for name, item in [*shared, ("self", algorithm)]}
        found = dict(self._save().seen.values())
        setting_up.move_tensors(found, self._device)
        setting_up.start_optimisers(found)
        setting_up.seed_generators(found, algorithm.random)
        self._made_by_setup = self._save().snapshot.needs_setup()
        self._first_attributes = set(self._attributes())

    def _require_super_setup(self) -> None:
        """Only where a built-in class has something to set up."""
        skipped = [
            kind for kind in type(self.algorithm).__mro__ if "setup" in vars(kind) and kind is not Algorithm
        ]
        if not self.algorithm._base_set_up and any(
            kind.__module__.partition(".")[0] in ROLLCAST for kind in skipped
        ):
            raise UsageError(f"{self._name}.setup must call super().setup().")

    def _attributes(self) -> dict[str, Any]:
        left_out = _GIVEN.union(self.algorithm.transient)
        return {name: value for name, value in vars(self.algorithm).items() if name not in left_out}

    def _save(self) -> Saver:
        saver, attributes = Saver(self._known), self._attributes()
        saver.snapshot.values["self"] = {"kind": "algorithm", "keys": list(attributes)}
        for name, value in attributes.items():
            saver.save(name, value)
        return saver

    def _show(self, config: Config) -> None:
        self.algorithm.config = vars(self._policy)["config"] = config

    def _checked_rewards(self, rewards: Any, horizon: Horizon) -> Array:
        array = np.asarray(rewards.numpy(force=True) if isinstance(rewards, Tensor) else rewards)
        if array.shape != horizon.ends.shape or array.dtype.kind not in "biuf":
            given = "None" if rewards is None else f"the shape {list(array.shape)}"
            raise UsageError(
                f"{self._name}.rewards must give numbers of the shape [steps, envs], which is "
                f"{list(horizon.ends.shape)}, but it gave {given}."
            )
        return np.where(horizon.valid, array.astype(np.float64), 0.0)

    def _try(self, objective: Objective, batch: Sliceable) -> _Trial:
        """It leaves no trace."""
        weights, random = FlatWeights(self._policy), self.algorithm.random.bit_generator
        before, policy_before, random_before = self.snapshot(), weights.read(), random.state
        sample = batch.slices(self._config.learner.shards * self._slices)[0].batch().to(self._device)
        with watching_globals() as drew, self._metrics.capturing() as captured:
            objective(with_input_gradients(sample))
            draws = drew() or repr(random.state) != repr(random_before)
        random.state = random_before
        if changes := not (before.same_as(self.snapshot()) and np.array_equal(policy_before, weights.read())):
            self.restore(before)
            weights.write(policy_before)
        return _Trial(list(captured), draws, changes)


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
