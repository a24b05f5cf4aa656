"""The options of a learner. This module needs no torch, so that a launcher can import it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollcast_proto.config import Settings
from rollcast_runtime.address import Address, Place
from rollcast_runtime.runfolder import RunFolder


@dataclass(frozen=True)
class LearnerOptions:
    settings: Settings
    folder: RunFolder
    bind: Address
    device: str = "auto"
    deadline: float = math.inf  # by `time.monotonic`, at which it saves and stops
    expected: tuple[int, int] = (1, 1)  # env servers and replicas
    linger: float = 0.0  # how long to stay, once the run is over, to tell workers that join late
    changes: Mapping[str, Any] = field(default_factory=dict)  # from `--change`
    place: Place | None = None  # as rank 0 of several learners
