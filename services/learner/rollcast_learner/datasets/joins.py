"""Reconstructing trajectories: which row follows which, found by matching observations."""

import math
from collections.abc import Sequence

import numpy as np

from rollcast_proto.spaces import Array

_BLOCK_BYTES = 1 << 20
_MOST_GAPS = 1 / 3
"""A file is in order if it has at most this share of the gaps that its rows would have in a random order."""


def fingerprints(parts: Sequence[Array]) -> Array:
    """A 64-bit hash [N] of each row of these arrays [N, ...]."""
    random, hashes = np.random.default_rng(0), np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        word = np.dtype(f"u{math.gcd(part[0].nbytes, 4)}")
        factors = random.integers(2**64, size=part[0].nbytes // word.itemsize, dtype=np.uint64)
        for first in range(0, len(part), rows := max(1, _BLOCK_BYTES // part[0].nbytes)):
            block = part[first : first + rows] + part.dtype.type(0)  # which turns -0.0 into 0.0
            hashes[first : first + rows] += block.reshape(len(block), -1).view(word) @ factors
    return hashes


def successors(seen: Array, reached: Array, ends: Array) -> tuple[Array, Array]:
    """For each row, the row of the next step, and any row that starts from its next observation; -1 for none.

    `seen` and `reached` are the fingerprints of the observations and the next observations. In a shuffled
    file two rows may match by chance, so there only an observation that occurs once joins them.
    """
    count, goes_on = len(seen), ~ends
    following = np.where(goes_on & np.append(reached[:-1] == seen[1:], False), np.arange(1, count + 1), -1)
    breaks = goes_on[:-1] & (following[:-1] < 0)
    gaps = np.count_nonzero(breaks)
    if not gaps and np.count_nonzero(seen == reached[-1]) != 1:
        return following, following
    values, first, starts = np.unique(seen, return_index=True, return_counts=True)
    places = values.searchsorted(reached).clip(max=len(values) - 1)
    found = goes_on & (values[places] == reached)
    alike = np.where(found, first[places], -1)
    arrivals = np.bincount(places[found], minlength=len(values))
    certain = np.where((starts[places] == 1) & (arrivals[places] == 1), alike, -1)
    in_order = not gaps or gaps <= _MOST_GAPS * (goes_on.sum() - starts[places[found]].sum() / count)
    # If interleaved envs share a slowly changing observation, the rows on both sides of a gap are equal.
    in_order &= 2 * np.count_nonzero(breaks & (seen[:-1] == seen[1:])) <= gaps
    return np.where(in_order & (following >= 0), following, certain), alike


def episode_order(following: Array) -> Array:
    """The rows in an order that puts each before its successor, found by pointer doubling."""
    rows = np.arange(len(following))
    first = rows.copy()
    first[following[following >= 0]] = rows[following >= 0]
    ages = (first != rows).astype(np.int64)
    for _ in range(len(rows).bit_length()):
        ages, first = ages + ages[first], first[first]
    return np.lexsort((ages, first))


def segment_starts(ends: Array) -> Array:
    """The first row of each segment, given a mask [N] of their last rows."""
    return np.flatnonzero(np.append(True, ends[:-1]))


def gaps_in(following: Array, order: Array) -> Array:
    """A mask [N] of the places in `order` where the next row is not the next step."""
    gaps: Array = following[order] != np.append(order[1:], len(order))
    return gaps
