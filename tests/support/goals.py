"""A goal env in the forms that hindsight must relabel rightly, and in those that it must refuse."""

import itertools

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import rollcast


class Walk(gym.Env):
    """Walk along a track to the goal, which ends the episode. With `away` = 50, chance never gets there."""

    place = Box(-100, 100, (1,), np.float32)
    observation_space = Dict(achieved_goal=place, desired_goal=place)
    action_space = Discrete(3)
    radius, stride, length = 0.5, 1, 10

    def __init__(self, away=0):
        self.away = away

    def compute_reward(self, achieved, desired, info):
        return (np.abs(achieved - desired)[..., 0] < self.radius) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, goal = self.stride * self.np_random.choice(6, 2, replace=False)
        self.aim_at(goal + self.away)
        self.t = 0
        return self.observe(), {}

    def aim_at(self, goal):
        self.goal = goal

    def step(self, action):
        self.x += self.stride * (action - 1)
        self.t += 1
        info = {"radius": self.radius, "near": float(self.gap() < 0.5)}
        reward, terminated = self.pay(action, info), self.is_over()
        return self.observe(), reward, terminated, self.t == self.length, info

    def gap(self):
        return abs(self.x - self.goal)

    def pay(self, action, info):
        return float(self.compute_reward(np.array([self.x]), np.array([self.goal]), info))

    def is_over(self):
        return self.gap() < self.radius

    def observe(self):
        return {"achieved_goal": np.float32([self.x]), "desired_goal": np.float32([self.goal])}


class Hidden(Walk):
    """No attribute holds its goal as a number, so the learner cannot move that."""

    goal = property(lambda self: self.kept["goal"])

    def aim_at(self, goal):
        self.kept = {"goal": goal}


class Effort(Walk):
    def pay(self, action, info):
        return super().pay(action, info) - 0.25 * action


class Bumps(Walk):
    """Its 110th step, which no trial reaches, costs 2."""

    length = 120

    def pay(self, action, info):
        return super().pay(action, info) - 2 * (self.t == 110)


class AbstractEnds(Walk):
    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class SaysItNeverEnds(Walk):
    def compute_terminated(self, achieved, desired, info):
        return False


class ThirdRowSucceeds(Walk):
    """It writes to `[2]` where it means `[..., 2]`, which no single goal of one element notices."""

    def compute_reward(self, achieved, desired, info):
        achieved[2:3] = desired[2:3]
        return super().compute_reward(achieved, desired, info)


class NextGoal(Walk):
    """A goal that has been reached makes way for another, which the same step shows."""

    def is_over(self):
        if self.gap() < self.radius:
            self.goal = self.x + 2
        return False


class OnTheEdge(Walk):
    """Neighbours lie exactly at the radius, where the env's doubles and the floats that it shows disagree."""

    radius = stride = 0.1

    def is_over(self):
        return False


class Surveyed(Walk):
    """Its track lies at map coordinates, where float32 cannot tell neighbouring places apart."""

    radius, stride = 0.0625, 0.125

    def __init__(self, achieved="float64", desired="float64"):
        super().__init__()
        one, other = (Box(-1e7, 1e7, (1,), dtype) for dtype in (achieved, desired))
        self.observation_space = Dict(achieved_goal=one, desired_goal=other)

    def aim_at(self, goal):
        self.x, self.goal = self.x + 5_400_000.01, goal + 5_400_000.01

    def observe(self):
        return {"achieved_goal": np.array([self.x]), "desired_goal": np.array([self.goal])}


class SurveyedBonus(Surveyed):
    def aim_at(self, goal):
        super().aim_at(goal + 3)

    def pay(self, action, info):
        return super().pay(action, info) + 10 * (self.gap() < self.radius)


class RoundGoal(Surveyed):
    """Float32 holds its goals, but not the places on the way."""

    def aim_at(self, goal):
        self.x, self.goal = 5_400_000.125, 5_400_000.0 + self.np_random.integers(2)


class RadiusInInfo(Walk):
    def compute_reward(self, achieved, desired, info):
        return float(abs(achieved - desired)[0] < info["radius"]) - 1

    def is_over(self):
        return False


class Dense(Walk):
    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired)[..., 0]


class OwnGoal(Walk):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, self.goal, info)


class OwnPlace(Walk):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(np.array([self.x]), desired, info)


class BonusFromInfo(Dense):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) + 10 * info["near"]


class Bonus(Walk):
    def pay(self, action, info):
        return super().pay(action, info) + 10 * info["near"]


class HiddenBonus(Hidden, Bonus):
    pass


class Shaped(Walk):
    def pay(self, action, info):
        return super().pay(action, info) - 0.01 * self.gap()


class DrawsItsRadius(Walk):
    def aim_at(self, goal):
        self.goal, self.radius = goal, self.np_random.uniform(0.1, 3)


class Tightens(Walk):
    """A curriculum of its own, which begins late, and which no counter foretells."""

    def __init__(self):
        super().__init__()
        self.steps = itertools.count(1)

    def step(self, action):
        self.radius = 0.5 if next(self.steps) > 2048 else 1.5
        return super().step(action)


class TightensLate(Walk):
    """Its own curriculum, which counts episodes, and which no step shows while the goal is far."""

    radius, episodes = 1.5, 0

    def reset(self, **options):
        self.episodes += 1
        if self.episodes % 500 == 0:
            self.radius = 0.5
        return super().reset(**options)


class ShowsOffset(Walk):
    observation_space = Dict(achieved_goal=Walk.place, desired_goal=Walk.place, offset=Walk.place)

    def observe(self):
        return super().observe() | {"offset": np.float32([self.goal - self.x])}


class Strays(Walk):
    def is_over(self):
        return super().is_over() or (self.gap() > 3 and self.t > 2)


class EndsTooSoon(Walk):
    def compute_terminated(self, achieved, desired, info):
        return abs(achieved - desired)[0] < 1.5


class Paying(gym.Wrapper):
    def __init__(self, env, pay):
        super().__init__(env)
        self.pay = pay

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, self.pay(reward), *rest


def showing(env, show):
    def shown(seen):
        goals = show(seen["achieved_goal"], seen["desired_goal"])
        return dict(zip(seen, goals, strict=True))

    return gym.wrappers.TransformObservation(env, shown, env.observation_space)


def wrapped(how, base="Walk", away=0):
    env = globals()[base](away)
    return {
        "shifted": lambda: Paying(env, lambda reward: reward + 1),
        "tenfold": lambda: Paying(env, lambda reward: 10 * reward),
        "clipped": lambda: Paying(env, lambda reward: min(reward, -0.5)),
        "centred": lambda: showing(env, lambda achieved, desired: (achieved - 3, desired - 3)),
        "scaled": lambda: showing(env, lambda achieved, desired: (achieved / 7, desired / 7)),
        "relative": lambda: showing(env, lambda achieved, desired: (0 * achieved, desired - achieved)),
    }[how]()


class Curious(rollcast.DQN):
    """Its bonus is random, and shrinks with each call."""

    calls = 0

    def rewards(self, horizon):
        self.calls += 1
        return super().rewards(horizon) + self.random.random(horizon.valid.shape) / self.calls


class Doubles(rollcast.DQN):
    def rewards(self, horizon):
        return 2 * super().rewards(horizon)


class DoublesInUpdate(rollcast.DQN):
    def update(self, horizon):
        horizon.rewards *= 2
        super().update(horizon)
