"""A trained policy and its env, with no service running."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rollcast_config.settings import validate
from rollcast_env_server.making.build import Env, build_env
from rollcast_env_server.making.generators import OwnStreams
from rollcast_policy.devices import to_tensor
from rollcast_policy.saved import SavedPolicy
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.packing import ActionUnpacker, pack_mask, pack_part
from rollcast_proto.spaces import Array
from rollcast_runtime.runfolder import RunFolder


class Agent:
    """Takes the observations of `make_env`, one at a time. Its normaliser is frozen."""

    def __init__(self, saved: SavedPolicy) -> None:
        self.config, self.spec, self.steps = saved.config, saved.spec, saved.steps
        self.policy = saved.policy.requires_grad_(False)
        self._unpack = ActionUnpacker(saved.spec)
        self.seed(None)

    def seed(self, seed: int | None) -> None:
        """Seed the noise of `act(sample=True)`."""
        self._random = np.random.default_rng(seed)

    def act(
        self, obs: Any, state: Array | None = None, mask: Any = None, *, sample: bool = False
    ) -> tuple[Any, Array | None]:
        """An action for `env.step`, and the state for the next call. Pass None at an episode's start.

        `mask` is the env's action mask; without it every action is allowed.
        """
        observations, before, masks = self._observations(obs), self._state(state), self._masks(mask)
        if sample:
            noise = torch.empty(1, self.policy.noise_width)
            self.policy.draw_noise(self._random, noise.numpy(), None)
            rows, after = self.policy(observations, before)
            actions, _, _ = self.policy.sample(rows, masks, noise)
        else:
            actions, after = self.policy.greedy(observations, masks, before)
        return self._unpack(actions.numpy())[0], None if after is None else after[0].numpy()

    def value(self, obs: Any, state: Array | None = None) -> float:
        """The critic's value, in the units trained on: scaled or clipped if the rewards were."""
        return self.policy.value(self._observations(obs), self._state(state)).item()

    def _observations(self, obs: Any) -> list[torch.Tensor]:
        frames = self.config.env.frame_stack
        try:
            return [
                to_tensor(pack_part(p, obs, frames).astype(p.wire_dtype)[None]) for p in self.spec.observation
            ]
        except ValueError as error:
            raise UsageError(
                f"{error}. Pass one observation, as the env from rollcast.make_env gives it."
            ) from None

    def _masks(self, mask: Any) -> torch.Tensor | None:
        try:
            return (
                None if mask is None or not self.spec.choices else to_tensor(pack_mask(self.spec, mask)[None])
            )
        except ValueError as error:
            raise UsageError(f"{error}.") from None

    def _state(self, state: Array | None) -> torch.Tensor | None:
        size = self.policy.state_size
        if not size:
            return None
        return (
            torch.zeros(1, size) if state is None else to_tensor(np.asarray(state, np.float32)).view(1, size)
        )


def read_policy(run: str | Path, at: str | int = "last") -> SavedPolicy:
    if Path(run).is_file():
        return SavedPolicy.read(Path(run))
    if at not in ("last", "best"):
        try:
            at = validate({"eval": {"every_steps": at}}).eval.every_steps
        except UsageError:
            raise UsageError(f"--at must be best, last or a number of steps, not {at!r}.") from None
    return SavedPolicy.read(RunFolder(Path(run)).find_policy(at))


def load(run: str | Path, at: str | int = "last") -> Agent:
    """The agent of a run's folder or of a policy file. `at` is `last`, `best` or a number of steps."""
    return Agent(read_policy(run, at))


def make_env(run: str | Path, *, env: str | None = None, **kwargs: Any) -> Env:
    """One env with the run's preprocessing. `env` swaps its id; `kwargs`, like `render_mode`, reach it."""
    return env_for(read_policy(run).config, env, **kwargs)


def env_for(
    config: Config, env_id: str | None = None, streams: OwnStreams | None = None, /, **kwargs: Any
) -> Env:
    changes = {"id": env_id or config.env.id, "kwargs": config.env.kwargs | kwargs}
    env = build_env(config.env.model_copy(update=changes), config.atari, streams=streams)
    frames = config.env.frame_stack
    return gym.wrappers.FrameStackObservation(env, frames, padding_type="reset") if frames > 1 else env
