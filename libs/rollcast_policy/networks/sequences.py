"""What came before a batch of observations, and how a recurrent core is run through that."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_policy.cuda import on_device, to_tensor
from rollcast_policy.networks.cores import RecurrentCore
from rollcast_proto.spaces import Array


@dataclass(frozen=True)
class Pieces:
    """Sequences cut at episode ends and padded, so that a core can unroll them with no resets."""

    rows: list[Tensor]  # per bundle [L, P]: the row of the flat input at each place
    envs: list[Tensor]  # per bundle [P]: whose first state a piece starts from, or N for zeros
    places: Tensor  # where each wanted output is among the bundles' flat outputs


def cut_sequences(cleared: Array, device: torch.device) -> Pieces:
    """For rows that are flat [T × N]. `cleared` [T, N] is true where the state is zero after that step."""
    steps, count = cleared.shape
    starts = np.ones((count, steps), bool)
    starts[:, 1:] = cleared[:-1].T
    env, first = np.nonzero(starts)
    lengths = np.diff(env * steps + first, append=count * steps)
    # Padding a crowd of short pieces to one long piece's length would be quadratic, so those part ways.
    wasteful = len(lengths) * lengths.max() > 3 * cleared.size
    classes = np.ceil(np.log2(lengths) / 2) if wasteful else np.zeros(len(lengths))
    rows, envs, places, offset = [], [], np.empty(cleared.size, np.int64), 0
    for chosen in (classes == value for value in np.unique(classes)):
        along = np.arange(lengths[chosen].max())[:, None]
        real = along < lengths[chosen]
        bundle = np.where(real, (first[chosen] + along) * count + env[chosen], 0)
        places[bundle[real]] = offset + np.flatnonzero(real)
        offset += bundle.size
        rows.append(to_tensor(bundle, device))
        envs.append(to_tensor(np.where(first[chosen] == 0, env[chosen], count), device))
    return Pieces(rows, envs, to_tensor(places, device))


@dataclass
class Past:
    """The policy's state before one step of each row, or before the sequences that the rows lie in."""

    state: Tensor | None  # [rows or sequences, the policy's state size]. None is zeros
    pieces: Pieces | None = None  # None for one step
    inputs: list[Tensor] | None = None  # those of the sequences, if they are more than the rows themselves
    trained: Tensor | None = None  # the rows that a loss takes, if it leaves some out
    _steps: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by offset: output and state

    def recall(
        self, core: RecurrentCore, offset: int, encode: Callable[[Any], Tensor], inputs: Any
    ) -> Tensor:
        """A core's output for each row. `offset` is where its state lies within the policy's."""
        if offset in self._steps:
            return self._steps[offset][0]
        x = encode(inputs if self.inputs is None else self.inputs)
        if self.state is None:
            count = len(x) if self.pieces is None else len(self.pieces.envs[0])
            state = x.new_zeros(count, core.state_size, dtype=torch.float32)
        else:
            state = self.state[:, offset : offset + core.state_size]
        if self.pieces is None:
            self._steps[offset] = core(x, state)
            return self._steps[offset][0]
        with torch.autocast(x.device.type, enabled=False):  # rounding would add up along a sequence
            x, states, outputs = x.float(), torch.cat([state, torch.zeros_like(state[:1])]), []
            for rows, envs in zip(self.pieces.rows, self.pieces.envs, strict=True):
                bundle = x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
                outputs.append(core.unroll(bundle, states[envs]).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.pieces.places)

    def next_state(self) -> Tensor:
        """Once every core has been recalled for one step."""
        return torch.cat([self._steps[offset][1] for offset in sorted(self._steps)], 1)


@dataclass(frozen=True)
class History:
    """The `Past` of B replayed observations, in a form that can be cut by rows as they are."""

    parts: list[Any]  # [S, W, ...]: sequences of observations
    states: Array | None  # [S, the policy's state size], before each
    sequences: Array  # [B], ascending: the one that each row lies in
    steps: Array  # [B]: and where

    ndim = 1

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: slice) -> "History":
        sequences = self.sequences[rows]
        kept = slice(sequences[0], sequences[-1] + 1)
        states = None if self.states is None else self.states[kept]
        return History(
            [part[kept] for part in self.parts], states, sequences - sequences[0], self.steps[rows]
        )

    def as_past(self, convert: Callable[[list[Tensor]], list[Tensor]], device: torch.device) -> Past:
        count, length = self.parts[0].shape[:2]
        grid, places = np.arange(count * length).reshape(count, length).T, self.steps * count + self.sequences
        state, rows, envs, wanted, *parts = on_device(
            [self.states, grid, np.arange(count), places, *self.parts], device
        )
        return Past(state, Pieces([rows], [envs], wanted), convert([part.flatten(0, 1) for part in parts]))


class Observed(list[Any]):
    """The parts of B observations, with the `past` that a recurrent core needs."""

    def __init__(self, parts: Iterable[Any] = (), past: Any = None, raw: Any = None) -> None:
        """`past` is a `Past`, a `History` or None. Once the parts are scaled, `raw` has the env's own."""
        super().__init__(parts)
        self.past = past
        self.raw = raw
