"""A function of tensors with fixed shapes, bound to the memory that it reads and writes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import structlog
import torch
from torch import Tensor

from rollcast_policy.compiler.graph import ELEMENT_TYPES, Unsupported
from rollcast_policy.compiler.recording import Recording

log = structlog.get_logger()

Function = Callable[..., Sequence[Tensor]]
Inputs = Sequence[Tensor | None]


class Program:
    """`function`, for inputs shaped like `examples`. Whether it is compiled never depends on their values.

    It reads weights where they lie, so it follows changes to them in place. Python's numbers are fixed.
    """

    def __init__(self, function: Function, examples: Inputs) -> None:
        self._function = function
        self._session: Any = None
        try:
            self._compile(examples)
        except Unsupported as error:
            log.debug("torch runs a function that could not be compiled", because=str(error))

    @property
    def compiled(self) -> bool:
        return self._session is not None

    def bind(self, inputs: Inputs, outputs: Sequence[Tensor]) -> Callable[[], None]:
        """A call that fills `outputs` from `inputs`. Several may run at once."""
        if self._session is None:
            return partial(run_in_torch, self._function, inputs, outputs)
        sources: dict[str | None, Any] = {**self._sources, **dict(zip(self._inputs, inputs, strict=True))}
        binding = self._session.io_binding()
        for port in self._session.get_inputs():
            binding.bind_input(port.name, *_place(sources[port.name]))
        for name, tensor in zip(self._outputs, outputs, strict=True):
            binding.bind_output(name, *_place(tensor))
        return partial(self._replay, binding, (inputs, outputs))

    def _replay(self, binding: Any, kept_alive: object) -> None:
        self._session.run_with_iobinding(binding)

    def _compile(self, examples: Inputs) -> None:
        recording = Recording()
        self._inputs = [None if tensor is None else recording.name_of(tensor) for tensor in examples]
        results = recording.run(self._function, examples)
        graph = recording.graph
        self._outputs = [graph.node("Identity", recording.name_of(tensor)) for tensor in results]
        self._sources: dict[Any, Tensor] = graph.inputs
        self._session = graph.session(dict(zip(self._outputs, results, strict=True)))


def run_in_torch(function: Function, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    results = function(*inputs)
    with torch.no_grad():
        torch._foreach_copy_(list(outputs), list(results))


def _place(tensor: Tensor) -> tuple[Any, ...]:
    assert tensor.is_contiguous()
    return "cpu", 0, ELEMENT_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr()
