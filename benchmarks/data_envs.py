"""Tasks for starting from data and from teachers, each with the script that a user might have for it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """A point must pass three gates in turn, and is paid only at the last. Chance all but never gets there."""

    GATES = np.float32([[0.7, 0.7], [-0.7, 0.7], [-0.7, -0.7]])
    MOVES = np.float32([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def __init__(self, discrete=False):
        self.observation_space = spaces.Box(-3, 3, (3,))
        self.action_space = spaces.Discrete(4) if discrete else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.passed, self.steps = self.np_random.uniform(-0.3, 0.3, 2), 0, 0
        return self._seen(), {}

    def step(self, action):
        move = self.MOVES[action] if np.ndim(action) == 0 else action
        self.place = np.clip(self.place + 0.1 * move + self.np_random.normal(0, 0.01, 2), -1, 1)
        self.passed += int(np.abs(self.place - self.GATES[self.passed]).max() < 0.12)
        self.steps += 1
        done = self.passed == len(self.GATES)
        return self._seen(), float(done), done, self.steps >= 80, {"is_success": done}

    def _seen(self):
        return np.float32([*self.place, self.passed])

    def script(self, observation):
        way = self.GATES[int(observation[2])] - observation[:2]
        if isinstance(self.action_space, spaces.Discrete):
            return int((self.MOVES @ way).argmax())
        return np.clip(10 * way, -1, 1)


class Privileged(gym.ObservationWrapper):
    """Gives the velocities a key of their own. With `sensor`, the `position` has a noisy reading of them."""

    def __init__(self, env, sensor=False):
        super().__init__(env)
        size = env.observation_space.shape[0]
        self._velocities = [2] if size == 3 else [1, 3]
        self._others = [n for n in range(size) if n not in self._velocities]
        self._sensor = sensor
        sizes = {"position": size if sensor else len(self._others), "velocity": len(self._velocities)}
        self.observation_space = spaces.Dict({k: spaces.Box(-np.inf, np.inf, (n,)) for k, n in sizes.items()})

    def observation(self, observation):
        velocity = observation[self._velocities]
        reading = velocity + self.np_random.normal(0, 0.1, len(velocity)) if self._sensor else []
        return {"position": np.float32([*observation[self._others], *reading]), "velocity": velocity}


def privileged(name, sensor=False):
    return Privileged(gym.make(name), sensor)


def swing_up(observation, gain=1.0):
    """For Pendulum: pump energy in, and balance near the top. A lower `gain` takes more swings."""
    cosine, sine, speed = observation
    if cosine > 0.85:
        return np.float32([np.clip(-10 * np.arctan2(sine, cosine) - 2 * speed, -2, 2)])
    energy = speed**2 / 30 + cosine - 1
    return np.float32([gain * np.clip(-20 * energy * (speed or 1.0), -2, 2)])


def log_of(env, script, episodes, noise=0.0, seed=0):
    """The arrays of an .npz. `noise` is the chance of a uniform action."""
    random, rows = np.random.default_rng(seed), []
    env.action_space.seed(seed)
    for episode in range(episodes):
        observation, over = env.reset(seed=10_000 * seed + episode)[0], False
        while not over:
            action = env.action_space.sample() if random.random() < noise else script(observation)
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, terminated, truncated))
            observation, over = following, terminated or truncated
    names = "observations", "actions", "rewards", "terminations", "truncations"
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
