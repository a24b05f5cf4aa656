"""A function of tensors with fixed shapes, bound to the memory that it reads and writes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import structlog
import torch
from torch import Tensor

from rollcast_config.timeline import with_values
from rollcast_policy.compiler.graph import ELEMENT_TYPES, Unsupported
from rollcast_policy.compiler.recording import Recording
from rollcast_proto.config import Config

log = structlog.get_logger()

Function = Callable[..., Sequence[Tensor]]
Operands = Sequence[Tensor | None]


class Program:
    """`function`, compiled for inputs shaped like `examples`. Python numbers in it become constants.

    It reads the weights' own memory, so it follows in-place changes. A `frozen` program instead copies
    them into the quickest layout, which convolutions need, and is valid only until they change.
    """

    def __init__(self, function: Function, examples: Operands, frozen: bool = False) -> None:
        self._function = function
        self._frozen = frozen
        self._session: Any = None
        try:
            self._compile(examples)
        except Unsupported as error:
            log.debug("torch runs a function that could not be compiled", because=str(error))

    @property
    def compiled(self) -> bool:
        return self._session is not None

    def refresh(self) -> None:
        """Take the weights as they are now. A frozen program must be bound again afterwards."""
        if self._frozen and self.compiled:
            self._session = self._graph.session(self._outputs, self._weights)

    def bind(self, inputs: Operands, outputs: Sequence[Tensor]) -> Callable[[], None]:
        """A call that fills `outputs` from `inputs`. Several may run at once."""
        if not self.compiled:
            return partial(run_in_torch, self._function, inputs, outputs)
        sources: dict[Any, Any] = self._weights | dict(zip(self._inputs, inputs, strict=True))
        binding = self._session.io_binding()
        for port in self._session.get_inputs():
            binding.bind_input(port.name, *_place(sources[port.name]))
        for name, tensor in zip(self._outputs, outputs, strict=True):
            binding.bind_output(name, *_place(tensor))
        return partial(_replay, self._session, binding, (sources, outputs))

    def _compile(self, examples: Operands) -> None:
        recording = Recording()
        self._inputs = [None if tensor is None else recording.name_of(tensor) for tensor in examples]
        results = recording.run(self._function, examples)
        self._graph = graph = recording.graph
        self._outputs = {graph.node("Identity", recording.name_of(t)): t.detach() for t in results}
        # Detached, they keep their memory alive even if the weights are given other `data`.
        self._weights: dict[Any, Tensor] = {
            name: t.detach() for name, t in graph.inputs.items() if name not in self._inputs
        }
        if not (self._frozen or all(weight.is_contiguous() for weight in self._weights.values())):
            raise Unsupported("a weight that is not contiguous")
        try:
            self._session = graph.session(self._outputs, self._weights if self._frozen else ())
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise Unsupported(str(error)) from None


def _replay(session: Any, binding: Any, kept_alive: object) -> None:
    session.run_with_iobinding(binding)


def run_in_torch(function: Function, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> None:
    results = function(*inputs)
    with torch.no_grad():
        torch._foreach_copy_(list(outputs), list(results))


def _place(tensor: Tensor) -> tuple[Any, ...]:
    assert tensor.is_contiguous()
    return "cpu", 0, ELEMENT_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr()


class LiveSettings:
    """Scheduled settings, as tensors: a program fixes Python's numbers, but reads a tensor anew each time."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self._device = device
        self._tensors: dict[str, Tensor] = {}

    def set(self, values: Mapping[str, float]) -> bool:
        """True if a key is new, so that whatever was compiled with `config` must be compiled again."""
        new = {key: torch.zeros((), device=self._device) for key in values if key not in self._tensors}
        if new:
            self._tensors |= new
            self.config = with_values(self.config, new)
        for key, value in values.items():
            self._tensors[key].fill_(value)
        return bool(new)
