"""What SAC and CrossQ share: the losses of the critics, the actor and the temperature."""

import copy
import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.off_policy.algorithm import OffPolicy
from rollcast.algorithms.sac.policy import SoftActor
from rollcast_config.algorithms import replay_table
from rollcast_learner.algorithms.base import Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec

WARMUP_LR_FACTOR = 3
WARMUP_TAU = 0.05
"""While the actor rests, nothing exploits the critics' errors, so they may learn so much faster."""
SMALL_VALUE = 0.5
"""In units of reward. Under `relative_values`, smaller values count as if they were this large."""
WARMED_ACTOR_SHARE = 0.1
"""Of the learning rate. No anchor holds an actor in rare states, where larger steps let it drift."""


class SoftActorCritic(OffPolicy):
    presets: ClassVar[Presets] = {
        "any": {"policy": {"normalize_obs": True, "robust_scaling": True}},
        "unknown": {"steps": 100_000},
        "together": {"off_policy": {"batch": 128, "initial_alpha": 0.1}},
        "turns": {"off_policy": {"batch": 128, "initial_alpha": 0.1}},
        "goals": {"off_policy": {"gamma": 0.97}},
        "memory": {"policy": {"hidden": [128, 128]}, "off_policy": {"batch": 128}},
        "own_network": {"policy": {"normalize_obs": False}},
        "fine_tuning": {
            "off_policy": {
                "lr": {"start": 3e-4, "end": 0.0},
                "n_step": 3,
                "initial_alpha": 0.01,
                "relative_values": False,
                "critic_warmup": 5000,
                "anchor": {"start": 15.0, "end": 5.0},
            }
        },
    }
    columns = ("critic_loss", "actor_loss", "alpha", "entropy", "mean_q")
    headline = ("mean_q", "alpha", "entropy")
    policy: SoftActor

    @classmethod
    def derive(cls, config: Config) -> dict[str, Any]:
        """A fixed temperature is meant in units of reward, and would swamp relative values."""
        derived = super().derive(config)
        if cls._replay_settings(config).alpha != "auto":
            derived.setdefault(replay_table(cls), {})["relative_values"] = False
        return derived

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        if spec.choices:
            raise UsageError(
                f"{config.algo} needs Box actions, but this env has discrete ones. Use --algo ppo."
            )
        if not np.isfinite(spec.action_bounds()).all():
            raise UsageError(
                f"{config.algo} squashes actions into their bounds, but this env's are infinite. "
                "Give its Box finite bounds, in the env or with a wrapper, or use --algo ppo."
            )
        super().check(config, spec)

    def setup(self) -> None:
        super().setup()
        settings = self._replay_settings(self.config)
        learned = isinstance(settings.alpha, str)
        self.targets = copy.deepcopy(self.policy.critics).requires_grad_(False)
        self.log_alpha = torch.full((), math.log(settings.initial_alpha), requires_grad=learned)
        self.critic_optimiser = Optimiser(self.policy.critics, adopts=True)
        self.actor_optimiser = Optimiser(self.policy.actor, self.log_alpha, adopts=True)
        if settings.anchor:
            self.first_actor = copy.deepcopy(self.policy.actor).requires_grad_(False)
            self.error_size = torch.zeros(())
        if self.dataset is not None:
            self.imitation_optimiser = Optimiser(self.policy.actor)

    def handover(self) -> dict[str, float]:
        return {f"{replay_table(type(self))}.initial_alpha": max(self.alpha().item(), 1e-8)}

    @property
    def warming(self) -> bool:
        return bool(self.buffer.written < self._replay_settings(self.config).critic_warmup)

    def train_critics(self, batch: Batch) -> None:
        batch.next_noise, batch.noise = self.random.standard_normal((2, *batch.actions.shape), np.float32)
        lr = self._replay_settings(self.config).lr * (WARMUP_LR_FACTOR if self.warming else 1)
        self.gradient_step(self.critic_optimiser, self.loss, batch, lr, forward=self.evaluate)
        if hasattr(self, "error_size") and (errors := self.handed_back("errors")) is not None:
            self.error_size.lerp_(errors.abs().mean(), 0.01)

    def train_actor(self, batch: Batch) -> None:
        """It starts gently after a warm-up. It gives way to demonstrations, or it would undo them at once."""
        settings = self._replay_settings(self.config)
        if not self.warming:
            share = 1 if self.dataset is None else (1 - settings.demonstrations) ** 2
            if settings.critic_warmup:
                share *= WARMED_ACTOR_SHARE * min(1.0, self.buffer.written / settings.critic_warmup - 1)
            self.gradient_step(self.actor_optimiser, self.actor_loss, batch, share * settings.lr)

    def move_targets(self) -> None:
        tau = self._replay_settings(self.config).tau
        self.move_towards(self.targets, self.policy.critics, max(tau, WARMUP_TAU) if self.warming else tau)

    def imitate(self, batch: Batch) -> None:
        if not self.warming:
            lr = self._replay_settings(self.config).lr
            self.gradient_step(self.imitation_optimiser, self.imitation_loss, batch, lr)

    @compiled
    def imitation_loss(self, batch: Batch) -> Tensor:
        """For a batch of demonstrations."""
        policy = self.policy
        mean, _ = policy.gaussian(policy.inputs(batch.observations))
        loss = policy.misses(mean, policy.to_unit(batch.actions)).mean()
        self.log("imitation_loss", loss)
        return loss

    def alpha(self) -> Tensor:
        """The temperature, with no gradient."""
        if self.log_alpha.requires_grad:
            return self.log_alpha.detach().exp()
        fixed: Tensor = torch.zeros_like(self.log_alpha) + self._replay_settings(self.config).alpha
        return fixed

    def _sizes(self, values: Tensor) -> Tensor | float:
        """What the losses divide by, so that the many states with large costs do not drown the good ones.

        It ignores the targets, so a value still settles at their mean, even with rare large costs.
        A positive value counts as small: with a rare reward, those few states are all that there is to learn.
        """
        if not self._replay_settings(self.config).relative_values:
            return 1.0
        return ((values.detach().clamp(max=0) / SMALL_VALUE).square() + 1).sqrt()

    def both_values(self, batch: Batch, reached: list[Tensor], next_actions: Tensor) -> list[Tensor]:
        """Set the batch's `q_values`, from its `features`. Gives the targets' values of what comes next."""
        batch.q_values = self.policy.critics.of_features(batch.features, self.policy.to_unit(batch.actions))
        with torch.no_grad():
            next_values: list[Tensor] = self.targets(reached, next_actions)
        return next_values

    @compiled
    def evaluate(self, batch: Batch) -> None:
        """Add `features`, both critics' `q_values`, their mean `values`, and the `targets` for them."""
        policy, settings = self.policy, self._replay_settings(self.config)
        seen = policy.inputs(batch.observations)
        batch.features = policy.critics.encoder(seen)
        with torch.no_grad():
            reached = policy.inputs(batch.next_observations)
            next_actions, next_log_probs = policy.draw(*policy.gaussian(reached), batch.next_noise)
        next_values = self.both_values(batch, reached, next_actions)
        with torch.no_grad():
            half_gap = (next_values[0] - next_values[1]).abs() / 2
            later = torch.minimum(*next_values) + (1 - settings.pessimism) * half_gap
            if settings.entropy_bonus:
                later = later - self.alpha() * next_log_probs
            scale = settings.reward_scale / policy.reward_unit
            batch.targets = scale * batch.rewards + batch.discounts * later
        batch.values = (batch.q_values[0] + batch.q_values[1]) / 2
        relevance = policy.inputs.relevance(seen) / self._sizes(batch.values)
        batch.weights = getattr(batch, "weights", 1) * relevance * relevance
        self.hand_back("errors", relevance * (batch.values - batch.targets))
        batch.mark_derived("q_values", "observations", "actions", "features", "values")
        batch.mark_derived("targets", "next_observations", "next_noise", "rewards", "discounts")

    @compiled
    def loss(self, batch: Batch) -> Tensor:
        """The critics' loss."""
        batch.require_current("q_values", "targets")
        first, second = (q - batch.targets for q in batch.q_values)
        loss: Tensor = (batch.weights * first * first + batch.weights * second * second).mean() / 2
        self.log("critic_loss", loss)
        return loss

    @compiled
    def actor_loss(self, batch: Batch) -> Tensor:
        """The actor's loss, with a learned temperature's. The batch is as it was drawn, with `noise`."""
        policy, settings = self.policy, self._replay_settings(self.config)
        seen = policy.inputs(batch.observations)
        weights = getattr(batch, "weights", 1) * policy.inputs.relevance(seen)
        mean, log_std = policy.gaussian(seen)
        actions, log_probs = policy.draw(mean, log_std, batch.noise)
        alpha = self.alpha()
        entropy = -(weights * log_probs).mean()
        values = torch.minimum(*policy.critics(seen, actions))
        loss: Tensor = -alpha * entropy - (weights * values / self._sizes(values)).mean()
        if not policy.squashes:  # clipped actions have no gradient, so nothing else would bring them back
            beyond = (mean.abs() - 1).relu()
            loss = loss + alpha * (weights * (beyond * beyond).sum(1)).mean()
        if hasattr(self, "first_actor"):
            with torch.no_grad():
                first = policy.bounded(self.first_actor(seen).chunk(2, 1)[0])
            cost = settings.anchor * self.error_size
            loss = loss + cost * (weights * policy.misses(mean, first)).mean()
        self.log("actor_loss", loss)
        self.log("alpha", alpha)
        self.log("entropy", entropy)
        self.log("mean_q", (weights * values).mean() * policy.reward_unit)
        if not self.log_alpha.requires_grad:
            return loss
        target = settings.target_entropy
        target = settings.entropy_per_element * self.spec.continuous if isinstance(target, str) else target
        with_temperature: Tensor = loss + self.log_alpha * (entropy.detach() - target * weights.mean())
        return with_temperature
