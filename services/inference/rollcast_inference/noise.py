"""The noise that actions are made from: a function of the seed, the env and the step, and nothing else."""

import math

import numpy as np

from rollcast_policy.policy import Policy
from rollcast_proto.exchange import Exchange
from rollcast_proto.seeding import Purpose, Streams
from rollcast_proto.spaces import Array

HOLD_RATIO = 4
STICKY_PERIOD, STICKY_HOLDS = 128, (8, 16, 32, 64)
STICKY_SHARE, STICKY_SCALE = 0.5, 1.5
"""The first share of envs with sticky noise, and its scale, which must span the action's range."""
BLOCK_NUMBERS = 4096
"""A group's noise is drawn for several steps of a horizon at once, up to about this many numbers."""


class ActionNoise:
    """Exploration noise. With `policy.noise_hold`, a Gaussian is a sum of terms with different lifetimes.

    With a hold of 64 they last for 1, 4, 16 and 64 steps, which is close to pink noise. Such correlated
    noise explores further than white noise (Eberhard et al. 2023; for PPO, Hollenstein et al. 2024).
    The sum is still standard normal at every step, and any replica can work it out from any step on.
    """

    def __init__(self, policy: Policy) -> None:
        self._config = config = policy.config
        self._fresh_streams = Streams(config.seed, Purpose.ACTIONS)
        self._held_streams = Streams(config.seed, Purpose.HELD_NOISE)
        self._sticky_streams = Streams(config.seed, Purpose.STICKY_NOISE)
        self._columns = np.array(policy.normal_columns(), np.int64)
        self._holds = []
        hold = config.policy.noise_hold
        while hold > 1 and len(self._columns):
            self._holds.append(hold)
            hold //= HOLD_RATIO
        self._scale = np.float32(1 / math.sqrt(1 + len(self._holds)))
        self._block_steps = max(1, BLOCK_NUMBERS // max(1, config.env.group_size * policy.noise_width))
        self._blocks: dict[tuple[int, int], tuple[int, Array]] = {}  # by group and bits of rows

    def at(self, policy: Policy, exchange: Exchange) -> Array:
        """The noise [rows, noise_width] for the exchange's step."""
        key, step = (exchange.group, exchange.row_bits), exchange.step
        first, block = self._blocks.get(key) or (step, ())
        if not 0 <= step - first < len(block):
            horizon = self._config.rollout.horizon
            first = step - step % horizon % self._block_steps
            steps = np.arange(first, first + min(self._block_steps, horizon - first % horizon))
            block = np.ascontiguousarray(self._draw(policy, exchange.group, steps)[:, exchange.rows])
            self._blocks[key] = first, block
        noise: Array = block[step - first]
        return noise

    def forget(self) -> None:
        self._blocks.clear()

    def _draw(self, policy: Policy, group: int, steps: Array) -> Array:
        """A group's noise [steps, envs, noise_width]."""
        envs = len(self._config.group_envs(group))
        rows = np.zeros((len(steps) * envs, policy.noise_width), np.float32)
        policy.draw_noise(self._fresh_streams.at(group, steps[0]), rows)
        noise = rows.reshape(len(steps), envs, policy.noise_width)
        if self._holds:
            held = np.zeros((len(steps), envs, len(self._columns)), np.float32)
            for part, hold in enumerate(self._holds):
                index, draws = group * len(self._holds) + part, steps // hold
                values = [
                    self._held_streams.at(index, draw).standard_normal(held.shape[1:], np.float32)
                    for draw in range(draws[0], draws[-1] + 1)
                ]
                held += np.array(values)[draws - draws[0]]
            noise[..., self._columns] = (noise[..., self._columns] + held) * self._scale
        rollout, run_steps = self._config.rollout, self._config.env.count * self._config.agents.acting
        for period in np.unique(steps // STICKY_PERIOD).tolist() if rollout.sticky_steps else ():
            share = STICKY_SHARE * (1 - period * STICKY_PERIOD * run_steps / rollout.sticky_steps)
            if share > 0 and len(self._columns):
                within = np.flatnonzero(steps // STICKY_PERIOD == period)
                sticky, held = self._sticky_noise(group, period, share)
                noise[np.ix_(within, sticky, self._columns)] = held[steps[within] % STICKY_PERIOD]
        if rollout.greedy_from and policy.has_usual_noise:
            noise *= np.clip(3 * (1 - steps * run_steps / rollout.greedy_from), 0, 1)[:, None, None]
        return noise

    def _sticky_noise(self, group: int, period: int, share: float) -> tuple[Array, Array]:
        """The envs [S] that hold their Gaussian noise in this period, and that noise [steps, S, columns].

        A long run of one action reaches what no dithering does, as in Dabney et al. 2021.
        """
        random, envs = self._sticky_streams.at(group, period), len(self._config.group_envs(group))
        sticky = np.flatnonzero(random.random(envs) < share)
        holds = random.choice(STICKY_HOLDS, len(sticky))
        draws = (np.arange(STICKY_PERIOD)[:, None] + random.integers(holds)) // holds
        values = random.standard_normal((draws.max(initial=0) + 1, len(sticky), len(self._columns)))
        return sticky, STICKY_SCALE * values[draws, np.arange(len(sticky))]
