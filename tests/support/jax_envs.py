"""Envs in gymnax's manner, which need only JAX."""

import os
from typing import NamedTuple

import gymnasium as gym
import jax
import numpy as np
from jax import numpy as jnp


class Params(NamedTuple):
    max_steps_in_episode: int = 20

    def replace(self, **changes):
        return self._replace(**changes)


class State(NamedTuple):
    place: jax.Array
    time: jax.Array


class Drift:
    """It pays for the error of a product, which is 0 unless that is rounded to ten bits."""

    default_params = Params()

    def action_space(self, params):
        return gym.spaces.Box(-1, 1, (1,))

    def reset(self, key, params):
        place = 1 + jax.random.uniform(key, (64,))
        return place, State(place, jnp.zeros((), int))

    def step_env(self, key, state, action, params):
        error = abs(state.place @ jnp.eye(64) - state.place).max()
        place = self.moved(key, state.place + 0.01 * action[0])
        return place, State(place, state.time + 1), error, self.is_terminal(State(place, 0), params), {}

    def moved(self, key, place):
        sums = jnp.zeros(64).at[jax.random.randint(key, (4096,), 0, 64)].add(jax.random.normal(key, (4096,)))
        return place + 0.01 * sums

    def is_terminal(self, state, params):
        return jnp.isnan(state.place).any()


class Blows(Drift):
    """Its episodes end in a NaN, as many of Playground's do."""

    def moved(self, key, place):
        return jnp.where(jax.random.uniform(key) < 0.1, jnp.nan, place)


class Jitters(Drift):
    """It gives other bits at each call, as atomic additions on a GPU do."""

    def moved(self, key, place):
        def noise(_):
            return np.float32(int.from_bytes(os.urandom(2)) * 1e-6)

        return place + jax.pure_callback(noise, place[0], place[0], vmap_method="sequential")
