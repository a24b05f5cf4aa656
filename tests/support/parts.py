"""A user's own parts of a policy, and envs that need them."""

import gymnasium as gym
import torch
from torch import nn

import rollcast
from benchmarks import runs
from tests.support.envs import Base

TRANSFORMER = f"policy.recurrent={runs.ROOT}/examples/transformer.py:Transformer"
UNIT_THEN_TARGET = f"policy.head={runs.ROOT}/examples/unit_then_target.py:UnitThenTarget"
SKIRMISH = f"{runs.ROOT}/examples/skirmish.py:Skirmish"


def part(name):
    return f"{__name__}:{name}"


class Leaky(rollcast.RecurrentCore):
    """Its output is narrower than its state, and is no part of it."""

    def __init__(self, inputs, size):
        super().__init__(inputs, size)
        self.state_size, self.width = inputs + 1, 5
        self.out = nn.Linear(inputs + 1, 5)

    def forward(self, x, state):
        state = 0.8 * state + torch.cat([x, torch.ones_like(x[:, :1])], 1)
        return self.out(state).tanh(), state


class InTurn(rollcast.ActionHead):
    """For any action: each discrete element and then the Box, each given the choices before it."""

    def __init__(self, inputs, spec):
        super().__init__(inputs, spec)
        self.layers = nn.ModuleList(nn.Linear(inputs, size) for size in spec.choices)
        self.embeddings = nn.ModuleList(nn.Embedding(size, inputs) for size in spec.choices)
        if spec.continuous:
            self.mean = nn.Linear(inputs, spec.continuous)
            self.log_std = nn.Parameter(torch.full((spec.continuous,), -0.5))

    def forward(self, features, observations, choose):
        for layer, embedding in zip(self.layers, self.embeddings, strict=True):
            features = (features + embedding(choose(layer(features)))).tanh()
        if self.spec.continuous:
            choose(self.mean(features), self.log_std)


class Gear(Base):
    """The best throttle follows from the gear, and the best gear from the cue. The best score is 8."""

    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.Box(10, 20, (1,))])

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return self.cue

    def advance(self, action):
        gear, [throttle] = action
        return 0.5 * (gear == self.cue) + 0.5 - abs(throttle - (12 + 6 * gear)) / 12


class Parity(Gear):
    """It pays if the sum of three switches has the cue's parity, so no switch is better by itself."""

    action_space = gym.spaces.MultiBinary(3)

    def advance(self, action):
        return float(sum(action) % 2 == self.cue)


def with_extras(kind):
    """An algorithm whose policy gives extras, and which checks them in every batch."""

    class Telling(kind):
        @classmethod
        def make_policy(cls, config, spec):
            class Policy(type(kind.make_policy(config, spec))):
                def explore(self, observations, masks, state, noise):
                    decision = super().explore(observations, masks, state, noise)
                    return decision._replace(extras=extras_of(observations))

            return Policy(config, spec)

        def loss(self, batch):
            for name, expected in extras_of(batch.observations).items():
                assert batch.extras[name].dtype == expected.dtype and torch.equal(
                    batch.extras[name], expected
                )
            self.log("extras", len(batch.extras))
            return super().loss(batch)

    return Telling


def extras_of(observations):
    seen = observations[0].flatten(1)[:, :2].float().detach()
    return {
        "id": (seen[:, 0] > 0).long() + 2**40,
        "grid": seen[:, None].repeat(1, 3, 1),
        "up": seen[:, -1] > 0,
    }


TellingPPO, TellingSAC, TellingDQN = map(with_extras, (rollcast.PPO, rollcast.SAC, rollcast.DQN))
