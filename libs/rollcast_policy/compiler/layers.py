"""Translations of activations, layer norm and losses, and of their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollcast_policy.compiler.emitter import Emitter, Operand
from rollcast_policy.compiler.graph import ELEMENT_TYPES, PIECE, Unsupported
from rollcast_policy.compiler.operators import scaled, translates

_NO_REDUCTION, _MEAN = 0, 1


# Activations


@translates("sigmoid")
def _sigmoid(emit: Emitter, x: Operand) -> str:
    """ONNX Runtime's own is exactly 0 below -18."""
    if getattr(x, "rough", False):
        return emit("Sigmoid", x)
    return emit("Reciprocal", emit("Add", emit("Exp", emit("Neg", x)), 1))


@translates("softplus")
def _softplus(emit: Emitter, x: Tensor) -> str:
    """max(x, 0) + log(1 + u), with u = exp(-|x|). What 1 + u loses to rounding is added back."""
    small = emit("Exp", emit("Neg", emit("Abs", x)))
    rounded = emit("Add", small, 1)
    lost = emit("Div", emit("Sub", small, emit("Sub", rounded, 1)), rounded)
    return emit("Add", emit("Relu", x), emit("Add", emit("Log", rounded), lost))


@translates("softplus_backward")
def _softplus_backward(emit: Emitter, gradient: Tensor, x: Tensor, beta: float, threshold: float) -> str:
    return emit("Mul", gradient, _sigmoid(emit, scaled(emit, x, beta)))


@translates("tanh")
def _tanh(emit: Emitter, x: Tensor) -> str:
    """In float32, ONNX Runtime's is a few roundings off, which near ±1 is all of 1 - tanh²."""
    rough = emit("Tanh", x)
    if getattr(x, "rough", False):
        return rough
    exact = emit("Cast", emit("Tanh", emit.typed(x, torch.float64)), to=ELEMENT_TYPES[emit.result.dtype])
    emit.graph.rough[exact] = rough
    return exact


@translates("tanh_backward")
def _tanh_backward(emit: Emitter, gradient: Tensor, y: Tensor) -> str:
    square = emit("Mul", y, y)
    emit.graph.tolerant.add(square)
    return emit("Mul", gradient, emit("Sub", 1, square))


@translates("sigmoid_backward")
def _sigmoid_backward(emit: Emitter, gradient: Tensor, y: Tensor) -> str:
    return emit("Mul", gradient, emit("Mul", y, emit("Sub", 1, y)))


def _ramp(emit: Emitter, x: Operand) -> str:
    """0 up to zero, and 1 for every normal number past it. `Where` is far slower."""
    return emit("HardSigmoid", x, alpha=2.0**126, beta=0.0)


@translates("relu")
def _relu(emit: Emitter, x: Tensor) -> str:
    name = emit("Relu", x)
    if getattr(x, "rough", False):
        emit.graph.hidden.add(name)
    return name


@translates("threshold_backward")
def _threshold_backward(emit: Emitter, gradient: Tensor, x: Tensor, threshold: float) -> str:
    moves = ("Add", PIECE, "Reshape", "Slice", "Split", "Transpose")
    is_hidden = emit.name_of(x) in emit.graph.hidden or emit.graph.stems_from(
        emit.name_of(gradient), "Gemm", moves
    )
    if not threshold and is_hidden:
        return emit("Mul", gradient, _ramp(emit, x))
    # This gradient may be infinite just where it is cut off, as that of a root is.
    return emit("Where", emit("LessOrEqual", x, threshold), 0, gradient)


@translates("_log_softmax")
def _log_softmax(emit: Emitter, x: Tensor, dim: int, half_to_float: bool) -> str:
    if dim % x.ndim == x.ndim - 1:
        return emit("LogSoftmax", x, axis=dim)
    axis = emit.graph.integers([dim])  # ONNX Runtime's own would move it to the end, and go row by row
    shifted = emit("Sub", x, emit("ReduceMax", x, axis, keepdims=True))
    return emit("Sub", shifted, emit("Log", emit("ReduceSum", emit("Exp", shifted), axis, keepdims=True)))


@translates("_log_softmax_backward_data")
def _log_softmax_backward(emit: Emitter, gradient: Tensor, y: Tensor, dim: int, input_dtype: Any) -> str:
    total = emit("ReduceSum", gradient, emit.graph.integers([dim]), keepdims=True)
    return emit("Sub", gradient, emit("Mul", emit("Exp", y), total))


@translates("_softmax")
def _softmax(emit: Emitter, x: Tensor, dim: int, half_to_float: bool) -> str:
    return emit("Softmax", x, axis=dim)


@translates("_softmax_backward_data")
def _softmax_backward(emit: Emitter, gradient: Tensor, y: Tensor, dim: int, input_dtype: Any) -> str:
    total = emit("ReduceSum", emit("Mul", gradient, y), emit.graph.integers([dim]), keepdims=True)
    return emit("Mul", y, emit("Sub", gradient, total))


@translates("leaky_relu")
def _leaky_relu(emit: Emitter, x: Tensor, slope: float = 0.01) -> str:
    return emit("LeakyRelu", x, alpha=float(slope))


@translates("leaky_relu_backward")
def _leaky_relu_backward(emit: Emitter, gradient: Tensor, x: Tensor, slope: float, is_result: bool) -> str:
    return emit("Mul", gradient, emit("Add", slope, emit("Mul", 1 - slope, _ramp(emit, x))))


@translates("elu")
def _elu(emit: Emitter, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> str:
    if not alpha == scale == input_scale == 1:
        raise Unsupported("an ELU with other constants")
    # ONNX Runtime's own is not vectorised. exp(x) - 1 is never below x, but near 0 it has lost digits.
    rough = emit("Max", x, emit("Sub", emit("Exp", emit("Min", x, 0)), 1))
    exact = emit("Elu", x)
    emit.graph.rough[exact] = rough
    return exact


@translates("elu_backward")
def _elu_backward(
    emit: Emitter,
    gradient: Tensor,
    alpha: float,
    scale: float,
    input_scale: float,
    is_result: bool,
    x: Tensor,
) -> str:
    """`_elu` takes only the usual alpha and scales."""
    below = emit("Min", x, 0)
    return emit("Mul", gradient, emit("Add", below, 1) if is_result else emit("Exp", below))


@translates("silu")
def _silu(emit: Emitter, x: Tensor) -> str:
    return emit("Mul", x, _sigmoid(emit, x))


@translates("silu_backward")
def _silu_backward(emit: Emitter, gradient: Tensor, x: Tensor) -> str:
    """σ(x)·(1 + x·(1 − σ(x)))."""
    sigmoid = _sigmoid(emit, x)
    return emit(
        "Mul", gradient, emit("Mul", sigmoid, emit("Add", 1, emit("Mul", x, emit("Sub", 1, sigmoid))))
    )


def _normal_cdf(emit: Emitter, x: Tensor) -> str:
    return emit("Mul", emit("Add", emit("Erf", emit("Mul", x, math.sqrt(0.5))), 1), 0.5)


@translates("gelu")
def _gelu(emit: Emitter, x: Tensor) -> str:
    return emit("Mul", x, _normal_cdf(emit, x))


@translates("gelu_backward")
def _gelu_backward(emit: Emitter, gradient: Tensor, x: Tensor) -> str:
    """Φ(x) + x·φ(x)."""
    density = emit("Mul", emit("Exp", emit("Mul", emit("Mul", x, x), -0.5)), 1 / math.sqrt(2 * math.pi))
    return emit("Mul", gradient, emit("Add", _normal_cdf(emit, x), emit("Mul", x, density)))


# Layer norm


def _last_mean(emit: Emitter, x: Operand) -> str:
    return emit("ReduceMean", x, emit.graph.integers([-1]), keepdims=True)


@translates("native_layer_norm")
def _layer_norm(
    emit: Emitter, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[str]:
    """The result, the mean, and one over the deviation."""
    if x.ndim != 2 or len(shape) != 1 or weight is None or bias is None:
        raise Unsupported("this form of layer norm")
    emit = emit.with_result(x)
    mean = _last_mean(emit, x)
    centred = emit("Sub", x, mean)
    variance = _last_mean(emit, emit("Mul", centred, centred))
    scale = emit("Reciprocal", emit("Sqrt", emit("Add", variance, eps)))
    scale = emit("Add", scale, emit("Sub", variance, variance))  # an overflow must show, as a NaN
    return [emit("Add", emit("Mul", emit("Mul", centred, scale), weight), bias), mean, scale]


@translates("native_layer_norm_backward")
def _layer_norm_backward(
    emit: Emitter,
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor,
    bias: Tensor,
    wanted: Sequence[bool],
) -> list[str]:
    """The gradients of the input, the weight and the bias."""
    emit = emit.with_result(x)
    unit = emit("Mul", emit("Sub", x, mean), scale)
    inner = emit("Mul", gradient, weight)
    along = emit("Mul", unit, _last_mean(emit, emit("Mul", inner, unit)))
    of_input = emit("Mul", emit("Sub", emit("Sub", inner, _last_mean(emit, inner)), along), scale)
    rows = emit.graph.integers([0])
    of_weight = emit("ReduceSum", emit("Mul", gradient, unit), rows, keepdims=False)
    return [of_input, of_weight, emit("ReduceSum", gradient, rows, keepdims=False)]


# Losses


def _reduced(emit: Emitter, terms: str, reduction: int) -> str:
    if reduction == _NO_REDUCTION:
        return terms
    return emit("ReduceMean" if reduction == _MEAN else "ReduceSum", terms, keepdims=False)


def _spread(emit: Emitter, gradient: Tensor, slopes: str, reduction: int) -> str:
    return emit("Mul", slopes, scaled(emit, gradient, 1 / emit.result.numel() if reduction == _MEAN else 1))


@translates("mse_loss")
def _mse(emit: Emitter, x: Tensor, target: Tensor, reduction: int = _MEAN) -> str:
    error = emit("Sub", x, target)
    return _reduced(emit, emit("Mul", error, error), reduction)


@translates("mse_loss_backward")
def _mse_backward(emit: Emitter, gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> str:
    return _spread(emit, gradient, emit("Mul", emit("Sub", x, target), 2), reduction)


@translates("huber_loss")
def _huber(emit: Emitter, x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> str:
    error = emit("Sub", x, target)
    slope = emit("Clip", error, -delta, delta)
    return _reduced(emit, emit("Mul", slope, emit("Sub", error, emit("Mul", slope, 0.5))), reduction)


@translates("huber_loss_backward")
def _huber_backward(
    emit: Emitter, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> str:
    return _spread(emit, gradient, emit("Clip", emit("Sub", x, target), -delta, delta), reduction)
