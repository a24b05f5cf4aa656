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
from rollcast.algorithms.ppo.cloning import DemonstrationSampler, cloning_errors
from rollcast.algorithms.ppo.minibatches import Minibatches, evaluate
from rollcast.algorithms.ppo.novelty import Novelty, counted_parts
from rollcast.algorithms.ppo.policy import ActorCritic
from rollcast.algorithms.ppo.scaling import (
    Critic,
    ReturnScaler,
    RewardScaler,
    ValueHead,
)
from rollcast.algorithms.ppo.settings import PpoSettings
from rollcast_config.algorithms import Linear
from rollcast_config.resolve import MANY_ENVS
from rollcast_config.settings import merge
from rollcast_learner.algorithms.base import Algorithm, Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch, require_columns
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.returns import gae
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec

MOST_LOG_WEIGHT = 4.6
"""No stale step weighs more than about 100 fresh ones, as in Hilton et al."""
KL_MARGIN = 1.5
"""How far past `target_kl` a minibatch may go, as in Stable-Baselines3."""
LEAST_LR_SHARE = 0.05
MOST_GATHERED = 1 << 20
MANY_ENVS_MINIBATCHES = 16
MANY_ENVS_EPOCHS = 5
FINE_TUNING_HORIZON = 128
LEAST_WARMUP = 4  # updates
MOST_DOUBLINGS = 12
LEAST_START_ENTROPY = 0.1  # of a uniform choice's
WARMUP_FACTOR = 10
"""A critic that trains alone takes so much longer steps than a good actor could bear."""
NOVELTY_SHARE, MOST_NOVELTY_STEPS, LEAST_NOVELTY_UPDATES = 0.4, 120_000, 8
STICKY_FACTOR = 1.25
SHORT_RUN = 50_000
"""A run of up to so many steps has no time to unlearn what the bonus has taught it."""
NARROWING_SHARE, LAST_STD_SHARE = 0.6, 0.04
STD_STEPS, MOST_STD_SPEED = 300_000, 10
"""In a run of so many steps, a standard deviation has time to shrink as far as a task needs."""

_ROBUST = {
    "policy": {"robust_scaling": True},
    "ppo": {"lr": 1.5e-3, "gae_lambda": 0.9, "saturation_coef": 0.1},
}


def clipped_objective(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The surrogate [B] that PPO raises."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


class KlBrake:
    """The share of the learning rate that holds updates to a KL divergence. Larger networks need less."""

    def __init__(self) -> None:
        self.share = 1.0

    def follow(self, divergence: float, wanted: float) -> None:
        factor = min(max(math.sqrt(wanted / max(divergence, 1e-12)), 2 / 3), 1.2)
        self.share = min(max(self.share * factor, LEAST_LR_SHARE), 1.0)


class PPO(Algorithm):
    Settings = PpoSettings
    presets: ClassVar[Presets] = {
        "continuous": {"ppo": {"entropy_coef": 0.0}},
        "low_dimensional": merge(_ROBUST, {"ppo": {"novelty": 1.0}}),
        # The noise of many inputs would drown the first layer, and among so many every observation is novel.
        "high_dimensional": merge(_ROBUST, {"policy": {"full_gain_inputs": 12}, "ppo": {"steady_kl": 0.03}}),
        "many_actions": {  # whose noises, and whose changes in an update, add up
            "policy": {"initial_std": 0.4},
            "ppo": {"lr": 5e-4, "epochs": 10, "recompute_every": 2},
        },
        "long_run": {"rollout": {"horizon": 128}},  # envs run in step, so this sees more of an episode
        "items": {"env": {"count": 64}, "rollout": {"horizon": 32}, "ppo": {"epochs": 4, "lr": 1e-3}},
        "pictures": {"ppo": {"epochs": 4, "lr": 5e-4}},
        "atari": {"ppo": {"epochs": 3, "normalize_reward": False}},
        "robot": {"policy": {"initial_std": 0.6}, "ppo": {"epochs": 3, "lr": 2e-3}},
        "machine": {"ppo": {"novelty": 0.0}},
        "together": {"ppo": {"epochs": 5, "minibatch": 768, "gamma": 0.95, "gae_lambda": 0.8}},
        "turns": {"ppo": {"epochs": 4, "minibatch": 512}},
        "board": {"ppo": {"lr": 2e-3, "entropy_coef": 0.15, "normalize_reward": False}},
        "pictures_on_gpu": {"env": {"count": 64}},
        "memory": {"rollout": {"horizon": 32}},
        "long_memory": {"rollout": {"horizon": 128}, "ppo": {"minibatch": 512}},
        "fine_tuning": {
            "policy": {"noise_hold": 1},
            "ppo": {
                "lr": 3e-4,
                "target_kl": 0.01,
                "novelty": 0.0,
                "critic_warmup": 8000,
                "anchor": Linear(0.5, 0.0),
                "entropy_coef": 0.0,
                "saturation_coef": 0.0,
            },
        },
        "live": {
            "rollout": {"horizon": 256},
            "ppo": {"anneal_lr": False, "lr": 1e-3, "minibatch": 64, "epochs": 4, "novelty": 0.0},
        },
    }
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
        minibatch, epochs = min(config.ppo.minibatch, config.horizon_steps), config.ppo.epochs
        if config.env.count > MANY_ENVS:
            minibatch = max(minibatch, config.horizon_steps // MANY_ENVS_MINIBATCHES)
            epochs = min(epochs, MANY_ENVS_EPOCHS)
        if config.policy.recurrent != "none":
            minibatch = max(minibatch, config.rollout.horizon)
        warmup = config.ppo.critic_warmup and max(
            config.ppo.critic_warmup, LEAST_WARMUP * config.horizon_steps
        )
        warmup = min(warmup, config.steps // 4)
        derived: dict[str, Any] = {"ppo": {"minibatch": minibatch, "epochs": epochs, "critic_warmup": warmup}}
        exploring = min(round(NOVELTY_SHARE * config.steps), MOST_NOVELTY_STEPS)
        has_time = config.steps > SHORT_RUN and exploring >= LEAST_NOVELTY_UPDATES * config.horizon_steps
        if config.ppo.novelty and has_time:
            derived["ppo"]["novelty_steps"] = exploring
            derived["rollout"] = {"sticky_steps": round(STICKY_FACTOR * exploring)}
        if config.rollout.lag > 1 and not isinstance(config.ppo.clip, Linear):
            # The policy takes lag + 1 updates before it sees what the first did, and would overshoot.
            derived["ppo"]["clip"] = config.ppo.clip * 2 / (config.rollout.lag + 1)
        if config.policy.robust_scaling and not config.init_from:
            derived["ppo"]["std_speed"] = min(max(STD_STEPS / config.steps, 1.0), MOST_STD_SPEED)
        is_free = config.policy.recurrent == "none" and not config.rollout.whole_episodes
        if config.init_from and is_free and not config.live and config.env.count <= MANY_ENVS:
            derived.setdefault("rollout", {})["horizon"] = max(config.rollout.horizon, FINE_TUNING_HORIZON)
        return derived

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
        self._brakes = [KlBrake()] if self.config.ppo.steady_kl else []
        self.reward_scaler = ReturnScaler() if isinstance(self.policy.critic, ValueHead) else RewardScaler()
        self._anneals = self.config.ppo.anneal_lr and not isinstance(self.config.ppo.lr, Linear)

    def update(self, horizon: Horizon) -> None:
        ppo, valid = self.config.ppo, horizon.valid
        lr = ppo.lr * (self.config.remaining_share(horizon.number) if self._anneals else 1.0)
        lr *= math.prod(brake.share for brake in self._brakes)
        self.log("lr", lr)
        rewards = self.reward_scaler.scale(horizon, ppo.gamma) if ppo.normalize_reward else horizon.rewards
        if not valid.any():
            return
        data, values = self._minibatches(horizon)
        estimate = partial(self._estimate, horizon, data, rewards, self._novelty_advantages(horizon, data))
        returns = estimate(values, first=True)

        warming = horizon.number * self.config.horizon_steps < ppo.critic_warmup
        for epoch in range(ppo.epochs):
            if epoch and ppo.recompute_every and epoch % ppo.recompute_every == 0:
                estimate(data.values(self.for_each_slice), first=False)
            if not self._train_epoch(data, lr, warming):
                break
        if not warming:
            for brake in self._brakes:
                brake.follow(self.latest("approx_kl"), ppo.steady_kl)
            self._imitate()
            self._bound_std(horizon)
        elif not horizon.number:
            self._rescale_logits(data)

        if ppo.target_kl is not None:
            self.log("epochs", epoch + 1)
        spread, unexplained = float(returns[valid].var()), float((returns - values)[valid].var())
        self.log("explained_variance", 1 - unexplained / spread if spread else 0.0)

    def advantages_and_targets(
        self, horizon: Horizon, rewards: Array, values: Array, next_values: Array
    ) -> tuple[Array, Array]:
        """All are [T, N]. The targets are what the critic should say."""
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

        With BatchNorm or dropout, a ratio to the probabilities of acting would mostly measure those. So the
        weights that acted are run again, on the same rows and with the same dropout.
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
        """For a batch of demonstrations."""
        loss = cloning_errors(self.policy, batch, batch.actions).mean()
        self.log("imitation_loss", loss)
        return loss

    def _imitate(self) -> None:
        """In steps of their own, so that no weight has to be found for them beside PPO's loss."""
        ppo = self.config.ppo
        if self.dataset is None or not ppo.imitation_lr:
            return
        for _ in range(ppo.epochs * self.config.horizon_steps // ppo.minibatch):
            batch = self.lessons.draw(self.dataset, self.policy, self.random, ppo.minibatch)
            self.gradient_step(self.imitation_optimiser, self.imitation_loss, batch, ppo.imitation_lr)

    def _bound_std(self, horizon: Horizon) -> None:
        """Sticky noise needs a wide Gaussian. Limits need a narrow one at last, as they hold the mean."""
        config, log_std = self.config, self.policy.distribution.log_std
        if log_std is None:
            return
        steps, first = (horizon.number + 1) * config.horizon_steps, config.policy.initial_std
        if steps < config.rollout.sticky_steps:
            log_std.data.clamp_(min=math.log(first * (1 - steps / config.rollout.sticky_steps)))
        elif config.limits and (left := config.remaining_share(horizon.number)) < NARROWING_SHARE:
            log_std.data.clamp_(max=math.log(first * LAST_STD_SHARE ** (1 - left / NARROWING_SHARE)))

    def _minibatches(self, horizon: Horizon) -> tuple[Minibatches, Array]:
        """The horizon with all columns but advantages and targets, and its present values [T, N]."""
        data = Minibatches(self.config, horizon, self.policy, self.device)
        if self.acting_policy is not None:
            self.acting_policy.load_state_dict(self.policy.state_dict())
        proximal, values = horizon.log_probs, horizon.values
        if self.config.rollout.lag:
            proximal, values = data.reevaluate(self.for_each_slice)
        weights = np.exp(np.minimum(proximal - horizon.log_probs, MOST_LOG_WEIGHT))
        data.set_columns(**require_columns(self.batch_columns(horizon), horizon.valid.shape))
        for anchor in self._anchors:
            data.set_columns(first_heads=data.heads_of(anchor.start))
        data.set_columns(old_log_probs=proximal, weights=weights)
        return data, values

    def _novelty_advantages(self, horizon: Horizon, data: Minibatches) -> list[Array]:
        """While the bonus lasts, [T, N] in units of the standard deviation of the reward's advantages."""
        ppo = self.config.ppo
        weight = ppo.novelty * (1 - horizon.number * self.config.horizon_steps / max(ppo.novelty_steps, 1))
        return [
            weight * own.advantages(horizon, self.policy, data.relevance)
            for own in self._novelties
            if weight > 0 and own.is_of_use(horizon)
        ]

    def _estimate(
        self,
        horizon: Horizon,
        data: Minibatches,
        rewards: Array,
        bonuses: list[Array],
        values: Array,
        first: bool,
    ) -> Array:
        """Give the minibatches their advantages and targets. Gives the returns [T, N]."""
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
        """Scale the logits of the built-in head, which changes no greedy action.

        A clone is so sure that it would never explore, and Q-values as logits would play at random.
        """
        if self.spec.continuous or self.config.policy.head:
            return
        batch = next(data.epoch(self.random)).slices(1)[0].to(self.device)
        evaluate(self.policy, batch)

        def entropy(factor: float) -> Tensor:
            _, entropies = self.policy.distribution.evaluate(factor * batch.heads, batch.masks, batch.actions)
            return entropies.mean()

        least, most = (
            share * entropy(1e-6) for share in (LEAST_START_ENTROPY, self.config.ppo.start_entropy)
        )
        factor = 1.0
        for _ in range(MOST_DOUBLINGS):
            now = entropy(factor)
            factor *= 0.5 if now < least else 2 if now > most * 1.001 else 1
        for policy in (self.policy, *(anchor.start for anchor in self._anchors)):
            for parameter in policy.actor.parameters():
                parameter.mul_(factor)

    def _train_epoch(self, data: Minibatches, lr: float, warming: bool) -> bool:
        """Gives False if `target_kl` has cut it short."""
        ppo = self.config.ppo
        optimiser, lr = (self.warmup_optimiser, WARMUP_FACTOR * lr) if warming else (self.optimiser, lr)
        # Between two steps the caches are cold, so a whole epoch is gathered at once where that is small.
        floats = self.config.horizon_steps * sum(part.size for part in self.spec.observation)
        gathers_ahead = floats * self.config.env.frame_stack <= MOST_GATHERED
        log_std = self.policy.distribution.log_std if ppo.std_speed != 1 else None
        before = None if log_std is None else log_std.detach().clone()
        for minibatch in list(data.epoch(self.random)) if gathers_ahead else data.epoch(self.random):
            self.gradient_step(optimiser, self.loss, minibatch, lr, ppo.max_grad_norm, self.evaluate)
            if ppo.target_kl is not None and self.latest("approx_kl") > KL_MARGIN * ppo.target_kl:
                return False
        if log_std is not None and before is not None:
            log_std.data.lerp_(before, 1 - ppo.std_speed)
        return True
