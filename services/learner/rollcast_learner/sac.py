"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018). OAC trains in the same way."""

import contextlib
import copy
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from rollcast_learner.adam import Adam
from rollcast_learner.algorithm import Arrays, prefixed, restore_tensors, tensors_state, within
from rollcast_learner.horizon import Horizon
from rollcast_learner.replay_buffer import ReplayBuffer
from rollcast_policy.devices import to_tensor
from rollcast_policy.soft_actor import SoftActor, squash
from rollcast_proto.config import Config
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec


def soft_target(
    rewards: Tensor, terminated: Tensor, next_q: Tensor, next_entropy: Tensor, gamma: float
) -> Tensor:
    """What both critics should say, all [B]. A time limit is not `terminated`, so it bootstraps."""
    return rewards + gamma * torch.where(terminated, 0.0, next_q + next_entropy)


@contextlib.contextmanager
def frozen(parameters: list[Tensor]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    yield
    for parameter in parameters:
        parameter.requires_grad_(True)


class Sac:
    figures: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss", "alpha", "entropy", "mean_q")

    def __init__(self, config: Config, spec: EnvSpec, policy: Any, device: torch.device) -> None:
        self._config, self._device, sac = config, device, config.sac
        self._policy: SoftActor = policy
        self._targets = copy.deepcopy(self._policy.critics).requires_grad_(False)
        self._target_tensors: list[Tensor] = list(self._targets.parameters())
        self._critic_tensors: list[Tensor] = list(self._policy.critics.parameters())
        first_alpha = 1.0 if sac.alpha == "auto" else sac.alpha
        self._log_alpha = torch.tensor(first_alpha, device=device).log().requires_grad_(sac.alpha == "auto")
        self._target_entropy = -spec.continuous if sac.target_entropy == "auto" else sac.target_entropy
        self._critic_adam = Adam(self._critic_tensors, epsilon=1e-8)
        self._actor_adam = Adam([*self._policy.actor.parameters(), self._log_alpha], epsilon=1e-8)
        self._parts = range(len(spec.observation))
        layout: dict[str, Any] = {
            f"{when}{index}": (part.stacked_shape(config.env.frame_stack), part.wire_dtype)
            for when in ("seen", "reached")
            for index, part in enumerate(spec.observation)
        }
        layout["actions"] = (spec.continuous,), np.dtype(np.float32)
        layout["rewards"], layout["terminated"] = ((), np.dtype(np.float32)), ((), np.dtype(bool))
        self._buffer = ReplayBuffer(sac.buffer, layout)
        self.buffer: ReplayBuffer | None = self._buffer

    def update(self, horizon: Horizon) -> dict[str, float]:
        self._remember(horizon)
        random = stream(self._config.seed, Purpose.UPDATE, counter=horizon.number)
        count = self._steps_due(horizon.number + 1) - self._steps_due(horizon.number)
        figures = [self._train(random) for _ in range(count if len(self._buffer) else 0)]
        return dict(zip(self.figures, torch.stack(figures).mean(0).tolist(), strict=True)) if figures else {}

    def _train(self, random: np.random.Generator) -> Tensor:
        sac, policy = self._config.sac, self._policy
        batch = {
            name: to_tensor(rows, self._device)
            for name, rows in self._buffer.sample(random, sac.batch).items()
        }
        seen = policy.inputs([batch[f"seen{part}"] for part in self._parts])
        noise = to_tensor(random.standard_normal((2, *batch["actions"].shape), np.float32), self._device)
        with torch.no_grad():
            alpha = self._log_alpha.exp()
            reached = policy.inputs([batch[f"reached{part}"] for part in self._parts])
            next_actions, next_log_probs = squash(*policy.gaussian(reached), noise[0])
            next_q = torch.minimum(*self._targets(reached, next_actions))
            rewards = sac.reward_scale * batch["rewards"]
            target = soft_target(rewards, batch["terminated"], next_q, -alpha * next_log_probs, sac.gamma)

        first, second = policy.critics(seen, batch["actions"])
        critic_loss = (mse_loss(first, target) + mse_loss(second, target)) / 2
        self._critic_adam.minimise(critic_loss, sac.lr)

        actions, log_probs = squash(*policy.gaussian(seen), noise[1])
        with frozen(self._critic_adam.parameters):
            entropy, mean_q = -log_probs.mean(), torch.minimum(*policy.critics(seen, actions)).mean()
        loss = actor_loss = -alpha * entropy - mean_q
        if self._log_alpha.requires_grad:
            loss = loss + self._log_alpha * (entropy.detach() - self._target_entropy)
        self._actor_adam.minimise(loss, sac.lr)

        with torch.no_grad():
            torch._foreach_lerp_(self._target_tensors, self._critic_tensors, sac.tau)
            return torch.stack([critic_loss, actor_loss, alpha, entropy, mean_q])

    def _steps_due(self, horizons: int) -> int:
        """Gradient steps owed after so many horizons. Counting from the start keeps fractions exact."""
        sac = self._config.sac
        return math.floor(
            max(0, horizons * self._config.horizon_steps - sac.warmup_steps) * sac.updates_per_step
        )

    def _remember(self, horizon: Horizon) -> None:
        valid = horizon.valid
        rows = {
            "actions": self._policy.to_unit(horizon.actions[valid]),
            "rewards": horizon.rewards[valid],
            "terminated": horizon.terminated[valid],
        }
        for when, index in (("seen", horizon.seen), ("reached", horizon.reached)):
            rows |= {f"{when}{part}": array for part, array in enumerate(horizon.observations(index[valid]))}
        self._buffer.add(rows)

    def _stateful(self) -> dict[str, list[Tensor]]:
        return {
            "critic_adam": self._critic_adam.tensors,
            "actor_adam": self._actor_adam.tensors,
            "targets": [*self._target_tensors, self._log_alpha],
        }

    def state(self) -> Arrays:
        groups = [prefixed(name, tensors_state(tensors)) for name, tensors in self._stateful().items()]
        return {name: array for group in groups for name, array in group.items()}

    def restore(self, state: Arrays) -> None:
        for name, tensors in self._stateful().items():
            restore_tensors(tensors, within(name, state))
