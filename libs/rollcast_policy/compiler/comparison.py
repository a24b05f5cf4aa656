"""When a compiled step is compared with torch, and what counts as a difference.

Everything here follows from the run alone, so every machine, and a run that has resumed, decides alike.
"""

import enum
from collections.abc import Sequence

import numpy as np

from rollcast_config.algorithms import algorithm_class
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array

TRIES = 3
"""A number that lies on a ReLU's kink, or a tie between two actions, may fall either way by rounding alone.
That is an accident of one batch, so a small difference counts once so many in a row have shown one."""

_TOLERANCE = 2e-3
_FLOOR = 1e-2
"""A tensor whose terms cancel has its larger neighbours' rounding, so it counts as this share of all."""


class Difference(enum.IntEnum):
    """They add up, and `TRIES` is a fault."""

    NONE = 0
    SMALL = 1
    CERTAIN = TRIES  # an error, or numbers that are finite on one side only


def are_finite_alike(compiled: Array, plain: Array) -> bool:
    return np.isfinite(compiled).tobytes() == np.isfinite(plain).tobytes()


def difference(compiled: Sequence[Array], plain: Sequence[Array]) -> Difference:
    """Each array's error is measured against its length."""
    errors, lengths = [], []
    for ours, theirs in zip(compiled, plain, strict=True):
        if not are_finite_alike(ours, theirs):
            return Difference.CERTAIN
        finite = np.isfinite(theirs)
        expected = theirs[finite].astype(np.float64)
        errors.append(np.linalg.norm(ours[finite] - expected))
        lengths.append(np.linalg.norm(expected))
    allowed = _TOLERANCE * (np.array(lengths) + _FLOOR * np.linalg.norm(lengths)) + 1e-7
    return Difference.SMALL if (np.array(errors) > allowed).any() else Difference.NONE


def first_trained_horizon(config: Config) -> int:
    """The first in which the policy acts, and after which there is a gradient step."""
    return int(algorithm_class(config.algo).warmup_steps(config)) // config.horizon_steps


def is_compared(horizons_trained: int) -> bool:
    """The first horizon that is trained on, and ever fewer of the later ones."""
    return horizons_trained in (2, 16, 64) or (horizons_trained >= 0 and horizons_trained % 256 == 0)
