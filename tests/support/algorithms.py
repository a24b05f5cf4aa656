"""Users' algorithms: careless ones that must still repeat, and mistaken ones."""

import collections
import copy
import dataclasses
import os
import random
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn

import rollcast


def algorithm(name):
    return f"algo={__file__}:{name}"


class Head:
    """One extra module and one extra term, for any of the built-in algorithms."""

    def setup(self):
        super().setup()
        self.head = nn.Linear(1, 1)

    def loss(self, batch):
        assert batch.values.shape == batch.targets.shape == (len(batch.features),) == (len(batch.actions),)
        extra = self.head(batch.values[:, None]).square().mean()
        self.log("extra", extra)
        return super().loss(batch) + 0.01 * extra


class HeadPpo(Head, rollcast.PPO):
    pass


class HeadSac(Head, rollcast.SAC):
    pass


class HeadDqn(Head, rollcast.DQN):
    pass


@dataclasses.dataclass
class Tally:
    total: float = 0.0
    last: object = None


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls % 3)


class Careless(rollcast.PPO):
    """It keeps state, and draws random numbers, in every way that people do."""

    class Settings(rollcast.AlgorithmSettings):
        weight: float = 0.1
        counts: list[int] = [1]  # noqa: RUF012

    transient = ("lock",)

    def setup(self):
        super().setup()
        self.lock = threading.Lock()
        self.nets = {"noisy": nn.Sequential(Counting(4, 8), nn.BatchNorm1d(8), nn.Dropout())}
        self.scale = torch.ones(1, requires_grad=True)
        self.own = nn.Linear(4, 1)
        self.own_optimiser = torch.optim.RMSprop(self.own.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.own_optimiser, 2, 0.5)
        self.old = copy.deepcopy(self.own)
        self.generators = [
            np.random.default_rng(),
            random.Random(),
            np.random.RandomState(),
            torch.Generator(),
        ]
        self.visits = collections.Counter()
        self.recent = collections.deque(maxlen=3)
        self.tally = Tally()

    def rewards(self, horizon):
        [seen] = self.tensors(horizon.observations)
        self.own_optimiser.zero_grad()
        (self.own(seen) - self.old(seen) - 1).square().mean().backward()
        self.own_optimiser.step()
        self.scheduler.step()
        self.old = copy.deepcopy(self.own)
        self.visits[tuple(np.sign(horizon.observations[0][0, 0]).astype(int))] += 1
        self.recent.append((horizon.number, horizon.rewards[0]))
        self.tally.total += sum(source.random() for source in [*self.generators[:3], np.random, random])
        self.tally.last = torch.rand(2, generator=self.generators[3])
        self.late = getattr(self, "late", np.float32(0)) + self.own.bias.item() + self.tally.last.sum().item()
        mixed = self.tally.total + self.late + max(self.visits.values()) + self.recent[0][0]
        self.log("weight", self.config.careless.weight)
        return super().rewards(horizon) + self.config.careless.weight * np.sin(mixed * horizon.values)

    @rollcast.compiled
    def loss(self, batch):
        """It breaks the promise of `compiled` too, which is noticed."""
        noisy = self.nets["noisy"](batch.observations[0]).mean(1) + torch.randn(len(batch))
        return super().loss(batch) + (self.scale * noisy * batch.values).square().mean()


class Smooth(rollcast.PPO):
    """It penalises the critic's slope, which takes a second derivative."""

    class Settings(rollcast.AlgorithmSettings):
        weight: float = 10.0

    def loss(self, batch):
        [slope] = torch.autograd.grad(batch.values.sum(), batch.observations[0], create_graph=True)
        self.log("slope", slope.square().mean())
        return super().loss(batch) + self.config.smooth.weight * slope.square().mean()


class Logits(rollcast.Policy):
    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.layers = self.make_layers(4, 2)
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def greedy(self, observations, masks, state):
        return rollcast.Decision(self.layers(observations[0]).argmax(1, keepdim=True))

    def sample(self, observations, masks, state, noise):
        actions = torch.distributions.Categorical(logits=self.layers(observations[0])).sample()
        return rollcast.Decision(actions[:, None], values=self.updates.float().expand(len(actions)))


class Reinforce(rollcast.Algorithm):
    """Its policy samples from torch's global generator, and has an integer buffer."""

    @classmethod
    def make_policy(cls, config, spec):
        return Logits(config, spec)

    def setup(self):
        self.optimiser = rollcast.Optimiser(self.policy)

    def update(self, horizon):
        assert (horizon.values == horizon.number).all() and 0.2 < horizon.actions.mean() < 0.8
        batch = rollcast.Batch(
            seen=np.concatenate(horizon.observations[0]), taken=np.concatenate(horizon.actions)
        )
        self.gradient_step(self.optimiser, self.loss, batch, 1e-3)
        self.policy.updates += 1

    def loss(self, batch):
        return -self.policy.layers(batch.seen).log_softmax(1).gather(1, batch.taken.long()).mean()


BETA = 1.0


class Replaces(rollcast.PPO):
    """Its compiled loss logs a weight that is halved before each update, in one of many ways."""

    class Settings(rollcast.AlgorithmSettings):
        how: str = "tensor"

    def setup(self):
        super().setup()
        self.beta = torch.ones(())
        self.number = 1.0
        self.layer = nn.Linear(1, 1).requires_grad_(False)
        self.items = {"beta": [1.0]}
        self.array = np.ones(1)

    def update(self, horizon):
        global BETA
        BETA = beta = 0.5 ** (horizon.number + 1)
        match self.config.replaces.how:
            case "tensor":
                self.beta = self.beta * 0.5
            case "data":
                self.beta.data = torch.tensor(beta)
            case "number" | "step":
                self.number = beta
            case "module":
                self.layer = nn.Linear(1, 1).requires_grad_(False)
                self.layer.bias.fill_(beta)
            case "item":
                self.items["beta"][0] = beta
            case "array":
                self.array *= 0.5
        super().update(horizon)

    def gradient_step(self, *arguments):
        self.number *= 1 + 1e-9 * (self.config.replaces.how == "step")
        super().gradient_step(*arguments)

    @rollcast.compiled
    def loss(self, batch):
        match self.config.replaces.how:
            case "module":
                beta = self.layer(torch.zeros(1, 1)).sum()
            case "global":
                beta = _global_beta()
            case _:
                beta = self.beta * self.number * self.items["beta"][0] * float(self.array[0])
        self.log("beta", beta)
        return super().loss(batch) - beta * batch.entropy.mean()


def _global_beta():
    return BETA


class Sums(rollcast.PPO):
    @rollcast.compiled
    def loss(self, batch):
        return super().loss(batch) + batch.values.square().sum()


class SumsPlainly(Sums):
    def loss(self, batch):
        return super().loss(batch)


# Mistakes


class Cools(rollcast.PPO):
    """It changes the policy through an attribute that is no tensor."""

    def update(self, horizon):
        self.policy.trunks[0].hidden[0].activation = "relu"
        super().update(horizon)


class Raises(rollcast.PPO):
    def loss(self, batch):
        self.calls = getattr(self, "calls", 0) + 1
        return super().loss(batch) * {}["my key"] if self.calls > 10 else super().loss(batch)


class NoMean(rollcast.PPO):
    def loss(self, batch):
        return super().loss(batch) + batch.values


class FlatRewards(rollcast.PPO):
    def rewards(self, horizon):
        return super().rewards(horizon).ravel()


class NoUpdate(rollcast.Algorithm):
    make_policy = Reinforce.make_policy


class NoSuper(rollcast.PPO):
    def setup(self):
        self.head = nn.Linear(1, 1)


class HoldsLock(rollcast.PPO):
    def setup(self):
        super().setup()
        self.things = {"lock": threading.Lock()}


class LateModule(rollcast.PPO):
    def rewards(self, horizon):
        self.head = nn.Linear(1, 1)
        return super().rewards(horizon)


class SwapsCritic(rollcast.PPO):
    def setup(self):
        self.policy.critic = nn.Linear(64, 1)
        super().setup()


class FlatActions(Reinforce):
    @classmethod
    def make_policy(cls, config, spec):
        policy = Logits(config, spec)
        policy.greedy = lambda observations, masks, state: rollcast.Decision(observations[0].argmax(1))
        return policy


class LogsSteps(rollcast.PPO):
    def rewards(self, horizon):
        self.log("steps", 1)
        return super().rewards(horizon)


class Peeks(rollcast.PPO):
    """Its loss reads a number back, which no graph can record."""

    @rollcast.compiled
    def loss(self, batch):
        loss = super().loss(batch)
        assert loss.item() < 1e9
        return loss


class Noisy(rollcast.PPO):
    """Its loss draws from every kind of generator, and logs a name only now and then."""

    def setup(self):
        super().setup()
        self.head = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(64, 1))

    def rewards(self, horizon):
        return super().rewards(horizon) + torch.rand(()).item() + self.random.random()

    def loss(self, batch):
        if (weight := np.random.random() + self.random.random()) > 1:
            self.log("heavy", weight)
        return super().loss(batch) + weight * self.head(batch.features).square().mean()


class Clocked(rollcast.PPO):
    def update(self, horizon):
        self.process = os.getpid()
        super().update(horizon)


class Hungry(rollcast.PPO):
    """It takes and frees large blocks, as a large network's step does, and logs the new pages."""

    def update(self, horizon):
        import resource  # which Windows lacks

        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        blocks = [bytearray(40 << 20) for _ in range(3)]
        del blocks
        self.log("new_pages", resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
        super().update(horizon)


class Trapped(rollcast.PPO):
    """A file in the working folder makes the process with that id raise or hang in its loss."""

    def loss(self, batch):
        if Path(f"raise-{os.getpid()}").exists():
            raise KeyError("my key")
        if Path(f"hang-{os.getpid()}").exists():
            threading.Event().wait()
        return super().loss(batch)
