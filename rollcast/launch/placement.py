"""Which GPU each learner and replica gets."""

import math
from typing import NamedTuple

from rollcast_proto.errors import UsageError

_LEARNERS_SHARE = 0.6
"""More than half, so that no GPU gets two learners, which NCCL refuses."""


def local_devices(device: str, gpus: int, learners: int, replicas: int) -> tuple[list[str], list[str]]:
    """`--device` for each learner, and for each replica. The replicas take the GPUs that are left first."""
    if gpus:
        _require_gpus(learners, gpus)
    elif device.startswith("cuda:"):
        _require_gpus(learners, 1)
    names = [f"cuda:{number % gpus}" if gpus else device for number in range(learners + replicas)]
    return names[:learners], names[learners:]


class Shares(NamedTuple):
    """How much of a GPU Ray reserves for each."""

    learner: float
    replica: float


def ray_shares(gpus: int, learners: int, replicas: int) -> Shares:
    """Whole GPUs if there are enough. `learners` counts those that use one."""
    if not gpus:
        return Shares(0, 0)
    _require_gpus(learners, gpus)
    if learners + replicas <= gpus:
        return Shares(1, 1)
    left = 1 - _LEARNERS_SHARE if learners else 1
    return Shares(_LEARNERS_SHARE, math.floor(1000 * left / math.ceil(replicas / gpus)) / 1000)


def _require_gpus(learners: int, gpus: int) -> None:
    if learners > gpus:
        raise UsageError(
            f"{learners} learners need a GPU each, but the run has {gpus}. Start fewer, or use --device cpu."
        )
