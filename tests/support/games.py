"""PettingZoo envs with known answers, and some that break its contract."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv, ParallelEnv

import rollcast


class ForOne(rollcast.PPO):
    trains_games = False


def game(name):
    return f"{__file__}:{name}"


class Nim(AECEnv):
    """Take one or two stones. Whoever takes the last gets 1, and the other gets -1 on that same move."""

    metadata = {"name": "nim"}  # noqa: RUF012
    possible_agents = ("first", "second")

    def __init__(self, stones=(4, 5, 6, 7), limited=False):
        self.piles, self.limited = stones, limited

    def observation_space(self, agent):
        return Dict(observation=Discrete(max(self.piles) + 1), action_mask=Box(0, 1, (2,), np.int8))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.stones = int(np.random.default_rng(seed).choice(self.piles))
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = "first"

    def observe(self, agent):
        mask = [
            agent == self.agent_selection and self.stones >= take for take in (1, 99 if self.limited else 2)
        ]
        return {"observation": self.stones, "action_mask": np.int8(mask)}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert self.observe(mover)["action_mask"][action], "a masked action"
        self.stones -= 1 + int(action)
        if not self.stones:
            self.rewards = {agent: 1 if agent == mover else -1 for agent in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = "second" if mover == "first" else "first"
        self._accumulate_rewards()


class Shifts(ParallelEnv):
    """Each agent sees its own number and the time, and is paid its number plus 1 for every step.

    `early` terminates after 2 steps. `late` joins at time 3 and terminates at 6. `cut` is truncated after
    4 steps, and its clock stands still, so that its true value is that of an endless stream.
    """

    metadata = {"name": "shifts"}  # noqa: RUF012
    possible_agents = ("early", "late", "cut")
    ends = (2, 6, 4)

    def __init__(self, mistake=None):
        self.mistake = mistake

    def observation_space(self, agent):
        return Box(0, 1, (10,), np.float32)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early", "cut"]
        return {agent: self.observe(agent, 0) for agent in self.agents}, {agent: {} for agent in self.agents}

    @classmethod
    def observe(cls, agent, time):
        return np.float32(
            [*np.eye(3)[cls.possible_agents.index(agent)], *np.eye(7)[0 if agent == "cut" else time]]
        )

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        rewards = {agent: self.possible_agents.index(agent) + 1 for agent in self.agents}
        over = {agent: self.time == self.ends[self.possible_agents.index(agent)] for agent in self.agents}
        if self.time == 3:
            self.agents.append("late")
            rewards["late"], over["late"] = 0, False
        observations = {agent: self.observe(agent, self.time) for agent in self.agents}
        over |= {"early": self.time >= 2} if self.mistake == "stays" else {}
        terminations = {agent: ended and agent != "cut" for agent, ended in over.items()}
        truncations = {agent: ended and agent == "cut" for agent, ended in over.items()}
        if self.mistake != "stays":
            self.agents = [agent for agent in self.agents if not over[agent]]
        if self.mistake == "vanishes":
            self.agents = ["cut"]
        rewards |= {"ghost": 1} if self.mistake == "stranger" else {}
        if self.mistake == "unpaid":
            del rewards["cut"]
        if self.mistake == "blind":
            observations.clear()
        if self.mistake == "shape":
            observations["cut"] = np.zeros(3)
        return observations, rewards, terminations, truncations, {agent: {} for agent in over}


class Signal(ParallelEnv):
    """The speaker sees a coin for one step, and must say it two steps later. The listener has Box actions,
    and is paid for pushing. Only the state shows a bonus that both get at the end."""

    metadata = {"name": "signal", "render_fps": 5}  # noqa: RUF012
    possible_agents = ("speaker", "listener")

    def __init__(self, render_mode=None):
        self.render_mode, self.gain = render_mode, 1.0

    def observation_space(self, agent):
        return Discrete(5) if agent == "speaker" else Box(0, 3, (1,), np.float32)

    def action_space(self, agent):
        return Discrete(2) if agent == "speaker" else Box(0, 1, (1,), np.float32)

    def reset(self, seed=None, options=None):
        self.coin, self.bonus = np.random.default_rng(seed).integers(2, size=2).tolist()
        self.time, self.agents = 0, list(self.possible_agents)
        return self.observations(), {agent: {} for agent in self.agents}

    def observations(self):
        return {"speaker": self.time + 1 if self.time else self.coin, "listener": np.float32([self.time])}

    def state(self):
        return np.float32([self.bonus])

    def step(self, actions):
        self.time += 1
        over = self.time == 3
        said = over * self.gain * (actions["speaker"] == self.coin)
        rewards = {
            "speaker": said + over * self.bonus,
            "listener": actions["listener"][0] + over * self.bonus,
        }
        self.agents = [] if over else self.agents
        flags = dict.fromkeys(rewards, over), dict.fromkeys(rewards, False)
        return self.observations(), rewards, *flags, {agent: {"said": said} for agent in rewards}

    def render(self):
        return np.full((32, 32, 3), 80 * self.time, np.uint8)
