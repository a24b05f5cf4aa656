"""Simulators in the manner of other trainers, and a machine."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch


def simulator(name):
    return f"{__file__}:{name}"


class Counts:
    """In rsl_rl's manner, with no `reset`. Odd envs fall at their third step; the others last five."""

    num_actions = 2

    def __init__(self, num_envs, old=False, gives_finals=False):
        self.num_envs, self.old, self.gives_finals = num_envs, old, gives_finals
        self.t = torch.zeros(num_envs, 1)
        self.pay = 1.0

    def get_observations(self):
        groups = {"policy": self.t.clone(), "critic": -self.t}
        return (groups.pop("policy"), {"observations": groups}) if self.old else groups

    def step(self, actions):
        assert actions.shape == (self.num_envs, 2) and actions.dtype == torch.float32
        self.t += 1
        time_outs = self.t[:, 0] == 5
        dones = time_outs | ((self.t[:, 0] == 3) & (torch.arange(self.num_envs) % 2 == 1))
        extras = {
            "time_outs": time_outs,
            "log": {"/height": torch.tensor([1.0, 3.0]), "steps": 7, "word": "a"},
        }
        if self.gives_finals:
            extras["final_obs"] = self.get_observations()
        self.t[dones] = 0
        observations, more = self.get_observations() if self.old else (self.get_observations(), {})
        return observations, torch.full((self.num_envs,), self.pay), dones.long(), extras | more


class Privileged(Counts):
    """The critic's group has the name that rsl_rl's manual gives it, and all envs share one time-out."""

    def __init__(self, num_envs, flags=()):
        super().__init__(num_envs)
        self.flags = flags

    def get_observations(self):
        return {"policy": self.t.clone(), "privileged": -self.t}

    def step(self, actions):
        *rest, extras = super().step(actions)
        return *rest, extras | {"time_outs": torch.ones(self.flags, dtype=bool) if self.flags else True}


class OnlyOne(Counts):
    made = False

    def __init__(self, num_envs):
        if OnlyOne.made:
            raise RuntimeError("a simulation exists already")
        OnlyOne.made = True
        super().__init__(num_envs)


class Coins(gym.vector.VectorEnv):
    """A Gymnasium vector env on a GPU, in which each step is cut short."""

    single_observation_space = gym.spaces.Box(0, 1, (8,))
    single_action_space = gym.spaces.Discrete(2)

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        return torch.rand(self.num_envs, 8, device="cuda"), {}

    def step(self, actions):
        assert actions.is_cuda and actions.dtype == torch.int64
        return self.reset()[0], actions.float(), actions < 0, actions >= 0, {"final_obs": self.reset()[0]}


class Dice(gym.Env):
    """An ordinary env that draws on the GPU, also as it is made."""

    observation_space = gym.spaces.Box(0, 2, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.made_with = torch.rand(1, device="cuda").item()

    def reset(self, *, seed=None, options=None):
        return torch.rand(2, device="cuda").cpu().numpy(), {}

    def step(self, action):
        return self.reset()[0], self.reset()[0][0], True, False, {}


class Arm(gym.Env):
    """A machine with one handle, which takes `rate` steps a second for ever, and notes each call."""

    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Box(-1, 1, (3,))

    def __init__(self, folder, rate=100):
        self.handle, self.rate = Path(folder, "handle"), rate
        os.close(os.open(self.handle, os.O_CREAT | os.O_EXCL))
        self.diary = Path(folder, "calls").open("a", buffering=1)  # noqa: SIM115
        self.place = np.zeros(3, np.float32)
        self._note("open")

    def reset(self, *, seed=None, options=None):
        self._note("reset")
        return self.place, {}

    def step(self, action):
        self._note("step")
        time.sleep(-time.monotonic() % (1 / self.rate))
        self.place = 0.9 * self.place + 0.1 * action
        return self.place, -float(np.abs(self.place - 0.5).sum()), False, False, {}

    def close(self):
        self._note("close")
        self.diary.close()
        self.handle.unlink()

    def _note(self, call):
        self.diary.write(f"{call} {time.monotonic()}\n")


def calls(folder):
    return [line.split()[0] for line in Path(folder, "calls").read_text().splitlines()]


def flattened_cartpole():
    import gymnax
    from gymnax.wrappers import FlattenObservationWrapper

    env, params = gymnax.make("CartPole-v1")
    return FlattenObservationWrapper(env), params


def brax_as_its_trainer_has_it(num_envs):
    from brax import envs

    return envs.create("inverted_pendulum", episode_length=6, batch_size=num_envs, backend="mjx")


def playground():
    from mujoco_playground import registry

    return registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
