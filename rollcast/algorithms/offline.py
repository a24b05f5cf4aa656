"""The base class of the algorithms that train only on a dataset."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollcast_config.algorithms import OfflineSettings, tables_of
from rollcast_learner.algorithms.base import Algorithm, Presets
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.csv_files import HELD_OUT_LOSS

EVALUATIONS = 5
HELD_OUT, HELD_OUT_ROWS = 0.1, 2048


class Offline(Algorithm):
    """The base class of offline algorithms, which train on a dataset and take no env steps.

    Define `make_policy`, `train`, and a nested class `Settings` that subclasses `OfflineSettings`. The run's
    `steps` count the calls of `train`, and `rollout.horizon` calls make one update.
    """

    presets: ClassVar[Presets] = {
        "any": {
            "steps": 20_000,
            "env": {"count": 1},
            "rollout": {"horizon": 100},
            "policy": {"hidden": [128, 128], "robust_scaling": True, "initial_std": 0.3},
        },
    }
    trains_games = True
    dataset: ReplayBuffer
    """The transitions from `--data`. Call its `sample` to get a batch."""

    @classmethod
    def derive(cls, config: Config) -> dict[str, Any]:
        """Turn on periodic evaluations, or with no env a held-out split, to measure progress."""
        if config.env.id and not config.env.exclusive:
            return {"eval": {"every_steps": max(1, config.steps // EVALUATIONS)}}
        return {} if cls.held_out_loss is Offline.held_out_loss else {"held_out": HELD_OUT}

    @classmethod
    def check(cls, config: Config, spec: EnvSpec) -> None:
        if not config.data:
            raise UsageError(f"{config.algo} trains on a dataset. Give one with --data.")
        if config.eval.every_steps and not config.env.id:
            raise UsageError("an evaluation needs an env. Name one, or unset eval.every_steps.")
        if config.selfplay.pool:
            raise UsageError(f"{config.algo} plays no games, so it has no self-play. Unset selfplay.pool.")
        if config.stop_at is not None:
            raise UsageError(
                f"--stop-at watches the episodes of training, and {config.algo} plays none. Leave it out, "
                "or stop in a callback that looks at `update.evaluation()`."
            )

    @classmethod
    def batch_key(cls, config: Config) -> str | None:
        for name, table in tables_of(cls).items():
            if issubclass(table, OfflineSettings):
                return f"{name}.batch"
        raise UsageError(
            f"{cls.__name__} needs a nested class Settings, a subclass of rollcast.OfflineSettings."
        )

    def update(self, horizon: Horizon) -> None:
        """Call `train` repeatedly, and then log the held-out loss. The horizon is empty."""
        for _ in range(self.config.horizon_steps):
            self.train()
        if self.held_out is not None:
            with torch.no_grad():
                loss = self.held_out_loss(self.held_out, np.random.default_rng(0), HELD_OUT_ROWS)
            if loss is not None:
                self.log(HELD_OUT_LOSS, loss)

    def held_out_loss(self, data: ReplayBuffer, random: np.random.Generator, rows: int) -> Tensor | None:
        """Return the policy's loss on about `rows` rows of the held-out `data`, or None if it has none.

        The policy with the lowest loss is saved as `best`. `random` starts from the same seed in every
        update, so the losses are comparable.
        """
        return None

    @abstractmethod
    def train(self) -> None:
        """Sample a batch from `self.dataset`, and take one gradient step."""
