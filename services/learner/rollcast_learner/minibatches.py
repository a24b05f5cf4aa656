"""A horizon as PPO's minibatches, and the passes over it that need no gradient. Rows are flat [T × N]."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.algorithms.crew import crew
from rollcast_learner.algorithms.descent import Slice, cut_rows, slice_count
from rollcast_learner.data.horizon import Horizon, stack_frames
from rollcast_policy.actor_critic import ActorCritic
from rollcast_policy.devices import to_tensor
from rollcast_policy.networks.memory import Pieces, cut_sequences
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array


class Sequences(NamedTuple):
    """What a slice of whole sequences needs besides its rows."""

    state: Tensor  # [envs, state size], before the first step
    pieces: Pieces
    valid: Tensor  # the rows that are trained on


def evaluate(
    policy: ActorCritic,
    actions: Tensor,
    masks: Tensor | None,
    sequences: Sequences | None,
    *observations: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities [B] of `actions`, the mean entropy, and the values [B]."""
    if sequences is None:
        heads, values = policy.unroll(observations, None, None)
    else:
        heads, values = policy.unroll(observations, sequences.state, sequences.pieces)
        heads, values = heads.index_select(0, sequences.valid), values.index_select(0, sequences.valid)
    return *policy.distribution.evaluate(heads, masks, actions), values


class Minibatches:
    """A slice's inputs are those of `evaluate`. Only valid steps are ever in a minibatch."""

    def __init__(self, config: Config, horizon: Horizon, policy: ActorCritic, device: torch.device) -> None:
        self._horizon = horizon
        self._policy = policy
        self._device = device
        self._size = config.ppo.minibatch
        self._threads = slice_count(config, device)
        # Frames are the bulk of a horizon, so they go to a GPU once. On a CPU, NumPy gathers them quicker.
        self._frames = [
            frames if device.type == "cpu" else to_tensor(frames, device) for frames in horizon.frames
        ]
        self._seen = _flat(horizon.seen)
        self._actions = _flat(horizon.actions)
        self._masks = None if horizon.masks is None else _flat(horizon.masks)

    def epoch(self, random: np.random.Generator | None) -> Iterator[tuple[Array, list[Slice]]]:
        """Each minibatch's rows and its slices, shuffled by `random`."""
        return self._of_sequences(random) if self._policy.state_size else self._of_steps(random)

    def reevaluate(self) -> tuple[Array, Array]:
        """Log-probabilities and values [T, N] under the weights as they are now."""
        horizon = self._horizon
        log_probs, values = horizon.log_probs.copy(), horizon.values.copy()

        @torch.no_grad()
        def fill(rows: Array, part: Slice) -> None:
            new_log_probs, _, new_values = evaluate(self._policy, *map(self._on_device, part.inputs))
            np.put(log_probs, rows, new_log_probs.cpu().numpy())
            np.put(values, rows, new_values.cpu().numpy())

        for rows, slices in self.epoch(None):
            shares = np.split(rows, np.cumsum([part.rows for part in slices[:-1]], dtype=int))
            crew.run([partial(fill, *pair) for pair in zip(shares, slices, strict=True)])
        return log_probs, values

    @torch.no_grad()
    def next_values(self, values: Array) -> Array:
        """The value [T, N] of the observation that each step led to."""
        horizon = self._horizon
        following = np.roll(values, -1, 0)
        index, states = horizon.reached[horizon.bootstrapped], horizon.bootstrap_states
        found = []
        for first in range(0, len(index), size := max(self._size, 256)):
            state = None if states is None else self._on_device(states[first : first + size])
            observations = [self._on_device(part) for part in self._observations(index[first : first + size])]
            found.append(self._policy.value(observations, state))
        if found:
            following[horizon.bootstrapped] = torch.cat(found).cpu().numpy()
        return following

    def _of_steps(self, random: np.random.Generator | None) -> Iterator[tuple[Array, list[Slice]]]:
        valid = self._horizon.valid
        order = np.flatnonzero(valid)
        if random is not None and len(order):
            # The places of invalid steps go to the first of the others again, so that shapes never change.
            order = np.resize(random.permutation(order), valid.size)
        for first in range(0, len(order), self._size):
            rows = order[first : first + self._size]
            batch = [*self._choices(rows), None, *self._observations(self._seen.take(rows, 0))]
            yield rows, cut_rows(batch, self._threads)

    def _of_sequences(self, random: np.random.Generator | None) -> Iterator[tuple[Array, list[Slice]]]:
        steps, count = self._horizon.ends.shape
        order = np.arange(count) if random is None else random.permutation(count)
        for first in range(0, count, size := self._size // steps):
            shares = np.array_split(order[first : first + size], self._threads)
            parts = [self._sequences(envs) for envs in shares if self._horizon.valid[:, envs].any()]
            if parts:
                yield np.concatenate([rows for rows, _ in parts]), [part for _, part in parts]

    def _sequences(self, envs: Array) -> tuple[Array, Slice]:
        horizon = self._horizon
        assert horizon.first_state is not None
        steps, count = horizon.ends.shape
        every_row = (np.arange(steps)[:, None] * count + envs).ravel()
        valid = np.flatnonzero(horizon.valid[:, envs])
        sequences = Sequences(
            state=self._on_device(horizon.first_state[envs]),
            pieces=cut_sequences(horizon.cleared[:, envs], self._device),
            valid=self._on_device(valid),
        )
        rows = every_row[valid]
        return rows, Slice(
            len(rows), [*self._choices(rows), sequences, *self._observations(self._seen[every_row])]
        )

    def _choices(self, rows: Array) -> tuple[Array, Array | None]:
        return self._actions.take(rows, 0), None if self._masks is None else self._masks.take(rows, 0)

    def _observations(self, index: Array) -> list[Any]:
        chosen = index if self._device.type == "cpu" else to_tensor(index, self._device)
        return [stack_frames(frames, chosen) for frames in self._frames]

    def _on_device(self, value: Any) -> Any:
        return to_tensor(value, self._device) if isinstance(value, np.ndarray) else value


def _flat(array: Array) -> Array:
    return array.reshape(-1, array.shape[2])
