"""Running statistics, kept by the learner, and the frozen scaling that travels with the weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_proto.spaces import Array

CLIP = 10.0
EPSILON = 1e-8
KNEE = 2.0
"""Within so many deviations `compress` changes nothing."""

EARLY_STEPS = 16
EARLY_DEVIATIONS = 3.0
RUNAWAY_RATIOS = 1.45, 1.8
"""Of the root mean square to the mean distance. A ramp has 1.15, a normal distribution 1.25, and a number
that grows a hundredfold by a steady factor has 1.5, or more if it does so only in some episodes."""
LOST = 3.4
"""A number that runs away counts as lost past this compressed size, which is five deviations."""
MOST_REPEATS = 0.25
"""A number that equals its neighbour in a batch more often, as a contact force does at 0, only has spikes."""
_RESOLUTIONS = {False: 1e-7, True: 1e-14}  # of float32, and of a mean of doubles


def compress(x: Tensor) -> Tensor:
    """x up to the knee, and logarithmic beyond it, so that no two values become the same."""
    inner = x.clamp(-KNEE, KNEE)
    return inner + inner * (1 / KNEE) * ((x - inner).abs() + 1).log()


class RunningMoments:
    """A mean and a variance, merged batch by batch in float64 (Chan et al. 1979)."""

    def __init__(self, shape: tuple[int, ...] = (), prior: float = 1e-4) -> None:
        """It starts as if it had seen `prior` standard normal rows."""
        self.mean = np.zeros(shape)
        self.variance = np.full(shape, float(prior > 0))
        self.count = np.array(prior)

    def add(self, batch: Array, weight: float = 1.0) -> None:
        """`batch` is [B, *shape]."""
        if not (rows := len(batch) * weight):
            return
        total = self.count + rows
        shift = batch.mean(0, dtype=np.float64) - self.mean
        spread = self.variance * self.count + batch.var(0, dtype=np.float64) * rows
        self.variance = (spread + shift**2 * self.count * rows / total) / total
        self.mean = self.mean + shift * rows / total
        self.count = total

    @property
    def deviation(self) -> Array:
        deviation: Array = np.sqrt(self.variance + EPSILON)
        return deviation

    def adopt(self, mean: Array, deviation: Array, rows: int) -> None:
        """Go on as if so many rows had given these."""
        self.mean, self.variance, self.count = mean, deviation**2, self.count + rows

    def state(self) -> dict[str, Array]:
        return {name: np.array(value) for name, value in vars(self).items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        vars(self).update({name: state[name] for name in vars(self)})


class RobustMoments:
    """Moments that follow any change of units, and that a number which runs away cannot spoil.

    Such a number's deviation is that of its wildest values, which would leave all that the policy can
    still do something about at 0. So it gets the scale that it has in the first steps of episodes.
    """

    def __init__(self, shape: tuple[int, ...], wide: bool = False) -> None:
        self._resolution = _RESOLUTIONS[wide]
        self._all = RunningMoments(shape, prior=0)
        self._early = RunningMoments(shape, prior=0)
        self._distances = RunningMoments(shape, prior=0)  # from the early mean
        self._repeats = RunningMoments(shape, prior=0)

    def add(self, batch: Array, weight: float = 1.0, ages: Array | None = None) -> None:
        """`ages` [B] are the rows' steps within their episodes."""
        self._all.add(batch, weight)
        self._early.add(batch if ages is None else batch[ages < EARLY_STEPS], weight)
        self._distances.add(np.abs(batch - self._early.mean), weight)
        self._repeats.add(batch[1:] == batch[:-1], weight)

    @property
    def mean(self) -> Array:
        mean: Array = self._early.mean + self._shrinkage() ** 2 * (self._all.mean - self._early.mean)
        return mean

    @property
    def deviation(self) -> Array:
        """That of a number which has never changed is its size, so that its first change is not huge."""
        deviation = self._true_deviation(self._all) * self._shrinkage()
        return np.select(
            [deviation > 0, np.abs(self._all.mean) > 1e-30], [deviation, np.abs(self._all.mean)], 1.0
        )

    @property
    def runs_away(self) -> Array:
        return (self._shrinkage() < 0.5) & (self._repeats.mean < MOST_REPEATS)

    def adopt(self, mean: Array, deviation: Array, rows: int) -> None:
        self._all.adopt(mean, deviation, rows)
        self._early.adopt(mean, deviation, rows // 10)
        self._distances.adopt(0.8 * deviation, 0.6 * deviation, rows)  # as in a normal distribution

    def state(self) -> dict[str, Array]:
        return {
            f"{part}/{name}": value
            for part, own in self._parts().items()
            for name, value in own.state().items()
        }

    def restore(self, state: Mapping[str, Array]) -> None:
        for part, own in self._parts().items():
            own.restore({name: state[f"{part}/{name}"] for name in vars(own)})

    def _parts(self) -> dict[str, RunningMoments]:
        return {
            "all": self._all,
            "early": self._early,
            "distances": self._distances,
            "repeats": self._repeats,
        }

    def _shrinkage(self) -> Array:
        """What the deviation is multiplied by: 1, or less for a number that runs away."""
        whole, early = self._true_deviation(self._all), EARLY_DEVIATIONS * self._true_deviation(self._early)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.sqrt(1 + self._distances.variance / self._distances.mean**2)
            runaway = np.interp(ratio, RUNAWAY_RATIOS, (0, 1))
            return np.where((early > 0) & (early < whole), (early / whole) ** runaway, 1.0)

    def _true_deviation(self, moments: RunningMoments) -> Array:
        """0 where it is only rounding."""
        deviation = np.sqrt(moments.variance)
        return np.where(
            deviation > np.maximum(self._resolution * np.abs(moments.mean), 1e-30), deviation, 0.0
        )


Moments = RunningMoments | RobustMoments


class Normaliser(nn.Module):
    mean: Tensor
    deviation: Tensor
    runs_away: Tensor | None  # 1 or 0 for each element

    def __init__(
        self, shape: tuple[int, ...], robust: bool = False, clip: float = CLIP, wide: bool = False
    ) -> None:
        """A `robust` one compresses where the other clips. A `wide` one centres its input in float64."""
        super().__init__()
        self._robust = robust
        self._clip = clip
        self._wide = wide
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64 if wide else torch.float32))
        self.register_buffer("deviation", torch.ones(shape))
        self.register_buffer("runs_away", torch.zeros(shape) if robust else None)

    def forward(self, x: Tensor) -> Tensor:
        standard = (x - self.mean).float().div_(self.deviation)
        return (
            compress(standard.clamp_(-1e30, 1e30))
            if self._robust
            else standard.clamp_(-self._clip, self._clip)
        )

    def counted(self, frames: Array, ages: Array | None) -> tuple[Array, Array | None]:
        """The rows that these frames [B, ...] add to its statistics, and the ages of those rows."""
        return frames, ages

    def new_moments(self, frames: int) -> Moments:
        """For one of the `frames` in a stack."""
        first, *rest = self.mean.shape
        shape = first // frames, *rest
        if self._robust:
            return RobustMoments(shape, self._wide)
        # A prior at 0 would give a number that lies far from there a huge standard deviation.
        return RunningMoments(shape, prior=0) if self._wide else RunningMoments(shape)

    def refresh(self, moments: Moments, frames: int) -> None:
        """Take one frame's statistics for each of the `frames` in a stack."""
        self.mean.copy_(torch.from_numpy(np.concatenate([moments.mean] * frames)))
        self.deviation.copy_(torch.from_numpy(np.concatenate([moments.deviation] * frames)))
        if self.runs_away is not None and isinstance(moments, RobustMoments):
            self.runs_away.copy_(torch.from_numpy(np.concatenate([moments.runs_away] * frames)))
