"""Envs whose observations are sets, graphs and text. Each episode has four steps, and the best score is 4."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence, Text, Tuple
from pettingzoo import ParallelEnv

from tests.support.envs import Base


def env(name):
    return f"{__file__}:{name}"


class Task(Base):
    """`draw` gives an observation and the right action."""

    length = 4

    def observe(self):
        observation, self.right = self.draw(self.np_random)
        return observation

    def advance(self, action):
        return float(action == self.right)


class Largest(Task):
    """Point at the largest of some numbers in odd units."""

    observation_space = Sequence(Box(0, 2000, (1,)), stack=True)

    def __init__(self, most=6):
        self.action_space = Discrete(most)

    def draw(self, random):
        self.items = 1000 + 100 * random.random((random.integers(1, self.action_space.n + 1), 1), np.float32)
        return self.items, self.items.argmax()

    def advance(self, action):
        assert action < len(self.items)
        return super().advance(action)


class Member(Task):
    """Is the asked kind among the items? There may be none."""

    observation_space = Dict(
        asked=Discrete(3), items=Sequence(Dict(kind=Discrete(3, start=5), size=Box(0, 1, ())))
    )

    def draw(self, random):
        asked, kinds = random.integers(3), random.integers(3, size=random.integers(4))
        items = tuple({"kind": kind + 5, "size": np.float32(random.random())} for kind in kinds)
        return {"asked": asked, "items": items}, asked in kinds


class Cheapest(Task):
    """Point at the node that the marked one's cheapest edge leads to."""

    observation_space = Dict(map=Graph(Discrete(2), Box(0, 1, (1,))))
    action_space = Discrete(5)

    def draw(self, random):
        marked, *others = random.permutation(count := random.integers(1, 6))
        costs = random.random((count - 1, 1), np.float32)
        nodes = (np.arange(count) == marked).astype(np.int64)
        if not others:
            return {"map": GraphInstance(nodes, None, None)}, marked
        links = np.array([[marked, other] for other in others])
        return {"map": GraphInstance(nodes, costs, links)}, others[costs.argmin()]


class Order(Task):
    """Which colour is named first?"""

    observation_space = Text(40, charset="abcdefghijklmnopqrstuvwxyzé ")

    def draw(self, random):
        first = random.integers(2)
        one, other = ("red", "green")[:: 1 - 2 * first]
        return f"{random.choice(['put', 'déplace'])} {one} by {other}", first


class Tokens(Task):
    """Is the first token the special one?"""

    observation_space = Dict(tokens=MultiDiscrete([30_522] * 32), level=Box(0, 500, (2,), np.int64))

    def draw(self, random):
        tokens = np.append(30_000 + random.integers(2), random.integers(20, size=31))
        return {"tokens": tokens, "level": np.array([7, 500])}, tokens[0] - 30_000


class Everything(Base):
    observation_space = Dict(
        plain=Box(-1, 1, (2,)),
        inner=Tuple([Sequence(Tuple([Discrete(4), Box(-1, 1, (2,))])), Text(6, min_length=0)]),
        graph=Graph(Box(-1, 1, (2,)), Discrete(3)),
    )

    def __init__(self, box=False):
        self.action_space = Box(-1, 1, (1,)) if box else Discrete(9)

    def observe(self):
        return anything(self.np_random)

    def advance(self, action):
        return float(np.sum(action))


def anything(random):
    """One of `Everything`'s observations, often with an empty part."""
    nodes, edges = random.integers(1, 8), random.integers(9) * random.integers(2)
    items = tuple((random.integers(4), random.random(2, np.float32)) for _ in range(random.integers(5)))
    links = (
        (random.integers(3, size=edges), random.integers(nodes, size=(edges, 2))) if edges else (None, None)
    )
    return {
        "plain": random.random(2, np.float32),
        "inner": (items, "abcdef"[: random.integers(7)]),
        "graph": GraphInstance(random.random((nodes, 2), np.float32), *links),
    }


class Growing(Base):
    """It gains an item with each step, but only under a policy that always takes action 1."""

    observation_space = Sequence(Discrete(2))
    length = 100

    def begin(self):
        self.count = 0

    def advance(self, action):
        self.count = (self.count + 1) * int(action)
        return float(action)

    def observe(self):
        return (0,) * self.count


class Auction(ParallelEnv):
    """Each agent plays `Largest`, with a word beside it."""

    possible_agents = ("bidder_0", "bidder_1")
    metadata = {"name": "auction"}  # noqa: RUF012

    def observation_space(self, agent):
        return Dict(lots=Largest.observation_space, word=Text(3))

    def action_space(self, agent):
        return Discrete(6)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.envs = {agent: Largest() for agent in self.agents}
        seen = {agent: own.reset(seed=seed + n)[0] for n, (agent, own) in enumerate(self.envs.items())}
        return {agent: {"lots": lots, "word": "go"} for agent, lots in seen.items()}, {}

    def step(self, actions):
        steps = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not step[2]]
        seen, *rest = ({agent: step[n] for agent, step in steps.items()} for n in range(5))
        return {agent: {"lots": lots, "word": "go"} for agent, lots in seen.items()}, *rest


class Tower(Base):
    """Each action 1 adds a block, and any other ends the episode. Random play builds 10, and the best 60."""

    observation_space = Sequence(Box(0, 1, (1,)), stack=True)

    def reset(self, *, seed=None, options=None):
        self.blocks = 1
        return np.ones((1, 1), np.float32), {}

    def step(self, action):
        self.blocks += int(action)
        return (
            np.ones((self.blocks, 1), np.float32),
            float(action),
            not action or self.blocks == 60,
            False,
            {},
        )


class Heap(Base):
    """Once a curriculum has set `pace`, each env's heap grows at a rate of its own, to 78 items or more."""

    observation_space = Dict(heap=Sequence(Box(0, 1, (1,)), stack=True), few=Sequence(Discrete(2)))
    length = 40

    def __init__(self, pace=0):
        self.pace = pace

    def begin(self):
        self.rate = self.pace * self.np_random.uniform(2, 3)

    def observe(self):
        return {"heap": self.np_random.random((1 + int(self.rate * self.t), 1), np.float32), "few": (0, 1)}

    def advance(self, action):
        return float(action)


class Heaps(ParallelEnv):
    """Each agent plays `Heap`."""

    possible_agents = ("piler_0", "piler_1")
    metadata = {"name": "heaps"}  # noqa: RUF012

    def __init__(self, pace=0):
        self.pace = pace

    def observation_space(self, agent):
        return Heap.observation_space

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.envs = {agent: Heap(self.pace) for agent in self.agents}
        return {agent: own.reset(seed=seed + n)[0] for n, (agent, own) in enumerate(self.envs.items())}, {}

    def step(self, actions):
        steps = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not step[2]]
        return tuple({agent: step[n] for agent, step in steps.items()} for n in range(5))
