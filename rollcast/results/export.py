"""`rollcast export --onnx`: the greedy policy as one file that takes and gives the env's own values."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.agent import Agent, load
from rollcast.outputs import require_replaceable
from rollcast_policy.compiler.graph import open_session
from rollcast_policy.networks.normaliser import Normaliser
from rollcast_proto.errors import RollcastError, UsageError, missing_extra
from rollcast_proto.spaces import Array, Part
from rollcast_runtime.files import replace_file

_CHECKED_BATCHES = (1, 7, 64)


def _name(role: str, part: Part) -> str:
    return f"{role}.{part.name}" if part.path else role


def _ports(part: Part) -> list[str]:
    """Items come as their count, an edge's two nodes, and each of their fields, all padded to the bound."""
    name = _name("observation", part)
    if part.kind != "items":
        return [name]
    return [
        f"{name}.length",
        *[f"{name}.links"] * part.is_edges,
        *(_name(name, field) for field in part.fields),
    ]


def _table(part: Part, lengths: Tensor, arrays: Sequence[Tensor]) -> Tensor:
    """Whatever lies in the padding is dropped."""
    present = (torch.arange(part.shape[0]) < lengths[:, None]).unsqueeze(2)
    columns = [present, *arrays[: part.is_edges]]
    for field, x in zip(part.fields, arrays[part.is_edges :], strict=True):
        x = x.reshape(-1, part.shape[0], field.size)
        columns.append(x - torch.tensor(field.starts) if field.kind == "choice" else x)
    return torch.where(present, torch.cat([column.float() for column in columns], 2), 0.0)


def _padded_example(part: Part, rows: int, random: np.random.Generator) -> list[Array]:
    bound = part.shape[0]
    lengths = random.integers(2, bound + 1, rows) if bound > 1 else np.ones(rows, np.int64)
    if part.kind == "text":
        return [
            (random.integers(97, 123, (rows, bound)) * (np.arange(bound) < lengths[:, None])).astype(np.uint8)
        ]
    arrays = [lengths, *[random.integers(min(2, bound), size=(rows, bound, 2))] * part.is_edges]
    for field in part.fields:
        size = rows, bound, field.size
        values = (
            random.integers(field.sizes, size=size) + field.starts if field.discrete else random.random(size)
        )
        dtype = np.int8 if field.kind == "bits" else field.wire_dtype
        arrays.append(values.reshape(rows, bound, *field.shape).astype(dtype))
    return arrays


class _Portable(nn.Module):
    """The policy, with the env server's conversions of observations and actions around it."""

    def __init__(self, saved: Agent) -> None:
        super().__init__()
        self.policy = saved.module
        self._spec = saved.spec
        self._frames = saved.config.env.frame_stack
        self._seen = [part for part in saved.spec.observation if not saved.config.policy.hides(part)]
        self.input_names = [name for part in self._seen for name in _ports(part)]
        self.input_names += ["mask"] * saved.spec.masked + ["state"] * bool(saved.module.state_size)
        self.output_names = [_name("action", part) for part in saved.spec.action]
        self.output_names += ["next_state"] * bool(saved.module.state_size)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, named = self._spec, dict(zip(self.input_names, inputs, strict=True))
        observations = [
            self._to_wire(part, *(named[name] for name in _ports(part)))
            if part in self._seen
            else self._blank(part, inputs[0])
            for part in spec.observation
        ]
        actions, _, _, state = self.policy.greedy(observations, named.get("mask"), named.get("state"))
        outputs, next_column = [], {False: 0, True: spec.continuous}
        for part in spec.action:
            first = next_column[part.discrete]
            next_column[part.discrete] += part.size
            outputs.append(self._to_env(part, actions[:, first : first + part.size]))
        return (*outputs, *([] if state is None else [state]))

    def example(self, rows: int, random: np.random.Generator) -> list[Array]:
        """Random inputs, with Boxes spread as the normaliser saw them in training."""
        arrays: list[Array] = []
        stack = (self._frames,) if self._frames > 1 else ()
        for part, module in zip(self._spec.observation, self.policy.inputs.parts, strict=True):
            if part not in self._seen:
                continue
            if part.padded:
                arrays += _padded_example(part, rows, random)
                continue
            shape = (rows, *stack, *part.shape)
            values: Array
            if part.discrete:
                values = random.integers(part.sizes, size=(rows * self._frames, part.size)) + part.starts
            elif part.kind == "image":
                values = random.random(shape) * (part.high[0] or 1)
            else:
                values = random.standard_normal((rows, *part.stacked_shape(self._frames)))
                if isinstance(module, Normaliser):
                    values = module.mean.numpy() + module.deviation.numpy() * values
                elif "int" in part.dtype:  # it may hold ids
                    values = values > 0
            arrays.append(values.reshape(shape).astype(np.int8 if part.kind == "bits" else part.wire_dtype))
        if self._spec.masked:
            arrays.append(random.random((rows, sum(self._spec.choices))) < 0.7)
        if size := self.policy.state_size:
            arrays.append(random.uniform(-1, 1, (rows, size)).astype(np.float32))
        return arrays

    def _blank(self, part: Part, other: Tensor) -> Tensor:
        """In place of a part that only the critic sees."""
        shape = (other.shape[0], *part.stacked_shape(self._frames))
        return torch.zeros(shape, dtype=getattr(torch, part.wire_dtype.name))

    def _to_wire(self, part: Part, x: Tensor, *rest: Tensor) -> Tensor:
        if part.kind == "items":
            return _table(part, x, rest)
        if part.channels_last:
            x = x.movedim(-1, -3)
        x = x.reshape(-1, *part.stacked_shape(self._frames))
        return x - torch.tensor(part.starts * self._frames) if part.kind == "choice" else x

    def _to_env(self, part: Part, x: Tensor) -> Tensor:
        if part.discrete:
            x = x.long() + torch.tensor(part.starts)
        else:
            low, high = (torch.tensor(bound, dtype=torch.float32) for bound in part.bounds())
            x = torch.minimum(torch.maximum(x if part.dtype.startswith("float") else x.round(), low), high)
        return x.reshape(-1, *part.shape).to(getattr(torch, part.dtype))


def export_onnx(run: Path, path: Path, at: str = "last", agent: str | None = None) -> str:
    """Write the file, and describe its inputs and outputs. A game's policies are named in their files'."""
    try:
        import onnxscript  # noqa: F401
    except ImportError:
        raise missing_extra("rollcast export", "onnx") from None
    whole = load(run, at)
    if agent is not None or len(whole.policies) < 2:
        return _export(whole.of(agent), path)
    files = {
        path.with_stem(f"{path.stem}.{quote(name, safe='')}"): own for name, own in whole.policies.items()
    }
    return "\n".join(_export(own, file) for file, own in files.items())


def _export(saved: Agent, path: Path) -> str:
    require_replaceable(path, ".onnx")
    module, random = _Portable(saved).eval().requires_grad_(False), np.random.default_rng(0)
    model = _convert(module, [torch.from_numpy(array) for array in module.example(3, random)])
    about = {"env": saved.config.env.id, "steps": saved.steps, "frame_stack": saved.config.env.frame_stack}
    model.metadata_props.add(key="rollcast", value=json.dumps(about))
    data = model.SerializeToString()
    session = open_session(data)
    if any(isinstance(port.shape[0], int) for port in session.get_inputs()):
        raise RollcastError(
            "this policy fixes its number of rows, as len(x) does in an export. Write x.shape[0] instead."
        )
    _require_agreement(module, session, random)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}.") from None
    ports = [("input", session.get_inputs()), ("output", session.get_outputs())]
    return "\n".join(
        [str(path), *(f"  {way} {p.name}: {p.type} {p.shape}" for way, items in ports for p in items)]
    )


def _convert(module: _Portable, example: list[Tensor]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                module,
                tuple(example),
                input_names=module.input_names,
                output_names=module.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in example),),
                dynamo=True,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RollcastError(f"torch cannot export this policy: {error.__cause__ or error}") from None
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # these hold stack traces, with this machine's paths
        del node.metadata_props[:]
    return model


def _require_agreement(module: _Portable, session: Any, random: np.random.Generator) -> None:
    differing = 0
    for rows in _CHECKED_BATCHES:
        inputs = module.example(rows, random)
        theirs = session.run(None, dict(zip(module.input_names, inputs, strict=True)))
        with torch.no_grad():
            ours = module(*map(torch.from_numpy, inputs))
        close = [
            np.isclose(a, b.numpy(), 1e-3, 1e-4).reshape(rows, -1) for a, b in zip(theirs, ours, strict=True)
        ]
        differing += int((~np.concatenate(close, 1).all(1)).sum())
    if differing > 1:  # rounding may tip one near tie between two actions
        raise RollcastError(
            f"ONNX Runtime disagrees with the policy on {differing} of {sum(_CHECKED_BATCHES)} observations, "
            "so nothing was written. A policy.factory module may use an operation that does not export."
        )
