"""SAC with the batch-normalised critics of CrossQ (Bhatt et al. 2024), for sample efficiency.

A critic gets the current and the next states in one batch, so both are normalised alike. As in XQC, it has
unit-norm weights and a target network. An auxiliary loss makes it predict the reward and the change in
features, which teaches it the effects of actions long before the TD loss could.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rollcast.algorithms.crossq.policy import CrossActor, centre
from rollcast.algorithms.crossq.settings import CrossqSettings
from rollcast.algorithms.sac.base import SoftActorCritic
from rollcast.algorithms.sac.critics import Actions
from rollcast_learner.algorithms.base import Presets, compiled
from rollcast_learner.algorithms.optimiser import Optimiser
from rollcast_learner.data.batch import Batch
from rollcast_policy.networks.layers import Dense
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec

GROUP_ROWS = 128
"""The number of transitions that share batch statistics, whichever thread or learner has them."""
MIN_GROUP_ROWS = 8
MOMENTUM = 0.05
REWARD_WEIGHT = 0.5
"""The reward's weight in the auxiliary loss, in which all features together have a weight of 1."""
MAX_PREDICTION_RATIO = 4
"""Caps the auxiliary loss at this multiple of the TD loss, or it would dominate when values are small."""


class CrossQ(SoftActorCritic):
    """CrossQ: SAC with batch-normalised critics, which learns from fewer env steps.

    Its hyperparameters are in the config table `crossq`. You can override `evaluate`, `loss` and
    `actor_loss`, as in `SAC`.
    """

    Settings = CrossqSettings
    presets: ClassVar[Presets] = {
        "any": {
            "policy": {"hidden": [192, 192], "layer_norm": True},
            "crossq": {
                "batch": 128,
                "updates_per_step": 2.0,
                "gamma": {"start": 0.975, "end": 0.995, "fraction": 0.7},
                "warmup_steps": 2500,
                "recency": 3.0,
                "initial_alpha": 0.02,
                "entropy_per_element": 0.0,
                "entropy_bonus": False,
                "pessimism": 0.5,
            },
        },
        "low_dimensional": {
            "steps": 60_000,
            "policy": {"hidden": [128, 128]},
            "crossq": {
                "gamma": 0.99,
                "n_step": 3,
                "warmup_steps": 1000,
                "actor_every": 2,
                "recency": 0.0,
                "entropy_per_element": -1.0,
                "pessimism": 1.0,
                "relative_values": True,
            },
        },
        "high_dimensional": {"crossq": {"warmup_steps": 5000}},
        "robot": {"policy": {"hidden": [192, 192]}},
        "goals": {
            "crossq": {
                "recency": 0.0,
                "initial_alpha": 0.1,
                "entropy_per_element": -0.5,
                "pessimism": 1.0,
                "entropy_bonus": True,
                "relative_values": False,
                "prediction": 0.0,
            }
        },
        "gpu": {"policy": {"hidden": [512, 512, 512]}, "crossq": {"batch": 256}},
    }

    @classmethod
    def make_policy(cls, config: Config, spec: EnvSpec) -> Policy:
        return CrossActor(config, spec)

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        super().check(config, spec)
        if not config.policy.hidden:
            raise UsageError(
                f"{config.algo} normalises its hidden layers, so policy.hidden needs one or more."
            )
        if config.crossq.batch < (least := MIN_GROUP_ROWS * config.learner.shards * config.learner.threads):
            raise UsageError(
                f"crossq.batch is {config.crossq.batch}, which leaves too few rows to normalise in each of "
                f"learner.shards × learner.threads slices. Raise it to {least}, or lower those."
            )

    def setup(self) -> None:
        super().setup()
        self.predictors = nn.ModuleList()
        if self.config.crossq.prediction:
            critics: Any = self.policy.critics
            # The last discrete element is no input of a critic, so the predictor gets it instead.
            inputs = critics.twins[0].head.weight.shape[1] + sum(self.spec.choices[-1:])
            self.predictors.extend(Dense(inputs, critics.encoder.width + 1) for _ in critics.twins).to(
                self.device
            )
            self.critic_optimiser = Optimiser(critics, self.predictors, adopts=True)
            self.recent_losses = torch.zeros(2)  # the TD loss and the auxiliary loss

    def train(self, batch: Batch) -> None:
        """Update the critics and their targets, and on every `actor_every`-th batch the actor too."""
        crossq = self.config.crossq
        twins: Any = self.policy.critics.twins
        self.train_critics(batch)
        if (moments := self.handed_back("moments")) is not None:
            torch._foreach_lerp_([twin.moments for twin in twins], list(moments.mean(0)), MOMENTUM)
        if (losses := self.handed_back("losses")) is not None:
            self.recent_losses.lerp_(losses.mean(0), MOMENTUM)
        if self.batches_trained % crossq.actor_every == 0:
            for twin in twins:
                twin.normalise_weights()
            self.train_actor(batch)
        self.move_targets()

    def both_values(
        self, batch: Batch, seen: list[Tensor], reached: list[Tensor], next_actions: Actions
    ) -> list[Tensor]:
        """Set the batch's `q_values` and `prediction_errors`, and return the targets' next values.

        It also hands back the critics' batch statistics, as `moments`.
        """
        inputs, critics, targets = self.policy.inputs, self.policy.critics, self.targets
        actions = self.policy.for_critics(self.policy.to_unit(batch.actions))
        relevance = inputs.relevance(seen)
        row_weights = [_row_weights(group) for group in _paired(relevance, inputs.relevance(reached))]
        with torch.no_grad():
            taken, features = actions.beside(targets.encoder(seen)), targets.encoder(reached)
            hidden, _ = _joint_forward(targets, taken, next_actions.beside(features), row_weights, 1)
            next_values = targets.of_outputs(reached, features, next_actions, _outputs(targets, hidden))
            later = critics.encoder(reached)
        rows = actions.beside(batch.features), next_actions.beside(later)
        hidden, moments = _joint_forward(critics, *rows, row_weights, 0)
        batch.q_values = critics.of_outputs(seen, batch.features, actions, _outputs(critics, hidden))
        self.hand_back("moments", moments.unsqueeze(0))
        if self.predictors:
            if actions.shares is not None:
                hidden = [torch.cat([x, actions.shares], 1) for x in hidden]
            rewards = batch.rewards.unsqueeze(1) / self.policy.reward_unit
            effects = torch.cat([later - batch.features.detach(), rewards], 1)
            wanted = torch.cat([*map(_standardised, _groups(effects), _groups(relevance))])
            first, second = (head(x) - wanted for head, x in zip(self.predictors, hidden, strict=True))
            squares = (first * first + second * second) / 2
            batch.prediction_errors = squares[:, :-1].mean(1) + REWARD_WEIGHT * squares[:, -1]
        return next_values

    @compiled
    def loss(self, batch: Batch) -> Tensor:
        """Return the critics' TD loss, plus their auxiliary prediction loss."""
        loss: Tensor = super().loss(batch)
        if self.predictors:
            prediction_loss = (batch.weights * batch.prediction_errors).mean()
            self.log("prediction_loss", prediction_loss)
            self.hand_back("losses", torch.stack([loss, prediction_loss]).unsqueeze(0))
            max_weight = MAX_PREDICTION_RATIO * self.recent_losses[0] / (self.recent_losses[1] + 1e-30)
            loss = loss + max_weight.clamp(max=self.config.crossq.prediction) * prediction_loss
        return loss


def _groups(rows: Tensor) -> tuple[Tensor, ...]:
    return rows.chunk(max(1, len(rows) // GROUP_ROWS))


def _paired(now: Tensor, later: Tensor) -> list[Tensor]:
    return [torch.cat(pair) for pair in zip(_groups(now), _groups(later), strict=True)]


def _row_weights(relevance: Tensor) -> Tensor:
    """Row weights [1, B] for batch statistics. A diverged state counts as little as it does in the losses."""
    weights = (relevance * relevance + 1e-30).unsqueeze(0)
    return weights / weights.sum()


def _standardised(rows: Tensor, relevance: Tensor) -> Tensor:
    centred, _, variance = centre(rows, _row_weights(relevance))
    return centred * (variance + 1e-6).rsqrt()


def _outputs(critics: Any, hidden: list[Tensor]) -> list[Tensor]:
    return [twin.output(x) for twin, x in zip(critics.twins, hidden, strict=True)]


def _joint_forward(
    critics: Any, taken: Tensor, following: Tensor, row_weights: list[Tensor], side: int
) -> tuple[list[Tensor], Tensor]:
    """Each critic's last hidden layer for `taken` (side 0) or `following` (1), and the joint statistics."""
    groups = _paired(taken, following)
    hidden, moments = [], []
    for twin in critics.twins:
        measured = [twin.measure(*pair, side) for pair in zip(groups, row_weights, strict=True)]
        outputs, own_moments = zip(*measured, strict=True)
        hidden.append(torch.cat(outputs))
        moments.append(torch.stack(own_moments).mean(0))
    return hidden, torch.stack(moments)
