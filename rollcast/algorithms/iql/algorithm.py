"""Implicit Q-learning (Kostrikov et al. 2022).

It never evaluates an action that is not in the dataset. The policy is PPO's, whose critic serves as V.
"""

import copy
import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.algorithms.iql.settings import IqlSettings
from rollcast.algorithms.offline import Offline
from rollcast.algorithms.ppo.policy import ActorCritic
from rollcast.algorithms.ppo.scaling import ValueHead
from rollcast_learner.algorithms.base import Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.networks.trunks import RecurrentEncoder
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec

MAX_LOG_WEIGHT = math.log(100)
REWARDS_PER_UNIT = 10
"""The unit of values, in typical rewards. It keeps them near the outputs of a newly initialised layer."""


class ActionValues(nn.Module):
    """Twin Q-networks for any action space. Box elements are inputs, and discrete choices are outputs."""

    centre: Tensor
    reach: Tensor
    first_options: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        spec = policy.spec
        self.encoder = policy.make_encoder(critic=True)
        if policy.memories:  # a dataset stores no hidden states, so this core is not in the policy's
            self.encoder = RecurrentEncoder(self.encoder, self.encoder.width, policy.config.policy)
        # The encoder pools a set, so only a pointer can tell which item an action chooses.
        self.pointer = policy.make_pointer(self.encoder.width)
        inputs, outputs = self.encoder.width + spec.continuous, 1 if self.pointer else 1 + sum(spec.choices)
        self.twins = nn.ModuleList(policy.make_layers(inputs, outputs, critic=True) for _ in range(2))
        if self.pointer:
            width = policy.config.policy.item_width
            self.scores = nn.ModuleList(policy.make_layers(width, 1) for _ in range(2))
        self.register_buffer("centre", torch.tensor(spec.action_span()[0]))
        self.register_buffer("reach", torch.tensor(spec.action_span()[1].clip(1e-30)))
        self.register_buffer("first_options", torch.tensor(np.cumsum([1, *spec.choices])[:-1]))

    def forward(self, inputs: list[Tensor], actions: Tensor) -> list[Tensor]:
        boxes, x = len(self.centre), self.encoder(inputs)
        if boxes:
            x = torch.cat([x, (actions[:, :boxes] - self.centre) / self.reach], 1)
        outputs = [twin(x) for twin in self.twins]
        if self.pointer:
            scores = (self.pointer(inputs, x, score) for score in self.scores)
            outputs = [torch.cat(pair, 1) for pair in zip(outputs, scores, strict=True)]
        if not len(self.first_options):
            return [y.squeeze(1) for y in outputs]
        options = actions[:, boxes:].long() + self.first_options
        return [y[:, :1].squeeze(1) + y.gather(1, options).sum(1) for y in outputs]


class IQL(Offline):
    """Implicit Q-learning: offline RL that imitates a dataset's actions, weighted by their advantages.

    Its hyperparameters are in the config table `iql`.
    """

    Settings = IqlSettings
    # Any weights shift a Gaussian's mean, but a discrete action changes only once it is outweighed.
    # A core after the MLP saturates on the imitation loss, before the critics learn what to remember.
    presets: ClassVar[Presets] = {
        "continuous": {"iql": {"sharpness": 1.0}},
        "memory": {"policy": {"recurrent_place": "before"}},
        "long_memory": {"iql": {"sequence": 64}},
    }
    columns = ("critic_loss", "value_loss", "imitation_loss", "mean_value")
    policy: ActorCritic

    @classmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        return ActorCritic(config, spec)

    def setup(self) -> None:
        super().setup()
        self.dataset.sequence = self.config.iql.sequence if self.policy.memories else 0
        self.critics = ActionValues(self.policy)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.optimiser = Optimiser(self.policy, self.critics, adopts=True)
        self.advantage_size = torch.ones(())
        rewards = self.dataset.column("rewards", np.arange(len(self.dataset)))
        self._set_unit(REWARDS_PER_UNIT * math.sqrt(np.square(rewards, dtype=np.float64).mean()) or 1.0)

    def take_over(self, numbers: Mapping[str, float]) -> None:
        """Keep the reward and advantage scales of the `--init-from` run, whose critics depend on them."""
        if not numbers:
            raise UsageError(
                f"--init-from {self.config.init_from} lacks the critics that its policy was trained with, "
                "and new ones would undo what it has learned. Give its run's folder, with the checkpoints."
            )
        self._set_unit(numbers["reward_unit"])
        self.advantage_size.fill_(numbers["advantage_size"])

    def _set_unit(self, unit: float) -> None:
        self.reward_unit = unit
        if isinstance(self.policy.critic, ValueHead):
            self.policy.critic.mean.zero_()
            self.policy.critic.deviation.fill_(unit)

    def train(self) -> None:
        iql = self.config.iql
        batch = self.dataset.sample(self.random, iql.batch, iql.gamma, iql.n_step)
        self.gradient_step(self.optimiser, self.loss, batch, iql.lr)
        self.move_towards(self.targets, self.critics, iql.tau)
        if (advantages := self.handed_back("advantages")) is not None:
            self.advantage_size.lerp_(advantages.square().mean().sqrt().clamp(min=1e-12), 0.01)

    def held_out_loss(self, data: ReplayBuffer, random: np.random.Generator, rows: int) -> Tensor:
        """Return the weighted imitation loss. The weights are normalised, since their scale drifts."""
        data.sequence = self.dataset.sequence
        batch = data.sample(random, rows, self.config.iql.gamma).to(self.device)
        heads, values, _ = self.policy.evaluate(batch.observations, batch.masks, batch.actions)
        taken = torch.minimum(*self.targets(self.policy.inputs(batch.observations), batch.actions))
        weights = batch.weights * self._weights(taken - values)
        errors = self.policy.distribution.imitation_errors(heads, batch.masks, batch.actions)
        loss: Tensor = (weights * errors).sum() / weights.sum().clamp(min=1e-30)
        return loss

    def _weights(self, advantages: Tensor) -> Tensor:
        log_weights: Tensor = self.config.iql.sharpness * advantages.detach() / self.advantage_size
        return log_weights.clamp(max=MAX_LOG_WEIGHT).exp()

    @compiled
    def loss(self, batch: Batch) -> Tensor:
        """Return the sum of the TD loss, the expectile loss of V, and the weighted imitation loss."""
        iql, policy = self.config.iql, self.policy
        inputs = policy.inputs(batch.observations)
        heads, values, _ = policy.evaluate(batch.observations, batch.masks, batch.actions)
        with torch.no_grad():
            next_values = policy.critic_output(batch.next_observations)
            targets = batch.rewards / self.reward_unit + batch.discounts * next_values
            taken = torch.minimum(*self.targets(inputs, batch.actions))
        first, second = (q - targets for q in self.critics(inputs, batch.actions))
        critic_loss = (batch.weights * (first * first + second * second)).mean() / 2

        advantages = taken - values
        above, below = advantages.relu(), (-advantages).relu()
        expectile_errors = iql.expectile * above * above + (1 - iql.expectile) * below * below
        value_loss = (batch.weights * expectile_errors).mean()

        errors = policy.distribution.imitation_errors(heads, batch.masks, batch.actions)
        imitation_loss = (batch.weights * self._weights(advantages) * errors).mean()

        self.hand_back("advantages", advantages.detach())
        self.log("critic_loss", critic_loss)
        self.log("value_loss", value_loss)
        self.log("imitation_loss", imitation_loss)
        self.log("mean_value", values.mean() * self.reward_unit)
        loss: Tensor = critic_loss + value_loss + imitation_loss
        return loss
