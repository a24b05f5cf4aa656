"""The running statistics that normalise observations."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np
from torch import nn

from rollcast_config.algorithms import is_off_policy
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_policy.networks.normaliser import Moments, Normaliser, RobustMoments
from rollcast_policy.policy import Policy
from rollcast_proto.config import Config
from rollcast_proto.spaces import Array, EnvSpec

IMAGES_COUNTED = 256
"""About how many images of a horizon update the statistics. More would add little, and cost CPU time."""
_ROWS_AT_ONCE = 4096
"""More rows would not fit in the CPU's cache as doubles."""
_MAX_DATA_ROWS = 100_000
MIN_INHERITED_STEPS = 1_000_000
"""Inherited statistics count as at least this many steps, since changing them disturbs a good policy."""


class ObservationStatistics:
    """The running moments behind a policy's normalisers. They change only between updates."""

    def __init__(self, config: Config, spec: EnvSpec, policy: Policy) -> None:
        self._config = config
        self._off_policy = is_off_policy(config.algo)  # every step then has the same weight
        self._ages = np.zeros(1, np.int64)  # [N], from the first horizon on
        self._frames = frames = config.env.frame_stack
        floats = config.policy.convolve_floats
        self._is_image = [part.kind == "image" or (floats and part.image_shape) for part in spec.observation]
        # Hindsight turns achieved goals into desired ones, so the two share their statistics.
        self._goals = (config.policy.robust_scaling and spec.goal_parts) or ()
        self._parts: dict[int, tuple[Normaliser, Moments]] = {}
        modules: Iterable[nn.Module] = policy.inputs.parts
        for part, module in enumerate(modules):
            if isinstance(module, Normaliser):
                self._parts[part] = module, module.new_moments(frames)

    def add(self, horizon: Horizon) -> None:
        def frames_of(part: int, rows: Array) -> Array:
            return horizon.frames[part].take(rows, 0)

        ages = horizon.ends
        if self._config.policy.robust_scaling:
            ages = horizon.ages(self._ages)
            ages, self._ages = ages[:-1], ages[-1]
        # New statistics shift the policy, which a decaying learning rate can correct less and less.
        weight = 1.0 if self._off_policy else self._config.remaining_share(horizon.number) ** 2
        for part in self._parts:
            stride = max(1, horizon.ends.size // IMAGES_COUNTED) if self._is_image[part] else 1
            active = horizon.active[::stride]
            index = horizon.seen[::stride, :, -1][active]
            self._count(part, frames_of, index, ages[::stride][active], weight)

    def add_data(self, data: ReplayBuffer) -> None:
        for part in self._parts:
            most = IMAGES_COUNTED if self._is_image[part] else _MAX_DATA_ROWS
            rows = np.arange(0, len(data), len(data) // most | 1)
            self._count(part, partial(data.frames_of, "seen"), rows, data.column("age", rows), 1.0)

    def _count(
        self, part: int, frames_of: Callable[[int, Array], Array], index: Array, ages: Array, weight: float
    ) -> None:
        normaliser, moments = self._parts[part]
        for first in range(0, len(index), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            for source in self._goals if part in self._goals else [part]:
                batch, own_ages = normaliser.counted(frames_of(source, index[rows]), ages[rows])
                if isinstance(moments, RobustMoments):
                    moments.add(batch, weight, own_ages)
                else:
                    moments.add(batch)
        if len(index):
            normaliser.refresh(moments, self._frames)

    def adopt(self, steps: int) -> None:
        """Continue from the statistics in the policy, as if they came from `steps` observations.

        An imported policy may scale each frame of a stack differently. One frame's moments cannot represent
        that, so such a normaliser is frozen.
        """
        for part, (normaliser, moments) in list(self._parts.items()):
            scales = normaliser.mean, normaliser.deviation
            mean, deviation = (t.cpu().double().numpy().reshape(-1, *moments.mean.shape) for t in scales)
            if (mean == mean[0]).all() and (deviation == deviation[0]).all():
                moments.adopt(mean[0], deviation[0], steps and max(steps, MIN_INHERITED_STEPS))
            else:
                del self._parts[part]

    def state(self) -> dict[str, Array]:
        arrays = {
            f"{part}/{name}": value
            for part, (_, moments) in self._parts.items()
            for name, value in moments.state().items()
        }
        return arrays | {"ages": self._ages} if self._config.policy.robust_scaling else arrays

    def restore(self, state: Mapping[str, Array]) -> None:
        self._ages = state.get("ages", self._ages)
        running = {name.partition("/")[0] for name in state}  # `adopt` has frozen the others
        self._parts = {part: own for part, own in self._parts.items() if str(part) in running}
        for part, (_, moments) in self._parts.items():
            moments.restore({name: state[f"{part}/{name}"] for name in moments.state()})
