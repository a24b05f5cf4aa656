"""Policy distillation, as in DAgger (Ross et al. 2011)."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.distil.settings import DistilSettings
from rollcast.algorithms.ppo.cloning import cloning_errors
from rollcast.algorithms.ppo.minibatches import Minibatches
from rollcast.algorithms.ppo.policy import ActorCritic
from rollcast_learner.algorithms.base import Algorithm, Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch
from rollcast_learner.data.horizon import Horizon
from rollcast_policy.cuda import on_device
from rollcast_policy.fitting import misfit
from rollcast_policy.multi_agent import MultiAgentPolicy
from rollcast_policy.policy import Policy
from rollcast_policy.saved import SavedPolicy, read_source
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec

MAX_MINIBATCHES = 16
GAMES = ("together", "turns", "board")


class Distil(Algorithm):
    """Distillation: the student acts, and is trained to choose the actions that its teacher would.

    The teacher is a trained policy, given with `--teacher`, and may observe more than the student. The
    hyperparameters are in the config table `distil`.
    """

    Settings = DistilSettings
    presets: ClassVar[Presets] = {
        "any": {"steps": 200_000, "policy": {"robust_scaling": True, "initial_std": 0.3}},
        **{label: {"steps": 200_000} for label in ("pictures", "atari", "robot", *GAMES)},
        "long_run": {"rollout": {"horizon": 128}},
        "items": {"env": {"count": 64}, "rollout": {"horizon": 32}},
        "high_dimensional": {"steps": 200_000, "policy": {"hidden": [128, 128]}},
        "memory": {"rollout": {"horizon": 32}},
        "long_memory": {"rollout": {"horizon": 128}, "distil": {"minibatch": 512}},
    }
    columns = ("imitation_loss",)
    trains_games = True
    policy: ActorCritic

    @classmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        return ActorCritic(config, spec)

    @classmethod
    def derive(cls, config: Config) -> dict[str, Any]:
        return {
            "distil": {"minibatch": max(config.distil.minibatch, config.horizon_steps // MAX_MINIBATCHES)}
        }

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        if not config.distil.teacher:
            raise UsageError(f"{config.algo} learns from a trained policy. Give one with --teacher.")
        if config.data:
            raise UsageError(
                f"{config.algo} learns from its teacher alone. Leave out --data, or use --algo bc."
            )

    @classmethod
    def batch_key(cls, config: Config) -> str | None:
        return "distil.minibatch"

    def setup(self) -> None:
        super().setup()
        name = self.config.distil.teacher
        saved = self._own_teacher(read_source(name))
        if why := self._incompatibility(saved):
            raise UsageError(f"--teacher {name} {why}")
        if (frames := saved.config.env.frame_stack) > self.config.env.frame_stack:
            raise UsageError(f"--teacher {name} sees {frames} frames. Set env.frame_stack={frames}.")
        if frames > 1 and (padding := saved.config.env.frame_padding) != self.config.env.frame_padding:
            raise UsageError(f"--teacher {name} pads frames differently. Set env.frame_padding={padding}.")
        self.teacher = saved.policy.eval().requires_grad_(False)
        """The frozen teacher. It is checkpointed, so its source run may go on training."""
        columns = self.config.env.count * (len(self._agent_names) or 1)
        self.teacher_state = torch.zeros(columns, self.teacher.state_size)
        self.optimiser = Optimiser(*self.policy.actors_own())

    def _own_teacher(self, saved: SavedPolicy) -> SavedPolicy:
        """If the teacher is a game's, select its policy for this student's agents."""
        if not (self._agent_names and isinstance(saved.policy, MultiAgentPolicy)):
            return saved
        for role, member in zip(saved.policy.roles, saved.policy.members, strict=True):
            if set(self._agent_names) <= {seat.name for seat in role.seats}:
                shown = [part for part in role.spec.observation if not part.central]
                return replace(saved, spec=role.spec.changed(observation=shown), policy=member)
        raise UsageError(
            f"--teacher {self.config.distil.teacher} has no one policy for {', '.join(self._agent_names)}. "
            "Give a run of this game, and group the agents in agents.policies as it does."
        )

    def _incompatibility(self, teacher: SavedPolicy) -> str | None:
        parts = {part.name: part for part in self.spec.observation}
        seen = tuple(parts[part.name] for part in teacher.spec.observation if part.name in parts)
        if not teacher.config.env.id and len(seen) == len(teacher.spec.observation):
            env = EnvSpec(family="other", observation=seen, action=self.spec.action)
            if why := misfit(teacher.spec, env):
                return f"was trained with no env, and does not fit this one: {why}"
        elif teacher.spec.agents or teacher.spec.action != self.spec.action:
            seen = ()
        ours, theirs = (
            [(p.form.wire_shape, p.sizes) for p in side] for side in (seen, teacher.spec.observation)
        )
        if ours != theirs:
            return (
                f"has {teacher.spec}, but this env has {self.spec}. Give the env all that the teacher sees, "
                "and name the keys that the student must not see in policy.critic_only."
            )
        return None

    def update(self, horizon: Horizon) -> None:
        distil = self.config.distil
        taught = self.teachers_actions(horizon)
        if not horizon.valid.any():
            return
        data = Minibatches(self.config, horizon, self.policy, self.device, distil.minibatch)
        data.set_columns(taught=taught)
        for _ in range(distil.epochs):
            for batch in data.epoch(self.random):
                self.gradient_step(self.optimiser, self.loss, batch, distil.lr, distil.max_grad_norm)

    @torch.no_grad()
    def teachers_actions(self, horizon: Horizon) -> Array:
        """Return the teacher's greedy actions [T, N, action_width], clipped to their bounds."""
        teacher = self.teacher
        places = {part.name: place for place, part in enumerate(self.spec.observation)}
        frames = teacher.config.env.frame_stack
        newest = {
            part.name: 0 if part.padded else -part.stacked_shape(frames)[0]
            for part in teacher.spec.observation
            if not part.central
        }
        parts = [horizon.observations[places[name]][:, :, first:] for name, first in newest.items()]
        for part in teacher.spec.observation[len(parts) :]:  # a game's state, which only its critic sees
            parts.append(np.zeros((*horizon.valid.shape, *part.wire_shape), part.wire_dtype))
        typed = [(part, own.wire_dtype) for part, own in zip(parts, teacher.spec.observation, strict=True)]
        state = self.teacher_state * self.tensors(~horizon.fresh)[:, None] if teacher.state_size else None
        chosen = []
        for step, goes_on in enumerate(self.tensors(~horizon.cleared)):
            masks = None if horizon.masks is None else self.tensors(horizon.masks[step])
            seen = on_device([np.ascontiguousarray(part[step], dtype) for part, dtype in typed], self.device)
            decision = teacher.greedy(seen, masks, state)
            chosen.append(decision.actions.float())
            if state is not None and decision.state is not None:
                # In a game, a column's last step is unfinished, and comes again in the next horizon.
                taken = self.tensors(horizon.valid[step] | (not horizon.padded))
                state = torch.where(taken[:, None], decision.state * goes_on[:, None], state)
                self.teacher_state.copy_(state)
        taught = torch.stack(chosen).cpu().numpy()
        if boxes := self.spec.continuous:
            taught[..., :boxes] = taught[..., :boxes].clip(*self.spec.action_bounds())
        return taught

    @compiled
    def loss(self, batch: Batch) -> Tensor:
        """Return the imitation loss against the teacher's actions, which are in `batch.taught`."""
        loss = cloning_errors(self.policy, batch, batch.taught).mean()
        self.log("imitation_loss", loss)
        return loss
