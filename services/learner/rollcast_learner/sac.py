"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018). OAC trains in the same way."""

import copy
import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.algorithms.base import Arrays, prefixed, restore_tensors, tensors_state, within
from rollcast_learner.algorithms.descent import Descent, cut_rows, slice_count
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.soft_actor import SoftActor, squash
from rollcast_proto.config import Config
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec


def soft_target(
    rewards: Tensor, terminated: Tensor, next_q: Tensor, next_entropy: Tensor, gamma: float
) -> Tensor:
    """What both critics should say, all [B]. A time limit is not `terminated`, so it bootstraps."""
    return rewards + gamma * torch.where(terminated, 0.0, next_q + next_entropy)


class Sac:
    figures: ClassVar[tuple[str, ...]] = ("critic_loss", "actor_loss", "alpha", "entropy", "mean_q")

    def __init__(self, config: Config, spec: EnvSpec, policy: Any, device: torch.device) -> None:
        self._config = config
        self._threads = slice_count(config, device)
        sac = config.sac
        self._policy: SoftActor = policy
        self._targets = copy.deepcopy(self._policy.critics).requires_grad_(False)
        self._target_tensors: list[Tensor] = list(self._targets.parameters())
        self._critic_tensors: list[Tensor] = [tensor.detach() for tensor in self._policy.critics.parameters()]
        first_alpha = 1.0 if sac.alpha == "auto" else sac.alpha
        self._log_alpha = torch.tensor(first_alpha, device=device).log().requires_grad_(sac.alpha == "auto")
        self._target_entropy = -spec.continuous if sac.target_entropy == "auto" else sac.target_entropy
        self._critics = Descent(self._critic_loss, 1, self._policy.critics.parameters(), 1e-8)
        self._actor = Descent(self._actor_loss, 4, [*self._policy.actor.parameters(), self._log_alpha], 1e-8)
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
        sac, threads = self._config.sac, self._threads
        batch = self._buffer.sample(random, sac.batch)
        seen, reached = ([batch[f"{when}{part}"] for part in self._parts] for when in ("seen", "reached"))
        next_noise, noise = random.standard_normal((2, *batch["actions"].shape), np.float32)
        transitions = [batch["actions"], batch["rewards"], batch["terminated"], next_noise, *seen, *reached]
        critic_figures = self._critics.step(cut_rows(transitions, threads), sac.lr)
        actor_figures = self._actor.step(cut_rows([noise, *seen], threads), sac.lr)
        torch._foreach_lerp_(self._target_tensors, self._critic_tensors, sac.tau)
        return torch.cat([critic_figures, actor_figures])

    def _critic_loss(
        self, actions: Tensor, rewards: Tensor, terminated: Tensor, noise: Tensor, *observations: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """`observations` are the parts that were seen, and then those that were reached."""
        sac, policy, parts = self._config.sac, self._policy, len(self._parts)
        with torch.no_grad():
            reached = policy.inputs(observations[parts:])
            next_actions, next_log_probs = squash(*policy.gaussian(reached), noise)
            next_q = torch.minimum(*self._targets(reached, next_actions))
            next_entropy = -self._log_alpha.exp() * next_log_probs
            target = soft_target(sac.reward_scale * rewards, terminated, next_q, next_entropy, sac.gamma)
        first, second = (q - target for q in policy.critics(policy.inputs(observations[:parts]), actions))
        loss = (first * first + second * second).mean() / 2
        return loss, [loss]

    def _actor_loss(self, noise: Tensor, *observations: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The actor's loss, and the temperature's if it is learned."""
        policy = self._policy
        seen, alpha = policy.inputs(observations), self._log_alpha.detach().exp()
        actions, log_probs = squash(*policy.gaussian(seen), noise)
        entropy = -log_probs.mean()
        mean_q = torch.minimum(*policy.critics(seen, actions)).mean()
        loss = actor_loss = -alpha * entropy - mean_q
        if self._log_alpha.requires_grad:
            loss = loss + self._log_alpha * (entropy.detach() - self._target_entropy)
        return loss, [actor_loss, alpha, entropy, mean_q]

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
            "critic_adam": self._critics.adam.tensors,
            "actor_adam": self._actor.adam.tensors,
            "targets": [*self._target_tensors, self._log_alpha],
        }

    def state(self) -> Arrays:
        groups = [prefixed(name, tensors_state(tensors)) for name, tensors in self._stateful().items()]
        return {name: array for group in groups for name, array in group.items()}

    def restore(self, state: Arrays) -> None:
        for name, tensors in self._stateful().items():
            restore_tensors(tensors, within(name, state))
