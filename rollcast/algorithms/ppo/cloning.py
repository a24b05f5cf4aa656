"""Training PPO's actor to take given actions, as `bc`, `distil` and PPO with demonstrations do."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollcast.algorithms.ppo.policy import ActorCritic
from rollcast_learner.data.batch import Batch
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.cuda import on_device, to_tensor
from rollcast_policy.networks.sequences import Observed, Past
from rollcast_proto.spaces import Array

SEQUENCE = 32
"""With a recurrent policy, this is the sequence length for a dataset."""


def cloning_errors(policy: ActorCritic, batch: Batch, actions: Tensor) -> Tensor:
    """The negative log-likelihood [B] of `actions` in the batch's rows, up to a constant."""
    heads = policy.heads(batch.observations, batch.masks, actions)
    return policy.distribution.imitation_errors(heads, batch.masks, actions)


class DemonstrationSampler:
    """Draws batches from a dataset. For a recurrent policy, several cursors read its episodes in order."""

    def __init__(self) -> None:
        self.rows = np.zeros(0, np.int64)  # [N]: the next row of each cursor
        self.states = np.zeros((0, 0), np.float32)

    def draw(
        self, data: ReplayBuffer, policy: ActorCritic, random: np.random.Generator, size: int
    ) -> "Batch | _Sequences":
        if not policy.state_size:
            return _observed(data, data.sampler.draw(data, random, size)[0])
        if not len(self.rows):
            drawn = random.integers(len(data), size=-(-size // SEQUENCE))
            self.rows = drawn - data.column("age", drawn)
            self.states = np.zeros((len(drawn), policy.state_size), np.float32)
        rows = (self.rows + np.arange(SEQUENCE + 1)[:, None]) % len(data)
        cleared = data.column("age", rows[1:]) == 0
        sequences = _Sequences(data, rows[:-1], cleared, self.states, policy.action_centre.device)
        self.rows, self.states = rows[-1], sequences.last_states(policy)
        return sequences


@dataclass(frozen=True)
class _Sequences:
    data: ReplayBuffer
    rows: Array  # [T, N]
    cleared: Array  # [T, N]
    states: Array  # [N, size]
    device: torch.device

    def slices(self, count: int) -> list[Batch]:
        slices = []
        for cursors in np.array_split(np.arange(len(self.states)), min(count, len(self.states))):
            batch = _observed(self.data, self.rows[:, cursors].ravel())
            past = Past(to_tensor(self.states[cursors], self.device), self.cleared[:, cursors])
            batch.observations = Observed(batch.observations, past)
            slices.append(batch)
        return slices

    @torch.no_grad()
    def last_states(self, policy: ActorCritic) -> Array:
        parts = on_device(_observed(self.data, self.rows.ravel()).observations, self.device)
        by_step = zip(*(part.chunk(len(self.rows)) for part in parts), strict=True)
        state, goes_on = on_device([self.states, ~self.cleared], self.device)
        for step, observations in enumerate(by_step):
            state = policy.look(observations, state)[1] * goes_on[step, :, None]
        last: Array = state.cpu().numpy()
        return last


def _observed(data: ReplayBuffer, rows: Array) -> Batch:
    whole = data.batch(rows, gamma=0.0)
    return Batch(
        observations=whole.observations,
        masks=whole.masks,
        actions=whole.actions,
        rows=rows,
        infos=whole.infos,
        extras=whole.extras,
    )
