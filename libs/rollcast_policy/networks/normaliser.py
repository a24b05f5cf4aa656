"""Observation normalisation: the learner's running statistics, and the scaling published with the weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_proto.spaces import Array

CLIP = 10.0
EPSILON = 1e-8
KNEE = 2.0
"""The number of standard deviations within which `compress` is the identity."""

EARLY_STEPS = 16
EARLY_DEVIATIONS = 3.0
DIVERGENCE_RATIOS = 1.45, 1.8
"""The range of (root mean square / mean distance) in which a value starts to count as diverging. A ramp has
1.15, a Gaussian 1.25, and hundredfold exponential growth 1.5, or more if only some episodes diverge."""
UNRECOVERABLE = 3.4
"""The compressed size (five standard deviations) beyond which a diverging value is unrecoverable."""
MAX_REPEAT_SHARE = 0.25
"""A value that repeats more often, as a contact force does at 0, has spikes and is not diverging."""
_RESOLUTIONS = {False: 1e-7, True: 1e-14}  # of float32, and of a mean of doubles


def compress(x: Tensor) -> Tensor:
    """The identity up to `KNEE`, and logarithmic beyond it. Unlike clipping, it keeps values distinct."""
    inner = x.clamp(-KNEE, KNEE)
    return inner + inner * (1 / KNEE) * ((x - inner).abs() + 1).log()


class RunningMoments:
    """A running mean and variance, updated batch by batch in float64 (Chan et al. 1979).

    Use it to normalise a quantity of your own, such as an intrinsic reward. If an algorithm keeps one on
    `self`, it is checkpointed.
    """

    def __init__(self, shape: tuple[int, ...] = (), prior: float = 1e-4) -> None:
        """`shape` is that of one sample. The statistics start as if from `prior` standard normal samples."""
        self.mean = np.zeros(shape)
        """The mean of the samples so far."""
        self.variance = np.full(shape, float(prior > 0))
        """The variance of the samples so far."""
        self.count = np.array(prior)
        """The total weight of the samples so far, including the prior."""

    def add(self, batch: Array, weight: float = 1.0) -> None:
        """Add a batch of samples [B, *shape], each of which counts as `weight` samples."""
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
        """The standard deviation. A small ε is added to the variance, so it is safe to divide by."""
        deviation: Array = np.sqrt(self.variance + EPSILON)
        return deviation

    def adopt(self, mean: Array, deviation: Array, rows: int) -> None:
        """Replace the mean and the standard deviation, and count them as `rows` more samples."""
        self.mean, self.variance, self.count = mean, deviation**2, self.count + rows

    def state(self) -> dict[str, Array]:
        """Return copies of the statistics, as `restore` takes them."""
        return {name: np.array(value) for name, value in vars(self).items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        """Load the statistics that `state` has returned."""
        vars(self).update({name: state[name] for name in vars(self)})


class RobustMoments:
    """Running statistics that work in any units, and that tolerate values which diverge.

    A diverging value's standard deviation reflects its extremes, which would scale all recoverable states to
    about 0. Such a value is therefore scaled by its spread in the first steps of episodes.
    """

    def __init__(self, shape: tuple[int, ...], wide: bool = False) -> None:
        self._resolution = _RESOLUTIONS[wide]
        self._all = RunningMoments(shape, prior=0)
        self._early = RunningMoments(shape, prior=0)
        self._distances = RunningMoments(shape, prior=0)  # from the early mean
        self._repeats = RunningMoments(shape, prior=0)

    def add(self, batch: Array, weight: float = 1.0, ages: Array | None = None) -> None:
        """`ages` [B] is each row's step number within its episode."""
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
        """The standard deviation. A constant's is its magnitude, so that its first change is not huge."""
        deviation = self._true_deviation(self._all) * self._shrinkage()
        return np.select(
            [deviation > 0, np.abs(self._all.mean) > 1e-30], [deviation, np.abs(self._all.mean)], 1.0
        )

    @property
    def runs_away(self) -> Array:
        return (self._shrinkage() < 0.5) & (self._repeats.mean < MAX_REPEAT_SHARE)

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
        """The factor on the standard deviation: 1, or less for a value that diverges."""
        whole, early = self._true_deviation(self._all), EARLY_DEVIATIONS * self._true_deviation(self._early)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.sqrt(1 + self._distances.variance / self._distances.mean**2)
            runaway = np.interp(ratio, DIVERGENCE_RATIOS, (0, 1))
            return np.where((early > 0) & (early < whole), (early / whole) ** runaway, 1.0)

    def _true_deviation(self, moments: RunningMoments) -> Array:
        """The standard deviation, or 0 where it is only rounding error."""
        deviation = np.sqrt(moments.variance)
        rounding = np.maximum(self._resolution * np.abs(moments.mean), 1e-30)
        return np.where(deviation > rounding, deviation, 0.0)


Moments = RunningMoments | RobustMoments


class Normaliser(nn.Module):
    mean: Tensor
    deviation: Tensor
    runs_away: Tensor | None  # 1 for each element that diverges, and otherwise 0

    def __init__(
        self, shape: tuple[int, ...], robust: bool = False, clip: float = CLIP, wide: bool = False
    ) -> None:
        """With `robust`, outliers are compressed and not clipped. With `wide`, the mean is float64."""
        super().__init__()
        self._robust = robust
        self._clip = clip
        self._wide = wide
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64 if wide else torch.float32))
        self.register_buffer("deviation", torch.ones(shape))
        self.register_buffer("runs_away", torch.zeros(shape) if robust else None)

    def forward(self, x: Tensor) -> Tensor:
        standard = (x - self.mean).float().div_(self.deviation)
        if self._robust:
            return compress(standard.clamp_(-1e30, 1e30))
        return standard.clamp_(-self._clip, self._clip)

    def counted(self, frames: Array, ages: Array | None) -> tuple[Array, Array | None]:
        """The samples that `frames` [B, ...] add to the statistics, and their steps within episodes."""
        return frames, ages

    def new_moments(self, frames: int) -> Moments:
        """Create empty statistics for one frame of a stack of `frames`."""
        first, *rest = self.mean.shape
        shape = first // frames, *rest
        if self._robust:
            return RobustMoments(shape, self._wide)
        # A prior at 0 would give a value with a large offset a huge standard deviation.
        return RunningMoments(shape, prior=0) if self._wide else RunningMoments(shape)

    def refresh(self, moments: Moments, frames: int) -> None:
        """Copy one frame's statistics into the buffers, repeated for a stack of `frames`."""
        self.mean.copy_(torch.from_numpy(np.concatenate([moments.mean] * frames)))
        self.deviation.copy_(torch.from_numpy(np.concatenate([moments.deviation] * frames)))
        if self.runs_away is not None and isinstance(moments, RobustMoments):
            self.runs_away.copy_(torch.from_numpy(np.concatenate([moments.runs_away] * frames)))
