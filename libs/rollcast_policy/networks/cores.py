"""Recurrent cores: the interface, the built-in LSTM and GRU, and the checks of a user's own."""

from typing import Any

import torch
from torch import Tensor, nn

from rollcast_policy.compiler.scans import GruScan, LstmScan, by_gate, gru_step, lstm_step
from rollcast_proto.config import PolicyConfig
from rollcast_proto.errors import UsageError
from rollcast_runtime.usercode import load_object, users_code

_TRIAL_STEPS, _TRIAL_ROWS = 5, 3


class RecurrentCore(nn.Module):
    """Define `forward`, and set `state_size` and `width` if they are not `size`.

    All that it remembers must be in its state, which is zeros at an episode's start.
    """

    def __init__(self, inputs: int, size: int) -> None:
        """`inputs` is the width of `x`, and `size` is `policy.recurrent_size`."""
        super().__init__()
        self.state_size = size
        self.width = size

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: `x` [B, inputs] and `state` [B, state_size] give [B, width] and the next state."""
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(x, state).")

    def unroll(self, x: Tensor, state: Tensor) -> Tensor:
        """The outputs [T, B, width] for sequences `x` [T, B, inputs], in which no episode ends."""
        return RecurrentCore._scan(self, x, state, torch.ones_like(x[..., :1]))

    def _scan(self, x: Tensor, state: Tensor, keep: Tensor) -> Tensor:
        """`unroll` in a form that compiles. `keep` [T, B, 1] is 0 where an episode ends, and else 1."""
        outputs = []
        for step, kept in zip(x, keep, strict=True):
            output, state = self(step, state)
            outputs.append(output)
            state = state * kept
        return torch.stack(outputs)

    @property
    def _scans(self) -> bool:
        """A user's own `unroll` is there to be quicker than steps are, even compiled ones."""
        return isinstance(self, TorchCore) or type(self).unroll is RecurrentCore.unroll


class TorchCore(RecurrentCore):
    """An LSTM or a GRU. Its state is the hidden values, and then an LSTM's cells."""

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


def make_core(settings: PolicyConfig, inputs: int) -> RecurrentCore:
    name = settings.recurrent
    if "recurrent" not in settings.own_code:
        return TorchCore(name, inputs, settings.recurrent_size)
    kind = load_object(name, "policy.recurrent")
    if not (isinstance(kind, type) and issubclass(kind, RecurrentCore)):
        raise UsageError(f"policy.recurrent {name} must be a subclass of rollcast.RecurrentCore.")
    with users_code(f"policy.recurrent {name}"):
        core = kind(inputs, settings.recurrent_size)
        if fault := _fault_of(core, inputs):
            raise UsageError(f"policy.recurrent {name} {fault}.")
    return core


@torch.no_grad()
def _fault_of(core: RecurrentCore, inputs: int) -> str | None:
    """How it breaks the contract. Training would then see other outputs than acting has."""
    x = torch.randn(_TRIAL_STEPS, _TRIAL_ROWS, inputs, generator=torch.Generator().manual_seed(0))
    shapes = [[_TRIAL_ROWS, core.width], [_TRIAL_ROWS, core.state_size]]
    answer = core(x[0].clone(), zeros := torch.zeros(shapes[1]))
    if zeros.any():
        return "changes its state in place. Give a new tensor as the next state"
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
        return (
            "answers the same input differently. Keep all that it remembers in its state, and use no dropout"
        )
    later = core(x[1], core(x[0], zeros)[1])[1]
    for rows, steps, state in ((slice(1), slice(None), zeros), (slice(None), slice(2, None), later)):
        unrolled, expected = core.unroll(x[steps, rows], state[rows]), stepped[steps, rows]
        if getattr(unrolled, "shape", None) != expected.shape or not unrolled.allclose(expected, 1e-3, 1e-4):
            return (
                "gives other outputs in a sequence than step by step. Treat each row alone, and let "
                "`unroll(x, state)` give the outputs [T, B, width] that `forward` gives from that state"
            )
    return None
