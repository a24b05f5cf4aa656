"""The distribution of an action: a diagonal Gaussian for its Box elements, and a categorical for each other.

Its parameters are `heads`, one row for each observation: the Gaussian's means, then the logits of every
discrete choice, and then, if a user's head gives them, the log standard deviations.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.networks.items import NOWHERE
from rollcast_proto.spaces import EnvSpec

MASKED = -1e30  # finite, so that 0 × it is 0 in the entropy
_ALLOWED_OVERSHOOT = 0.1  # in standard deviations
_MIN_PROBABILITY = 0.002  # divided among an element's choices
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_MIN_STD = 0.1  # of a cloned policy, which could otherwise not explore


def squared_misses(means: Tensor, targets: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Squared errors [B, A]. Actions are clipped, so a mean past a target that is at a bound has none."""
    above = (means - targets).relu() * (targets < high)
    below = (targets - means).relu() * (targets > low)
    return above * above + below * below


class Categoricals(nn.Module):
    """The discrete elements of an action. `logits` and `masks` are [B, options]."""

    grid: Tensor

    def __init__(self, spec: EnvSpec) -> None:
        super().__init__()
        sizes = np.array(spec.choices, np.int64)
        # [elements, most options]: each element's logits, or -1, the padding that `by_element` appends.
        options = np.arange(sizes.max(initial=0))
        self._grid = np.where(options < sizes[:, None], (sizes.cumsum() - sizes)[:, None] + options, -1)
        self._ragged = bool((self._grid < 0).any())
        self.register_buffer("grid", torch.from_numpy(self._grid % (sizes.sum() + 1)), persistent=False)

    def log_probabilities(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        """[most options, elements, B], since softmax is then vectorised over the batch."""
        return self.by_element(logits, masks).permute(2, 1, 0).contiguous().log_softmax(0)

    def by_element(self, logits: Tensor, masks: Tensor | None) -> Tensor:
        """[B, elements, most options]."""
        if masks is not None:
            logits = torch.where(masks, logits, MASKED)
        if self._ragged:
            logits = nn.functional.pad(logits, (0, 1), value=MASKED).index_select(1, self.grid.flatten())
        return logits.reshape(-1, *self._grid.shape)


def chosen(log_p: Tensor, choices: Tensor) -> Tensor:
    """[1, elements, B]: from `log_probabilities`, those of the `choices` [B, elements]."""
    return log_p.gather(0, choices.T.long().unsqueeze(0))


def entropy_of(log_p: Tensor) -> Tensor:
    """[B], from `log_probabilities`."""
    return -(log_p.exp() * log_p).sum((0, 1))


class ActionDistribution(Categoricals):
    centre: Tensor
    reach: Tensor
    lowest: Tensor
    highest: Tensor

    def __init__(self, spec: EnvSpec, initial_std: float | None, scaled: bool = False) -> None:
        """If `scaled`, the Gaussian is over actions from -1 to 1, which stand for their finite bounds.

        With no `initial_std`, the heads have the log standard deviations.
        """
        super().__init__(spec)
        self._means = spec.continuous
        self.width = self._means + sum(spec.choices)
        self.log_std = None
        if self._means and initial_std is not None:
            self.log_std = nn.Parameter(torch.full((self._means,), math.log(initial_std)))
        centre, reach = spec.action_span() if scaled and self._means else (np.zeros(1), np.ones(1))
        centre = np.where(reach > 0, centre, 0)  # a column with one possible value is left as it is
        reach = np.where(reach > 0, reach, 1)
        self._scaled = bool(centre.any() or (reach != 1).any())
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32), persistent=False)
        self.register_buffer("reach", torch.tensor(reach, dtype=torch.float32), persistent=False)
        bounds = spec.action_bounds() if self._means else (np.zeros(1), np.zeros(1))
        for name, bound in zip(("lowest", "highest"), bounds, strict=True):
            limit = np.clip((bound - centre) / reach, -1e30, 1e30)
            self.register_buffer(name, torch.tensor(limit, dtype=torch.float32), persistent=False)

    def evaluate(self, heads: Tensor, masks: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities [B] of `actions`, and the entropies [B]."""
        log_probs, entropies = [], []
        if self._means:
            log_std = self._log_std(heads)
            z = (self.to_unit(actions) - heads[:, : self._means]) * torch.exp(-log_std)
            constant = log_std.sum(-1) + self._means * _HALF_LOG_2PI
            log_probs.append(-0.5 * (z * z).sum(1) - constant)
            entropies.append((constant + 0.5 * self._means).expand(len(heads)))
        if self._grid.size:
            log_p = self._log_p(heads, masks)
            log_probs.append(chosen(log_p, actions[:, self._means :]).sum((0, 1)))
            entropies.append(entropy_of(log_p))
        return total(log_probs), total(entropies)

    def imitation_errors(self, heads: Tensor, masks: Tensor | None, actions: Tensor) -> Tensor:
        """[B]: the negative log-likelihood of `actions`, up to a constant, as if a Box's had some noise."""
        terms = []
        if self._means:
            log_std, margin = self._log_std(heads), 1e-5
            misses = squared_misses(
                heads[:, : self._means], self.to_unit(actions), self.lowest + margin, self.highest - margin
            )
            spread = (misses + _MIN_STD**2) * torch.exp(-2 * log_std)
            terms.append((0.5 * spread + log_std).sum(1))
        if self._grid.size:
            terms.append(-chosen(self._log_p(heads, masks), actions[:, self._means :]).sum((0, 1)))
        return total(terms)

    def divergence(self, heads: Tensor, others: Tensor, masks: Tensor | None) -> Tensor:
        """[B]: the KL divergence of `heads` from `others`, at the current standard deviation."""
        terms = []
        if self._means:
            z = (heads[:, : self._means] - others[:, : self._means]) * torch.exp(
                -self._log_std(heads).detach()
            )
            terms.append(0.5 * (z * z).sum(1))
        if self._grid.size:
            log_p, log_q = (self._log_p(side, masks) for side in (others, heads))
            terms.append((log_p.exp() * (log_p - log_q)).sum((0, 1)))
        return total(terms)

    def saturation(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        """[B]: the squared distance past the point where sampling can still find another action.

        That is a mean beyond its bounds, or a discrete action with almost no probability. The distance of
        a mean is in standard deviations, so that a narrowing Gaussian keeps sampling inside the bounds.
        """
        terms = []
        if self._means:
            means = heads[:, : self._means]
            distance = (means - self.highest).relu() + (self.lowest - means).relu()
            beyond = (distance * torch.exp(-self._log_std(heads).detach()) - _ALLOWED_OVERSHOOT).relu()
            terms.append((beyond * beyond).sum(1))
        if self._grid.size:
            options = self._grid.shape[1]
            log_p = self._log_p(heads, masks)
            lacking = (math.log(_MIN_PROBABILITY / options) - log_p).relu() * (log_p > NOWHERE / 2)
            terms.append((lacking * lacking).sum((0, 1)) * (1 / options))
        return total(terms)

    def mode(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        columns = []
        if self._means:
            means = heads[:, : self._means]
            columns.append(self.centre + self.reach * means if self._scaled else means)
        if self._grid.size:
            columns.append(self.by_element(self._logits(heads), masks).argmax(2).float())
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def sample(self, heads: Tensor, masks: Tensor | None, noise: Tensor) -> Tensor:
        """Actions [B, width]. The largest logit under Gumbel noise is a sample of the categorical."""
        if self._means:
            log_std, logits = self._log_std(heads), self.width - self._means
            noise = noise * (nn.functional.pad(log_std, (0, logits)) if logits else log_std).exp()
            heads = heads[:, : self.width] if self.log_std is None else heads
        return self.mode(heads + noise, masks)

    def to_unit(self, actions: Tensor) -> Tensor:
        """The Box elements of `actions`, in the Gaussian's units."""
        values = actions[:, : self._means]
        return (values - self.centre) / self.reach if self._scaled else values

    def clipped(self, values: Tensor, columns: slice) -> Tensor:
        """These Box `columns`, in the Gaussian's units, as the env would get them."""
        return torch.maximum(torch.minimum(values, self.highest[columns]), self.lowest[columns])

    def _log_std(self, heads: Tensor) -> Tensor:
        return heads[:, self.width :] if self.log_std is None else self.log_std

    def _logits(self, heads: Tensor) -> Tensor:
        return heads[:, self._means : self.width] if self._means else heads

    def _log_p(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        return self.log_probabilities(self._logits(heads), masks)


def total(terms: Sequence[Tensor]) -> Tensor:
    """Their sum. A single term costs no operation."""
    return reduce(operator.add, terms)
