"""A cold store, and the rule that runs it today. Run this file to write history.csv and later.csv."""

import csv
import datetime
import math

import gymnasium as gym
import numpy as np


class ColdStore(gym.Env):
    """Each hour, choose the compressor's load. Power costs money, and so does food that is too warm."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.weather, self.hour = self.np_random.uniform(1, 4), self.np_random.uniform(12, 26), 0
        return self._observe(), {}

    def step(self, action):
        kwh = 0.4 * float(action[0])
        self.inside += 0.04 * (self.outside - self.inside) - 0.04 * kwh + self.np_random.normal(0, 0.1)
        too_warm = max(self.inside - 5, 0)
        cost = kwh * self.price + 6 * too_warm
        self.hour += 1
        return self._observe(), -cost, False, self.hour == 24, {"too_warm": too_warm}

    def _observe(self):
        self.outside = self.weather - 5 * math.cos(math.pi * self.hour / 12)
        self.price = (0.32 if 8 <= self.hour < 20 else 0.1) + self.np_random.normal(0, 0.02)
        return np.float32([self.inside, self.outside, self.price, self.hour])


def thermostat(observation):
    """The baseline controller, which holds about 3 °C whatever the price."""
    inside, outside, *_ = observation
    return np.clip([2.5 * (outside - 3) + 10 * (inside - 3)], 0, 100)


def history(days, first_day=0):
    """The operators adjust the rule by hand, which shows what other loads would do."""
    env, random = ColdStore(), np.random.default_rng(first_day)
    yield ["time", "day", "inside_c", "outside_c", "price", "hour", "load", "cost_eur", "too_warm"]
    for day in range(first_day, first_day + days):
        observation, _ = env.reset(seed=day)
        for hour in range(24):
            load = round(float(np.clip(thermostat(observation)[0] + random.normal(0, 20), 0, 100)))
            following, reward, _, _, info = env.step([load])
            time = datetime.datetime(2024, 1, 1) + datetime.timedelta(days=day, hours=hour)
            readings = [round(float(value), 4) for value in (*observation, load, -reward, info["too_warm"])]
            yield [time.isoformat(" "), day, *readings]
            observation = following


if __name__ == "__main__":
    for name, rows in {"history.csv": history(500), "later.csv": history(200, first_day=500)}.items():
        with open(name, "w", newline="") as file:  # noqa: PTH123
            csv.writer(file).writerows(rows)
