"""Watching a function run once, and writing down each operation that torch carries out."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rollcast_policy.compiler.graph import ELEMENT_TYPES, Graph, Unsupported
from rollcast_policy.compiler.operators import OPERATORS, Emitter

_CONSTANTS = {
    "arange", "full", "full_like", "lift_fresh", "new_full", "new_ones", "new_zeros",
    "ones", "ones_like", "scalar_tensor", "zeros", "zeros_like",
}  # fmt: skip
"""Operations whose results follow from shapes and numbers alone."""

_LEAKS = {"numpy", "tolist", "data_ptr", "untyped_storage", "__array__", "__dlpack__"}
"""Methods that hand a tensor's values to code that no recording sees."""


class Recording(TorchDispatchMode):
    """A tensor from outside the function, such as a weight, becomes one more input of the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self.problem: str | None = None
        self._names: dict[int, str] = {}
        self._kept: list[Tensor] = []  # so that no id or address is used twice
        self._views: Counter[int] = Counter()  # by the address of their storage
        self._made: set[int] = set()  # the storage of values that were computed

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its own compiler, which takes a second

    def run(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any]) -> Sequence[Tensor]:
        with _LeakWatch(self), self:
            results = function(*inputs)
        if self.problem is not None:
            raise Unsupported(self.problem)
        return results

    def name_of(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            if not tensor.is_contiguous():
                raise Unsupported("a weight that is not contiguous")
            if _address(tensor) in self._made:
                raise Unsupported("a view that was made out of sight")
            self._remember(tensor, self.graph.input(tensor))
            self._views[_address(tensor)] += 1  # its owner sees it too
        return self._names[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.problem is None:
            try:
                self._write_down(func.overloadpacket.__name__, args, kwargs or {}, result)
            except Unsupported as error:
                self.problem = str(error)
        return result

    def _write_down(self, operation: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if operation in _CONSTANTS:
            return self._remember(result, self.graph.constant(result))
        if operation.endswith("_"):
            # A name stands for one value, so a change in place must not show through another view.
            self.name_of(result)
            if self._views[_address(result)] > 1:
                raise Unsupported(f"{operation} on shared memory")
        translation = OPERATORS.get(operation.removesuffix("_"))
        if translation is None:
            raise Unsupported(operation)
        emit = Emitter(self.graph, self.name_of, result)
        try:
            inspect.signature(translation).bind(emit, *args, **kwargs)
        except TypeError:
            raise Unsupported(f"this form of {operation}") from None
        names = translation(emit, *args, **kwargs)
        for tensor, name in [(result, names)] if isinstance(names, str) else zip(result, names, strict=True):
            if not self._views[_address(tensor)] and tensor.numel():
                self._made.add(_address(tensor))
            self._remember(tensor, name)

    def _remember(self, tensor: Tensor, name: str) -> None:
        if tensor.dtype not in ELEMENT_TYPES or tensor.layout != torch.strided:
            raise Unsupported(f"a tensor of {tensor.dtype}")
        if id(tensor) not in self._names:
            self._kept.append(tensor)
            self._views[_address(tensor)] += 1
        self._names[id(tensor)] = name


class _LeakWatch(TorchFunctionMode):
    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _LEAKS:
            self._recording.problem = f"Tensor.{name}"
        return func(*args, **(kwargs or {}))


def _address(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage().data_ptr()
