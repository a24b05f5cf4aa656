"""Proximal policy optimisation (Schulman et al. 2017).

At lag 1 the objective is the decoupled one of Hilton et al. 2021: the ratio is clipped against the
policy at the start of the update, and each step is weighted by how much likelier that policy made its
action than the one that acted.
"""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.algorithms.base import Arrays, prefixed, restore_tensors, tensors_state, within
from rollcast_learner.algorithms.descent import Descent, Slice
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.data.returns import gae
from rollcast_learner.minibatches import Minibatches, evaluate
from rollcast_policy.actor_critic import ActorCritic
from rollcast_policy.networks.normaliser import CLIP, RunningMoments
from rollcast_proto.config import Config
from rollcast_proto.messages import End
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array, EnvSpec

MOST_LOG_WEIGHT = 4.6
"""No stale step weighs more than about 100 fresh ones, as in Hilton et al."""


def clipped_objective(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The surrogate [B] that PPO raises."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def standardise(advantages: Array) -> Array:
    if len(advantages) < 2:
        return advantages
    centred: Array = advantages - np.add.reduce(advantages) / len(advantages)
    deviation = math.sqrt(np.add.reduce(centred * centred) / (len(advantages) - 1))
    return centred / (deviation + 1e-8)


class Ppo:
    figures: ClassVar[tuple[str, ...]] = (
        "policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "explained_variance", "lr",
    )  # fmt: skip
    buffer: ReplayBuffer | None = None

    def __init__(self, config: Config, spec: EnvSpec, policy: Any, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._policy: ActorCritic = policy
        self._descent = Descent(self._loss, 5, policy.parameters(), 1e-5, fixed_shapes=not policy.state_size)
        # Between two steps the caches are cold, so a whole epoch is gathered at once where that is small.
        self._gathers_ahead = config.env.frame_stack == 1 and not config.convolves(spec)
        self._scaler = RewardScaler(config.env.count, config.ppo.gamma)

    def update(self, horizon: Horizon) -> dict[str, float]:
        ppo = self._config.ppo
        data = Minibatches(self._config, horizon, self._policy, self._device)
        acted = horizon.log_probs
        proximal, values = data.reevaluate() if self._config.rollout.lag else (acted, horizon.values)
        advantages, targets = self._advantages_and_targets(horizon, values, data.next_values(values))
        weights = np.exp(np.minimum(proximal - acted, MOST_LOG_WEIGHT))
        columns = np.stack([proximal, advantages, targets, weights], dtype=np.float32).reshape(4, -1)

        lr = ppo.lr * (self._config.remaining_share(horizon.number) if ppo.anneal_lr else 1.0)
        random = stream(self._config.seed, Purpose.UPDATE, counter=horizon.number)
        figures: list[Tensor] = []
        for _ in range(ppo.epochs):
            minibatches: Iterable[list[Slice]] = (
                _with_columns(columns.take(rows, 1), slices) for rows, slices in data.epoch(random)
            )
            if self._gathers_ahead:
                minibatches = list(minibatches)
            figures += [self._descent.step(slices, lr, ppo.max_grad_norm) for slices in minibatches]
        if not figures:
            return {"lr": lr}

        valid = horizon.valid
        spread = float(targets[valid].var())
        return {
            **dict(zip(self.figures, torch.stack(figures).mean(0).tolist(), strict=False)),
            "explained_variance": 1 - float((targets - values)[valid].var()) / spread if spread else 0.0,
            "lr": lr,
        }

    def _loss(self, columns: Tensor, *inputs: Any) -> tuple[Tensor, list[Tensor]]:
        ppo = self._config.ppo
        proximal, advantages, targets, weights = (columns[row] for row in range(4))
        log_probs, entropy, values = evaluate(self._policy, *inputs)
        log_ratio = log_probs - proximal
        policy_loss = -(weights * clipped_objective(log_ratio.exp(), advantages, ppo.clip)).mean()
        errors = values - targets
        value_loss = (errors * errors).mean()
        loss = policy_loss + ppo.value_coef * value_loss
        if ppo.entropy_coef:
            loss = loss - ppo.entropy_coef * entropy

        precise = log_ratio.detach().double()  # the estimate of KL is a difference of nearly equal numbers
        change = precise.exp() - 1
        approx_kl = (change - precise).mean()
        clip_fraction = (change.abs() > ppo.clip).float().mean()
        return loss, [policy_loss, value_loss, entropy, approx_kl, clip_fraction]

    def _advantages_and_targets(
        self, horizon: Horizon, values: Array, next_values: Array
    ) -> tuple[Array, Array]:
        ppo = self._config.ppo
        rewards = self._scaler.scale(horizon) if ppo.normalize_reward else horizon.rewards
        # A void step gets no error and passes none back, which makes the step before it a truncation.
        void = ~horizon.valid
        steps = np.where(void, values, rewards), values, next_values
        flags = horizon.terminated | void, horizon.ends == End.TRUNCATED
        advantages = gae(*steps, *flags, ppo.gamma, ppo.gae_lambda)
        if ppo.value_target == "return":
            return advantages, values + gae(*steps, *flags, ppo.gamma, lam=1.0)
        return advantages, values + advantages

    def state(self) -> Arrays:
        return prefixed("adam", tensors_state(self._descent.adam.tensors)) | prefixed(
            "rewards", self._scaler.state()
        )

    def restore(self, state: Arrays) -> None:
        restore_tensors(self._descent.adam.tensors, within("adam", state))
        self._scaler.restore(within("rewards", state))


def _with_columns(columns: Array, slices: list[Slice]) -> list[Slice]:
    """Put each slice's share of `columns` [4, B] before its other inputs. Row 1 is the advantages."""
    columns[1] = standardise(columns[1])
    joined, first = [], 0
    for rows, inputs in slices:
        joined.append(Slice(rows, [columns[:, first : first + rows], *inputs]))
        first += rows
    return joined


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return."""

    def __init__(self, envs: int, gamma: float) -> None:
        self._gamma, self._returns, self._moments = gamma, np.zeros(envs), RunningMoments()

    def scale(self, horizon: Horizon) -> Array:
        returns, carry = horizon.rewards.copy(), self._gamma * ~horizon.cleared
        returns[0] += self._returns * ~horizon.fresh
        for t in range(1, len(returns)):
            returns[t] += carry[t - 1] * returns[t - 1]
        self._returns = carry[-1] * returns[-1]
        self._moments.add(returns[horizon.active])
        scaled: Array = np.clip(horizon.rewards / self._moments.deviation, -CLIP, CLIP)
        return scaled

    def state(self) -> Arrays:
        return {"returns": self._returns, **self._moments.state()}

    def restore(self, state: Arrays) -> None:
        self._returns = state["returns"]
        self._moments.restore(state)
