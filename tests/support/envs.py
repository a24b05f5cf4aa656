"""Envs for the tests. Name one with `env(...)`, since env servers are other processes."""

import ctypes
import os
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def env(name):
    return f"{__file__}:{name}"


class Base(gym.Env):
    """Subclasses give `observe`, and `advance`, which returns the reward."""

    observation_space = Box(-1, 1, (1,), np.float32)
    action_space = Discrete(2)
    length = 8
    truncates = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return self.observe(), self.info()

    def step(self, action):
        reward = self.advance(action)
        self.t += 1
        over = self.t >= self.length
        return self.observe(), reward, over and not self.truncates, over and self.truncates, self.info()

    def begin(self):
        pass

    def advance(self, action):
        return 1.0

    def observe(self):
        return np.zeros(1, np.float32)

    def info(self):
        return {}


class Endless(Base):
    """Reward 1 at every step, and a time limit of 8."""

    truncates = True


class Trace(Base):
    """The observation is (env, episode, step), where env stands for its latest seed."""

    observation_space = Box(0, 2**24, (3,), np.float32)
    action_space = Discrete(5)

    def reset(self, *, seed=None, options=None):
        self.name, self.episode = (seed >> 8, 0) if seed is not None else (self.name, self.episode + 1)
        self.length, self.truncates = 3 + (self.name + self.episode) % 7, self.episode % 2 == 0
        return super().reset(seed=seed)

    def advance(self, action):
        return float(self.name * 1000 + self.t * 10 + action)

    def observe(self):
        return np.array([self.name, self.episode, self.t], np.float32)


class Dot(Base):
    """An image with a bright half. Name the half."""

    def __init__(self, height=20, width=24, channels=3, render_mode=None):
        self.observation_space = Box(0, 255, (height, width, channels), np.uint8)

    def advance(self, action):
        return float(action == self.side)

    def observe(self):
        self.side = self.np_random.integers(2)
        image = self.np_random.integers(40, size=self.observation_space.shape, dtype=np.uint8)
        np.array_split(image, 2, 1)[self.side][:] = 255
        return image


def _vector(cue, shape, dtype=np.float32):
    return np.full(shape, cue * 2 - 1, dtype)


OBSERVATIONS = {
    "box": (Box(-1, 1, (3,)), lambda c: _vector(c, 3)),
    "scalar": (Box(-1, 1, ()), lambda c: _vector(c, ())),
    "float64": (Box(-1, 1, (2, 2), np.float64), lambda c: _vector(c, (2, 2), np.float64)),
    "discrete": (Discrete(3, start=-1), lambda c: c - 1),
    "multi_discrete": (MultiDiscrete([[2, 3], [4, 2]]), lambda c: np.array([[0, 2 * c], [3, 0]])),
    "multi_binary": (MultiBinary((2, 2)), lambda c: np.array([[c, 0], [1, 0]], np.int8)),
    "grid": (Box(0, 255, (7, 7, 3), np.uint8), lambda c: np.full((7, 7, 3), c + 1, np.uint8)),
    "image": (Box(0, 255, (16, 20, 3), np.uint8), lambda c: np.full((16, 20, 3), 200 * c, np.uint8)),
    "nested": (
        Dict(b=Tuple([Discrete(2), Box(-1, 1, (2,))]), a=Dict(x=MultiBinary(2))),
        lambda c: {"b": (c, _vector(0, 2)), "a": {"x": np.ones(2, np.int8)}},
    ),
}

# Each action space, and how right an action is for a cue, from 0 to 1.
ACTIONS = {
    "discrete": (Discrete(2), lambda a, c: a == c),
    "offset": (Discrete(3, start=5), lambda a, c: a == 5 + 2 * c),
    "multi_discrete": (
        MultiDiscrete([[2, 3], [2, 2]], start=[[0, -1], [0, 4]]),
        lambda a, c: np.mean(a == [[c, c], [1 - c, 4 + c]]),
    ),
    "multi_binary": (MultiBinary(3), lambda a, c: np.mean(a == [c, 1 - c, c])),
    "box": (Box(-1, 1, (2,)), lambda a, c: 1 - np.abs(a - (c * 2 - 1)).mean() / 2),
    "scalar": (Box(-0.3, 0.3, (), np.float64), lambda a, c: 1 - abs(a - (c * 0.6 - 0.3)) / 0.6),
    "integer": (Box(-1, 1, (1,), np.int32), lambda a, c: a[0] == c * 2 - 1),
    "mixed": (
        Dict(turn=Box(-1, 1, (1,)), parts=Tuple([Discrete(2), MultiBinary(1)])),
        lambda a, c: ((a["turn"][0] > 0) == c) / 3 + (a["parts"][0] == c) / 3 + (a["parts"][1][0] != c) / 3,
    ),
}


def _has_dtype(space, value):
    if isinstance(space, Dict | Tuple):
        keys = space.keys() if isinstance(space, Dict) else range(len(space))
        return all(_has_dtype(space[key], value[key]) for key in keys)
    return value.dtype == space.dtype


class Cue(Base):
    """Shows a coin in one kind of space, and pays for naming it in another. The best score is 8."""

    def __init__(self, observation="box", action="discrete"):
        self.observation_space, self.show = OBSERVATIONS[observation]
        self.action_space, self.judge = ACTIONS[action]

    def advance(self, action):
        assert self.action_space.contains(action) and _has_dtype(self.action_space, action), repr(action)
        return float(self.judge(action, self.cue))

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return self.show(self.cue)


class Recall(Base):
    """Shows one of three cues, and asks for it four steps later. Until then only waiting is allowed.

    At the end one wrong answer is masked, so a policy without memory can score 1/2 and no more.
    """

    observation_space = Dict(cue=Discrete(4), clock=Box(0, 1, (1,), np.float32))
    action_space = Discrete(4)
    length = 5

    def begin(self):
        self.cue, shift = self.np_random.integers(3), self.np_random.integers(1, 3)
        self.decoy = (self.cue + shift) % 3

    def action_masks(self):
        return np.isin(np.arange(4), [self.cue, self.decoy] if self.t == self.length - 1 else [3])

    def advance(self, action):
        assert self.action_masks()[action], "a masked action"
        return float(action == self.cue)

    def observe(self):
        return {"cue": self.cue if self.t == 0 else 3, "clock": np.array([self.t / self.length], np.float32)}


class Untidy(Base):
    """One env, written in each of the ways that people write them."""

    action_space = Discrete(3)

    def __init__(self, habit="tidy"):
        boxes = [("a", Box(-1, 1, (2, 3))), ("b", Box(-1, 1, (2, 3)))]
        self.habit, self.reused = habit, np.zeros((2, 2, 3), np.float32)
        self.observation_space = Dict(boxes[::-1] if habit == "key_order" else boxes)

    def advance(self, action):
        reward = float(action == self.t % 3)
        return {"reward_array": np.array([reward]), "reward_int": int(reward)}.get(self.habit, reward)

    def observe(self):
        self.reused[:] = self.np_random.uniform(-1, 1, (2, 2, 3))
        dress = {
            "fortran": np.asfortranarray,
            "strided": lambda x: np.repeat(x, 2, 1)[:, ::2],
            "reused": lambda x: x,
            "float64": lambda x: x.astype(np.float64),
            "lists": np.ndarray.tolist,
        }.get(self.habit, np.copy)
        pairs = [("a", dress(self.reused[0])), ("b", dress(self.reused[1]))]
        return dict(pairs[::-1] if self.habit == "key_order" else pairs)

    def info(self):
        if self.habit != "info":
            return {}
        return {
            1: {2, 3},
            "lock": threading.Lock(),
            "text": '=1+1\n\x1b[2J,"x"',
            **({"odd": self.t} if self.t % 2 else {}),
        }


class Faulty(gym.Wrapper):
    """CartPole that goes wrong at an env's 70th step: once in all if there is a `marker` file to make."""

    def __init__(self, fault, marker=None, at=70):
        super().__init__(gym.make("CartPole-v1"))
        self.fault, self.marker, self.at, self.steps = fault, marker, at, 0

    def reset(self, *, seed=None, options=None):
        self.probed = seed == 2**31 - 1 if seed is not None else self.probed
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += not self.probed  # the repeatability probe is left in peace
        if self.steps < self.at or not self.claim():
            return observation, reward, *rest
        if self.fault == "raise":
            raise ZeroDivisionError("the simulator gave up")
        if self.fault == "hang":
            ctypes.PyDLL(None).sleep(600)  # PyDLL keeps the GIL
        if self.fault == "crash":
            ctypes.string_at(0)
        if self.fault == "slow":
            runs = Path(f"{self.marker}.go")
            while not runs.exists():
                time.sleep(0.01)
        wrong = {"nan_observation": observation * np.nan, "shape": observation[:1]}
        return (
            wrong.get(self.fault, observation),
            {"nan_reward": np.nan, "huge": 1e30}.get(self.fault, reward),
            *rest,
        )

    def claim(self):
        try:
            return self.marker is None or os.close(os.open(self.marker, os.O_CREAT | os.O_EXCL)) is None
        except FileExistsError:
            return False


class Unrepeatable(Base):
    def observe(self):
        return np.random.default_rng().uniform(-1, 1, 1).astype(np.float32)


class NoLegalAction(Base):
    def info(self):
        return {"action_mask": np.array([self.t < 3, False])}


class AdditiveMask(Base):
    def info(self):
        return {"action_mask": np.array([0, -np.inf])}


class Wordy(Base):
    def __init__(self, kind):
        self.observation_space = {
            "Text": Dict(mission=spaces.Text(5)),
            "nested": spaces.Sequence(spaces.Sequence(Discrete(2))),
        }[kind]


class OldStep(Base):
    def step(self, action):
        return self.observe(), 0.0, False, {}


class OldReset(Base):
    def reset(self):
        return self.observe()


class Reach(Base):
    """Continuous actions with uneven bounds. It records the last action as its observation."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, low=(2.0, -10.0), high=(4.0, 0.0), truncates=False):
        self.action_space = Box(np.array(low, np.float32), np.array(high, np.float32))
        self.truncates = truncates

    def begin(self):
        self.last = np.zeros(2, np.float32)

    def advance(self, action):
        self.last = action
        return -float(np.abs(action - [3.5, -2]).sum())

    def observe(self):
        return self.last


class Sampler(Base):
    """Gives samples of any space, and infos of every kind, for comparing vector envs."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, space, render_mode=None):
        self.observation_space = self.action_space = space
        self.render_mode, self.gain = render_mode, 1.0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        observation, info = super().reset(seed=seed)
        return observation, {**info, "options": str(options)}

    def begin(self):
        self.length, self.truncates = self.np_random.integers(1, 6), bool(self.np_random.integers(2))

    def advance(self, action):
        assert self.action_space.contains(action)
        return self.gain * self.np_random.random()

    def observe(self):
        return self.observation_space.sample()

    def info(self):
        extra = {"rare": np.float32(self.t), "deep": {"array": np.arange(2) + self.t, 7: (1, "x")}}
        return {"t": self.t, **(extra if self.np_random.random() < 0.3 else {})}

    def scaled(self, value, offset=0):
        return self.gain * value + offset

    def render(self):
        return np.full((4, 4, 3), self.t, np.uint8)


class OneStep(Base):
    action_space = Box(-1, 1, (1,))
    length = 1

    def __init__(self, truncates):
        self.truncates = truncates


class Secret(Base):
    observation_space = Dict(seen=Box(-1, 1, (1,)), secret=Dict(a=Box(-1, 1, (2,))))
    action_space = Box(-1, 1, (1,))

    def observe(self):
        values = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return {"seen": values[:1], "secret": {"a": values[1:]}}


class Forbidden(Base):
    """Action 1 pays 1, but only an episode's first step allows it. A time limit ends the second."""

    length = 2
    truncates = True

    def advance(self, action):
        return float(action)

    def info(self):
        return {"action_mask": np.array([True, self.t == 0])}


class Dial(Base):
    """It shows, and pays, the `level` that it had at its reset. Episodes take 3 to 9 steps."""

    observation_space = Box(0, 100, (1,), np.float32)

    def __init__(self, level=0):
        self.level = level

    def begin(self):
        self.length = int(self.np_random.integers(3, 10))

    def advance(self, action):
        return float(self.level + action)

    def observe(self):
        return np.float32([self.level])

    def info(self):
        return {"is_success": self.level > 1, "level_seen": self.level}


class Brittle(Base):
    """It fails when an episode's actions add up to 13: by the seed and the actions alone."""

    observation_space = Box(0, 100, (1,), np.float32)
    action_space = Discrete(3)
    length = 7

    def __init__(self, fault="raise", armed=True):
        self.fault, self.armed = fault, armed

    def reset(self, *, seed=None, options=None):
        self.probed = seed == 2**31 - 1 if seed is not None else self.probed
        self.total = 0
        return super().reset(seed=seed)

    def advance(self, action):
        self.total += action
        if self.total == 13 and self.armed and not self.probed:
            if self.fault == "crash":
                ctypes.string_at(0)
            raise LookupError(f"step {self.t} drew {self.np_random.random()}")
        return self.np_random.random()
