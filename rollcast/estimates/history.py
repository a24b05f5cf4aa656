"""Logged episodes as standardised tensors, ready for the dynamics model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast_learner.datasets.arrays import EXTRA, INFO
from rollcast_learner.datasets.steps import MASKS, PROBABILITY, Steps
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec

LEAST_EPISODES = 20
MOST_ROWS = 200_000
"""The models learn from a random sample of the episodes, with about this many steps."""
MOST_FEATURES = 1024
MOST_OVERRUN = 3
"""Where the data shows no time limit, a replay may last this many times its longest episode."""
MOST_LEVELS, LEAST_ROWS_PER_LEVEL = 32, 50
"""A number with at most this many values, such as a flag or the hour, is modelled as categorical."""


class States(NamedTuple):
    """Observations with their action masks, under any leading axes."""

    numbers: Tensor  # standardised
    options: Tensor  # the index of each discrete element, of each number with few values, and of each mask


class Coder:
    """Converts between a policy's observations and `States`."""

    def __init__(self, spec: EnvSpec, table: Array) -> None:
        """`table` is [N, elements]: the observations' parts side by side, and then any masks."""
        self._spec = spec
        sizes = [size for part in spec.observation for size in part.sizes or [0] * part.size]
        self._is_quantity = np.array([not size for size in sizes] + [False] * (table.shape[1] - len(sizes)))
        most = min(MOST_LEVELS, len(table) // LEAST_ROWS_PER_LEVEL)
        levels = [
            np.unique(column) if is_quantity else np.arange([*sizes, 2][min(place, len(sizes))], dtype=float)
            for place, (column, is_quantity) in enumerate(zip(table.T, self._is_quantity, strict=True))
        ]
        self._is_number = self._is_quantity & np.array([len(own) > most for own in levels])
        self._levels = [own for own, is_number in zip(levels, self._is_number, strict=True) if not is_number]
        self.sizes = [len(own) for own in self._levels]
        self._mean, self._std = table.mean(0), np.where(table.std(0) > 0, table.std(0), 1)
        self._features = [  # for each categorical variable, [categories, features]
            _level_features((own - self._mean[place]) / self._std[place])
            if self._is_quantity[place]
            else 2 * torch.eye(len(own))[:, int(len(own) == 2) :]
            for place, own in zip(np.flatnonzero(~self._is_number), self._levels, strict=True)
        ]

    def states(self, table: Array) -> States:
        numbers = ((table - self._mean) / self._std)[:, self._is_number]
        options = np.zeros((len(table), len(self._levels)), np.int64)
        for place, column in enumerate(table.T[~self._is_number]):
            options[:, place] = self._levels[place].searchsorted(column)
        return States(torch.tensor(numbers).float(), torch.from_numpy(options))

    def features(self, states: States) -> Tensor:
        rows = (own[states.options[..., place]] for place, own in enumerate(self._features))
        return torch.cat([states.numbers, *rows], -1)

    def observations(self, states: States) -> tuple[list[Array], Array | None]:
        """The parts [B, ...] in the wire format, and the masks. The leading axes are flattened into B."""
        numbers, options = (own.flatten(0, -2).numpy() for own in states)
        table = np.zeros((len(numbers), len(self._mean)))
        table[:, self._is_number] = numbers * self._std[self._is_number] + self._mean[self._is_number]
        categorical = np.flatnonzero(~self._is_number)
        for column, levels, chosen in zip(categorical, self._levels, options.T, strict=True):
            table[:, column] = levels[chosen]
        parts = self._spec.observation
        *columns, masks = np.split(table, np.cumsum([part.size for part in parts]), 1)
        arrays = [
            own.reshape(-1, *p.wire_shape).astype(p.wire_dtype) for own, p in zip(columns, parts, strict=True)
        ]
        if not masks.size:
            return arrays, None
        by_element = np.split(masks > 0, np.cumsum(self._spec.choices)[:-1], 1)
        return arrays, np.hstack([own | ~own.any(1, keepdims=True) for own in by_element])


def _level_features(levels: Array) -> Tensor:
    """Each level's value, and flags for the two extremes, where dynamics often change (an empty store)."""
    ends = [levels == levels[0], levels == levels[-1]] if len(levels) > 2 else []
    return torch.tensor(np.column_stack([levels, *ends])).float()


class History:
    """N steps in segments, of which E are complete episodes. `outcomes` are the reward and each cost."""

    def __init__(
        self, steps: Steps, spec: EnvSpec, costs: Sequence[str], random: np.random.Generator
    ) -> None:
        width = sum(sum(part.sizes) or part.size for part in spec.observation)
        is_flat = not any(part.padded or part.kind == "image" for part in spec.observation)
        if spec.agents or width > MOST_FEATURES or not is_flat:
            raise UsageError(
                f"an estimate needs one agent whose observation has up to {MOST_FEATURES} features, with no "
                f"images, sets, graphs or text, but this policy has {spec}. Evaluate it in an env."
            )
        starts, lengths = steps.starts(), steps.lengths()
        partial = np.zeros(len(steps.ends), bool) if steps.partial is None else steps.partial
        whole = ~np.logical_or.reduceat(partial, starts)
        if whole.sum() < LEAST_EPISODES:
            raise UsageError(
                f"an estimate needs {LEAST_EPISODES} episodes with no step missing, and the data has "
                f"{whole.sum()}. Give more, or cut a long log into episodes, such as days, with "
                "columns.episode."
            )
        outcomes = np.column_stack([steps.columns["rewards"], *(steps.columns[INFO + key] for key in costs)])
        self.logged = np.add.reduceat(outcomes, starts, dtype=float)[whole]
        """[episodes, outcomes]: the sums of all complete episodes, including those not sampled below."""
        self.partial_segments = int(np.count_nonzero(~whole))

        order = np.lexsort((random.random(len(starts)), ~whole))
        kept = np.zeros(len(starts), bool)
        kept[order[: max(LEAST_EPISODES, lengths[order].cumsum().searchsorted(MOST_ROWS, "right"))]] = True
        rows, lengths, whole = np.flatnonzero(np.repeat(kept, lengths)), lengths[kept], whole[kept]
        lasts, reached = lengths.cumsum() - 1, steps.reached()[rows]
        self.segment = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
        self.age = torch.arange(len(rows)) - torch.from_numpy(lasts + 1 - lengths)[self.segment]
        self.terminated = torch.from_numpy(steps.columns["terminated"][rows])
        self.knows_next = torch.from_numpy(reached != rows) & ~self.terminated
        horizons = _horizons(lengths, whole & ~self.terminated.numpy()[lasts], whole, random)
        self.is_last = self.age + 1 == torch.from_numpy(horizons * whole)[self.segment]
        self.starts, self.lengths, self.horizons = (
            torch.from_numpy(own[whole]) for own in (lasts + 1 - lengths, lengths, horizons)
        )
        self.longest = int(self.lengths.max())
        self.usable = self.knows_next | self.terminated | self.is_last
        """The rows to fit on. A row before a gap is left out, since the episode may have ended there."""

        arrays = [*steps.frames, *([steps.observed[MASKS]] if MASKS in steps.observed else [])]
        table = np.hstack(
            [own[np.append(rows, reached)].reshape(2 * len(rows), -1) for own in arrays], dtype=float
        )
        self.coder = Coder(spec, table)
        self.seen, self.reached = map(self.coder.states, np.split(table, 2))
        self.actions = torch.from_numpy(steps.columns["actions"][rows])
        self.outcomes = torch.from_numpy(outcomes[rows]).double()
        self.probabilities = None
        if (probabilities := steps.columns.get(EXTRA + PROBABILITY)) is not None:  # an extra has any dtype
            self.probabilities = torch.from_numpy(probabilities[rows]).float().squeeze(-1)

    def sums(self, values: Tensor) -> Tensor:
        """The sums [E, ...] of `values` [N, ...] over each complete episode."""
        running = torch.cat([torch.zeros_like(values[:1]), values.cumsum(0)])
        return running[self.starts + self.lengths] - running[self.starts]


def _horizons(lengths: Array, timed_out: Array, whole: Array, random: np.random.Generator) -> Array:
    """Each episode's time limit. A terminated one draws it from the truncated ones at least as long."""
    limits = np.sort(lengths[timed_out])
    if not len(limits) or limits[-1] < lengths[whole].max():
        limits = np.append(limits, MOST_OVERRUN * lengths[whole].max())
    drawn = random.integers(limits.searchsorted(lengths).clip(max=len(limits) - 1), len(limits))
    return np.where(timed_out, lengths, limits[drawn])
