"""An ONNX graph under construction, and the session that runs it."""

import importlib.util
import os
import runpy
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read once, as the library loads

import onnxruntime

RUNTIME_VERSION: str = onnxruntime.__version__

ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float64: 11,
}
"""ONNX's numbers for torch's dtypes."""

PIECE = "Piece"
"""The kind of node that stands for one of a Split's results."""

_OPSET = 18
_IR_VERSION = 8
_MAX_NODES = 30_000
"""A larger graph, as from very long sequences, would take longer to compile than most runs gain."""


def _model_class() -> Any:
    """ONNX's protobuf message alone. Importing the whole package would add a second to every start."""
    package = importlib.util.find_spec("onnx")
    assert package is not None and package.origin is not None
    return runpy.run_path(str(Path(package.origin).with_name("onnx_ml_pb2.py")))["ModelProto"]


_Model = _model_class()


_LOOSE_REWRITES = [
    "AttentionFusion", "BiasGeluFusion", "BiasSoftmaxFusion", "DivMulFusion", "EmbedLayerNormFusion",
    "FastGeluFusion", "GeluFusionL1", "GeluFusionL2", "LayerNormFusionL1", "LayerNormFusionL2",
    "MatMulScaleFusion", "Pad_Fusion", "QuickGeluFusion", "SimplifiedLayerNormFusion", "SkipLayerNormFusion",
]  # fmt: skip
"""ONNX Runtime's rewrites that also take what only looks like their pattern, or that change its overflows."""


def open_session(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more would change the bits
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # as recorded, which the caches like
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], disabled_optimizers=_LOOSE_REWRITES
    )


class Unsupported(Exception):
    """The function does something that cannot be replayed, so torch has to run it."""


def rough(x: Tensor) -> Tensor:
    """Mark `x` as a hidden layer's, whose activation may take a quicker form.

    Its sigmoid or tanh may be off by a few roundings of 1, and its ReLU may assume a finite gradient.
    """
    if not torch.compiler.is_compiling():  # as in an export
        vars(x)["rough"] = True
    return x


class Node(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    attributes: dict[str, Any]


class Graph:
    """Every value has a name, and is an input, a constant, or the one result of a node."""

    def __init__(self) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.constants: dict[str, Tensor] = {}
        self.nodes: dict[str, Node] = {}
        self.rough: dict[str, str] = {}
        """For a value, a quicker one that is a few roundings off. It serves where only products read it."""
        self.tolerant: set[str] = set()
        """The nodes, besides products, to which those roundings do not matter."""
        self.hidden: set[str] = set()
        """The ReLUs of what was marked as `rough`."""
        self._constant_names: dict[Any, str] = {}  # by content
        self._pieces: dict[str, list[str]] = {}  # by the node that splits

    def input(self, example: Tensor) -> str:
        self.inputs[name := f"input{len(self.inputs)}"] = example
        return name

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> str:
        """Equal ones share a name, so that ONNX Runtime merges the nodes that differ in nothing else."""
        tensor = torch.as_tensor(value, dtype=dtype).detach()
        with torch._C.DisableTorchFunction():
            content = tensor.dtype, tensor.shape, tensor.numpy().tobytes()
        name = self._constant_names.setdefault(content, f"constant{len(self.constants)}")
        if name not in self.constants:
            self.constants[name] = tensor.clone()
        return name

    def integers(self, values: Any) -> str:
        return self.constant(values, torch.int64)

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        if len(self.nodes) >= _MAX_NODES:
            raise Unsupported(f"more than {_MAX_NODES:,} operations")
        self.nodes[name := f"value{len(self.nodes)}"] = Node(kind, inputs, attributes)
        return name

    def split(self, name: str, sizes: list[int], axis: int) -> list[str]:
        """One node makes all the pieces, which is far quicker than a node for each."""
        whole = self.node("Split", name, self.integers(sizes), axis=axis)
        self._pieces[whole] = [self.node(PIECE, whole) for _ in sizes]
        return self._pieces[whole]

    def stems_from(self, name: str, kind: str, through: Collection[str]) -> bool:
        """Whether the value is made from this `kind` of node alone, `through` those other kinds."""
        if (node := self.nodes.get(name)) is None or node.kind == kind:
            return node is not None
        sources = node.inputs if node.kind == "Add" else node.inputs[:1]
        return node.kind in through and all(self.stems_from(source, kind, through) for source in sources)

    def session(self, outputs: Mapping[str, Tensor], frozen: Collection[str] = ()) -> Any:
        """A session that computes `outputs` on its caller's thread. Whatever they do not need is left out.

        The `frozen` inputs become constants, with the values that they have now.
        """
        return open_session(self._serialise(outputs, frozen))

    def _needed_nodes(self, outputs: Collection[str]) -> dict[str, Node]:
        needed, exact = set(outputs), set(outputs)
        nodes = {}
        for name, node in reversed(self.nodes.items()):
            if name not in needed:
                continue
            if name in self.rough and name not in exact:
                node = self.nodes[self.rough[name]]
            nodes[name] = node
            needed.update(node.inputs)
            if node.kind != "Gemm" and name not in self.tolerant:
                exact.update(node.inputs)
        return dict(reversed(nodes.items()))

    def _serialise(self, outputs: Mapping[str, Tensor], frozen: Collection[str]) -> bytes:
        nodes = self._needed_nodes(outputs)
        needed = set(outputs).union(*(node.inputs for node in nodes.values()))
        model = _Model(ir_version=_IR_VERSION, opset_import=[{"version": _OPSET}])
        graph = model.graph
        graph.name = "recorded"
        for ports, tensors in ((graph.input, self.inputs), (graph.output, outputs)):
            for name, tensor in tensors.items():
                if name in needed and name not in frozen:
                    shape = {"dim": [{"dim_value": size} for size in tensor.shape]}
                    described = {"elem_type": ELEMENT_TYPES[tensor.dtype], "shape": shape}
                    ports.add(name=name, type={"tensor_type": described})
        for name, tensor in (self.constants | {name: self.inputs[name] for name in frozen}).items():
            if name in needed:
                graph.initializer.add(
                    name=name,
                    dims=tensor.shape,
                    data_type=ELEMENT_TYPES[tensor.dtype],
                    raw_data=tensor.detach().numpy().tobytes(),
                )
        for name, node in nodes.items():
            if node.kind != PIECE:
                attributes = [_attribute(*pair) for pair in node.attributes.items()]
                results = self._pieces.get(name, [name])
                graph.node.add(op_type=node.kind, input=node.inputs, output=results, attribute=attributes)
        return bytes(model.SerializeToString())


def _attribute(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"name": name, "type": "STRING", "s": value.encode()}
    if isinstance(value, float):
        return {"name": name, "type": "FLOAT", "f": value}
    if isinstance(value, int):
        return {"name": name, "type": "INT", "i": int(value)}
    return {"name": name, "type": "INTS", "ints": value}
