"""When a compiled step is compared with torch, and what counts as a difference.

Everything here follows from the run alone, so every machine, and a run that has resumed, decides alike.
"""

import enum
from collections.abc import Sequence

import numpy as np

from rollcast_config.algorithms import algorithm_class
from rollcast_proto.config import Config
from rollcast_proto.messages import COMPARED_STEPS
from rollcast_proto.spaces import Array

TRIES = COMPARED_STEPS
"""A number that lies on a ReLU's kink, or a tie between two actions, may fall either way by rounding alone.
That is an accident of one batch, so a small difference counts once this many batches in a row show one."""

_TOLERANCE = 2e-3
_FLOOR = 1e-2
"""A tensor whose terms cancel has its larger neighbours' rounding, so it counts as this share of all."""


class Difference(enum.IntEnum):
    """The size of a difference. Sizes add up, and a sum of `TRIES` is a fault."""

    NONE = 0
    SMALL = 1
    CERTAIN = TRIES  # an error, or numbers that are finite on one side only


def squared_errors(compiled: Sequence[Array], plain: Sequence[Array], rows: int) -> Array:
    """[rows, arrays, 2]: the squares of each row's error and of its length.

    The error is infinite where a number is finite on one side only.
    """
    squares = np.zeros((rows, len(plain), 2))
    for place, pair in enumerate(zip(compiled, plain, strict=True)):
        ours, theirs = (array.reshape(rows, -1).astype(np.float64) for array in pair)
        finite = np.isfinite(theirs)
        unlike = (np.isfinite(ours) != finite).any(1)
        ours[~finite] = theirs[~finite] = 0
        squares[:, place, 0] = np.where(unlike, np.inf, np.square(ours - theirs).sum(1))
        squares[:, place, 1] = np.square(theirs).sum(1)
    return squares


def difference_in(squares: Array) -> Difference:
    """Over all rows of `squared_errors`, each array's error is measured against its length."""
    errors, lengths = np.sqrt(squares.sum(0)).T
    if np.isinf(errors).any():
        return Difference.CERTAIN
    allowed = _TOLERANCE * (lengths + _FLOOR * np.linalg.norm(lengths)) + 1e-7
    return Difference.SMALL if (errors > allowed).any() else Difference.NONE


def difference(compiled: Sequence[Array], plain: Sequence[Array]) -> Difference:
    return difference_in(squared_errors(compiled, plain, 1))


def acting_difference(errors: Array | None) -> int:
    """The summed difference in a fragment's `acting_errors`. Each output of a step is judged alone."""
    steps = () if errors is None else errors
    return sum(max(difference_in(step[:, [place]]) for place in range(step.shape[1])) for step in steps)


def first_trained_horizon(config: Config) -> int:
    """The first horizon in which the policy acts, and after which there is a gradient step."""
    return int(algorithm_class(config.algo).warmup_steps(config)) // config.horizon_steps


def is_compared(horizons_trained: int) -> bool:
    """True for the first horizon that is trained on, and for ever fewer of the later ones."""
    return horizons_trained in (2, 16, 64) or (horizons_trained >= 0 and horizons_trained % 256 == 0)
