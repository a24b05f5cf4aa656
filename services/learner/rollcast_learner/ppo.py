"""Proximal policy optimisation (Schulman et al. 2017).

At lag 1 the objective is the decoupled one of Hilton et al. 2021: the ratio is clipped against the
policy at the start of the update, and each step is weighted by how much likelier that policy made its
action than the one that acted.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.adam import Adam
from rollcast_learner.algorithm import Arrays, prefixed, restore_tensors, tensors_state, within
from rollcast_learner.horizon import Horizon, stack_frames, take_rows
from rollcast_learner.replay_buffer import ReplayBuffer
from rollcast_learner.returns import gae
from rollcast_policy.actor_critic import ActorCritic
from rollcast_policy.devices import to_tensor
from rollcast_policy.memory import cut_sequences
from rollcast_policy.normaliser import CLIP, RunningMoments
from rollcast_proto.config import Config
from rollcast_proto.messages import End
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array, EnvSpec

MOST_LOG_WEIGHT = 4.6
"""No stale step weighs more than about 100 fresh ones, as in Hilton et al."""


def clipped_objective(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The surrogate [B] that PPO raises."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def standardise(advantages: Tensor) -> Tensor:
    if len(advantages) < 2:
        return advantages
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)


class Ppo:
    figures: ClassVar[tuple[str, ...]] = (
        "policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "explained_variance", "lr",
    )  # fmt: skip
    buffer: ReplayBuffer | None = None

    def __init__(self, config: Config, spec: EnvSpec, policy: Any, device: torch.device) -> None:
        self._config, self._device = config, device
        self._policy: ActorCritic = policy
        self._adam = Adam(policy.parameters(), epsilon=1e-5)
        self._scaler = RewardScaler(config.env.count, config.ppo.gamma)

    def update(self, horizon: Horizon) -> dict[str, float]:
        ppo = self._config.ppo
        data = _OnDevice(horizon, self._policy, self._device, ppo.minibatch)
        acted = horizon.log_probs
        proximal, values = data.reevaluate() if self._config.rollout.lag else (acted, horizon.values)
        advantages, targets = self._advantages_and_targets(horizon, values, data.next_values(values))
        weights = np.exp(np.minimum(proximal - acted, MOST_LOG_WEIGHT))
        columns = [
            to_tensor(c.astype("f").ravel(), self._device) for c in (proximal, advantages, targets, weights)
        ]

        lr = ppo.lr * (self._config.remaining_share(horizon.number) if ppo.anneal_lr else 1.0)
        random = stream(self._config.seed, Purpose.UPDATE, counter=horizon.number)
        losses, log_ratios = [], []
        for _ in range(ppo.epochs):
            for rows, log_probs, entropy, new_values in data.minibatches(random):
                old_log_probs, advantage, target, weight = (
                    column.index_select(0, rows) for column in columns
                )
                log_ratio = log_probs - old_log_probs
                objective = clipped_objective(log_ratio.exp(), standardise(advantage), ppo.clip)
                policy_loss = -(weight * objective).mean()
                value_loss = torch.nn.functional.mse_loss(new_values, target)
                loss = policy_loss + ppo.value_coef * value_loss
                if ppo.entropy_coef:
                    loss = loss - ppo.entropy_coef * entropy
                self._adam.minimise(loss, lr, ppo.max_grad_norm)
                losses += [policy_loss.detach(), value_loss.detach(), entropy.detach()]
                log_ratios.append(log_ratio.detach())
        if not losses:
            return {"lr": lr}

        log_ratio = torch.cat(log_ratios)
        change, valid = log_ratio.expm1(), horizon.valid
        spread = float(targets[valid].var())
        return {
            **dict(zip(self.figures, torch.stack(losses).view(-1, 3).mean(0).tolist(), strict=False)),
            "approx_kl": (change - log_ratio).mean().item(),
            "clip_fraction": (change.abs() > ppo.clip).float().mean().item(),
            "explained_variance": 1 - float((targets - values)[valid].var()) / spread if spread else 0.0,
            "lr": lr,
        }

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
        return prefixed("adam", tensors_state(self._adam.tensors)) | prefixed("rewards", self._scaler.state())

    def restore(self, state: Arrays) -> None:
        restore_tensors(self._adam.tensors, within("adam", state))
        self._scaler.restore(within("rewards", state))


class RewardScaler:
    """Divides rewards by the running deviation of the discounted return."""

    def __init__(self, envs: int, gamma: float) -> None:
        self._gamma, self._returns, self._moments = gamma, np.zeros(envs), RunningMoments()

    def scale(self, horizon: Horizon) -> Array:
        returns, carry = horizon.rewards.copy(), self._gamma * (horizon.ends == End.NONE)
        returns[0] += self._returns * ~horizon.fresh
        for t in range(1, len(returns)):
            returns[t] += carry[t - 1] * returns[t - 1]
        self._returns = carry[-1] * returns[-1]
        self._moments.add(returns.ravel())
        scaled: Array = np.clip(horizon.rewards / self._moments.deviation, -CLIP, CLIP)
        return scaled

    def state(self) -> Arrays:
        return {"returns": self._returns, **self._moments.state()}

    def restore(self, state: Arrays) -> None:
        self._returns = state["returns"]
        self._moments.restore(state)


class _OnDevice:
    """A horizon, moved to the device once, and the policy's passes over it. Rows are flat [T × N]."""

    def __init__(self, horizon: Horizon, policy: ActorCritic, device: torch.device, minibatch: int) -> None:
        self._horizon, self._policy, self._device, self._minibatch = horizon, policy, device, minibatch
        self._frames = [to_tensor(frames, device) for frames in horizon.frames]
        self._seen, self._actions = self._flat(horizon.seen), self._flat(horizon.actions)
        self._masks = None if horizon.masks is None else self._flat(horizon.masks)
        self._all_valid = bool(horizon.valid.all())

    def minibatches(
        self, random: np.random.Generator | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """One epoch, shuffled by `random`: rows, their log-probabilities, the mean entropy, their values."""
        horizon, policy = self._horizon, self._policy
        steps, count = horizon.ends.shape
        items = count if policy.state_size else steps * count
        size = self._minibatch // steps if policy.state_size else self._minibatch
        order = np.arange(items) if random is None else random.permutation(items)
        for chosen in (order[first : first + size] for first in range(0, items, size)):
            state = pieces = None
            if horizon.first_state is not None:
                state = to_tensor(horizon.first_state[chosen], self._device)
                pieces = cut_sequences(horizon.ends[:, chosen] != End.NONE, self._device)
                chosen = (np.arange(steps)[:, None] * count + chosen).ravel()
            rows = to_tensor(chosen, self._device)
            heads, values = policy.unroll(self._observations(take_rows(self._seen, rows)), state, pieces)
            if not self._all_valid:
                keep = to_tensor(np.flatnonzero(horizon.valid.ravel()[chosen]), self._device)
                rows, heads, values = rows[keep], heads[keep], values[keep]
            if len(rows):
                masks = None if self._masks is None else take_rows(self._masks, rows)
                yield (
                    rows,
                    *policy.distribution.evaluate(heads, masks, take_rows(self._actions, rows)),
                    values,
                )

    @torch.no_grad()
    def reevaluate(self) -> tuple[Array, Array]:
        """Log-probabilities and values [T, N] under the weights as they are now."""
        horizon = self._horizon
        both = to_tensor(np.stack([horizon.log_probs.ravel(), horizon.values.ravel()]), self._device)
        for rows, log_probs, _, values in self.minibatches(None):
            both.index_copy_(1, rows, torch.stack([log_probs, values]))
        log_probs, values = both.cpu().numpy().reshape(2, *horizon.ends.shape)
        return log_probs, values

    @torch.no_grad()
    def next_values(self, values: Array) -> Array:
        horizon = self._horizon
        following = np.roll(values, -1, 0)
        index = to_tensor(horizon.reached[horizon.bootstrapped], self._device)
        states = horizon.bootstrap_states
        found = []
        for first in range(0, len(index), size := max(self._minibatch, 256)):
            state = None if states is None else to_tensor(states[first : first + size], self._device)
            found.append(self._policy.value(self._observations(index[first : first + size]), state))
        if found:
            following[horizon.bootstrapped] = torch.cat(found).cpu().numpy()
        return following

    def _observations(self, index: Tensor) -> list[Tensor]:
        return [stack_frames(frames, index) for frames in self._frames]

    def _flat(self, array: Array) -> Tensor:
        return to_tensor(array.reshape(-1, array.shape[2]), self._device)
