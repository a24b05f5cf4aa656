"""`make_vec_envs`: vector envs that take and return tensors, as the pytorch-a2c-ppo-acktr family expects."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import safetensors.numpy
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rollcast.collectors.scored_env import make_scored_env
from rollcast.collectors.vector_env import SeparateInfoVectorEnv, VectorEnv, step_infos
from rollcast_env_server.factory.build import Env
from rollcast_env_server.hosted.values import SeparateInfoEnvs
from rollcast_policy.networks.normaliser import CLIP, RunningMoments
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array

Step = tuple[Tensor, Tensor, Array, list[dict[Any, Any]]]


def make_vec_envs(
    env_name: str | Callable[[], Env],
    seed: int,
    num_processes: int,
    gamma: float | None = None,
    log_dir: str | Path | None = None,
    add_timestep: bool = False,
    device: str | torch.device = "cpu",
    allow_early_resets: bool = True,
    num_frame_stack: int | None = None,
) -> "TorchEnvs":
    """Make parallel envs that take and return tensors, as in pytorch-a2c-ppo-acktr.

    Observations must be a Box. Vectors are standardised and clipped to ±10. Images are (C, H, W), from 0 to
    255. Atari games get DeepMind's preprocessing, with clipped rewards and an episode for each life.

    Args:
        env_name: The env's name, as for `rollcast train`, or a function that makes one.
        seed: Env i is seeded with `seed + i`.
        num_processes: The number of envs. A single env runs in this process, and more run on env servers.
        gamma: With vector observations, scale rewards by the standard deviation of this discounted return.
        log_dir: A folder for each env's `<i>.monitor.csv`.
        add_timestep: Append the elapsed steps to vector observations, if the env has a time limit.
        device: The device of the observations.
        allow_early_resets: Allow `reset` in the middle of an episode.
        num_frame_stack: The number of frames to stack, padded with zeros at the start of an episode. The
            default is 4 for images and 1 for vectors.
    """
    make = functools.partial(make_scored_env, env_name, add_timestep, allow_early_resets)
    mode = AutoresetMode.SAME_STEP
    envs = (
        SeparateInfoEnvs([make], autoreset_mode=mode)
        if num_processes == 1
        else SeparateInfoVectorEnv(make, num_processes, autoreset_mode=mode)
    )
    if not isinstance(envs.single_observation_space, gym.spaces.Box):
        envs.close()
        raise UsageError(
            f"make_vec_envs needs Box observations, not {envs.single_observation_space}. Use VectorEnv."
        )
    if log_dir is not None:
        Path(log_dir).mkdir(parents=True, exist_ok=True)
        envs.set_attr(
            "monitor_file", [str(Path(log_dir, f"{i}.monitor.csv").resolve()) for i in range(num_processes)]
        )
    return TorchEnvs(envs, seed, gamma, torch.device(device), num_frame_stack)


class TorchEnvs:
    """The envs from `make_vec_envs`. Unlike in the original, a later step never alters a returned tensor."""

    def __init__(
        self, envs: Any, seed: int, gamma: float | None, device: torch.device, frames: int | None
    ) -> None:
        self._envs = envs
        self._gamma = gamma
        self.device = device
        self._seed: int | None = seed
        self._actions: Array | None = None
        self.num_envs: int = envs.num_envs
        self.action_space = envs.single_action_space
        self.training = True
        space = envs.single_observation_space
        self._flat = len(space.shape) == 1
        self._channels_last = len(space.shape) == 3 and space.shape[2] <= 4
        self._observation_moments = RunningMoments(space.shape)
        self._return_moments = RunningMoments()
        self._returns = np.zeros(self.num_envs)
        low, high = (self._lay_out(bound[None])[0] for bound in (space.low, space.high))
        if self._flat:
            low, high = np.full_like(low, -CLIP), np.full_like(high, CLIP)
        frames = frames or (1 if self._flat else 4)
        self._depth = len(low)
        low, high = np.concatenate([np.minimum(low, 0)] * frames), np.concatenate([high] * frames)
        self.observation_space = gym.spaces.Box(low, high, dtype=np.float32)
        self._stack = torch.zeros(self.num_envs, *low.shape, device=device)

    def reset(self) -> Tensor:
        """Reset every env, and return the observations as floats on `device`."""
        observations, _ = self._envs.reset(seed=self._seed)
        self._seed = None
        self._returns = np.zeros(self.num_envs)
        self._stack = self._push(torch.zeros_like(self._stack), self._frames(observations, learn=True))
        return self._stack.clone()

    def step(self, actions: Tensor | Array) -> Step:
        """Step every env with its row of `actions`. An env whose episode ends is reset in the same step.

        Returns:
            `(obs, reward, done, infos)`, with `reward` as [N, 1] on the CPU. Each info has
                `TimeLimit.truncated`. At an episode's end it also has the stacked `terminal_observation`, and
                `bad_transition` after a time limit. After a whole game, `episode` has raw `r`, `l` and `t`.
        """
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Tensor | Array) -> None:
        """Send the `actions`, and return without waiting."""
        array = actions.detach().cpu().numpy() if isinstance(actions, Tensor) else np.asarray(actions)
        self._actions = array.reshape(self.num_envs, *self.action_space.shape).astype(self.action_space.dtype)
        if isinstance(self._envs, VectorEnv):
            self._envs.step_async(self._actions)

    def step_wait(self) -> Step:
        """Wait for the results of `step_async`, and return them as `step` does."""
        remote = isinstance(self._envs, VectorEnv)
        step = self._envs.step_wait() if remote else self._envs.step(self._actions)
        observations, rewards, terminated, truncated, batched = step
        done, infos = terminated | truncated, [info for info, _ in step_infos(batched, terminated, truncated)]
        frames = self._frames(observations, learn=True)
        for env in np.flatnonzero(done).tolist():
            info = infos[env]
            last = self._frames(np.asarray(info["terminal_observation"])[None], learn=False)
            info["terminal_observation"] = self._push(self._stack[env : env + 1], last)[0]
            if info["TimeLimit.truncated"]:
                info["bad_transition"] = True
            self._stack[env] = 0
        self._stack = self._push(self._stack, frames)
        scaled = torch.tensor(self._scale(rewards, done), dtype=torch.float32)
        return self._stack.clone(), scaled[:, None], done, infos

    def train(self) -> None:
        """Resume updating the running statistics."""
        self.training = True

    def eval(self) -> None:
        """Freeze the statistics of observations and, unlike in the original, those of returns too."""
        self.training = False

    def state_dict(self) -> dict[str, Array]:
        """Return the running statistics, for `load_state_dict`."""
        return {
            f"{name}.{k}": v.copy()
            for name, moments in self._moments().items()
            for k, v in moments.state().items()
        }

    def load_state_dict(self, state: dict[str, Array]) -> None:
        for name, moments in self._moments().items():
            moments.restore({key: np.array(state[f"{name}.{key}"]) for key in moments.state()})

    def save(self, path: str | Path) -> None:
        """Write the running statistics to `path`, for `load`."""
        safetensors.numpy.save_file(self.state_dict(), path)

    def load(self, path: str | Path) -> None:
        self.load_state_dict(safetensors.numpy.load_file(path))

    def close(self) -> None:
        self._envs.close()

    def _moments(self) -> dict[str, RunningMoments]:
        return {"observations": self._observation_moments, "returns": self._return_moments}

    def _lay_out(self, batch: Array) -> Array:
        """As floats, with images as [N, C, H, W]."""
        batch = np.moveaxis(batch, -1, 1) if self._channels_last else batch
        return np.ascontiguousarray(batch[:, None] if batch.ndim in (1, 3) else batch, np.float32)

    def _frames(self, observations: Array, learn: bool) -> Tensor:
        if self._flat:
            moments = self._observation_moments
            if learn and self.training:
                moments.add(observations)
            observations = np.clip((observations - moments.mean) / moments.deviation, -CLIP, CLIP)
        return torch.from_numpy(self._lay_out(observations)).to(self.device)

    def _push(self, stack: Tensor, frames: Tensor) -> Tensor:
        return torch.cat([stack[:, self._depth :], frames], 1)

    def _scale(self, rewards: Array, done: Array) -> Array:
        if self._gamma is None or not self._flat:
            return rewards
        if self.training:
            self._returns = self._returns * self._gamma + rewards
            self._return_moments.add(self._returns)
        self._returns[done] = 0
        scaled: Array = np.clip(rewards / self._return_moments.deviation, -CLIP, CLIP)
        return scaled
