"""Random chains of the operations that are compiled, on extreme values, against torch."""

import os
import random

import pytest
import torch
from torch.nn import functional

from rollcast_policy.compiler.operators import OPERATORS
from rollcast_policy.compiler.program import Program

CHAINS = int(os.environ.get("TEST_CHAINS", "400"))
EXTREMES = torch.tensor([0, 1, 1e-20, 1e-7, 1e-3, 8.3, 17.5, 19, 30, 87, 100, 1e4, 1e15])
SHAPE = (4, 6)
_fixed = torch.Generator().manual_seed(0)
MATRIX, ROW, OTHER = (torch.randn(shape, generator=_fixed) for shape in ((6, 6), (6,), SHAPE))
PLACES = torch.randint(6, SHAPE, generator=_fixed)
KERNEL = torch.randn(1, 1, 3, 3, generator=_fixed)


def _cube(x):
    return x.reshape(2, 3, 4)


def _norm_with_power(x, power):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(power).mean(-1, keepdim=True) + 1e-5).sqrt() * ROW + ROW


# Each takes the chain's last value and an earlier one, and keeps their shape.
STEPS = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x)
        for name in "abs exp log neg reciprocal relu rsqrt sigmoid sign sqrt tanh".split()  # noqa: SIM905
    },
    **{
        name: lambda x, y, name=name: getattr(functional, name)(x)
        for name in ("elu", "gelu", "leaky_relu", "silu", "softplus")
    },
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")},
    **{f"pow {power}": lambda x, y, power=power: x**power for power in (2, 3, 4, 0.5, -1, 1.5)},
    "rsub": lambda x, y: 1 - x,
    "scale": lambda x, y: torch.add(x, y, alpha=-3) / 7,
    "in place": lambda x, y: (x * 2).add_(y).relu_(),
    "clamp": lambda x, y: x.clamp(-2, 20),
    "clamp below": lambda x, y: x.clamp(min=0.1),
    "clamp_min": lambda x, y: x.clamp_min(-1),
    "clamp above": lambda x, y: x.clamp(max=3),
    "clamp by tensors": lambda x, y: x.clamp(OTHER - 1, OTHER + 1),
    "where": lambda x, y: torch.where((OTHER > 0) & ~(OTHER >= 1) | (OTHER < -1), x, y),
    "logic": lambda x, y: torch.where((PLACES == 1).logical_or(PLACES <= 0).logical_not(), x, y),
    "masked_fill": lambda x, y: x.masked_fill((PLACES - 11) % 6 != 3, 0.5),
    "linear": lambda x, y: functional.linear(x, MATRIX, ROW),
    "value head": lambda x, y: functional.linear(x, MATRIX[:1], ROW[:1]) + y,
    "product": lambda x, y: x @ (y.T @ OTHER),
    "convolution": lambda x, y: x + functional.conv2d(y.detach()[None, None], KERNEL, padding=1).squeeze(),
    "sum of rows": lambda x, y: x.sum(0) + y,
    "sum of columns": lambda x, y: x.sum(1, keepdim=True) * y,
    "sum in doubles": lambda x, y: x.sum(0, dtype=torch.float64).float() + y,
    "inner sum": lambda x, y: _cube(x).sum(1, keepdim=True).expand(2, 3, 4).reshape(SHAPE),
    "mean": lambda x, y: x - y.mean(1, keepdim=True),
    "amax": lambda x, y: x - y.detach().amax(1, keepdim=True),
    "argmax": lambda x, y: x.gather(1, OTHER.argmax(1, keepdim=True)) + y,
    "softmax": lambda x, y: x.softmax(1),
    "log_softmax": lambda x, y: x.log_softmax(0),
    "layer norm": lambda x, y: functional.layer_norm(x, (6,), ROW, ROW),
    "like layer norm": lambda x, y: _norm_with_power(x, 4),
    "written-out layer norm": lambda x, y: _norm_with_power(x, 2),
    "mse": lambda x, y: functional.mse_loss(x, y.detach(), reduction="none"),
    "huber": lambda x, y: functional.huber_loss(x, y.detach()) + x,
    "permute": lambda x, y: _cube(x).permute(2, 0, 1).reshape(SHAPE),
    "pad": lambda x, y: (
        functional.pad(_cube(x).transpose(1, 2), (2, 0)).transpose(1, 2)[:, :3].reshape(SHAPE)
    ),
    "pad with a value": lambda x, y: functional.pad(x.T, (0, 1, 1, 0), value=2.0).T[1:, :-1].clone(),
    "pieces": lambda x, y: torch.cat([*x.chunk(2, 1)[::-1]], 1),
    "stack": lambda x, y: torch.stack([x, y.detach()[0].expand(SHAPE)], 1).sum(1),
    "select": lambda x, y: x[:, -1:] * x[:, -1].unsqueeze(1) + y,
    "index_select": lambda x, y: x.index_select(1, PLACES[0]) + functional.embedding(PLACES[:, 0] % 4, y),
    "one index": lambda x, y: x.index_select(1, torch.tensor(2)) + y,
    "gather": lambda x, y: x.gather(1, PLACES),
    "rows": lambda x, y: x.index_select(0, PLACES[:, 1] % 4).index_add(0, PLACES[:, 2] % 4, y),
    "largest rows": lambda x, y: (
        y + OTHER.scatter_reduce(0, (PLACES[:, :1] % 4).expand(SHAPE), x.detach(), "amax")
    ),
    "batched product": lambda x, y: (_cube(x) @ _cube(OTHER).transpose(1, 2) @ _cube(y)).reshape(SHAPE),
    "unbind": lambda x, y: torch.stack(x.unbind(1)[::-1], 1),
    "uneven pieces": lambda x, y: torch.cat(x.split([1, 3, 2], 1)[::-1], 1),
    "count": lambda x, y: x * (OTHER > 0).sum(0),
    "column": lambda x, y: (2 - x.reshape(-1, 1).expand(-1, 3).reshape(-1, 1) / 3).view(4, 6, 3).sum(2),
}


def _inputs(seed):
    source = torch.Generator().manual_seed(seed)
    extreme = EXTREMES[torch.randint(len(EXTREMES), SHAPE, generator=source)]
    usual = torch.randn(SHAPE, generator=source)
    return torch.where(torch.rand(SHAPE, generator=source) < seed % 4 / 6, extreme * usual.sign(), usual)


class _Rounding(torch.utils._python_dispatch.TorchDispatchMode):
    """Moves each result by a few roundings, which shows how far two right answers may lie apart."""

    def __init__(self, seed):
        super().__init__()
        self._source = torch.Generator().manual_seed(seed)

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not func.is_view:
                noise = 4e-7 * torch.randn(tensor.shape, generator=self._source)
                # These are right to a rounding of 1, or of their largest input, and not of a small result.
                coarse = name.startswith(("elu", "gelu", "_log_softmax", "tanh_backward", "native_layer"))
                size = (
                    args[0].abs().nan_to_num(0, 0, 0).clamp(min=1)
                    if coarse and args[0].shape == tensor.shape
                    else 0
                )
                if name in ("sum", "mean"):  # whose terms may cancel
                    size = func(args[0].abs(), *args[1:], **(kwargs or {})).nan_to_num(0, 0, 0)
                tensor.copy_(tensor * (1 + noise) + noise * size)
        return result


def _chain(names, earlier):
    def function(x):
        values = [x]
        for name, place in zip(names, earlier, strict=True):
            values.append(STEPS[name](values[-1], values[place]))
        return [
            values[-1].detach(),
            *torch.autograd.grad((values[-1] * OTHER).sum(), x, materialize_grads=True),
        ]

    return function


def _replayed(function, x):
    """Recorded on other numbers."""
    program = Program(function, [torch.rand_like(x, requires_grad=True)])
    assert program.compiled
    outputs = [torch.empty(x.shape), torch.empty(x.shape)]
    program.bind([x], outputs)()
    return torch.stack(outputs)


def test_random_chains_have_torchs_values_and_gradients(monkeypatch):
    """A result that is not finite is computed again by torch, so only a finite one can be wrong."""
    translated = set()
    for name, translation in OPERATORS.items():
        noting = lambda *args, n=name, t=translation, **kwargs: translated.add(n) or t(*args, **kwargs)  # noqa: E731
        monkeypatch.setitem(OPERATORS, name, noting)
    wrong, needless, compared = [], [], 0
    for seed in range(CHAINS):
        choose = random.Random(seed)
        names = [list(STEPS)[seed % len(STEPS)], *choose.choices(list(STEPS), k=choose.randint(1, 4))]
        choose.shuffle(names)
        function = _chain(names, [choose.randint(0, place) for place in range(len(names))])
        x = _inputs(seed).requires_grad_()
        ours, theirs = _replayed(function, x), torch.stack(function(x))
        nearby = []
        for trial in range(6):
            with _Rounding(trial):
                results = function(x)
            nearby.append(torch.stack(results))
        spread = (torch.stack(nearby) - theirs).abs().amax(0)
        steady = spread.isfinite()
        lost = torch.stack([theirs, *nearby]).isfinite().any(0).logical_not()
        apart = steady & ((ours - theirs).abs() > 1e-5 * theirs.abs() + 20 * spread + 1e-30)
        compared += int(steady.sum())
        if ours.isfinite().all() and (apart.any() or lost.any()):
            wrong.append((seed, names))
        elif steady.all() and not ours.isfinite().all():
            needless.append((seed, names))
    assert not wrong
    assert len(needless) <= CHAINS // 200, needless
    assert compared > 0.7 * CHAINS * 2 * x.numel()
    assert OPERATORS.keys() - translated <= {"alias"}


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda x: x.sigmoid().log(), -80, 20),
        (lambda x: functional.softplus(x).log(), -80, 30),
        (lambda x: functional.silu(x).abs().log(), -80, -1),
        (lambda x: (1 - x.tanh() ** 2 + 1e-7).log(), 7, 10),
        (lambda x: x.relu().sqrt(), -2, 2),
    ],
)
def test_the_tails_are_torchs(function, low, high):
    def with_gradient(x):
        y = function(x)
        return [y.detach(), *torch.autograd.grad(y.sum(), x)]

    x = torch.linspace(low, high, 100).requires_grad_()
    torch.testing.assert_close(
        _replayed(with_gradient, x), torch.stack(with_gradient(x)), rtol=1e-4, atol=1e-6
    )


def test_amax_keeps_a_nan():
    x, y = torch.tensor([[1, torch.nan, 2], [1, -torch.inf, torch.inf]]), torch.empty(2)
    Program(lambda x: [x.amax(1)], [torch.zeros(2, 3)]).bind([x], [y])()
    assert y[0].isnan() and y[1] == torch.inf


def test_a_negative_index_fails_as_in_torch():
    x, places = torch.ones(2, 3), torch.zeros(2, 1, dtype=torch.int64)
    replay = Program(lambda x, places: [x.gather(1, places)], [x, places]).bind(
        [x, places], [torch.empty(2, 1)]
    )
    places -= 1
    with pytest.raises(Exception, match=r"(?i)out of range"):
        replay()
