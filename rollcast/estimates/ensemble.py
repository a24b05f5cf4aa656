"""An ensemble of small networks that predict continuous and categorical variables."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

WIDTH, DEPTH, BATCH, LR = 64, 3, 256, 5e-3
CHECKS, CHECKED_ROWS = 12, 4096
_MOST_INPUT = 1e3
_ROWS_AT_ONCE = 4096


class Targets(NamedTuple):
    """The targets for N inputs. An unknown number is NaN, and an unknown category is -1."""

    numbers: Tensor  # [N, D]
    options: Tensor  # [N, C]


class Prediction(NamedTuple):
    """The predictions of K members for B rows."""

    means: Tensor  # [K, B, D]
    stds: Tensor  # [K, B, D]
    log_probabilities: list[Tensor]  # for each categorical variable, [K, B, options]


class Noise(NamedTuple):
    """The noise that explains the targets under a `Prediction`, so that it can be applied to another."""

    residuals: Tensor  # [K, N, D]
    stds: Tensor  # [K, N, D]: the predicted standard deviations of these residuals
    quantiles: Tensor  # [K, N, C]: uniform draws that reproduce the observed categories

    def at(self, rows: Tensor) -> "Noise":
        return Noise(*(own[:, rows] for own in self))


class Ensemble:
    """K members, each a least-squares fit plus an MLP, trained on its own bootstrap sample of episodes."""

    def __init__(
        self,
        inputs: Tensor,
        targets: Targets,
        sizes: Sequence[int],
        counts: Tensor,
        steps: int,
        seed: int,
        seen: int | None = None,
    ) -> None:
        """`counts` [K, N] are the rows' weights. Each member uses its rows of weight 0 for early stopping.

        The MLP sees only the first `seen` inputs, and the least-squares fit sees them all.
        """
        self._seen = seen or inputs.shape[1]
        self._random = torch.Generator().manual_seed(seed)
        self._sizes, self._numbers = list(sizes), targets.numbers.shape[1]
        self._linear, self._scale = _least_squares(inputs, targets.numbers, counts)
        widths = [self._seen, *[WIDTH] * DEPTH, 2 * self._numbers + sum(sizes)]
        self._layers = [
            tensor.requires_grad_()
            for a, b in itertools.pairwise(widths)
            for tensor in (
                torch.randn(len(counts), a, b, generator=self._random) * math.sqrt(2 / a),
                torch.zeros(len(counts), 1, b),
            )
        ]
        self._layers[-2].data *= 0.05
        self._fit(inputs, targets, counts, steps)

    def __call__(self, inputs: Tensor) -> Prediction:
        """`inputs` are [K, B, features], or [B, features] for every member."""
        inputs = inputs.clamp(-_MOST_INPUT, _MOST_INPUT).expand(len(self._linear), -1, -1)
        x = inputs[..., : self._seen]
        for place in range(0, len(self._layers), 2):
            x = torch.baddbmm(self._layers[place + 1], x.relu() if place else x, self._layers[place])
        means, spreads, *logits = x.split([self._numbers, self._numbers, *self._sizes], 2)
        means = inputs @ self._linear[:, :-1] + self._linear[:, -1:] + self._scale * means
        stds = self._scale * (4 * (spreads / 2).tanh() - 1).exp()
        return Prediction(means, stds, [(3 * own).log_softmax(2) for own in logits])

    @torch.no_grad()
    def noise(self, inputs: Tensor, targets: Targets) -> Noise:
        """Infer the noise. An unknown number gets no residual, and an unknown category a random quantile."""
        parts = []
        chunks = (own.split(_ROWS_AT_ONCE) for own in (inputs, *targets))
        for x, numbers, options in zip(*chunks, strict=True):
            predicted = self(x)
            quantiles = torch.rand(len(self._linear), *options.shape, generator=self._random)
            for place, log_p in enumerate(predicted.log_probabilities):
                chance, below = (_chosen(p, options[:, place]) for p in (log_p.exp(), log_p.exp().cumsum(2)))
                within = below - chance * (0.001 + 0.998 * quantiles[..., place])
                quantiles[..., place] = torch.where(options[:, place] < 0, quantiles[..., place], within)
            parts.append(((numbers - predicted.means).nan_to_num(), predicted.stds, quantiles))
        return Noise(*(torch.cat(own, 1) for own in zip(*parts, strict=True)))

    def _losses(self, inputs: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Two losses [K]: one for the means and categories, and one for the standard deviations."""
        predicted, known = self(inputs), ~targets.numbers.isnan()
        misses = (targets.numbers.nan_to_num() - predicted.means) * known
        errors = (misses / self._scale).square().sum(2)
        for place, log_p in enumerate(predicted.log_probabilities):
            options = targets.options[..., place]
            errors = errors - _chosen(log_p, options) * (options >= 0)
        relative = (misses.detach() / predicted.stds).square()
        # The loss is linear past four standard deviations, so that outliers do not upset the shared layers.
        relative = torch.where(relative > 16, 8 * relative.clamp(min=16).sqrt() - 16, relative)
        spread = (relative / 2 + predicted.stds.log()) * known
        return errors.mean(1), spread.sum(2).mean(1)

    def _fit(self, inputs: Tensor, targets: Targets, counts: Tensor, steps: int) -> None:
        def of(rows: Tensor) -> tuple[Tensor, Targets]:
            return inputs[rows], Targets(*(own[rows] for own in targets))

        validation = of(torch.multinomial((counts == 0) + 1e-9, CHECKED_ROWS, True, generator=self._random))
        drawn = torch.multinomial(counts, steps * BATCH, True, generator=self._random).split(BATCH, 1)
        optimiser = torch.optim.Adam(self._layers, LR, (0.9, 0.99), fused=True)
        best, least = [own.detach().clone() for own in self._layers], torch.full((len(counts),), math.inf)
        checks = {round(steps * (n / CHECKS) ** 2) for n in range(1, CHECKS + 1)}
        for step, rows in enumerate(drawn, 1):
            optimiser.param_groups[0]["lr"] = LR * min(step / 20, 1 - (step - 1) / steps)
            with torch.enable_grad():
                errors, spread = self._losses(*of(rows))
                (errors + 0.05 * spread).sum().backward()
            optimiser.step()
            optimiser.zero_grad()
            if step in checks:
                with torch.no_grad():
                    errors, _ = self._losses(*validation)
                    for kept, own in zip(best, self._layers, strict=True):
                        kept[errors <= least] = own[errors <= least]
                    least = least.fmin(errors)
        self._layers = best


def apply_noise(predicted: Prediction, noise: Noise, most_growth: Tensor | float) -> tuple[Tensor, Tensor]:
    """The numbers [K, B, D] and the categories [K, B, C] that this noise gives under the prediction."""
    growth = (predicted.stds / noise.stds).clamp(max=most_growth)
    numbers = predicted.means + noise.residuals * growth
    options = [
        (log_p.exp().cumsum(2)[..., :-1] < noise.quantiles[..., place, None]).sum(2, keepdim=True)
        for place, log_p in enumerate(predicted.log_probabilities)
    ]
    return numbers, torch.cat([noise.quantiles[..., :0].long(), *options], 2)


def _chosen(values: Tensor, options: Tensor) -> Tensor:
    return values.gather(2, options.clamp(min=0).expand(values.shape[:2])[..., None])[..., 0]


def _least_squares(inputs: Tensor, numbers: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression: the weights [K, features + 1, D], and the scale [D] of the residuals."""
    x = torch.cat([inputs, torch.ones(len(inputs), 1)], 1).double()
    weights, scale = torch.zeros(len(counts), x.shape[1], numbers.shape[1]), torch.ones(numbers.shape[1])
    known = ~numbers.isnan()
    for pattern in known.unique(dim=1).T if known.numel() else ():
        columns = (known == pattern[:, None]).all(0)
        rows, y = x[pattern], numbers[pattern][:, columns].double()
        ridge = torch.eye(x.shape[1]) * (1 + 1e-5 * len(rows))
        ridge[-1, -1] = 1e-9
        for member, count in enumerate(counts[:, pattern, None]):
            weighted = (rows * count).T
            weights[member, :, columns] = torch.linalg.solve(weighted @ rows + ridge, weighted @ y).float()
        left = (y - rows @ weights[:, :, columns].mean(0).double()).square().mean(0).sqrt()
        scale[columns] = (left + 1e-3 * y.abs().mean(0)).nan_to_num().clamp(min=1e-6).float()
    return weights, scale
