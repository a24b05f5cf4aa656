"""An autoregressive action head that picks a unit, and then one of that unit's legal targets.

rollcast train examples/skirmish.py:Skirmish --set policy.head=examples/unit_then_target.py:UnitThenTarget
"""

import torch
from torch import nn

import rollcast


class UnitThenTarget(rollcast.ActionHead):
    """For MultiDiscrete([units, targets]). The observation's `legal` is MultiBinary([units, targets])."""

    def __init__(self, inputs, spec):
        super().__init__(inputs, spec)
        units, targets = spec.choices
        self.units = nn.Linear(inputs, units)
        self.embeddings = nn.Embedding(units, 16)
        self.targets = nn.Sequential(nn.Linear(inputs + 16, 64), nn.ReLU(), nn.Linear(64, targets))

    def forward(self, features, observations, choose):
        legal = observations["legal"].float()  # [B, units, targets]
        unit = choose(self.units(features), mask=legal.amax(2))
        its_targets = legal.gather(1, unit[:, None, None].expand(-1, 1, legal.shape[2])).squeeze(1)
        choose(self.targets(torch.cat([features, self.embeddings(unit)], 1)), mask=its_targets)
