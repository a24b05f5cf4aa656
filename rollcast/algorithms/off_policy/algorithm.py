"""The base of the algorithms that train on a replay buffer."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from rollcast.algorithms.off_policy.goals import CheckedRules, require_goals
from rollcast.algorithms.off_policy.scaling import RewardSize
from rollcast_config.algorithms import Linear, replay_table
from rollcast_config.resolve import MANY_ENVS
from rollcast_learner.algorithms.base import Algorithm, Presets
from rollcast_learner.data.batch import Batch
from rollcast_learner.data.hindsight import Hindsight
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.data.samplers import PrioritySampler, Sampler
from rollcast_policy.randomness import borrowed_globals
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec

DRAWN_BYTES = 1 << 19
"""Batches that do not depend on each other are drawn from the buffer together, up to this size."""


class OffPolicy(Algorithm):
    """The base class of off-policy algorithms, which keeps a replay buffer and draws batches from it.

    A subclass defines `make_policy`, `train`, and `Settings` as a subclass of `OffPolicySettings`.
    """

    trains_games = True
    presets: ClassVar[Presets] = {
        "any": {
            "env": {"count": 4},
            "rollout": {"horizon": 16},
            "policy": {"hidden": [256, 256], "normalize_obs": False},
        },
        "items": {"off_policy": {"buffer": 100_000}},
        "goals": {"off_policy": {"hindsight": 0.8, "n_step": 1}},
        "robot": {"env": {"count": 64}, "policy": {"hidden": [256, 256]}},
        # A game counts each agent's step, and its usual length would take millions of gradient steps.
        "together": {"steps": 500_000, "off_policy": {"updates_per_step": 0.25}},
        "turns": {"steps": 500_000, "off_policy": {"updates_per_step": 0.25}},
        "long_memory": {"off_policy": {"sequence": 64}},
        "fine_tuning": {"policy": {"critic_hidden": [128, 128]}},
    }

    @classmethod
    def derive(cls, config: Config) -> dict[str, Any]:
        """With many envs, an update takes no more gradient steps than it would with fewer.

        Limits must hold for the greedy policy, so the run ends greedy, with a falling learning rate.
        """
        rate = cls._replay_settings(config).updates_per_step * min(1.0, MANY_ENVS / config.env.count)
        derived: dict[str, Any] = (
            {replay_table(cls): {"updates_per_step": rate}} if config.env.count > MANY_ENVS else {}
        )
        if config.limits:
            derived.setdefault(replay_table(cls), {})["lr"] = Linear(cls._replay_settings(config).lr, 0.0)
            derived["rollout"] = {"greedy_from": config.steps * 3 // 4}
        return derived

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        if cls._replay_settings(config).hindsight:
            require_goals(config, spec, f"{replay_table(cls)}.hindsight")
        if (capacity := cls._replay_settings(config).buffer) < config.horizon_steps:
            raise UsageError(
                f"{replay_table(cls)}.buffer is {capacity}, "
                f"but one horizon has {config.horizon_steps} steps. Raise it."
            )

    @classmethod
    def batch_key(cls, config: Config) -> str | None:
        return f"{replay_table(cls)}.batch"

    @classmethod
    def warmup_steps(cls, config: Config) -> int:
        """A trained policy fills the buffer itself, and so does one whose head may forbid some actions."""
        return 0 if config.init_from or config.policy.head else int(cls._replay_settings(config).warmup_steps)

    def setup(self) -> None:
        super().setup()
        config, policy = self.config, self.policy
        settings, table = self._replay_settings(config), replay_table(type(self))
        if config.policy.recurrent != "none" and not policy.memories:
            raise UsageError(
                f"policy.recurrent is set, but the policy of {config.algo} has no recurrent core. Unset it, "
                "or build its encoders with make_encoder(remembers=True), and act on what `look` gives."
            )
        self.buffer = ReplayBuffer(config, self.spec, settings.buffer, f"{table}.buffer", self.device)
        self.buffer.sampler = PrioritySampler()
        self.buffer.sequence = settings.sequence if policy.memories else 0
        if parts := self.spec.goal_parts:
            shown = self.dataset if settings.demonstrations else None
            load = partial(CheckedRules, config, self.spec, f"{table}.hindsight", shown)
            self.buffer.hindsight = Hindsight(parts, load)
            if settings.hindsight:
                self.buffer.hindsight.rules  # noqa: B018  (an env that does not fit is refused at once)
        scales = config.policy.robust_scaling and hasattr(policy, "reward_unit")
        self._reward_size = RewardSize(policy, self.dataset) if scales else None
        if self.dataset is not None:
            self.dataset.sequence = self.buffer.sequence
        self.batches_trained = 0

    def update(self, horizon: Horizon) -> None:
        settings = self._replay_settings(self.config)

        def owed(horizons: int) -> int:
            """Counting from the start keeps fractions of a step exact."""
            steps = max(0, horizons * self.config.horizon_steps - settings.warmup_steps)
            return math.floor(steps * float(settings.updates_per_step))

        self._add_to_buffer(horizon)
        if (count := owed(horizon.number + 1) - owed(horizon.number)) and len(self.buffer):
            for batch in self.batches(count):
                self.batches_trained += 1
                self.train(self._without_forgotten(batch))
                self._tell_sampler(batch)
                if self.dataset is not None and self.random.random() < settings.demonstrations:
                    shown = self.dataset.sample(self.random, settings.batch, settings.gamma, settings.n_step)
                    self.train(shown)
                    self.imitate(shown)

    def batches(self, count: int) -> Iterator[Batch]:
        """The `count` batches that one update trains on."""
        settings, buffer = self._replay_settings(self.config), self.buffer
        together = 1
        if not (self._samples_by_errors or buffer.sequence):  # drawing small ones costs mostly calls
            together = max(
                1, DRAWN_BYTES // (settings.batch * buffer.row_bytes * self.config.env.frame_stack)
            )
        for first in range(0, count, together):
            drawn = min(together, count - first)
            yield from buffer.sample(
                self.random, drawn * settings.batch, settings.gamma, settings.n_step
            ).slices(drawn)

    @abstractmethod
    def train(self, batch: Batch) -> None:
        """Take the gradient steps for one batch, which is as `ReplayBuffer.batch` describes it."""

    def imitate(self, batch: Batch) -> None:
        """Learn the actions of a batch of demonstrations, on which `train` has just been called."""

    def _without_forgotten(self, batch: Batch) -> Batch:
        """Rows that the reward scale has forgotten get no weight, and no reward that could overflow."""
        first = self._reward_size.first_kept if self._reward_size else 0
        if first > self.buffer.oldest and hasattr(batch, "rows"):
            kept = batch.rows >= first
            batch.weights, batch.rewards = batch.weights * kept, batch.rewards * kept
        return batch

    def _add_to_buffer(self, horizon: Horizon) -> None:
        settings, buffer = self._replay_settings(self.config), self.buffer
        if isinstance(buffer.sampler, PrioritySampler):
            buffer.sampler.recency = float(settings.recency)
            buffer.sampler.exponent = float(settings.priority)
            buffer.sampler.correction = float(settings.priority_correction)
        if buffer.hindsight:
            buffer.hindsight.share = float(settings.hindsight)
            if buffer.hindsight.share:
                self._check_goal_rules(horizon, buffer.hindsight)
        if self._reward_size is not None:
            self._reward_size.add(horizon, self.policy, buffer.written)
        columns = self.batch_columns(horizon)
        if columns and self.dataset is not None and settings.demonstrations:
            raise UsageError(
                f"the batches of --data lack your columns ({', '.join(columns)}). Set "
                f"{replay_table(type(self))}.demonstrations=0, and draw from self.dataset yourself."
            )
        buffer.add(horizon, self._hidden_states(horizon) if buffer.sequence else None, **columns)

    def _check_goal_rules(self, horizon: Horizon, hindsight: Hindsight) -> None:
        rules, name = hindsight.rules, type(self).__name__
        assert isinstance(rules, CheckedRules)
        rules.check(horizon, hindsight.best_rewards)
        if type(self).rewards is Algorithm.rewards:
            if (horizon.rewards != horizon.env_rewards)[horizon.valid].any():
                raise UsageError(
                    f"{name}.update changes horizon.rewards, which hindsight cannot follow. Change them in "
                    f"`rewards` instead, or set {replay_table(type(self))}.hindsight to 0."
                )
        elif horizon.valid.any() and horizon.number.bit_count() <= 1:  # ever more rarely, as it copies state
            rules.require_additive(horizon, self._rewards_without_effects, f"{name}.rewards")

    def _rewards_without_effects(self, horizon: Horizon) -> Array:
        random, undo = self.random, self._backend.undoing()
        self.random = copy.deepcopy(random)
        horizon.rewards = horizon.env_rewards.copy()
        with borrowed_globals(self.random):
            rewards = torch.as_tensor(self.rewards(horizon)).double().numpy(force=True).copy()
        self.random = random
        undo()
        return rewards

    @torch.no_grad()
    def _hidden_states(self, horizon: Horizon) -> Array:
        """[T, N, size]: the hidden state before each step."""
        state, parts = self.tensors(horizon.first_state), self.tensors(horizon.observations)
        states = []
        for step, goes_on in enumerate(self.tensors(~horizon.cleared)):
            states.append(state)
            state = self.policy.look([part[step] for part in parts], state)[1] * goes_on[:, None]
        return torch.stack(states).cpu().numpy()

    @property
    def _samples_by_errors(self) -> bool:
        """Whether the sampler needs TD errors, as a user's own may."""
        is_built_in = type(self.buffer.sampler) in (Sampler, PrioritySampler)
        return bool(self._replay_settings(self.config).priority) or not is_built_in

    def _tell_sampler(self, batch: Batch) -> None:
        if not self._samples_by_errors:
            return
        sampler, priority = self.buffer.sampler, self._replay_settings(self.config).priority
        errors = self.handed_back("errors")
        if errors is not None and errors.shape == np.shape(getattr(batch, "rows", 0)):
            sampler.set_errors(self.buffer, batch.rows, errors.cpu().numpy())
        elif priority:
            raise UsageError(
                f"{replay_table(type(self))}.priority needs an error for each of the batch's `rows`. In your "
                'loss, call self.hand_back("errors", values - targets), and weigh each row by batch.weights.'
            )

    @classmethod
    def _replay_settings(cls, config: Config) -> Any:
        return getattr(config, replay_table(cls))
