"""PPO's minibatches of a horizon, and the forward passes that need no gradient. Rows are flat [T × N]."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from rollcast.algorithms.ppo.policy import ActorCritic, trained_rows
from rollcast_learner.data.batch import Batch, Sliceable
from rollcast_learner.data.horizon import Horizon, stack_frames
from rollcast_policy.cuda import on_device, to_tensor
from rollcast_policy.networks.sequences import Observed, Past
from rollcast_proto.config import Config
from rollcast_proto.schema import grouped
from rollcast_proto.spaces import Array

ForEachSlice = Callable[[Callable[[Batch], None], Sliceable], None]


def evaluate(policy: ActorCritic, batch: Batch) -> None:
    """Run the policy, and add to the batch `heads`, `log_probs`, `entropy`, `values` and `features`."""
    observations = batch.observations
    batch.heads, batch.values, batch.features = policy.evaluate(observations, batch.masks, batch.actions)
    if getattr(getattr(observations, "past", None), "trained", None) is not None:
        batch.observations = [trained_rows(observations, part) for part in observations]
    batch.log_probs, batch.entropy = policy.distribution.evaluate(batch.heads, batch.masks, batch.actions)


def standardise(advantages: Array) -> Array:
    if len(advantages) < 2:
        return advantages
    centred: Array = advantages - np.add.reduce(advantages) / len(advantages)
    deviation = math.sqrt(np.add.reduce(centred * centred) / (len(advantages) - 1))
    return centred / (deviation + 1e-8)


class Minibatches:
    """Draws minibatches from the valid steps of one horizon."""

    def __init__(
        self,
        config: Config,
        horizon: Horizon,
        policy: ActorCritic,
        device: torch.device,
        size: int | None = None,
    ) -> None:
        self._horizon = horizon
        self._policy = policy
        self._device = device
        self._size = size or config.ppo.minibatch
        # Frames are the bulk of a horizon, so they go to a GPU once. On a CPU, NumPy gathers them quicker.
        self._frames = [
            frames if device.type == "cpu" else to_tensor(frames, device) for frames in horizon.frames
        ]
        self._seen = _flat(horizon.seen)
        self._columns = {name: _flat(own) for name, own in horizon.columns("actions", "masks").items()}
        self._columns["rows"] = np.arange(horizon.valid.size)
        self._standardises = not config.policy.robust_scaling

    def set_columns(self, **columns: Array) -> None:
        """Add columns [T, N, ...], of which every later minibatch gets its rows."""
        for name, column in columns.items():
            flat = _flat(column)
            self._columns[name] = flat.astype(np.float32) if flat.dtype.kind == "f" else flat

    def epoch(self, random: np.random.Generator | None) -> Iterator["Batch | Sequences"]:
        """The minibatches of one epoch, shuffled by `random`."""
        return self._of_sequences(random) if self._policy.state_size else self._of_steps(random)

    def reevaluate(self, for_each_slice: ForEachSlice) -> tuple[Array, Array]:
        """Log-probabilities and values [T, N] under the current weights."""
        log_probs = self._horizon.log_probs.copy()
        values = self._horizon.values.copy()

        @torch.no_grad()
        def fill(part: Batch) -> None:
            evaluated = part.to(self._device)
            evaluate(self._policy, evaluated)
            np.put(log_probs, part.rows, evaluated.log_probs.cpu().numpy())
            np.put(values, part.rows, self._policy.values_of(evaluated.values).cpu().numpy())

        for minibatch in self.epoch(None):
            for_each_slice(fill, minibatch)
        return log_probs, values

    @torch.no_grad()
    def heads_of(self, other: ActorCritic) -> Array:
        """The distribution parameters [T, N, width] of another policy with the same architecture."""
        rows, found = [], []
        for minibatch in self.epoch(None):
            rows.append((whole := minibatch.slices(1)[0]).rows)
            whole = whole.to(self._device)
            found.append(other.heads(whole.observations, whole.masks, whole.actions).cpu().numpy())
        heads = np.zeros((self._horizon.valid.size, found[0].shape[1]), np.float32)
        heads[np.concatenate(rows)] = np.concatenate(found)
        return heads.reshape(*self._horizon.valid.shape, -1)

    def values(self, for_each_slice: ForEachSlice) -> Array:
        """Values [T, N] under the current weights."""
        if self._policy.state_size:
            return self.reevaluate(for_each_slice)[1]
        return self._values_of(self._seen, None).reshape(self._horizon.valid.shape)

    def next_values(self, values: Array) -> Array:
        """The value [T, N] of the observation that each step led to."""
        horizon = self._horizon
        following = np.roll(values, -1, 0)
        if len(index := horizon.reached[horizon.bootstrapped]):
            following[horizon.bootstrapped] = self._values_of(index, horizon.bootstrap_states)
        return following

    @cached_property
    @torch.no_grad()
    def relevance(self) -> Array:
        """[T, N]: the weight of each step's state, as a share of the largest. See `Inputs.relevance`."""
        inputs, found = self._policy.inputs, []
        for first in range(0, len(self._seen), size := max(self._size, 4096)):
            observations = on_device(self._observations(self._seen[first : first + size]), self._device)
            found.append(inputs.relevance(inputs(observations)))
        weights = torch.cat(found).cpu().double().numpy().reshape(self._horizon.valid.shape).clip(1e-30)
        relative: Array = np.minimum(weights / weights[self._horizon.valid].max(), 1)
        return relative

    @torch.no_grad()
    def _values_of(self, index: Array, states: Array | None) -> Array:
        """The values [B] of the observations whose frames are numbered in `index` [B, K]."""
        found = []
        for first in range(0, len(index), size := max(self._size, 256)):
            state = None if states is None else to_tensor(states[first : first + size], self._device)
            observations = on_device(self._observations(index[first : first + size]), self._device)
            found.append(self._policy.value(observations, state))
        return torch.cat(found).cpu().numpy()

    def _of_steps(self, random: np.random.Generator | None) -> Iterator[Batch]:
        valid = self._horizon.valid
        order = np.flatnonzero(valid)
        if random is not None and len(order):
            # Valid steps are repeated in place of the invalid ones, so that shapes never change.
            size = (
                min(valid.size, -(-len(order) // self._size) * self._size)
                if self._horizon.padded
                else valid.size
            )
            order = np.resize(random.permutation(order), size)
        for first in range(0, len(order), self._size):
            rows = order[first : first + self._size]
            yield self._batch(rows, self._columns_of(rows))

    def _of_sequences(self, random: np.random.Generator | None) -> Iterator["Sequences"]:
        steps, count = self._horizon.ends.shape
        order = np.arange(count) if random is None else random.permutation(count)
        for first in range(0, count, size := max(1, self._size // steps)):
            if self._horizon.valid[:, envs := order[first : first + size]].any():
                yield Sequences(self, envs)

    def cut_sequences(self, envs: Array, count: int) -> list[Batch]:
        """The sequences of these envs, in up to `count` slices.

        A slice's valid steps are repeated evenly in place of its invalid ones, so that shapes never change.
        """
        horizon = self._horizon
        assert horizon.first_state is not None
        steps, all_envs = horizon.ends.shape
        shares = [share for share in np.array_split(envs, count) if horizon.valid[:, share].any()]
        unrolled = [(np.arange(steps)[:, None] * all_envs + share).ravel() for share in shares]
        valid = [np.flatnonzero(horizon.valid[:, share]) for share in shares]
        kept = [own[np.arange(len(a)) * len(own) // len(a)] for a, own in zip(unrolled, valid, strict=True)]
        rows = [every_row[own] for every_row, own in zip(unrolled, kept, strict=True)]
        columns = self._columns_of(np.concatenate(rows))
        slices, first = [], 0
        for place, share in enumerate(shares):
            trained = None if len(valid[place]) == len(kept[place]) else kept[place]
            state, trained = on_device([horizon.first_state[share], trained], self._device)
            past = Past(state, horizon.cleared[:, share], trained)
            own = {name: column[first : first + len(rows[place])] for name, column in columns.items()}
            slices.append(self._batch(unrolled[place], own, past))
            first += len(rows[place])
        return slices

    def _columns_of(self, rows: Array) -> dict[str, Array]:
        columns = {name: column.take(rows, 0) for name, column in self._columns.items()}
        if self._standardises and "advantages" in columns:
            columns["advantages"] = standardise(columns["advantages"])
        return columns

    def _batch(self, observed: Array, columns: dict[str, Array], past: Past | None = None) -> Batch:
        observations = self._observations(self._seen.take(observed, 0))
        fields = {"masks": None} | grouped(columns)
        return Batch(**fields, observations=observations if past is None else Observed(observations, past))

    def _observations(self, index: Array) -> list[Any]:
        chosen = index if self._device.type == "cpu" else to_tensor(index, self._device)
        return [stack_frames(frames, chosen) for frames in self._frames]


@dataclass(frozen=True)
class Sequences:
    """A minibatch for a recurrent policy, which is cut by env and not by row."""

    source: Minibatches
    envs: Array

    def slices(self, count: int) -> list[Batch]:
        return self.source.cut_sequences(self.envs, count)


def _flat(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])
