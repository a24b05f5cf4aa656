"""PPO's action distribution: a diagonal Gaussian for Box elements, and a categorical for each other.

A head is one row: the Gaussian's means, then the logits of every option. Sampling is in NumPy, which
is quicker for a few rows; `evaluate` gives the same log-probabilities in torch.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_proto.spaces import Array, EnvSpec

_MASKED = -1e30  # finite, so that 0 × it is 0 in the entropy
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class ActionDistribution(nn.Module):
    grid: Tensor

    def __init__(self, spec: EnvSpec, initial_std: float) -> None:
        super().__init__()
        self._means, sizes = spec.continuous, np.array(spec.choices, np.int64)
        self.width = self._means + int(sizes.sum())
        self.log_std = (
            nn.Parameter(torch.full((self._means,), math.log(initial_std))) if self._means else None
        )
        # [elements, most options]: each element's logits, or -1, the padding that `_logits` appends.
        options = np.arange(sizes.max(initial=0))
        self._grid = np.where(options < sizes[:, None], (sizes.cumsum() - sizes)[:, None] + options, -1)
        self._ragged = bool((self._grid < 0).any())
        self.register_buffer("grid", torch.from_numpy(self._grid % (sizes.sum() + 1)), persistent=False)

    def evaluate(self, heads: Tensor, masks: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities [B] of `actions`, and the mean entropy."""
        terms = []
        if self.log_std is not None:
            z = (actions[:, : self._means] - heads[:, : self._means]) * torch.exp(-self.log_std)
            constant = self.log_std.sum() + self._means * _HALF_LOG_2PI
            terms.append((-0.5 * (z * z).sum(1) - constant, constant + 0.5 * self._means))
        if self._grid.size:
            # Options go on the first axis, where softmax is vectorised over the batch.
            log_p = self._logits(heads, masks).permute(2, 1, 0).contiguous().log_softmax(0)
            chosen = log_p.gather(0, actions[:, self._means :].T.long().unsqueeze(0))
            terms.append((chosen.sum((0, 1)), (log_p.exp() * log_p).sum() / -len(heads)))
        return terms[0] if len(terms) == 1 else (terms[0][0] + terms[1][0], terms[0][1] + terms[1][1])

    def mode(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        if not self._grid.size:
            return heads
        return torch.cat([heads[:, : self._means], self._logits(heads, masks).argmax(2).float()], 1)

    def sample(
        self, heads: Array, log_std: Array, masks: Array | None, random: np.random.Generator
    ) -> tuple[Array, Array]:
        """Actions [B, width] and their log-probabilities [B]."""
        if not self._grid.size:
            return _sample_gaussian(heads, log_std, random)
        logits = heads[:, self._means :]
        if masks is not None:
            logits = np.where(masks, logits, np.float32(_MASKED))
        if self._ragged:
            logits = np.where(self._grid < 0, np.float32(_MASKED), logits[:, self._grid])
        choices, log_probs = _sample_categorical(logits.reshape(-1, self._grid.shape[1]), random)
        choices = choices.reshape(len(heads), -1)
        if len(self._grid) > 1:
            log_probs = log_probs.reshape(len(heads), -1).sum(1)
        if not self._means:
            return choices, log_probs
        values, densities = _sample_gaussian(heads[:, : self._means], log_std, random)
        return np.concatenate([values, choices], 1), densities + log_probs

    def _logits(self, heads: Tensor, masks: Tensor | None) -> Tensor:
        """[B, elements, most options]."""
        logits = heads[:, self._means :] if self._means else heads
        if masks is not None:
            logits = torch.where(masks, logits, _MASKED)
        if self._ragged:
            logits = nn.functional.pad(logits, (0, 1), value=_MASKED).index_select(1, self.grid.flatten())
        return logits.reshape(-1, *self._grid.shape)


def _sample_gaussian(means: Array, log_std: Array, random: np.random.Generator) -> tuple[Array, Array]:
    noise = random.standard_normal(means.shape, np.float32)
    constant = float(np.add.reduce(log_std)) + len(log_std) * _HALF_LOG_2PI
    return means + noise * np.exp(log_std), np.add.reduce(noise * noise, 1) * -0.5 - constant


def _sample_categorical(logits: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """The Gumbel-max trick on `logits` [rows, options]."""
    choices = (logits + random.gumbel(size=logits.shape)).argmax(1)
    log_probs = logits[np.arange(len(logits)), choices] - np.logaddexp.reduce(logits, 1)
    return choices.astype(np.float32), log_probs
