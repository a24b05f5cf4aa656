"""A policy as one torch module that takes and gives the env's own values, which is what an export holds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.agent import Agent
from rollcast_policy.networks.normaliser import Normaliser
from rollcast_proto.gate import ActionGate
from rollcast_proto.packing import LARGEST_REWARD
from rollcast_proto.spaces import FLOAT32_INTEGERS, Array, Part

_MOST_ROUNDING = 0.01
"""An input is float32 if that rounds it by no more than this share of its standard deviation."""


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
    dtype = getattr(torch, part.wire_dtype.name)
    return torch.where(present, torch.cat([column.to(dtype) for column in columns], 2), 0.0)


def _padded_example(part: Part, wide: bool, rows: int, random: np.random.Generator) -> list[Array]:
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
        arrays.append(values.reshape(rows, bound, *field.shape).astype(_input_dtype(field, wide)))
    return arrays


def _input_dtype(part: Part, wide: bool) -> Any:
    if part.kind == "bits":
        return np.int8
    return np.float32 if part.wide and not wide else part.wire_dtype


def _needs_digits(saved: Agent, part: Part, module: nn.Module) -> bool:
    """Whether this policy would notice if the part's numbers came as float32."""
    if isinstance(module, Normaliser):
        return bool((module.mean.abs() / FLOAT32_INTEGERS > _MOST_ROUNDING * module.deviation).any())
    return saved.config.policy.leaves_raw(part)


def _is_usable(part: Part, x: Tensor, frames: int) -> Tensor:
    """[B], for a part as on the wire."""
    if part.kind == "choice":
        fits = (x >= 0) & (x < torch.tensor(part.sizes * frames))
    else:
        fits = x.abs() <= LARGEST_REWARD
    return fits.flatten(1).all(1)


class Portable(nn.Module):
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
        self.output_names += ["next_state"] * bool(saved.module.state_size) + ["valid"]
        self._gate = ActionGate(saved.spec, torch)
        pairs = zip(saved.spec.observation, saved.module.inputs.parts, strict=True)
        self._wide = [part for part, module in pairs if _needs_digits(saved, part, module)]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, named = self._spec, dict(zip(self.input_names, inputs, strict=True))
        observations = [
            self._to_wire(part, *(named[name] for name in _ports(part)))
            if part in self._seen
            else self._blank(part, inputs[0])
            for part in spec.observation
        ]
        mask, state = named.get("mask"), named.get("state")
        decision = self.policy.greedy(observations, mask, state)
        actions = decision.actions.float()
        valid = self._gate.allows(actions, mask)
        for part, x in zip(spec.observation, observations, strict=True):
            if part in self._seen and (part.kind == "choice" or x.is_floating_point()):
                valid = valid & _is_usable(part, x, self._frames)
        states = []
        if state is not None and decision.state is not None:
            valid = valid & state.isfinite().all(1) & decision.state.isfinite().all(1)
            states = [torch.where(valid[:, None], decision.state, state)]
        actions = torch.where(valid[:, None], actions, self._legal_actions(actions, mask))
        return *self._gate.leaves(actions), *states, valid

    def _legal_actions(self, like: Tensor, mask: Tensor | None) -> Tensor:
        """A file cannot raise, so it gives the middle of each Box, and the first option that is allowed."""
        spec = self._spec
        columns = [self.policy.action_centre.expand(like.shape[0], -1)] if spec.continuous else []
        if mask is not None:
            columns += [own.float().argmax(1, keepdim=True).float() for own in mask.split(spec.choices, 1)]
        elif spec.choices:
            columns.append(torch.zeros_like(like[:, spec.continuous :]))
        return torch.cat(columns, 1)

    def example(self, rows: int, random: np.random.Generator) -> list[Array]:
        """Random inputs, with Boxes spread as the normaliser saw them in training."""
        arrays: list[Array] = []
        stack = (self._frames,) if self._frames > 1 else ()
        for part, module in zip(self._spec.observation, self.policy.inputs.parts, strict=True):
            if part not in self._seen:
                continue
            if part.padded:
                arrays += _padded_example(part, part in self._wide, rows, random)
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
            arrays.append(values.reshape(shape).astype(_input_dtype(part, part in self._wide)))
        if self._spec.masked:
            scores = [random.random((rows, size)) for size in self._spec.choices]
            arrays.append(np.hstack([own >= 0.3 * own.max(1, keepdims=True) for own in scores]))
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
