"""Recurrent cores: the base class, the built-in cores, and the checks on a user's core."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rollcast_policy.compiler.scans import GruScan, LstmScan, by_gate, gru_step, lstm_step
from rollcast_policy.networks.layers import Dense
from rollcast_proto.config import PolicyConfig
from rollcast_proto.errors import UsageError
from rollcast_runtime.usercode import load_object, users_code

_TRIAL_STEPS, _TRIAL_ROWS = 5, 3
_CHUNK = 32
"""The steps that `LongCore` scans at once. With many more, λ⁻ˢ of the fastest mode would overflow."""
_STATE_CLIP = 5.0


class RecurrentCore(nn.Module):
    """The base class of a recurrent network, such as an LSTM, that a policy uses as its memory.

    Subclass it, define `forward`, and name your class in `policy.recurrent`. A core must be deterministic,
    treat each row independently, and keep everything that it remembers in its hidden state. That state is
    zero at the start of an episode.
    """

    def __init__(self, inputs: int, size: int) -> None:
        """Call this first in your own `__init__`, and then change `state_size` and `width` if need be.

        `inputs` is the width of `x`, and `size` is the setting `policy.recurrent_size`.
        """
        super().__init__()
        self.state_size = size
        """The width of the hidden state. The default is `size`."""
        self.width = size
        """The width of the output. The default is `size`."""

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Take one step, and return the output [B, width] and the next hidden state [B, state_size].

        `x` is [B, inputs], and `state` is [B, state_size]. Do not change `state` in place.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(x, state).")

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        """Return the outputs [T, B, width] for sequences `x` [T, B, inputs] in which no episode ends.

        `state` is the hidden state before the first step. The default calls `forward` for each step. Override
        it if a whole sequence has a faster form, which must give the same outputs, and is not compiled.
        """
        return RecurrentCore._scan(self, x, state, torch.ones_like(x[..., :1]))

    def _scan(self, x: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        """A form of `unroll` that compiles. `keep` [T, B, 1] is 0 where an episode ends, and 1 elsewhere."""
        outputs = []
        for step, kept in zip(x, keep, strict=True):
            output, state = self(step, state)
            outputs.append(output)
            state = state * kept
        return torch.stack(outputs)

    @property
    def _scans(self) -> bool:
        """Whether training uses `_scan`. A user's own `unroll` is assumed to be faster."""
        return isinstance(self, BuiltInCore) or type(self).unroll is RecurrentCore.unroll


class BuiltInCore(RecurrentCore):
    """A core whose `_scan` is its fastest form, and whose weights an algorithm may initialise."""


class TorchCore(BuiltInCore):
    """An LSTM or a GRU. The state holds the hidden values, followed by an LSTM's cell values."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__(inputs, size)
        self._lstm = kind == "lstm"
        self.cells = nn.LSTM(inputs, size) if self._lstm else nn.GRU(inputs, size)
        self.state_size = 2 * size if self._lstm else size

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weights, bias = by_gate(*self._operands(x))
        if not self._lstm:
            hidden = gru_step(inputs, state, weights, bias)[-1]
            return hidden, hidden
        hidden, cell = state.chunk(2, 1)
        *_, cell, hidden = lstm_step(inputs, hidden, cell, weights)
        return hidden, torch.cat([hidden, cell], 1)

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        first = state.unsqueeze(0)
        start = tuple(half.contiguous() for half in first.chunk(2, 2)) if self._lstm else first
        outputs: Tensor = self.cells(x, start)[0]
        return outputs

    def _scan(self, x: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        scan: Any = LstmScan if self._lstm else GruScan
        inputs, weight, bias = self._operands(x.flatten(0, 1))
        outputs: Tensor = scan.apply(inputs, state, keep.flatten(0, 1), weight, bias)
        return outputs.view(*x.shape[:2], -1)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs to the gates, and the recurrent weights and bias."""
        cells: Any = self.cells
        inputs = nn.functional.linear(x, cells.weight_ih_l0, cells.bias_ih_l0)
        return inputs, cells.weight_hh_l0, cells.bias_hh_l0


class LongCore(BuiltInCore):
    """A linear state-space layer: a bank of damped oscillators, as in S4D (Gu et al. 2022) and the LRU.

    Each mode's state is a complex number that rotates and decays by a fixed factor λ, and adds one learned
    feature: h ← λ·h + u. Most modes have evenly spaced frequencies, and so hold a Fourier transform of the
    recent inputs, from which one layer can read any delay. The others hold moving averages over a few steps
    to several hundred. Within a chunk of steps, hₜ = λᵗ·Σ λ⁻ˢ·uₛ, which is one matrix product.
    """

    powers: Tensor
    inverses: Tensor
    earlier: Tensor

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__(inputs, size)
        modes = 2 * size
        self.state_size = 2 * modes  # the real parts, and then the imaginary ones
        self.write = Dense(inputs, modes, gain=1.0)
        self.read = Dense(2 * modes, size, gain=1.0)
        self.skip = Dense(inputs, size, gain=1.0)
        rotating = modes * 3 // 4
        lives = torch.cat(
            [torch.full((rotating,), 0.4 * rotating + 2), torch.logspace(0.2, 2.7, modes - rotating)]
        )
        angles = torch.cat([(torch.arange(rotating) + 0.5) * math.pi / rotating, 0.5 / lives[rotating:]])
        logs = torch.complex(-1 / lives.double(), angles.double())
        steps = torch.arange(_CHUNK)[:, None]
        gains = (2 - 2 * (2 * logs.real).exp()).sqrt()  # so that white noise keeps its variance
        powers, inverses = ((steps + 1) * logs).exp(), gains * (-(steps + 1) * logs).exp()
        tables = {
            "powers": torch.stack([powers.real.repeat(1, 2), torch.cat([-powers.imag, powers.imag], 1)]),
            "inverses": torch.stack([inverses.real, inverses.imag], 1),
            "earlier": torch.ones(_CHUNK + 1, _CHUNK + 1).tril(),
        }
        for name, table in tables.items():
            self.register_buffer(name, table.float(), persistent=False)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        sums = state + (self.write(x)[:, None] * self.inverses[0]).flatten(1)
        state = self._multiply(sums, self.powers[:, 0])
        return self._output(x, state), state

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        return self._scan(x, state, torch.ones_like(x[..., :1]))

    def _scan(self, x: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        outputs = []
        for own, kept in zip(*(both.transpose(0, 1).split(_CHUNK, 1) for both in (x, keep)), strict=True):
            steps = own.shape[1]  # `own` is [B, steps, inputs]
            terms = (self.write(own)[:, :, None] * self.inverses[:steps]).flatten(2)
            # A causal mask: a step sees the first state and earlier steps, within its own episode.
            ends = (1 - kept[:, :, 0]) @ self.earlier[:steps, 1 : steps + 1].T  # [B, steps], before each
            sources = nn.functional.pad(ends, (1, 0))
            mask = (ends[:, :, None] == sources[:, None]).float() * self.earlier[1 : steps + 1, : steps + 1]
            states = self._multiply(mask @ torch.cat([state[:, None], terms], 1), self.powers[:, :steps])
            outputs.append(self._output(own, states))
            state = states[:, -1] * kept[:, -1]
        return torch.cat(outputs, 1).transpose(0, 1)

    def _multiply(self, sums: Tensor, powers: Tensor) -> Tensor:
        """Multiply complex numbers, which are stored as all real parts and then all imaginary parts."""
        real, imaginary = sums.chunk(2, -1)
        return sums * powers[0] + torch.cat([imaginary, real], -1) * powers[1]

    def _output(self, x: Tensor, states: Tensor) -> Tensor:
        """The states are clamped, since a constant input accumulates in the slowest modes."""
        return nn.functional.elu(self.read(states.clamp(-_STATE_CLIP, _STATE_CLIP)) + self.skip(x))


def make_core(settings: PolicyConfig, inputs: int) -> RecurrentCore:
    name = settings.recurrent
    if "recurrent" not in settings.own_code:
        size = settings.recurrent_size
        return LongCore(inputs, size) if name == "long" else TorchCore(name, inputs, size)
    kind = load_object(name, "policy.recurrent")
    if not (isinstance(kind, type) and issubclass(kind, RecurrentCore)):
        raise UsageError(f"policy.recurrent {name} must be a subclass of rollcast.RecurrentCore.")
    with users_code(f"policy.recurrent {name}"):
        core = kind(inputs, settings.recurrent_size)
        if fault := _contract_violation(core, inputs):
            raise UsageError(f"policy.recurrent {name} {fault}.")
    return core


@torch.no_grad()
def _contract_violation(core: RecurrentCore, inputs: int) -> str | None:
    """Describe how a core breaks the contract, which would make training and acting disagree."""
    x = torch.randn(_TRIAL_STEPS, _TRIAL_ROWS, inputs, generator=torch.Generator().manual_seed(0))
    shapes = [[_TRIAL_ROWS, core.width], [_TRIAL_ROWS, core.state_size]]
    answer = core(x[0].clone(), zeros := torch.zeros(shapes[1]))
    if zeros.any():
        return "changes its state in place. Return a new tensor as the next state"
    given = [list(getattr(own, "shape", ())) for own in answer] if isinstance(answer, tuple | list) else None
    if given != shapes or not core.state_size or any(own.dtype != torch.float32 for own in answer):
        return (
            f"must give a float32 output and state of the shapes {shapes} for {_TRIAL_ROWS} rows, as its "
            f"`width` and `state_size` say, but it gave {given or type(answer).__name__}"
        )
    stepped = RecurrentCore.unroll(core, x, zeros)
    if not stepped.isfinite().all():
        return "gives numbers that are not finite, from the state of zeros with which an episode starts"
    if not torch.equal(stepped, RecurrentCore.unroll(core, x, zeros)):
        return "answers the same input differently. Keep all its memory in the state, and use no dropout"
    later = core(x[1], core(x[0], zeros)[1])[1]
    for rows, steps, state in ((slice(1), slice(None), zeros), (slice(None), slice(2, None), later)):
        unrolled, expected = core.unroll(x[steps, rows], state[rows]), stepped[steps, rows]
        if getattr(unrolled, "shape", None) != expected.shape or not unrolled.allclose(expected, 1e-3, 1e-4):
            return (
                "gives other outputs in a sequence than step by step. Treat each row independently, and let "
                "`unroll(x, state)` give the outputs [T, B, width] that `forward` gives from that state"
            )
    return None
