"""What SAC and CrossQ share: the losses of the critics, the actor and the temperature."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.anchor import Anchor
from rollcast.algorithms.off_policy.algorithm import OffPolicy
from rollcast.algorithms.sac.critics import Actions
from rollcast.algorithms.sac.policy import Draw, SoftActor
from rollcast_config.algorithms import replay_table
from rollcast_learner.algorithms.base import Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch
from rollcast_policy.networks.distributions import chosen, total
from rollcast_policy.networks.items import NOWHERE
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec

WARMUP_LR_FACTOR = 3
WARMUP_TAU = 0.05
"""While the actor is frozen, nothing exploits the critics' errors, so they can learn this much faster."""
SMALL_VALUE = 0.5
"""In units of the scaled reward. Under `relative_values`, smaller values count as if they were this large."""
SCORED_DRAWS = 4
"""Discrete elements that are sampled learn by their score function, with the other draws as its baseline."""
WARMED_ACTOR_SHARE = 0.1
"""The actor's share of the learning rate after a warm-up. Larger steps let it drift in rare states."""


class SoftActorCritic(OffPolicy):
    presets: ClassVar[Presets] = {
        "any": {"policy": {"normalize_obs": True, "robust_scaling": True}},
        "low_dimensional": {"steps": 100_000},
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
        "live": {"off_policy": {"lr": 3e-4, "updates_per_step": 0.5}},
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
        if spec.continuous and not np.isfinite(spec.action_bounds()).all():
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
        self._log_alphas = [self.log_alpha]
        if self.spec.continuous and self.spec.choices:  # or one kind's entropy would make up for the other's
            self._log_alphas.append(self.log_alpha.detach().clone().requires_grad_(learned))
        self.critic_optimiser = Optimiser(self.policy.critics, adopts=True)
        self.actor_optimiser = Optimiser(self.policy.actor, *self._log_alphas, adopts=True)
        self._anchors = [Anchor(self.policy.actor)] if settings.anchor else []
        if self.dataset is not None:
            self.imitation_optimiser = Optimiser(self.policy.actor)

    def handover(self) -> dict[str, float]:
        return {f"{replay_table(type(self))}.initial_alpha": max(self.alpha().item(), 1e-8)}

    @property
    def warming(self) -> bool:
        return bool(self.buffer.written < self._replay_settings(self.config).critic_warmup)

    @property
    def _draws(self) -> int:
        """The number of actions that the actor's loss samples for each row."""
        return SCORED_DRAWS if self.policy.sampled else 1

    def train_critics(self, batch: Batch) -> None:
        noise = np.empty((1 + self._draws, len(batch.actions), self.policy.noise_width), np.float32)
        self.policy.draw_noise(self.random, noise.reshape(-1, noise.shape[2]))
        batch.next_noise, batch.noise = noise[0], np.hstack([*noise[1:]])
        lr = self._replay_settings(self.config).lr * (WARMUP_LR_FACTOR if self.warming else 1)
        self.gradient_step(self.critic_optimiser, self.loss, batch, lr, forward=self.evaluate)
        for anchor in self._anchors:
            anchor.note_errors(self.handed_back("errors"))

    def train_actor(self, batch: Batch) -> None:
        """One step of the actor, at a lower learning rate after a warm-up or beside demonstrations."""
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
        """The behaviour-cloning loss for a batch of demonstrations."""
        policy = self.policy
        shown = policy.to_unit(batch.actions)
        heads = policy.heads_for(policy.inputs(batch.observations), batch.masks)(given=shown)
        loss = policy.misses(heads, batch.masks, shown).mean()
        self.log("imitation_loss", loss)
        return loss

    def alpha(self, kind: int = 0) -> Tensor:
        """The temperature, with no gradient. A mixed action's discrete elements have the second `kind`."""
        if self.log_alpha.requires_grad:
            return self._log_alphas[kind].detach().exp()
        fixed: Tensor = torch.zeros_like(self.log_alpha) + self._replay_settings(self.config).alpha
        return fixed

    def _sizes(self, values: Tensor) -> Tensor | float:
        """The divisors of the losses, so that the many states with large costs do not drown the good ones.

        It ignores the targets, so a value still settles at their mean, even with rare large costs.
        A positive value counts as small: with a rare reward, those few states are all that there is to learn.
        """
        if not self._replay_settings(self.config).relative_values:
            return 1.0
        return ((values.detach().clamp(max=0) / SMALL_VALUE).square() + 1).sqrt()

    def both_values(
        self, batch: Batch, seen: list[Tensor], reached: list[Tensor], next_actions: Actions
    ) -> list[Tensor]:
        """Set the batch's `q_values`, from its `features`. Returns the target networks' next values."""
        taken = self.policy.for_critics(self.policy.to_unit(batch.actions))
        batch.q_values = self.policy.critics.of_features(seen, batch.features, taken)
        with torch.no_grad():
            next_values: list[Tensor] = self.targets(reached, next_actions)
        return next_values

    @compiled
    def evaluate(self, batch: Batch) -> None:
        """Run the networks over a batch, before `loss` sees it.

        This adds the critics' `features`, each critic's `q_values`, their mean as `values`, and the TD
        `targets`. Override it to change a batch's observations or rewards.
        """
        policy, settings = self.policy, self._replay_settings(self.config)
        seen = policy.inputs(batch.observations)
        batch.features = policy.critics.encoder(seen)
        with torch.no_grad():
            reached = policy.inputs(batch.next_observations)
            heads = policy.heads_for(reached, batch.next_masks)(batch.next_noise)
            following = policy.draw(heads, batch.next_masks, batch.next_noise)
        next_values = self.both_values(batch, seen, reached, following.actions)
        with torch.no_grad():
            half_gap = (next_values[0] - next_values[1]).abs() / 2
            later = torch.minimum(*next_values) + (1 - settings.pessimism) * half_gap
            if settings.entropy_bonus:
                later = later - self._by_temperature(following.log_probs)
            scale = settings.reward_scale / policy.reward_unit
            batch.targets = scale * batch.rewards + batch.discounts * later
        batch.values = (batch.q_values[0] + batch.q_values[1]) / 2
        relevance = policy.inputs.relevance(seen) / self._sizes(batch.values)
        batch.weights = getattr(batch, "weights", 1) * relevance * relevance
        self.hand_back("errors", relevance * (batch.values - batch.targets))
        batch.mark_derived("q_values", "observations", "actions", "features", "values")
        batch.mark_derived("targets", "next_observations", "next_masks", "next_noise", "rewards", "discounts")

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
        """The actor's loss, plus the temperature's if that is learned.

        `evaluate` has not run on this batch. It is as the buffer gave it, with the sampling `noise` added.
        """
        policy, settings = self.policy, self._replay_settings(self.config)
        seen = policy.inputs(batch.observations)
        weights = getattr(batch, "weights", 1) * policy.inputs.relevance(seen)
        heads_for = policy.heads_for(seen, batch.masks)
        noises = batch.noise.chunk(self._draws, 1) if policy.sampled else [batch.noise]
        heads = [heads_for(noise) for noise in noises]
        draws = [policy.draw(own, batch.masks, noise) for own, noise in zip(heads, noises, strict=True)]
        entropies = [
            -(weights * _mean(kind)).mean() for kind in zip(*(d.log_probs for d in draws), strict=True)
        ]
        features = policy.critics.encoder(seen)
        by_draw = [torch.minimum(*policy.critics.of_features(seen, features, draw.actions)) for draw in draws]
        values = _mean(by_draw)
        sizes = self._sizes(values)
        loss: Tensor = -self._by_temperature(entropies) - (weights * values / sizes).mean()
        if policy.sampled:
            loss = loss - (weights * self._scored(draws, [own / sizes for own in by_draw])).mean()
        if (
            self.spec.continuous and not policy.squashes
        ):  # clipped actions have no gradient to bring them back
            beyond = (heads[0].mean.abs() - 1).relu()
            loss = loss + self.alpha() * (weights * (beyond * beyond).sum(1)).mean()
        for anchor in self._anchors:
            with torch.no_grad():
                first = policy.best(policy.heads_for(seen, batch.masks, anchor.start)(), batch.masks)
            misses = policy.misses(heads_for(given=first), batch.masks, first)
            loss = loss + settings.anchor * anchor.error_size * (weights * misses).mean()
        self.log("actor_loss", loss)
        self.log("alpha", self.alpha())
        self.log("entropy", total(entropies))
        self.log("mean_q", (weights * values).mean() * policy.reward_unit)
        if self.log_alpha.requires_grad:
            targets = self._target_entropies(draws[0], weights)
            for log_alpha, entropy, target in zip(self._log_alphas, entropies, targets, strict=True):
                loss = loss + log_alpha * (entropy.detach() - target)
        return loss

    def _by_temperature(self, kinds: Sequence[Tensor]) -> Tensor:
        return total([self.alpha(kind) * own for kind, own in enumerate(kinds)])

    def _scored(self, draws: Sequence[Draw], values: Sequence[Tensor]) -> Tensor:
        """[B]: its gradient estimates the soft value's, through the discrete elements that were sampled."""
        soft = [own - self._by_temperature(draw.log_probs) for own, draw in zip(values, draws, strict=True)]
        baseline, sampled = _mean(soft), self.policy.sampled
        terms = [
            (own - baseline).detach() * chosen(draw.log_p, draw.choices)[0, :sampled].sum(0)
            for own, draw in zip(soft, draws, strict=True)
        ]
        return total(terms) / (len(draws) - 1)  # as if each baseline left its own draw out

    def _target_entropies(self, draw: Draw, weights: Tensor) -> list[Tensor]:
        """For each kind of element, as a weighted mean over rows. A number in the settings is the first's."""
        settings, targets = self._replay_settings(self.config), []
        if self.spec.continuous:
            targets.append(settings.entropy_per_element * self.spec.continuous * weights.mean())
        if self.spec.choices:
            uniform = (draw.log_p > NOWHERE / 2).float().sum(0).log().sum(0)
            targets.append(settings.entropy_share * (weights * uniform).mean())
        if not isinstance(settings.target_entropy, str):
            targets[0] = settings.target_entropy * weights.mean()
        return targets


def _mean(draws: Sequence[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else total(draws) / len(draws)
