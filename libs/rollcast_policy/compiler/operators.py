"""Torch's operations as ONNX nodes. A function that uses one that is missing here is run by torch.

Each translation takes an `Emitter`, and then the operation's own arguments. It gives its result's name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rollcast_policy.compiler.emitter import Emitter, Operand
from rollcast_policy.compiler.graph import ELEMENT_TYPES, Unsupported
from rollcast_proto.spaces import FLOAT32_INTEGERS

Translation = TypeVar("Translation", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}


def translates(*names: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translation))
        return translation

    return register


def _alike(kind: str) -> Callable[..., str]:
    return lambda emit, *operands: emit(kind, *operands)


def _comparison(kind: str) -> Callable[..., str]:
    def compare(emit: Emitter, a: Tensor, b: Tensor | float) -> str:
        dtype = torch.result_type(a, b)
        return emit(kind, emit.typed(a, dtype), emit.typed(b, dtype))

    return compare


_SAME_MEANING = {
    "abs": "Abs", "bitwise_and": "And", "bitwise_not": "Not", "bitwise_or": "Or", "div": "Div", "exp": "Exp",
    "log": "Log", "logical_and": "And", "logical_not": "Not", "logical_or": "Or", "maximum": "Max",
    "minimum": "Min", "mul": "Mul", "neg": "Neg", "reciprocal": "Reciprocal", "sgn": "Sign", "sign": "Sign",
    "sqrt": "Sqrt",
}  # fmt: skip
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}
OPERATORS.update({name: _alike(kind) for name, kind in _SAME_MEANING.items()})
OPERATORS.update({name: _comparison(kind) for name, kind in _COMPARISONS.items()})


# Arithmetic


def scaled(emit: Emitter, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else emit("Mul", x, factor)


@translates("add")
def _add(emit: Emitter, a: Tensor, b: Operand, alpha: float = 1) -> str:
    return emit("Add", a, scaled(emit, b, alpha))


@translates("sub")
def _sub(emit: Emitter, a: Tensor, b: Operand, alpha: float = 1) -> str:
    return emit("Sub", a, scaled(emit, b, alpha))


@translates("rsub")
def _rsub(emit: Emitter, a: Tensor, b: Operand, alpha: float = 1) -> str:
    return emit("Sub", b, scaled(emit, a, alpha))


@translates("pow")
def _pow(emit: Emitter, x: Operand, exponent: Operand) -> str:
    if not isinstance(exponent, Tensor) and exponent == 1:
        return emit.typed(x, emit.result.dtype)
    if not isinstance(exponent, Tensor) and abs(float(exponent)) == 0.5:  # as torch: the root of -inf is NaN
        root = emit("Sqrt", x)
        return root if float(exponent) > 0 else emit("Reciprocal", root)
    return emit("Pow", x, exponent)


@translates("clamp", "clamp_min")
def _clamp(emit: Emitter, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> str:
    if not (isinstance(min, Tensor) or isinstance(max, Tensor)):
        if not emit.result.is_floating_point():
            return emit("Clip", x, "" if min is None else min, "" if max is None else max)
        # A bound that is left out would be the largest finite number.
        return emit("Clip", x, -math.inf if min is None else min, math.inf if max is None else max)
    raised = x if min is None else emit("Max", x, min)
    return emit("Identity", raised) if max is None else emit("Min", raised, max)


@translates("ne")
def _ne(emit: Emitter, a: Tensor, b: Tensor | float) -> str:
    return emit("Not", _comparison("Equal")(emit, a, b))


@translates("remainder")
def _remainder(emit: Emitter, x: Tensor, divisor: Operand) -> str:
    if emit.result.is_floating_point() or isinstance(divisor, Tensor):
        raise Unsupported("a remainder of floats, or by a tensor")
    return emit("Mod", x, divisor)


@translates("rsqrt")
def _rsqrt(emit: Emitter, x: Tensor) -> str:
    return emit("Reciprocal", emit("Sqrt", x))


@translates("where")
def _where(emit: Emitter, condition: Tensor, a: Operand, b: Operand) -> str:
    return emit("Where", emit.name_of(condition), a, b)


@translates("masked_fill")
def _masked_fill(emit: Emitter, x: Tensor, mask: Tensor, value: Operand) -> str:
    return _where(emit, mask, value, x)


# Products and sums


@translates("mm")
def _mm(emit: Emitter, a: Tensor, b: Tensor, bias: Tensor | None = None) -> str:
    plain_a, plain_b = emit.transposed_from(a), emit.transposed_from(b)
    if (
        b.shape[1] == 1
    ):  # a value head: one row times a matrix has a kernel of its own, and one column has none
        row = emit("Gemm", emit.reshaped(b, (1, -1)), plain_a or a, transB=not plain_a)
        if bias is not None:  # to the row, since a column is added to number by number
            row = emit("Add", row, emit.reshaped(bias, (1, -1)))
        return emit.reshaped(row, (-1, 1))
    if plain_a and not plain_b and bias is None and len(a) > 2 * b.shape[1]:
        # A first layer's weight gradient: the product is twice as quick with its long side along the rows.
        return emit("Transpose", emit("Gemm", b, plain_a, transA=True), perm=[1, 0])
    operands = [plain_a or a, plain_b or b, *([] if bias is None else [bias])]
    return emit("Gemm", *operands, transA=bool(plain_a), transB=bool(plain_b))


@translates("bmm")
def _bmm(emit: Emitter, a: Tensor, b: Tensor) -> str:
    return emit("MatMul", a, b)


@translates("addmm")
def _addmm(emit: Emitter, bias: Tensor, a: Tensor, b: Tensor) -> str:
    return _mm(emit, a, b, bias)


@translates("convolution")
def _convolution(
    emit: Emitter,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> str:
    if transposed or not len(stride) == len(padding) == len(dilation) == x.ndim - 2:
        raise Unsupported("this form of convolution")
    operands = [x, weight] if bias is None else [x, weight, bias]
    return emit(
        "Conv", *operands, strides=stride, pads=[*padding, *padding], dilations=dilation, group=groups
    )


@translates("sum")
def _sum(
    emit: Emitter, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None
) -> str:
    axes = sorted(axis % max(1, x.ndim) for axis in dim) if dim else list(range(x.ndim))
    summed = math.prod(x.shape[axis] for axis in axes)
    # Over the first or the last axes, a product with ones is several times quicker than `ReduceSum`.
    if summed == 1:
        return emit.reshaped(x, emit.result.shape)
    if x.dtype == torch.bool and not emit.result.is_floating_point() and summed < FLOAT32_INTEGERS:
        count = emit.graph.node(
            "ReduceSum", emit.typed(x, torch.float32), emit.graph.integers(axes), keepdims=keepdim
        )
        return emit.graph.node("Cast", count, to=ELEMENT_TYPES[emit.result.dtype])
    if x.dtype == emit.result.dtype == torch.float32 and summed < x.numel():
        ones = emit.graph.constant(torch.ones(1, summed))
        if axes == list(range(len(axes))):
            return emit.reshaped(emit("Gemm", ones, emit.reshaped(x, (summed, -1))), emit.result.shape)
        if axes == list(range(x.ndim - len(axes), x.ndim)):
            rows = emit.reshaped(x, (-1, summed))
            return emit.reshaped(emit("Gemm", ones, rows, transB=True), emit.result.shape)
    return emit("ReduceSum", x, emit.graph.integers(axes), keepdims=keepdim)


@translates("mean")
def _mean(emit: Emitter, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> str:
    return emit("ReduceMean", x, emit.graph.integers(dim or list(range(x.ndim))), keepdims=keepdim)


@translates("amax")
def _amax(emit: Emitter, x: Tensor, dim: Sequence[int], keepdim: bool = False) -> str:
    axes = emit.graph.integers(dim or list(range(x.ndim)))
    largest = emit("ReduceMax", x, axes, keepdims=keepdim)
    if not x.is_floating_point():
        return largest
    # `ReduceMax` passes over a NaN. This is zero without one.
    return emit("Add", largest, emit("ReduceSum", emit("Clip", x, 0, 0), axes, keepdims=keepdim))


@translates("argmax")
def _argmax(emit: Emitter, x: Tensor, dim: int, keepdim: bool = False) -> str:
    return emit("ArgMax", emit.name_of(x), axis=dim, keepdims=keepdim)


# Shapes and indices


@translates("alias", "clone", "detach", "_to_copy")
def _same(emit: Emitter, x: Tensor, **layout: Any) -> str:
    return emit.typed(x, emit.result.dtype)


@translates("view", "_unsafe_view", "squeeze", "unsqueeze")
def _view(emit: Emitter, x: Tensor, *how: Any) -> str:
    if x.dtype != emit.result.dtype:
        raise Unsupported("a view as another dtype")
    return emit.name_of(x) if x.shape == emit.result.shape else emit.reshaped(x, emit.result.shape)


@translates("expand")
def _expand(emit: Emitter, x: Tensor, *how: Any) -> str:
    return emit("Expand", x, emit.graph.integers(emit.result.shape))


@translates("permute")
def _permute(emit: Emitter, x: Tensor, dims: Sequence[int]) -> str:
    order = [axis % x.ndim for axis in dims]
    if (moved := [axis for axis in order if x.shape[axis] > 1]) == sorted(moved):
        return _view(emit, x)
    return (order == [1, 0] and emit.transposed_from(x)) or emit("Transpose", x, perm=order)


@translates("t")
def _t(emit: Emitter, x: Tensor) -> str:
    return _permute(emit, x, range(x.ndim)[::-1])


@translates("transpose")
def _transpose(emit: Emitter, x: Tensor, first: int, second: int) -> str:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(emit, x, order)


@translates("slice")
def _slice(
    emit: Emitter, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> str:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    if (start, end, step) == (0, x.shape[dim], 1):
        return emit.name_of(x)
    return emit.graph.node(
        "Slice", emit.name_of(x), *(emit.graph.integers([n]) for n in (start, end, dim, step))
    )


@translates("split", "split_with_sizes")
def _split(emit: Emitter, x: Tensor, how: Any, dim: int = 0) -> list[str]:
    sizes = [piece.shape[dim] for piece in emit.result]
    return emit.graph.split(emit.name_of(x), sizes, dim) if len(sizes) > 1 else [emit.name_of(x)]


@translates("slice_backward")
def _slice_backward(
    emit: Emitter, gradient: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> str:
    start, end, step = slice(start, end, step).indices(sizes[dim])
    if step != 1:
        raise Unsupported("the gradient of a slice with a step")
    later_axes = gradient.ndim - 1 - dim % gradient.ndim
    return _pad(emit, gradient, [0, 0] * later_axes + [start, sizes[dim] - end])


@translates("constant_pad_nd")
def _pad(emit: Emitter, x: Tensor, pad: Sequence[int], value: float = 0) -> str:
    """Every axis is listed, since ONNX Runtime overlooks Pad's `axes` when it moves a transpose."""
    if min(pad) < 0:
        return _crop(emit, x, pad)
    untouched = [0] * (x.ndim - len(pad) // 2)
    before, after = pad[::2][::-1], pad[1::2][::-1]
    return emit("Pad", x, emit.graph.integers([*untouched, *before, *untouched, *after]), value)


def _crop(emit: Emitter, x: Tensor, pad: Sequence[int]) -> str:
    """A negative pad, as in the gradient of a positive one."""
    if max(pad) > 0:
        raise Unsupported("a pad that also crops")
    axes = [x.ndim - 1 - place for place in range(len(pad) // 2)]
    starts = [-before for before in pad[::2]]
    ends = [x.shape[axis] + after for axis, after in zip(axes, pad[1::2], strict=True)]
    return emit("Slice", x, *map(emit.graph.integers, (starts, ends, axes)))


@translates("select")
def _select(emit: Emitter, x: Tensor, dim: int, index: int) -> str:
    return emit("Gather", x, emit.graph.integers(index), axis=dim)


@translates("unbind")
def _unbind(emit: Emitter, x: Tensor, dim: int = 0) -> list[str]:
    return [_select(emit.with_result(x), x, dim, index) for index in range(x.shape[dim])]


@translates("select_backward")
def _select_backward(emit: Emitter, gradient: Tensor, sizes: Sequence[int], dim: int, index: int) -> str:
    dim, index = dim % len(sizes), index % sizes[dim]
    kept = emit.reshaped(gradient, [*sizes[:dim], 1, *sizes[dim + 1 :]])
    before = [index * (axis == dim) for axis in range(len(sizes))]
    after = [(size - index - 1) * (axis == dim) for axis, size in enumerate(sizes)]
    return emit("Pad", kept, emit.graph.integers([*before, *after]), 0)


@translates("cat")
def _cat(emit: Emitter, tensors: Sequence[Tensor], dim: int = 0) -> str:
    return emit("Concat", *tensors, axis=dim) if len(tensors) > 1 else _same(emit, tensors[0])


@translates("stack")
def _stack(emit: Emitter, tensors: Sequence[Tensor], dim: int = 0) -> str:
    axis = emit.graph.integers([dim])
    return emit("Concat", *(emit("Unsqueeze", tensor, axis) for tensor in tensors), axis=dim)


@translates("index_select")
def _index_select(emit: Emitter, x: Tensor, dim: int, index: Tensor) -> str:
    return emit("Gather", x, emit.reshaped(emit.indices(index), [-1]), axis=dim)


@translates("index_add")
def _index_add(emit: Emitter, x: Tensor, dim: int, index: Tensor, source: Tensor) -> str:
    if not dim % x.ndim:  # whole rows at a time
        return emit("ScatterND", x, emit.reshaped(emit.indices(index), [-1, 1]), source, reduction="add")
    along = [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    places = emit("Expand", emit.reshaped(emit.indices(index), along), emit.graph.integers(source.shape))
    return emit("ScatterElements", x, places, source, axis=dim, reduction="add")


@translates("embedding")
def _embedding(emit: Emitter, table: Tensor, index: Tensor, *for_backward: Any) -> str:
    return emit("Gather", table, emit.indices(index), axis=0)


@translates("embedding_dense_backward")
def _embedding_backward(
    emit: Emitter, gradient: Tensor, index: Tensor, rows: int, padding: int, scaled: bool
) -> str:
    if padding >= 0 or scaled:
        raise Unsupported("an embedding with a padding row, or with scaled gradients")
    flat, places = (index.numel(), gradient.shape[-1]), emit.reshaped(emit.indices(index), [-1, 1])
    zeros = emit("Expand", 0.0, emit.graph.integers(emit.result.shape))
    return emit("ScatterND", zeros, places, emit.reshaped(gradient, flat), reduction="add")


@translates("gather")
def _gather(emit: Emitter, x: Tensor, dim: int, index: Tensor) -> str:
    return emit("GatherElements", x, emit.indices(index), axis=dim)


@translates("scatter_reduce")
def _scatter_largest(emit: Emitter, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> str:
    whole_rows = (
        index.ndim == 2 and not index.stride(1) and index.shape == source.shape == (len(index), x.shape[1])
    )
    if dim or reduce != "amax" or not whole_rows or not x.is_floating_point():
        raise Unsupported("this form of scatter_reduce")
    node = emit.graph.nodes.get(emit.name_of(index))
    if node is None or node.kind != "Expand":
        raise Unsupported("an index for scatter_reduce that was not expanded in sight")
    column = emit.graph.node("Expand", emit.checked(node.inputs[0]), emit.graph.integers([len(index), 1]))
    largest = emit("ScatterND", x, column, source, reduction="max")
    return emit("ScatterND", largest, column, emit("Clip", source, 0, 0), reduction="add")  # for any NaN


@translates("scatter_add")
def _scatter_add(emit: Emitter, x: Tensor, dim: int, index: Tensor, source: Tensor) -> str:
    if source.shape != index.shape:
        raise Unsupported("a scatter from a larger source")
    return emit("ScatterElements", x, emit.indices(index), source, axis=dim, reduction="add")
