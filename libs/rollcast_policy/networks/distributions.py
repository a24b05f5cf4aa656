"""PPO's action distribution: a diagonal Gaussian for Box elements, and a categorical for each other.

A head is one row: the Gaussian's means, then the logits of every option.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.networks.items import NOWHERE
from rollcast_proto.spaces import EnvSpec

_MASKED = -1e30  # finite, so that 0 × it is 0 in the entropy
_ALLOWED_OVERSHOOT = 0.1
_LEAST_CHANCE = 0.002  # shared among an element's options
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LEAST_DEVIATION = 0.1  # of a clone, which would otherwise leave nothing to explore with


def squared_misses(means: Tensor, targets: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """[B, A]. Actions are clipped, so a mean past the bound at which its target lies has not missed it."""
    above = (means - targets).relu() * (targets < high)
    below = (targets - means).relu() * (targets > low)
    return above * above + below * below


class ActionDistribution(nn.Module):
    grid: Tensor
    centre: Tensor
    reach: Tensor
    lowest: Tensor
    highest: Tensor

    def __init__(self, spec: EnvSpec, initial_std: float, scaled: bool = False) -> None:
        """If `scaled`, the Gaussian is over actions from -1 to 1, which stand for their finite bounds."""
        super().__init__()
        self._means = spec.continuous
        sizes = np.array(spec.choices, np.int64)
        self.width = self._means + int(sizes.sum())
        self.log_std = (
            nn.Parameter(torch.full((self._means,), math.log(initial_std))) if self._means else None
        )
        # [elements, most options]: each element's logits, or -1, the padding that `_logits` appends.
        options = np.arange(sizes.max(initial=0))
        self._grid = np.where(options < sizes[:, None], (sizes.cumsum() - sizes)[:, None] + options, -1)
        self._ragged = bool((self._grid < 0).any())
        self.register_buffer("grid", torch.from_numpy(self._grid % (sizes.sum() + 1)), persistent=False)
        centre, reach = spec.action_span() if scaled and self._means else (np.zeros(1), np.ones(1))
        centre = np.where(reach > 0, centre, 0)  # a column with one possible value is left as it is
        reach = np.where(reach > 0, reach, 1)
        self._scaled = bool(centre.any() or (reach != 1).any())
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32), persistent=False)
        self.register_buffer("reach", torch.tensor(reach, dtype=torch.float32), persistent=False)
        bounds = spec.action_bounds() if self._means else (np.zeros(1), np.zeros(1))
        for name, bound, side in zip(("lowest", "highest"), bounds, (-1, 1), strict=True):
            limit = np.clip((bound - centre) / reach + side * _ALLOWED_OVERSHOOT, -1e30, 1e30)
            self.register_buffer(name, torch.tensor(limit, dtype=torch.float32), persistent=False)

    def evaluate(self, heads: Tensor, masks: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities [B] of `actions`, and the entropies [B]."""
        terms = []
        if self.log_std is not None:
            values = actions[:, : self._means]
            unit = (values - self.centre) / self.reach if self._scaled else values
            z = (unit - heads[:, : self._means]) * torch.exp(-self.log_std)
            constant = self.log_std.sum() + self._means * _HALF_LOG_2PI
            terms.append(
                (-0.5 * (z * z).sum(1) - constant, (constant + 0.5 * self._means).expand(len(heads)))
            )
        if self._grid.size:
            log_p = self._log_probabilities(heads, masks)
            chosen = log_p.gather(0, actions[:, self._means :].T.long().unsqueeze(0))
            terms.append((chosen.sum((0, 1)), -(log_p.exp() * log_p).sum((0, 1))))
        return terms[0] if len(terms) == 1 else (terms[0][0] + terms[1][0], terms[0][1] + terms[1][1])

    def imitation_errors(self, heads: Tensor, masks: Tensor | None, actions: Tensor) -> Tensor:
        """[B]: the negative log-likelihood of `actions`, up to a constant, as if a Box's had some noise."""
        terms = []
        if self.log_std is not None:
            unit = (actions[:, : self._means] - self.centre) / self.reach
            margin = _ALLOWED_OVERSHOOT + 1e-5
            misses = squared_misses(
                heads[:, : self._means], unit, self.lowest + margin, self.highest - margin
            )
            spread = (misses + _LEAST_DEVIATION**2) * torch.exp(-2 * self.log_std)
            terms.append((0.5 * spread + self.log_std).sum(1))
        if self._grid.size:
            log_p = self._log_probabilities(heads, masks)
            terms.append(-log_p.gather(0, actions[:, self._means :].T.long().unsqueeze(0)).sum((0, 1)))
        return terms[0] if len(terms) == 1 else terms[0] + terms[1]

    def divergence(self, heads: Tensor, others: Tensor, masks: Tensor | None) -> Tensor:
        """[B]: the KL divergence of `heads` from `others`, at the present deviation."""
        terms = []
        if self.log_std is not None:
            z = (heads[:, : self._means] - others[:, : self._means]) * torch.exp(-self.log_std.detach())
            terms.append(0.5 * (z * z).sum(1))
        if self._grid.size:
            log_p, log_q = (self._log_probabilities(side, masks) for side in (others, heads))
            terms.append((log_p.exp() * (log_p - log_q)).sum((0, 1)))
        return terms[0] if len(terms) == 1 else terms[0] + terms[1]

    def saturation(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        """[B]: how far the heads are past where sampling could still find another action, squared.

        That is a mean beyond its bounds, or an option that has all but no chance.
        """
        terms = []
        if self._means:
            means = heads[:, : self._means]
            beyond = (means - self.highest).relu() + (self.lowest - means).relu()
            terms.append((beyond * beyond).sum(1))
        if self._grid.size:
            options = self._grid.shape[1]
            log_p = self._log_probabilities(heads, masks)
            lacking = (math.log(_LEAST_CHANCE / options) - log_p).relu() * (log_p > NOWHERE / 2)
            terms.append((lacking * lacking).sum((0, 1)) * (1 / options))
        return terms[0] if len(terms) == 1 else terms[0] + terms[1]

    def mode(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        columns = []
        if self._means:
            means = heads[:, : self._means]
            columns.append(self.centre + self.reach * means if self._scaled else means)
        if self._grid.size:
            columns.append(self._logits(heads, masks).argmax(2).float())
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    def sample(self, heads: Tensor, masks: Tensor | None, noise: Tensor) -> Tensor:
        """Actions [B, width]. The likeliest option under Gumbel noise is a sample of the categorical."""
        if self.log_std is not None:
            logits = self.width - self._means
            noise = noise * (nn.functional.pad(self.log_std, (0, logits)) if logits else self.log_std).exp()
        return self.mode(heads + noise, masks)

    def _log_probabilities(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        """[most options, elements, B], since softmax is then vectorised over the batch."""
        return self._logits(heads, masks).permute(2, 1, 0).contiguous().log_softmax(0)

    def _logits(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        """[B, elements, most options]."""
        logits = heads[:, self._means :] if self._means else heads
        if masks is not None:
            logits = torch.where(masks, logits, _MASKED)
        if self._ragged:
            logits = nn.functional.pad(logits, (0, 1), value=_MASKED).index_select(1, self.grid.flatten())
        return logits.reshape(-1, *self._grid.shape)
