"""The validation split of a dataset, and a sketch that identifies the episodes a policy was trained on."""

import numpy as np

from rollcast_learner.datasets.steps import Steps
from rollcast_proto.spaces import Array, EnvSpec

LEAST_EPISODES = 10
"""With fewer episodes, the last rows are held out instead of whole episodes."""
LEAST_ROWS = 100
MOST_SKETCHED = 1 << 14


def split(steps: Steps, spec: EnvSpec, share: float) -> tuple[Array, Array]:
    """A mask [N] of the held-out rows, and a sketch of the training episodes.

    The split depends on each episode's hash, so it stays much the same as the dataset grows.
    """
    hashes, count = steps.segment_hashes(spec.observation), len(steps.ends)
    held = np.zeros(len(hashes), bool)
    if share and count >= LEAST_ROWS and len(hashes) >= LEAST_EPISODES:
        held = hashes <= np.sort(hashes)[round(share * (len(hashes) - 1))]
    rows = np.repeat(held, steps.lengths())
    if share and count >= LEAST_ROWS and not 0 < rows.mean() <= min(3 * share, 0.6):
        held[:], rows = False, np.arange(count) >= (1 - share) * count
    return rows, np.unique(_marks(hashes[~held]))[:MOST_SKETCHED]


def share_trained_on(steps: Steps, spec: EnvSpec, sketch: Array) -> float:
    """The share of these episodes that a policy with this `sketch` was trained on."""
    marks = _marks(steps.segment_hashes(spec.observation))
    if len(sketch) == MOST_SKETCHED:  # a full sketch holds only the smallest marks
        marks = marks[marks <= sketch[-1]]
    return float(np.isin(marks, sketch).mean()) if len(marks) else 0.0


def _marks(hashes: Array) -> Array:
    """A 32-bit rehash, whose order is independent of the order that `split` sorts by."""
    return ((hashes * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)).astype(np.uint32)
