"""Which episodes of a data set are held out of training, and how a policy knows the others again."""

import numpy as np

from rollcast_learner.datasets.steps import Steps
from rollcast_proto.spaces import Array, EnvSpec

LEAST_EPISODES = 10
"""With fewer, the last rows are held out in place of whole episodes."""
LEAST_ROWS = 100
MOST_SKETCHED = 1 << 14


def split(steps: Steps, spec: EnvSpec, share: float) -> tuple[Array, Array]:
    """The rows [N] that are held out, and a sketch of the episodes that are trained on.

    The choice follows from each episode's content, so it stays much the same as a history grows.
    """
    hashes, count = steps.stretch_hashes(spec.observation), len(steps.ends)
    lengths, held = np.diff(steps.starts(), append=count), np.zeros(len(hashes), bool)
    if share and count >= LEAST_ROWS and len(hashes) >= LEAST_EPISODES:
        held = hashes <= np.sort(hashes)[round(share * (len(hashes) - 1))]
    rows = np.repeat(held, lengths)
    if share and count >= LEAST_ROWS and not 0 < rows.mean() <= min(3 * share, 0.6):
        held[:], rows = False, np.arange(count) >= (1 - share) * count
    return rows, np.unique(_marks(hashes[~held]))[:MOST_SKETCHED]


def share_trained_on(steps: Steps, spec: EnvSpec, sketch: Array) -> float:
    """Of these episodes, the share that a policy with this `sketch` was trained on."""
    marks = _marks(steps.stretch_hashes(spec.observation))
    if len(sketch) == MOST_SKETCHED:  # it has only the least marks
        marks = marks[marks <= sketch[-1]]
    return float(np.isin(marks, sketch).mean()) if len(marks) else 0.0


def _marks(hashes: Array) -> Array:
    """32 bits that are independent of the hashes' order."""
    return ((hashes * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)).astype(np.uint32)
