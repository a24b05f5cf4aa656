"""SAC with the batch-normalised critics of CrossQ (Bhatt et al. 2024), for learning from few steps.

A critic sees each row and the one that it leads to in one batch, so both have the same normalisation. As in
XQC, its weights keep a length of 1, and it has a target.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from rollcast.algorithms.crossq.policy import CrossActor
from rollcast.algorithms.crossq.settings import CrossqSettings
from rollcast.algorithms.sac.base import SoftActorCritic
from rollcast_learner.algorithms.base import Presets
from rollcast_learner.data.batch import Batch
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec

GROUP_ROWS = 128
"""So many transitions are normalised together, whichever thread or learner has them."""
LEAST_GROUP_ROWS = 8
MOMENTUM = 0.05


class CrossQ(SoftActorCritic):
    Settings = CrossqSettings
    presets: ClassVar[Presets] = {
        "any": {
            "policy": {"layer_norm": True},
            "crossq": {"batch": 128, "updates_per_step": 2.0, "initial_alpha": 0.1},
        },
        "unknown": {"policy": {"hidden": [128, 128]}, "crossq": {"n_step": 1}},
        "gpu": {"policy": {"hidden": [512, 512, 512]}, "crossq": {"batch": 256}},
    }
    entropy_per_element = -0.5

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
        if config.crossq.batch < (least := LEAST_GROUP_ROWS * config.learner.shards * config.learner.threads):
            raise UsageError(
                f"crossq.batch is {config.crossq.batch}, which leaves too few rows to normalise in each of "
                f"learner.shards × learner.threads slices. Raise it to {least}, or lower those."
            )

    def train(self, batch: Batch) -> None:
        crossq = self.config.crossq
        twins: Any = self.policy.critics.twins
        self.train_critics(batch)
        if (moments := self.handed_back("moments")) is not None:
            torch._foreach_lerp_([twin.moments for twin in twins], list(moments.mean(0)), MOMENTUM)
        if self.batches_trained % crossq.actor_every == 0:
            for twin in twins:
                twin.normalise_weights()
            self.train_actor(batch)
        self.move_targets()

    def both_values(self, batch: Batch, reached: list[Tensor], next_actions: Tensor) -> list[Tensor]:
        """It also hands back the moments that the critics have measured."""
        critics, actions = self.policy.critics, self.policy.to_unit(batch.actions)
        with torch.no_grad():
            seen = self.targets.encoder(self.policy.inputs(batch.observations))
            rows = [seen, actions], [self.targets.encoder(reached), next_actions]
            _, next_values, _ = _measured_together(self.targets.twins, *rows)
            following = [critics.encoder(reached), next_actions]
        batch.q_values, _, moments = _measured_together(critics.twins, [batch.features, actions], following)
        self.hand_back("moments", moments.unsqueeze(0))
        return next_values


def _measured_together(
    twins: Any, taken: list[Tensor], following: list[Tensor]
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Each twin's values [B] of both sides, which are features and actions, and the twins' moments."""
    count = max(1, len(taken[0]) // GROUP_ROWS)
    sides = (torch.cat(side, 1).chunk(count) for side in (taken, following))
    groups = [torch.cat(pair) for pair in zip(*sides, strict=True)]
    values, next_values, moments = [], [], []
    for twin in twins:
        outputs, own_moments = zip(*map(twin.measure, groups), strict=True)
        now, later = zip(*(output.squeeze(1).chunk(2) for output in outputs), strict=True)
        values.append(torch.cat(now))
        next_values.append(torch.cat(later))
        moments.append(torch.stack(own_moments).mean(0))
    return values, next_values, torch.stack(moments)
