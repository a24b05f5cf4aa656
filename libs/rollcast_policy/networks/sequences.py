"""The hidden states and earlier steps that come with a batch, and how a recurrent core unrolls them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rollcast_policy.cuda import on_device, to_tensor
from rollcast_policy.networks.cores import RecurrentCore
from rollcast_proto.spaces import Array


def unroll_pieces(core: RecurrentCore, x: Tensor, state: Tensor, cleared: Array) -> Tensor:
    """Cut sequences at episode ends and pad the pieces, so that a core can unroll them with no resets.

    `x` and the outputs have T × N rows. `cleared` [T, N] is true where the state is reset after that step.
    """
    steps, count = cleared.shape
    starts = np.ones((count, steps), bool)
    starts[:, 1:] = cleared[:-1].T
    env, first = np.nonzero(starts)
    lengths = np.diff(env * steps + first, append=count * steps)
    # Padding many short pieces to the length of a long one would be quadratic, so they are bucketed.
    wasteful = len(lengths) * lengths.max() > 3 * cleared.size
    buckets = np.ceil(np.log2(lengths) / 2) if wasteful else np.zeros(len(lengths))
    states = torch.cat([state, torch.zeros_like(state[:1])])
    outputs, places, offset = [], np.empty(cleared.size, np.int64), 0
    for chosen in (buckets == value for value in np.unique(buckets)):
        along = np.arange(lengths[chosen].max())[:, None]
        real = along < lengths[chosen]
        bundle = np.where(real, (first[chosen] + along) * count + env[chosen], 0)  # [L, P] rows of x
        places[bundle[real]] = offset + np.flatnonzero(real)
        offset += bundle.size
        rows, envs = on_device([bundle.ravel(), np.where(first[chosen] == 0, env[chosen], count)], x.device)
        outputs.append(
            core.unroll(x.index_select(0, rows).unflatten(0, bundle.shape), states[envs]).flatten(0, 1)
        )
    return torch.cat(outputs).index_select(0, to_tensor(places, x.device))


@dataclass
class Arrays:
    """A dataclass whose fields are arrays, lists of arrays or None. A compiled loss gets them as tensors."""

    def arrays(self) -> list[Any]:
        values = [getattr(self, own.name) for own in fields(self) if own.init]
        return [array for value in values for array in (value if isinstance(value, list) else [value])]

    def with_arrays(self, arrays: Iterator[Any]) -> Self:
        values = [getattr(self, own.name) for own in fields(self) if own.init]
        return type(self)(
            *([next(arrays) for _ in x] if isinstance(x, list) else next(arrays) for x in values)
        )


@dataclass
class Past(Arrays):
    """The hidden state before each row's single step, or before the sequences that contain the rows."""

    state: Tensor | None  # [rows or sequences, the policy's state size], or None for zeros
    cleared: Array | Tensor | None = None  # [T, sequences]: true where the state is reset after a step
    trained: Tensor | None = None  # the rows that the loss uses, if not all
    inputs: list[Tensor] | None = None  # the sequences' inputs, if they include more than the rows
    places: Tensor | None = None  # the rows' indices in `inputs`
    # A cache of each core's output and next state, by its offset.
    _steps: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def recall(
        self, core: RecurrentCore, offset: int, encode: Callable[[Any], Tensor], inputs: Any
    ) -> Tensor:
        """Return a core's output for each row. `offset` is its first column in the policy's state."""
        if offset in self._steps:
            return self._steps[offset][0]
        x, cleared = encode(inputs if self.inputs is None else self.inputs), self.cleared
        if self.state is None:
            count = len(x) if cleared is None else cleared.shape[1]
            state = x.new_zeros(count, core.state_size, dtype=torch.float32)
        else:
            state = self.state[:, offset : offset + core.state_size]
        if cleared is None:
            self._steps[offset] = core(x, state)
            return self._steps[offset][0]
        with torch.autocast(x.device.type, enabled=False):  # rounding errors would accumulate
            if isinstance(cleared, Tensor) and core._scans:  # its shapes do not depend on episode ends
                keep = (~cleared).float().unsqueeze(2)
                outputs = core._scan(x.reshape(*cleared.shape, -1), state, keep).flatten(0, 1)
            else:
                outputs = unroll_pieces(core, x.float(), state, np.asarray(cleared))
        return outputs if self.places is None else outputs.index_select(0, self.places)

    def next_state(self) -> Tensor:
        """The policy's next hidden state. Call `recall` for every core first."""
        return torch.cat([self._steps[offset][1] for offset in sorted(self._steps)], 1)


@dataclass
class History(Arrays):
    """The sequences around B replayed observations. Unlike a `Past`, it can be sliced by rows."""

    parts: list[Any]  # [S, W, ...]: sequences of observations
    states: Any  # [S, the policy's state size] before each sequence, or None
    sequences: Any  # [B], ascending: each row's sequence
    steps: Any  # [B]: each row's step in its sequence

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
        library: Any = torch if isinstance(self.steps, Tensor) else np
        state, places, *parts = on_device(
            [self.states, self.steps * count + self.sequences, *self.parts], device
        )
        inputs = convert([part.transpose(0, 1).flatten(0, 1) for part in parts])
        return Past(state, library.zeros((length, count), dtype=library.bool), None, inputs, places)


class Observed(list[Any]):
    """The list of the parts of B observations, with the `past` that a recurrent core needs."""

    def __init__(self, parts: Iterable[Any] = (), past: Any = None, raw: Any = None) -> None:
        """`past` is a `Past`, a `History` or None. After preprocessing, `raw` has the original parts."""
        super().__init__(parts)
        self.past = past
        self.raw = raw
