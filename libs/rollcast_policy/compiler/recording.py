"""Traces a function: it runs once, and each operation that torch dispatches is added to a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollcast_policy.compiler import layers  # noqa: F401  (it adds to OPERATORS)
from rollcast_policy.compiler.emitter import Emitter
from rollcast_policy.compiler.graph import ELEMENT_TYPES, Graph, Unsupported
from rollcast_policy.compiler.operators import OPERATORS

_CONSTANTS = {
    "arange", "eye", "full", "full_like", "new_full", "new_ones", "new_zeros",
    "ones", "ones_like", "scalar_tensor", "zeros", "zeros_like",
}  # fmt: skip
"""Operations whose results follow from shapes and numbers alone."""

_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
"""Functions whose results are constants, if they are given Python's numbers alone."""

_IN_PLACE = {
    "abs_", "add_", "clamp_", "clamp_min_", "div_", "elu_", "exp_", "leaky_relu_", "log_", "logical_and_",
    "logical_or_", "masked_fill_", "mul_", "neg_", "pow_", "relu_", "sigmoid_", "silu_", "sqrt_", "sub_",
    "tanh_",
}  # fmt: skip
"""These give what their plain forms do. Others change a shape, or keep a dtype that theirs would not."""

_LEAKS = {"numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__"}
"""Methods that hand a tensor's values to code that no recording sees."""


class Recording(TorchDispatchMode):
    """A tensor from outside the function, such as a weight, becomes one more input of the graph."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.problem: str | None = None
        self.given_numbers = False  # the function that is running now makes a tensor of Python's numbers
        self._names: dict[int, str | None] = {}  # by id; None once a change to another view has outdated it
        self._views: dict[int, list[Tensor]] = {}  # by storage. Keeping them also keeps their ids unique.
        self._outside: set[int] = set()  # the storage of the graph's inputs

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its own compiler, which takes a second

    def run(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any]) -> Sequence[Tensor]:
        try:
            with _LeakWatch(self), self:
                results = function(*inputs)
        except (
            IndexError
        ) as error:  # as when it is given extents that do not hold. Torch will tell a true one
            raise Unsupported(str(error)) from None
        if self.problem is not None:
            raise Unsupported(self.problem)
        return results

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            if _storage(tensor) in self._views.keys() - self._outside:
                raise Unsupported("a view that was made out of sight")
            self._outside.add(_storage(tensor))
            self._remember(tensor, self.graph.input(tensor))
        if (name := self._names[id(tensor)]) is None:
            raise Unsupported("a change in place that shows through another view")
        return name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.problem is None:
            try:
                self._trace(func.overloadpacket.__name__, args, kwargs or {}, result)
            except Exception as error:  # torch has done it, so whatever stands in the way is ours
                self.problem = str(error)
        return result

    def _trace(self, operation: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if operation in _CONSTANTS or (operation == "lift_fresh" and self.given_numbers):
            return self._remember(result, self.graph.constant(result))
        translation = OPERATORS.get(operation.removesuffix("_") if operation in _IN_PLACE else operation)
        if translation is None:
            raise Unsupported(operation)
        names = translation(Emitter(self.graph, self.name_of, result), *args, **kwargs)
        if operation.endswith("_"):
            if _storage(result) in self._outside:
                raise Unsupported("a change to a tensor from outside")
            self._names.update(dict.fromkeys(map(id, self._views[_storage(result)])))
        for tensor, name in [(result, names)] if isinstance(names, str) else zip(result, names, strict=True):
            if tensor is not None:  # a gradient that nothing asked for
                self._remember(tensor, name)

    def _remember(self, tensor: Tensor, name: str) -> None:
        if tensor.dtype not in ELEMENT_TYPES or not tensor.numel():
            raise Unsupported(f"a tensor of {tensor.numel()} {tensor.dtype}")
        self._views.setdefault(_storage(tensor), []).append(tensor)
        self._names[id(tensor)] = name


class _LeakWatch(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _LEAKS:
            self._recording.problem = f"Tensor.{name}"
        self._recording.given_numbers = name in _FROM_DATA and bool(args) and _are_numbers(args[-1])
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._recording.given_numbers = False


def _are_numbers(data: Any) -> bool:
    return all(isinstance(leaf, int | float) for leaf in tree_leaves(data))


def _storage(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        raise Unsupported("a sparse tensor")
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage().data_ptr()
