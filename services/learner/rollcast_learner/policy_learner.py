"""One policy with the algorithm that trains it. A game has one for each of its policies."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import structlog
import torch
from torch import Tensor

from rollcast_config.algorithms import algorithm_class, is_offline
from rollcast_config.roles import Role, roles
from rollcast_learner.algorithms.algorithm_state import AlgorithmState
from rollcast_learner.algorithms.base import Algorithm
from rollcast_learner.algorithms.carrying import Carrier
from rollcast_learner.algorithms.compiling import Compiling
from rollcast_learner.algorithms.losses import Losses
from rollcast_learner.algorithms.ranks import Ranks
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.data.agent_steps import AgentSteps
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.observations import ObservationStatistics
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.datasets.loading import Loaded
from rollcast_learner.health_warnings import HealthWarnings
from rollcast_learner.limits import Limits
from rollcast_learner.storage.arrays import prefixed, within
from rollcast_policy.contract import plain_attributes, require_same_acting
from rollcast_policy.multi_agent import members_of
from rollcast_policy.policy import Policy
from rollcast_policy.randomness import borrowed_globals
from rollcast_policy.weights import FlatWeights
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.source_files import ROLLCAST
from rollcast_runtime.usercode import users_code
from rollcast_runtime.variables import is_library

log = structlog.get_logger()


class PolicyLearner:
    """Seeds and calls a policy's algorithm, and reports the algorithm's mistakes as clear errors."""

    def __init__(
        self,
        role: Role,
        policy: Policy,
        prefix: str,
        device: torch.device,
        steps: AgentSteps | None,
        data: Loaded | None,
        compiling: Compiling,
        ranks: Ranks,
    ) -> None:
        """`prefix` goes before its names in checkpoints and logs."""
        config = policy.config
        kind = algorithm_class(config.algo)
        self.role = role
        self.prefix = prefix
        self.steps = steps
        self.statistics = ObservationStatistics(config, role.spec, policy)
        self.health = HealthWarnings(config, role.spec)
        self.limits = Limits(config) if config.limits else None
        parts = {
            "observations": self.statistics,
            "open_steps": steps,
            "health": self.health,
            "limits": self.limits,
        }
        self._parts: dict[str, Any] = {name: part for name, part in parts.items() if part is not None}
        self._policy = policy
        self._seed = config.seed
        self._name = kind.__name__
        self._built = None if is_library(kind) else plain_attributes(policy)
        self._losses = Losses(config, device, self._make_undo, compiling, ranks)
        with borrowed_globals(stream(self._seed, Purpose.GLOBALS)), users_code(f"{self._name}.setup"):
            self.algorithm: Algorithm = kind(config, policy, device, self._losses)
            self._losses.algorithm = self.algorithm
            self.algorithm._agent_names = [seat.name for seat in role.seats]
            if data is not None:
                self.algorithm.dataset, self.algorithm.held_out = data.buffer, data.held_out
            self._set_up()
            self.algorithm_state = AlgorithmState(self.algorithm)
            self._carrier = Carrier(self.algorithm, self.algorithm_state.snapshot().values["self"]["keys"])

    @property
    def buffer(self) -> ReplayBuffer | None:
        buffer = getattr(self.algorithm, "buffer", None)
        return buffer if isinstance(buffer, ReplayBuffer) else None

    def snapshot(self) -> Snapshot:
        """Everything but the policy's weights, under the names that it has in a checkpoint."""
        own, name = self.algorithm_state.snapshot(), f"{self.prefix}algorithm"
        snapshot = Snapshot(prefixed(name, own.arrays), prefixed(name, own.values))
        for name, part in self._parts.items():
            snapshot.arrays |= prefixed(self.prefix + name, part.state())
        return snapshot

    def restore(self, saved: Snapshot) -> None:
        for name, part in self._parts.items():
            part.restore(within(self.prefix + name, saved.arrays))
        self.algorithm_state.restore(self.algorithm_part(saved))

    def algorithm_part(self, saved: Snapshot) -> Snapshot:
        """The part of a run's snapshot that belongs to this algorithm."""
        name = f"{self.prefix}algorithm"
        return Snapshot(within(name, saved.arrays), within(name, saved.values))

    def carried(self) -> dict[str, Array]:
        """What the algorithm has learned besides the policy, such as a critic, for `--init-from`."""
        return {} if self._carrier.is_empty else self._carrier.select(self.algorithm_state.snapshot())

    def load_carried(self, earlier: Snapshot, shared: type) -> dict[str, Array]:
        """Load and return what `carried` selects from an `earlier` run of the algorithm class `shared`."""
        carried = self._carrier.select(earlier)
        with users_code(f"{self._name}.take_over"):
            if lacking := self._carrier.load(carried, shared):
                log.warning(
                    "--init-from does not hold these networks, so they start untrained",
                    networks=", ".join(lacking),
                )
        return carried

    def update(self, horizon: Horizon, values: Mapping[str, float]) -> dict[str, float]:
        """Train on a horizon, with `values` for the scheduled hyperparameters. Returns the mean metrics."""
        if self.steps is not None:
            horizon = self.steps.split(horizon)
        self._losses.begin_update(horizon.number, values)
        self.algorithm.random = stream(self._seed, Purpose.UPDATE, counter=horizon.number)
        with borrowed_globals(stream(self._seed, Purpose.GLOBALS, counter=horizon.number + 1)):
            with users_code(f"{self._name}.rewards"):
                horizon.rewards = self._checked_rewards(self.algorithm.rewards(horizon), horizon)
            prices = self._charge_costs(horizon, self.limits) if self.limits else {}
            with users_code(f"{self._name}.update"):
                self.algorithm.update(horizon)
        if self._built is not None:
            require_same_acting(self._policy, self._built)
        metrics = self._losses.metrics.means() | prices
        self.statistics.add(horizon)
        self.health.add(horizon, metrics)
        return {self.prefix + name: value for name, value in metrics.items()}

    def _charge_costs(self, horizon: Horizon, limits: Limits) -> dict[str, float]:
        """Subtract the priced costs. A replay buffer does so as it samples, to use the current prices."""
        logged = limits.update(horizon)
        if self.buffer is None:
            for key, price in limits.prices.items():
                horizon.rewards = horizon.rewards - price * horizon.infos[key] * horizon.valid
        for buffer in (self.buffer, self.algorithm.dataset):
            if buffer is not None:
                buffer.prices = limits.prices
        return logged

    def _set_up(self) -> None:
        algorithm = self.algorithm
        before = self._policy.state_dict(keep_vars=True).values()
        algorithm.random = stream(self._seed, Purpose.UPDATE, index=1)
        algorithm.setup()
        after = algorithm.policy.state_dict(keep_vars=True).values()
        if algorithm.policy is not self._policy or list(map(id, after)) != list(map(id, before)):
            raise UsageError(
                f"{self._name}.setup changed the modules of self.policy, which the replicas would not have. "
                "Build them in make_policy, or keep them on self."
            )
        setups = [kind for kind in type(algorithm).__mro__ if "setup" in vars(kind) and kind is not Algorithm]
        has_built_in = any(kind.__module__.partition(".")[0] in ROLLCAST for kind in setups)
        if has_built_in and not algorithm._base_set_up:
            raise UsageError(f"{self._name}.setup must call super().setup().")

    def _checked_rewards(self, rewards: Any, horizon: Horizon) -> Array:
        array = np.asarray(rewards.numpy(force=True) if isinstance(rewards, Tensor) else rewards)
        if array.shape != horizon.ends.shape or array.dtype.kind not in "biuf":
            given = "None" if rewards is None else f"the shape {list(array.shape)}"
            raise UsageError(
                f"{self._name}.rewards must give numbers of the shape [steps, envs], which is "
                f"{list(horizon.ends.shape)}, but it gave {given}."
            )
        return np.where(horizon.valid, array.astype(np.float64), 0.0)

    def _make_undo(self) -> Callable[[], bool]:
        weights = FlatWeights(self._policy)
        weights_before = weights.read()
        before = self.algorithm_state.snapshot()

        def undo() -> bool:
            differences = before.differences(self.algorithm_state.snapshot())
            if not differences and np.array_equal(weights_before, weights.read()):
                return False
            self.algorithm_state.restore(before)
            weights.write(weights_before)
            return True

        return undo


def make_learners(
    config: Config,
    spec: EnvSpec,
    policy: Policy,
    device: torch.device,
    data: list[Loaded],
    compiling: Compiling,
    ranks: Ranks,
) -> list[PolicyLearner]:
    """One for each member of `policy`. `data` has a dataset for each member, or is empty."""
    listed = roles(config, spec)
    learners = []
    hidden_column = 0
    for place, (role, member) in enumerate(zip(listed, members_of(policy), strict=True)):
        plays = role.seats and not is_offline(config.algo)
        steps = AgentSteps(spec, role, member, hidden_column) if plays else None
        prefix = f"{role.name}/" if len(listed) > 1 else ""
        dataset = data[place] if data else None
        learners.append(PolicyLearner(role, member, prefix, device, steps, dataset, compiling, ranks))
        hidden_column += len(role.seats) * member.state_size
    return learners
