"""Proximal policy optimisation (Schulman et al. 2017).

With a lag, the objective is the decoupled one of Hilton et al. 2021: the ratio is clipped against the
policy at the start of the update, and each step is weighted by how much likelier that policy made its
action than the one that acted.
"""

import copy
import math
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.anchor import Anchor
from rollcast.algorithms.ppo.action_noise import clamp_log_std, logit_scale
from rollcast.algorithms.ppo.cloning import DemonstrationSampler, cloning_errors
from rollcast.algorithms.ppo.defaults import PRESETS, derived_settings
from rollcast.algorithms.ppo.minibatches import Minibatches, evaluate
from rollcast.algorithms.ppo.novelty import Novelty, counted_parts
from rollcast.algorithms.ppo.policy import ActorCritic
from rollcast.algorithms.ppo.scaling import Critic, ReturnScaler, RewardScaler, ValueHead
from rollcast.algorithms.ppo.settings import PpoSettings
from rollcast_config.algorithms import Linear
from rollcast_learner.algorithms.base import Algorithm, Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch, require_columns
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.returns import gae
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec

MAX_LOG_WEIGHT = 4.6
"""No stale step weighs more than about 100 fresh ones, as in Hilton et al."""
KL_MARGIN = 1.5
"""How far past `target_kl` a minibatch may go, as in Stable-Baselines3."""
MIN_LR_SHARE = 0.05
MAX_GATHERED_FLOATS = 1 << 20
WARMUP_LR_FACTOR = 10
"""A critic that trains alone can take much larger steps than a good actor could bear."""


def clipped_objective(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The clipped surrogate objective [B], which PPO maximises."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


class KlController:
    """Lowers the learning rate for as long as an update's KL divergence is above a target."""

    def __init__(self) -> None:
        self.share = 1.0

    def adapt(self, divergence: float, target: float) -> None:
        factor = min(max(math.sqrt(target / max(divergence, 1e-12)), 2 / 3), 1.2)
        self.share = min(max(self.share * factor, MIN_LR_SHARE), 1.0)


class PPO(Algorithm):
    """Proximal policy optimisation, the default algorithm. It is on-policy, and takes any action space.

    A subclass usually overrides `loss`, `evaluate`, `rewards` or `advantages_and_targets`.
    """

    Settings = PpoSettings
    presets: ClassVar[Presets] = PRESETS
    columns = (
        "policy_loss",
        "value_loss",
        "entropy",
        "approx_kl",
        "clip_fraction",
        "explained_variance",
        "lr",
    )
    headline = ("entropy", "approx_kl", "explained_variance")
    trains_games = True
    needs_rewards = False
    policy: ActorCritic

    @classmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        return ActorCritic(config, spec)

    @classmethod
    def derive(cls, config: Config) -> dict[str, Any]:
        return derived_settings(config)

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        minibatch, horizon = config.ppo.minibatch, config.rollout.horizon
        if minibatch > config.horizon_steps:
            raise UsageError(
                f"ppo.minibatch is {minibatch}, but a horizon has only {config.horizon_steps} steps "
                f"({config.env.count} envs × {horizon}). Lower it, or raise env.count."
            )
        if config.policy.recurrent != "none" and minibatch < horizon:
            raise UsageError(
                f"ppo.minibatch is {minibatch}, but a recurrent policy's holds whole sequences of "
                f"{horizon} steps. Raise it, or lower rollout.horizon."
            )

    @classmethod
    def batch_key(cls, config: Config) -> str | None:
        return "ppo.minibatch"

    def setup(self) -> None:
        super().setup()
        self.optimiser = Optimiser(self.policy, epsilon=1e-5, adopts=True)
        if self.config.ppo.critic_warmup:
            self.warmup_optimiser = Optimiser(*self.policy.critics_own(), epsilon=1e-5)
        self.acting_policy = None
        if any(getattr(module, "has_modes", False) for module in self.policy.modules()):
            frozen = {id(tensor): tensor for tensor in self.policy.parameters() if not tensor.requires_grad}
            self.acting_policy = copy.deepcopy(self.policy, frozen).requires_grad_(False)
        self._anchors = [Anchor(self.policy)] if self.config.ppo.anchor else []
        if self.dataset is not None:
            self.imitation_optimiser = Optimiser(*self.policy.actors_own())
            self.lessons = DemonstrationSampler()
        explores = self.config.ppo.novelty and self.config.ppo.novelty_steps and counted_parts(self.policy)
        self._novelties = [Novelty(self.policy)] if explores else []
        self._kl_controllers = [KlController()] if self.config.ppo.steady_kl else []
        robust = isinstance(self.policy.critic, ValueHead)
        self.reward_scaler = ReturnScaler(self.config.ppo.deadline_baseline) if robust else RewardScaler()
        self._anneals = self.config.ppo.anneal_lr and not isinstance(self.config.ppo.lr, Linear)

    def update(self, horizon: Horizon) -> None:
        """Estimate the horizon's advantages, and train on its minibatches for several epochs."""
        ppo, valid = self.config.ppo, horizon.valid
        self.log("lr", lr := self._learning_rate(horizon))
        rewards = self.reward_scaler.scale(horizon, ppo.gamma) if ppo.normalize_reward else horizon.rewards
        self.reward_scaler.watch(horizon)
        if not valid.any():
            return
        data, values = self._minibatches(horizon)
        estimate = partial(self._set_advantages, horizon, data, rewards, self._bonuses(horizon, data))
        returns = estimate(values, first=True)

        critic_only = horizon.number * self.config.horizon_steps < ppo.critic_warmup
        for epoch in range(ppo.epochs):
            if epoch and ppo.recompute_every and epoch % ppo.recompute_every == 0:
                estimate(data.values(self.for_each_slice), first=False)
            if not self._train_epoch(data, lr, critic_only):
                break
        if not critic_only:
            self._after_epochs(horizon)
        elif not horizon.number:
            self._rescale_logits(data)

        if ppo.target_kl is not None:
            self.log("epochs", epoch + 1)
        variance, unexplained = float(returns[valid].var()), float((returns - values)[valid].var())
        self.log("explained_variance", 1 - unexplained / variance if variance else 0.0)

    def advantages_and_targets(
        self, horizon: Horizon, rewards: Array, values: Array, next_values: Array
    ) -> tuple[Array, Array]:
        """The advantages by GAE, and the critic's targets. Every array is [steps, envs]."""
        ppo = self.config.ppo
        # An invalid step gets no error and passes none back, which makes the step before it a truncation.
        rewards = np.where(horizon.valid, rewards, values)
        terminated = horizon.terminated | ~horizon.valid
        truncated = horizon.truncated
        advantages = gae(rewards, values, next_values, terminated, truncated, ppo.gamma, ppo.gae_lambda)
        if ppo.value_target == "return":
            return advantages, values + gae(
                rewards, values, next_values, terminated, truncated, ppo.gamma, 1.0
            )
        return advantages, values + advantages

    @compiled
    def evaluate(self, batch: Batch) -> None:
        """Run the policy over a minibatch, before `loss` sees it.

        With batch norm or dropout, a ratio to the stored probabilities would mostly measure those layers'
        noise. So the weights that acted are run again, on the same rows and with the same dropout mask.
        """
        if (acting := self.acting_policy) is not None:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                heads = acting.heads(batch.observations, batch.masks, batch.actions).detach()
            batch.old_log_probs, _ = acting.distribution.evaluate(heads, batch.masks, batch.actions)
        evaluate(self.policy, batch)
        batch.mark_derived("log_probs", "observations", "masks", "actions", "features", "heads")
        batch.mark_derived("values", "observations")

    @compiled
    def loss(self, batch: Batch) -> Tensor:
        """The clipped policy loss, the value loss and the regularisers, for an evaluated minibatch."""
        batch.require_current("log_probs", "values")
        ppo = self.config.ppo
        log_ratio = batch.log_probs - batch.old_log_probs
        policy_loss = -(batch.weights * clipped_objective(log_ratio.exp(), batch.advantages, ppo.clip)).mean()
        errors = batch.values - batch.targets
        if self.config.policy.robust_scaling:
            errors = errors * batch.relevance
        value_loss = (errors * errors).mean()
        entropy = batch.entropy.mean()
        loss: Tensor = policy_loss + ppo.value_coef * value_loss
        if torch.is_tensor(ppo.entropy_coef) or ppo.entropy_coef:  # a setting that moves is a tensor here
            loss = loss - ppo.entropy_coef * entropy
        if torch.is_tensor(ppo.saturation_coef) or ppo.saturation_coef:
            saturation = self.policy.distribution.saturation(batch.heads, batch.masks)
            loss = loss + ppo.saturation_coef * saturation.mean()
        if self._anchors:
            drift = self.policy.distribution.divergence(batch.heads, batch.first_heads, batch.masks)
            loss = loss + ppo.anchor * drift.mean()

        precise = log_ratio.detach().double()  # the estimate of KL is a difference of nearly equal numbers
        change = precise.exp() - 1
        self.log("policy_loss", policy_loss)
        self.log("value_loss", value_loss)
        self.log("entropy", entropy)
        self.log("approx_kl", (change - precise).mean())
        self.log("clip_fraction", (change.abs() > ppo.clip).float().mean())
        return loss

    @compiled
    def imitation_loss(self, batch: Batch) -> Tensor:
        """The behaviour-cloning loss for a batch of demonstrations."""
        loss = cloning_errors(self.policy, batch, batch.actions).mean()
        self.log("imitation_loss", loss)
        return loss

    def _learning_rate(self, horizon: Horizon) -> float:
        lr = self.config.ppo.lr * (self.config.remaining_share(horizon.number) if self._anneals else 1.0)
        return float(lr * math.prod(controller.share for controller in self._kl_controllers))

    def _after_epochs(self, horizon: Horizon) -> None:
        for controller in self._kl_controllers:
            controller.adapt(self.latest("approx_kl"), self.config.ppo.steady_kl)
        self._imitate()
        if (log_std := self.policy.distribution.log_std) is not None:
            clamp_log_std(log_std, self.config, horizon.number)

    def _imitate(self) -> None:
        """Demonstrations get gradient steps of their own, so that they need no weight beside PPO's loss."""
        ppo = self.config.ppo
        if self.dataset is None or not ppo.imitation_lr:
            return
        for _ in range(ppo.epochs * self.config.horizon_steps // ppo.minibatch):
            batch = self.lessons.draw(self.dataset, self.policy, self.random, ppo.minibatch)
            self.gradient_step(self.imitation_optimiser, self.imitation_loss, batch, ppo.imitation_lr)

    def _minibatches(self, horizon: Horizon) -> tuple[Minibatches, Array]:
        """The horizon with all columns but advantages and targets, and its present values [T, N]."""
        data = Minibatches(self.config, horizon, self.policy, self.device)
        if self.acting_policy is not None:
            self.acting_policy.load_state_dict(self.policy.state_dict())
        proximal, values = horizon.log_probs, horizon.values
        if self.config.rollout.lag:
            proximal, values = data.reevaluate(self.for_each_slice)
        weights = np.exp(np.minimum(proximal - horizon.log_probs, MAX_LOG_WEIGHT))
        data.set_columns(**require_columns(self.batch_columns(horizon), horizon.valid.shape))
        for anchor in self._anchors:
            data.set_columns(first_heads=data.heads_of(anchor.start))
        data.set_columns(old_log_probs=proximal, weights=weights)
        return data, values

    def _bonuses(self, horizon: Horizon, data: Minibatches) -> list[Array]:
        """The novelty bonus's advantages [T, N] while it lasts, in standard deviations of the reward's."""
        ppo = self.config.ppo
        weight = ppo.novelty * (1 - horizon.number * self.config.horizon_steps / max(ppo.novelty_steps, 1))
        return [
            weight * own.advantages(horizon, self.policy, data.relevance)
            for own in self._novelties
            if weight > 0 and own.is_of_use(horizon)
        ]

    def _set_advantages(
        self,
        horizon: Horizon,
        data: Minibatches,
        rewards: Array,
        bonuses: list[Array],
        values: Array,
        first: bool,
    ) -> Array:
        """Set the minibatches' advantages and value targets, and return the returns [T, N]."""
        estimator = partial(self.advantages_and_targets, horizon, rewards)
        critic = Critic(self.policy.critic, values, data.next_values(values), self.config.ppo.gamma)
        columns, returns = self.reward_scaler.estimate(
            horizon, critic, estimator, lambda: data.relevance, first
        )
        for bonus in bonuses:
            advantages, valid = columns["advantages"], horizon.valid
            mixed = advantages + bonus * (size := advantages[valid].std() or 1.0)
            columns["advantages"] = mixed * size / (mixed[valid].std() or 1.0)
        data.set_columns(**columns)
        return returns

    @torch.no_grad()
    def _rescale_logits(self, data: Minibatches) -> None:
        """Scale the logits of the built-in head before fine-tuning, which changes no greedy action."""
        if self.spec.continuous or self.config.policy.head:
            return
        batch = next(data.epoch(self.random)).slices(1)[0].to(self.device)
        evaluate(self.policy, batch)
        factor = logit_scale(self.policy.distribution, batch, self.config.ppo.start_entropy)
        for policy in (self.policy, *(anchor.start for anchor in self._anchors)):
            for parameter in policy.actor.parameters():
                parameter.mul_(factor)

    def _train_epoch(self, data: Minibatches, lr: float, critic_only: bool) -> bool:
        """Returns False if `target_kl` has cut the epoch short."""
        ppo = self.config.ppo
        optimiser, lr = (
            (self.warmup_optimiser, WARMUP_LR_FACTOR * lr) if critic_only else (self.optimiser, lr)
        )
        # Between two steps the caches are cold, so a whole epoch is gathered at once where that is small.
        floats = self.config.horizon_steps * sum(part.size for part in self.spec.observation)
        gathers_ahead = floats * self.config.env.frame_stack <= MAX_GATHERED_FLOATS
        log_std = self.policy.distribution.log_std if ppo.std_speed != 1 else None
        before = None if log_std is None else log_std.detach().clone()
        for minibatch in list(data.epoch(self.random)) if gathers_ahead else data.epoch(self.random):
            self.gradient_step(optimiser, self.loss, minibatch, lr, ppo.max_grad_norm, self.evaluate)
            if ppo.target_kl is not None and self.latest("approx_kl") > KL_MARGIN * ppo.target_kl:
                return False
        if log_std is not None and before is not None:
            log_std.data.lerp_(before, 1 - ppo.std_speed)
        return True
