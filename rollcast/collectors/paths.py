"""`PathCollector` and `rollout`: off-policy trajectories, as in rlkit and Optimistic Actor-Critic."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from rollcast.algorithms.oac.policy import optimistic_mean
from rollcast_env_server.factory.build import Env
from rollcast_proto.packing import pack_reward
from rollcast_proto.spaces import Array

Path = dict[str, Any]


class PathPolicy(Protocol):
    def reset(self) -> None: ...

    def get_action(self, observation: Any, /) -> tuple[Any, dict[str, Any]]: ...


def optimistic_action(observation: Any, policy: Any, qfs: Any, hyper_params: Mapping[str, float]) -> Array:
    """A sample from the policy's Gaussian, moved towards the critics' upper bound, and squashed."""
    first = next(policy.parameters(), None) if isinstance(policy, torch.nn.Module) else None
    device = "cpu" if first is None else first.device
    seen = torch.tensor(np.asarray(observation), dtype=torch.float32, device=device)
    with torch.no_grad():
        _, mean, _, _, deviation, _ = policy(seen)

    def critics(action: torch.Tensor) -> list[torch.Tensor]:
        return [qf(seen[None], action).reshape(1) for qf in qfs]

    shifted = optimistic_mean(
        mean[None], deviation[None], critics, hyper_params["beta_UB"], hyper_params["delta"]
    )
    return torch.normal(shifted[0], deviation).tanh().cpu().numpy()


def rollout(
    env: Env,
    agent: PathPolicy,
    max_path_length: float = np.inf,
    render: bool = False,
    render_kwargs: Mapping[str, Any] | None = None,
    optimistic_exploration: bool = False,
    optimistic_exploration_kwargs: Mapping[str, Any] | None = None,
) -> Path:
    """Collect one path (a trajectory), from a reset to the end of the episode, as rlkit's `rollout` does.

    Args:
        env: A Gymnasium env.
        agent: A policy with `reset()`, and `get_action(obs)`, which returns an action and an info dictionary.
        max_path_length: The step limit.
        render: Call `env.render` at every step.
        render_kwargs: The arguments of `env.render`.
        optimistic_exploration: Explore as Optimistic Actor-Critic does, instead of calling `get_action`.
        optimistic_exploration_kwargs: `policy`, the critics `qfs`, and `hyper_params` with `beta_UB` and
            `delta`. `policy(obs)` returns six values, of which the second is the pre-tanh mean and the fifth
            is the standard deviation.

    Returns:
        A dictionary of `observations`, `actions`, `next_observations`, `rewards`, `terminals`, `agent_infos`
            and `env_infos`. Unlike in rlkit, a time limit is not terminal.
    """
    optimism = optimistic_exploration_kwargs if optimistic_exploration else None
    return _run_episode(
        env, agent, max_path_length, (render_kwargs or {}) if render else None, optimism, None
    )[0]


def _run_episode(
    env: Env,
    agent: PathPolicy,
    length: float,
    render: Mapping[str, Any] | None,
    optimism: Mapping[str, Any] | None,
    seed: int | None,
) -> tuple[Path, bool]:
    """Returns the path, and whether the episode ended."""
    observation, _ = env.reset() if seed is None else env.reset(seed=seed)
    agent.reset()
    seen, over = [copy.deepcopy(observation)], False
    steps: list[tuple[Any, ...]] = []
    while True:
        if render is not None:
            env.render(**render)
        if over or len(steps) >= length:
            break
        action, info = (
            (optimistic_action(observation, **optimism), {}) if optimism else agent.get_action(observation)
        )
        taken = copy.deepcopy(action)
        observation, reward, terminated, truncated, env_info = env.step(action)
        seen.append(copy.deepcopy(observation))  # envs may reuse their arrays
        steps.append((taken, pack_reward(reward), bool(terminated), info, dict(env_info)))
        over = terminated or truncated
    actions, rewards, terminals, agent_infos, env_infos = zip(*steps, strict=True) if steps else [()] * 5
    arrays = {"observations": seen[:-1], "actions": actions, "rewards": rewards}
    arrays |= {"next_observations": seen[1:], "terminals": terminals}
    path = {name: _columns(np.array(values)) for name, values in arrays.items()}
    return {**path, "agent_infos": list(agent_infos), "env_infos": list(env_infos)}, over


def _columns(array: Array) -> Array:
    return array[:, None] if array.ndim == 1 else array


class PathCollector:
    """Collects paths (trajectories) from one env, like `MdpPathCollector` in rlkit.

    Unlike the original, it seeds each path from the env's own random generator. Between paths, that generator
    is the whole state of a deterministic env, so snapshots work without pickling the simulator.

    Args:
        env: A Gymnasium env.
        max_num_epoch_paths_saved: How many of an epoch's latest paths to keep. None keeps them all.
        render: Call `env.render` at every step.
        render_kwargs: The arguments of `env.render`.
    """

    def __init__(
        self,
        env: Env,
        max_num_epoch_paths_saved: int | None = None,
        render: bool = False,
        render_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._env = env
        self._render = (render_kwargs or {}) if render else None
        self._epoch_paths: deque[Path] = deque(maxlen=max_num_epoch_paths_saved)
        self._num_steps_total = self._num_paths_total = 0

    def collect_new_paths(
        self,
        policy: PathPolicy,
        max_path_length: int,
        num_steps: int,
        discard_incomplete_paths: bool,
        optimistic_exploration: bool = False,
        optimistic_exploration_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Path]:
        """Collect paths in the format of `rollout`, which also explains the two exploration arguments.

        Args:
            policy: The policy, as for `rollout`.
            max_path_length: The step limit of each path.
            num_steps: The step budget of all the paths together, which is never exceeded.
            discard_incomplete_paths: Drop the last path if only the budget cut it short.
        """
        if max_path_length < 1:
            raise ValueError(f"max_path_length must be 1 or more, not {max_path_length}.")
        if optimistic_exploration and not optimistic_exploration_kwargs:
            raise ValueError(
                "optimistic_exploration needs optimistic_exploration_kwargs: policy, qfs, hyper_params."
            )
        optimism = optimistic_exploration_kwargs if optimistic_exploration else None
        paths, left = [], num_steps
        while left > 0:
            seed = int(self._env.np_random.integers(2**31))
            path, over = _run_episode(
                self._env, policy, min(max_path_length, left), self._render, optimism, seed
            )
            length = len(path["actions"])
            if discard_incomplete_paths and not over and length < max_path_length:
                break
            paths.append(path)
            left -= length
        self._num_paths_total += len(paths)
        self._num_steps_total += num_steps - left
        self._epoch_paths.extend(paths)
        return paths

    def get_epoch_paths(self) -> deque[Path]:
        """Return the paths that were kept in this epoch."""
        return self._epoch_paths

    def end_epoch(self, epoch: int) -> None:
        """Forget this epoch's paths. `epoch` is ignored."""
        self._epoch_paths = deque(maxlen=self._epoch_paths.maxlen)

    def get_diagnostics(self) -> dict[str, float]:
        """Return the total steps and paths, and statistics of this epoch's path lengths, if it has any."""
        figures: dict[str, float] = {
            "num steps total": self._num_steps_total,
            "num paths total": self._num_paths_total,
        }
        if lengths := [len(path["actions"]) for path in self._epoch_paths]:
            for name in ("Mean", "Std", "Max", "Min"):
                figures[f"path length {name}"] = float(getattr(np, name.lower())(lengths))
        return figures

    def get_snapshot(self) -> dict[str, Any]:
        """Return the collector's state: its counters, this epoch's paths and the env's random generators."""
        return {
            "num_steps_total": self._num_steps_total,
            "num_paths_total": self._num_paths_total,
            "epoch_paths": list(self._epoch_paths),
            "env_random": copy.deepcopy(self._env.np_random),
            "action_space_random": copy.deepcopy(self._env.action_space.np_random.bit_generator.state),
        }

    def restore_from_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        """Continue from a `snapshot` that `get_snapshot` returned."""
        self._num_steps_total = snapshot["num_steps_total"]
        self._num_paths_total = snapshot["num_paths_total"]
        self._epoch_paths = deque(snapshot["epoch_paths"], maxlen=self._epoch_paths.maxlen)
        self._env.np_random = copy.deepcopy(snapshot["env_random"])
        self._env.action_space.np_random.bit_generator.state = snapshot["action_space_random"]


MdpPathCollector = PathCollector
"""rlkit's name for `PathCollector`."""
