"""What a translation writes its ONNX nodes with: it types their operands, and checks their indices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rollcast_policy.compiler.graph import ELEMENT_TYPES, Graph, Unsupported

Operand = Tensor | str | float
"""A recorded tensor, the name of a value, or a number."""


class Emitter:
    """Adds the nodes for one operation, whose true `result` gives their shape and dtype."""

    def __init__(self, graph: Graph, name_of: Callable[[Tensor], str], result: Any) -> None:
        self.graph = graph
        self.name_of = name_of
        self.result = result

    def __call__(self, kind: str, *operands: Operand, **attributes: Any) -> str:
        """A node whose operands all take the result's dtype."""
        names = [self.typed(operand, self.result.dtype) for operand in operands]
        if kind in _ARITHMETIC and (column := _column_beside_a_number(operands)) is not None:
            row = self.graph.integers([-1])  # a last axis of 1 would be broadcast number by number
            flat = self.graph.node(kind, *(self.graph.node("Reshape", name, row) for name in names))
            return self.graph.node("Reshape", flat, self.graph.integers(column.shape))
        return self.graph.node(kind, *names, **attributes)

    def with_result(self, result: Tensor) -> "Emitter":
        """For an operation with several results, all of this one's dtype."""
        return Emitter(self.graph, self.name_of, result)

    def typed(self, operand: Operand, dtype: torch.dtype) -> str:
        if isinstance(operand, str):
            return operand
        if dtype not in ELEMENT_TYPES:
            raise Unsupported(f"a tensor of {dtype}")
        if not isinstance(operand, Tensor):
            return self.graph.constant(operand, dtype)
        name = self.name_of(operand)
        return name if operand.dtype == dtype else self.graph.node("Cast", name, to=ELEMENT_TYPES[dtype])

    def reshaped(self, operand: Operand, shape: Sequence[int]) -> str:
        return self("Reshape", operand, self.graph.integers(shape))

    def indices(self, index: Tensor) -> str:
        return self.checked(self.typed(index, torch.int64))

    def checked(self, name: str) -> str:
        """A negative index, which ONNX would wrap and torch refuses, becomes too large, so a replay fails."""
        if self.graph.stems_from(name, "ArgMax", through=("Cast", "Reshape", "Slice", "Transpose")):
            return name
        return self.graph.node("Max", name, self.graph.node("Mul", name, self.graph.integers(-(2**31))))

    def transposed_from(self, matrix: Tensor) -> str | None:
        """The value that `matrix` is the transpose of, if it was made so."""
        node = self.graph.nodes.get(self.name_of(matrix))
        return (
            node.inputs[0]
            if node and node.kind == "Transpose" and node.attributes["perm"] == [1, 0]
            else None
        )


_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}


def _column_beside_a_number(operands: Sequence[Operand]) -> Tensor | None:
    tensors = [operand for operand in operands if isinstance(operand, Tensor) and operand.ndim]
    if len(tensors) != 1 or any(isinstance(operand, str) for operand in operands):
        return None
    return tensors[0] if tensors[0].shape[-1] == 1 and tensors[0].numel() > 64 else None
