"""A cart that is to park, and the same cart with one common mistake each."""

import gymnasium as gym
import numpy as np


class Cart(gym.Env):
    """It has no friction, so its state can run away."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first = self.place = self.np_random.uniform(-3, 3)
        self.speed, self.t = 0.0, 0
        return self.observe(), {}

    def step(self, action):
        self.speed += 0.1 * self.push(action)
        self.place += 0.1 * self.speed
        self.t += 1
        parked = self.is_parked()
        return (
            self.observe(),
            self.pay(parked),
            parked or self.is_lost(),
            self.t >= 100,
            {"is_success": parked},
        )

    def observe(self):
        return np.float32([self.place, self.speed])

    def push(self, action):
        return float(action[0])

    def is_parked(self):
        return abs(self.place) < 0.1 and abs(self.speed) < 0.2

    def is_lost(self):
        return False

    def pay(self, parked):
        return 10.0 if parked else -0.1 * abs(self.place)


class IgnoresActions(Cart):
    def push(self, action):
        return 0.0


class SpareLever(Cart):
    action_space = gym.spaces.Box(-2, 2, (2,))


class StaleObservation(Cart):
    def observe(self):
        return np.float32([self.first, 0])


class StaleReward(Cart):
    def is_parked(self):
        return False

    def pay(self, parked):
        return -abs(self.first)


class NeverPays(Cart):
    def pay(self, parked):
        return 0.0


class CheapFailure(Cart):
    def is_lost(self):
        return abs(self.place) > 3.1

    def pay(self, parked):
        return parked - 1.0


class UntoldFailure(CheapFailure):
    def step(self, action):
        return *super().step(action)[:4], {}


class PaysToLinger(Cart):
    def is_parked(self):
        return abs(self.place) < 0.5

    def pay(self, parked):
        return 1.0


class PaysToPush(Cart):
    def pay(self, parked):
        return self.speed


class Windfall(Cart):
    """It is paid to stand still, and each start has a luck that swamps that."""

    def pay(self, parked):
        return 100 * self.first - abs(self.speed)

    def is_parked(self):
        return False


class Brittle(Cart):
    def push(self, action):
        if action[0] == 2:
            raise ValueError("the motor burnt out")
        return super().push(action)
