"""The launch options of `train`, and the assignment of GPUs to learners and replicas.

Only the options `change` and `callbacks` can affect the weights, and their effects are logged.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

from rollcast.flags import (
    Changes,
    Device,
    EnvServers,
    Flag,
    MaxTime,
    parse_changes,
    parse_device,
    parse_duration,
)
from rollcast_proto.errors import UsageError
from rollcast_runtime.address import Address
from rollcast_runtime.service import ServiceOptions

_LEARNERS_SHARE = 0.6
"""A learner's share of a GPU. It is over half so that no GPU gets two learners, which NCCL refuses."""


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    """The options of `train` and `fork` that are not settings of the run."""

    max_time: MaxTime = None
    change: Changes = None
    debug: Annotated[bool, Flag("Run everything in this process, so that breakpoint() works.")] = False
    env_servers: EnvServers = None
    inference_servers: Annotated[
        int | None, Flag("Replicas to start. Unset, env servers on a CPU host their own.", "N", min=0)
    ] = None
    learners: Annotated[
        int, Flag("Learners that share the gradient steps. N must divide learner.shards.", "N", min=1)
    ] = 1
    device: Device = "auto"


@dataclass(frozen=True, kw_only=True)
class TrainOptions(LaunchOptions):
    service: ServiceOptions = field(default_factory=ServiceOptions)
    bind: Address | None = None
    ray: str | None = None
    progress: bool = True
    callbacks: Sequence[Callable[[Any], object]] = ()  # they run in this process

    def __post_init__(self) -> None:
        """Refuse bad options before anything is started."""
        parse_device(self.device)
        parse_changes(self.change)
        deadline_after(self.max_time)
        least = 0 if self.bind else 1
        counts = [count for count in (self.env_servers, self.inference_servers) if count is not None]
        if min(counts, default=least) < least or self.learners < 1:
            raise UsageError(
                "a run needs an env server, a replica and a learner. "
                "Start at least one of each, or let workers join with --bind."
            )
        if self.debug and (self.bind or self.ray):
            raise UsageError("--debug runs everything in one process, so leave out --bind and --ray.")
        if self.bind and not self.ray:
            self.service.security.require(self.bind)


def quietened(service: ServiceOptions) -> ServiceOptions:
    """The options for a worker, which logs only warnings unless the level is `debug`."""
    return service if service.log_level == "debug" else replace(service, log_level="warning")


def deadline_after(max_time: MaxTime) -> float:
    return time.monotonic() + (math.inf if max_time is None else parse_duration(str(max_time)))


def local_devices(device: str, gpus: int, learners: int, replicas: int) -> tuple[list[str], list[str]]:
    """The devices of the learners and of the replicas. Replicas first take the GPUs with no learner."""
    if gpus:
        _require_gpus(learners, gpus)
    elif device.startswith("cuda:"):
        _require_gpus(learners, 1)
    names = [f"cuda:{number % gpus}" if gpus else device for number in range(learners + replicas)]
    return names[:learners], names[learners:]


class Shares(NamedTuple):
    """The fraction of a GPU that Ray reserves for each learner and each replica."""

    learner: float
    replica: float


def ray_shares(gpus: int, learners: int, replicas: int) -> Shares:
    """Reserve whole GPUs if there are enough, or else fractions. `learners` counts those that use a GPU."""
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
