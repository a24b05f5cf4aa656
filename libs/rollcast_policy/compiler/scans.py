"""A GRU and an LSTM in operations that can be traced, and in few of them for each step.

Autograd would take three times as many, and would add up the weights' gradients step by step. Here a step
back in time is linear in the gradient, and its coefficients are computed for all steps at once.
The equations and the order of the gates are those of `torch.nn.GRU` and `torch.nn.LSTM`.

A scan's rows are flat [T × B]. Its `inputs` have been through the input weights, and `keep` is 0 where the
state is cleared after a step, and 1 elsewhere. The first state [B, size] gets no gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollcast_policy.compiler.graph import Unsupported, rough

Gates = Sequence[Tensor]


def by_gate(inputs: Tensor, weight: Tensor, bias: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Each gate's inputs and its transposed recurrent weights, and the last gate's recurrent bias.

    The other biases are added to the inputs. A GRU's last one is not, since the reset gate scales it.
    """
    size = weight.shape[1]
    gates, biases = list(inputs.split(size, 1)), bias.split(size)
    for gate in range(2 if len(gates) == 3 else 4):
        gates[gate] = gates[gate] + biases[gate]
    return gates, [own.T for own in weight.split(size)], biases[-1]


def gru_step(inputs: Gates, state: Tensor, weights: Gates, bias: Tensor) -> tuple[Tensor, ...]:
    """The reset and update gates, what the state adds to the new gate, that gate, and the output."""
    reset, update = (rough(torch.addmm(inputs[gate], state, weights[gate])).sigmoid() for gate in (0, 1))
    recalled = torch.addmm(bias, state, weights[2])
    new = rough(inputs[2] + reset * recalled).tanh()
    return reset, update, recalled, new, new + update * (state - new)


def lstm_step(inputs: Gates, hidden: Tensor, cell: Tensor, weights: Gates) -> tuple[Tensor, ...]:
    """The four gates, the next cell's tanh, that cell, and the output."""
    sums = [rough(torch.addmm(own, hidden, weight)) for own, weight in zip(inputs, weights, strict=True)]
    entry, forget, new, exit_ = sums[0].sigmoid(), sums[1].sigmoid(), sums[2].tanh(), sums[3].sigmoid()
    cell = forget * cell + entry * new
    squashed = rough(cell).tanh()
    return entry, forget, new, exit_, squashed, cell, exit_ * squashed


class GruScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, state: Tensor, keep: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        gates, weights, last_bias = by_gate(inputs, weight, bias)
        ctx.rows, steps = len(state), []
        for *own, kept in _by_step(ctx.rows, *gates, keep):
            steps.append((state, *gru_step(own, state, weights, last_bias)))
            state = steps[-1][-1] * kept
        *saved, outputs = map(torch.cat, zip(*steps, strict=True))
        ctx.save_for_backward(keep, weight, *saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        _require_first_order()
        (keep, weight, before, reset, update, recalled, new), rows = ctx.saved_tensors, ctx.rows
        # The output's derivatives by each gate's recurrent sum.
        by_new = (1 - update) * (1 - new * new)
        slopes = [
            by_new * recalled * reset * (1 - reset),
            (before - new) * update * (1 - update),
            by_new * reset,
        ]
        # The state also passes the gates by, which is a fourth gate with the identity as its weights.
        passed = torch.cat([weight, torch.eye(weight.shape[1])])
        totals = [gradients[-rows:]]
        for earlier, factors in _backwards(rows, gradients, keep, torch.cat([*slopes, update], 1)):
            totals.append(torch.addmm(earlier, torch.cat([totals[-1]] * 4, 1) * factors, passed))
        total = torch.cat(totals[::-1])
        of_gates = [total * slope for slope in slopes]
        of_sums = torch.cat(of_gates, 1)
        return torch.cat([*of_gates[:2], total * by_new], 1), None, None, of_sums.T @ before, of_sums.sum(0)


class LstmScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, state: Tensor, keep: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        (gates, weights, _), (hidden, cell) = by_gate(inputs, weight, bias), state.chunk(2, 1)
        ctx.rows, steps = len(state), []
        for *own, kept in _by_step(ctx.rows, *gates, keep):
            *within, next_cell, output = lstm_step(own, hidden, cell, weights)
            steps.append((hidden, cell, *within, output))
            hidden, cell = output * kept, next_cell * kept
        *saved, outputs = map(torch.cat, zip(*steps, strict=True))
        ctx.save_for_backward(keep, weight, *saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        _require_first_order()
        (keep, weight, hidden, cell, entry, forget, new, exit_, squashed), rows = ctx.saved_tensors, ctx.rows
        # The cell's derivatives by three gates' sums, and the output's by the fourth's and by the cell.
        by_sums = [new * entry * (1 - entry), cell * forget * (1 - forget), entry * (1 - new * new)]
        slopes = torch.cat([*by_sums, squashed * exit_ * (1 - exit_)], 1)
        *by_cell, last = (exit_ * (1 - squashed * squashed)).split(rows)
        steps = [(gradients[-rows:] * last, gradients[-rows:])]  # the gradients of each cell and output
        for earlier, factors, forgotten in _backwards(rows, gradients, keep, slopes, forget):
            of_cell, of_output = steps[-1]
            of_output = torch.addmm(earlier, torch.cat([*[of_cell] * 3, of_output], 1) * factors, weight)
            steps.append((of_output * by_cell.pop() + of_cell * forgotten, of_output))
        of_cells, of_outputs = map(torch.cat, zip(*steps[::-1], strict=True))
        of_sums = torch.cat([*[of_cells] * 3, of_outputs], 1) * slopes
        return of_sums, None, None, of_sums.T @ hidden, of_sums.sum(0)


def _by_step(rows: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))


def _backwards(rows: int, gradients: Tensor, keep: Tensor, *slopes: Tensor) -> list[tuple[Tensor, ...]]:
    """From the last step to the second: the gradient of the step before, and the slopes that lead there."""
    if len(gradients) == rows:
        return []
    return _by_step(rows, gradients[:-rows], *(own[rows:] * keep[:-rows] for own in slopes))[::-1]


def _require_first_order() -> None:
    if torch.is_grad_enabled():
        raise Unsupported("a second derivative through a recurrent core")
