"""Adapts an rsl_rl env, such as Isaac Lab's, mjlab's or Genesis's, to a Gymnasium vector env of tensors."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_env_server.factory.batches import LOGGED, SameStepEnvs
from rollcast_env_server.factory.traits import Traits
from rollcast_proto.errors import UsageError
from rollcast_proto.nesting import map_leaves


def is_rsl_rl(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("num_envs", "num_actions", "get_observations", "step"))


class RslRlEnvs(SameStepEnvs):
    def __init__(self, simulator: Any, make_again: Callable[[], Any] | None) -> None:
        """`make_again` rebuilds a simulator that has no `reset`."""
        self.simulator = simulator
        self._make_again = make_again
        actions = spaces.Box(-np.inf, np.inf, (simulator.num_actions,))
        super().__init__(simulator.num_envs, self._observations(), actions)

    @property
    def inner(self) -> Any:
        return self.simulator

    def declare(self, traits: Traits) -> Traits:
        return replace(traits, family="robot")

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not hasattr(self.simulator, "reset") and self._make_again is not None:
            self.close_extras()
            self.simulator = self._make_again()
        if seed is not None and callable(getattr(self.simulator, "seed", None)):
            self.simulator.seed(seed)
        if hasattr(self.simulator, "reset"):
            with sys.modules["torch"].no_grad():
                self.simulator.reset()
        return self._observations(), {}

    def step(self, actions: Any) -> Any:
        with sys.modules["torch"].no_grad():
            result = self.simulator.step(actions)
        if len(result) != 4:
            raise UsageError(
                f"{type(self.simulator).__name__}.step gives {len(result)} values, but an rsl_rl env must "
                "give four: observations, rewards, dones and extras."
            )
        observations, rewards, dones, extras = result
        over = dones.bool()
        time_outs = sys.modules["torch"].as_tensor(extras.get("time_outs", False), device=over.device)
        if time_outs.shape not in ((), over.shape):
            raise UsageError(
                f"extras['time_outs'] has the shape {list(time_outs.shape)}, but the dones have "
                f"{list(over.shape)}. Give both one flag for each env."
            )
        truncated = over & time_outs.bool()
        info = {key: value for key, value in extras.items() if key not in ("observations", "log", "episode")}
        if "final_obs" in info:
            info["final_obs"] = _plain(info["final_obs"])
        info[LOGGED] = _means(extras.get("log") or extras.get("episode") or {})
        return _groups(observations, extras), rewards, over & ~truncated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()

    def _observations(self) -> Any:
        shown = self.simulator.get_observations()
        return _groups(*shown) if isinstance(shown, tuple) else _plain(shown)


def _plain(observations: Any) -> Any:
    """A TensorDict as nested dicts."""
    if hasattr(observations, "to_dict"):
        return observations.to_dict()
    return map_leaves(lambda leaf: leaf, observations)


def _groups(observations: Any, extras: Mapping[str, Any]) -> Any:
    """All observation groups. Before version 3, rsl_rl kept every group but the policy's in `extras`."""
    if isinstance(observations, Mapping) or not extras.get("observations"):
        return _plain(observations)
    return {**extras["observations"], "policy": observations}


def _means(log: Mapping[Any, Any]) -> dict[str, float]:
    means = {}
    for key, value in log.items():
        if isinstance(value, sys.modules["torch"].Tensor):
            value = value.float().mean().item()
        if isinstance(value, int | float | np.number | np.ndarray) and math.isfinite(mean := np.mean(value)):
            means[str(key)] = float(mean)
    return means
