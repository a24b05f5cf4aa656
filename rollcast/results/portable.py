"""The torch module that is exported: a policy that takes raw observations and returns the env's actions."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from rollcast.agent import Agent
from rollcast_policy.networks.normaliser import Normaliser
from rollcast_proto.gate import ActionGate
from rollcast_proto.packing import LARGEST_REWARD
from rollcast_proto.padding import ITEMS, array_parts, label, to_wire
from rollcast_proto.spaces import FLOAT32_INTEGERS, Array, Part

_MOST_ROUNDING = 0.01
"""An input is float32 if that rounds it by no more than this share of its standard deviation."""


def _ports(part: Part) -> list[str]:
    """The names of a part's inputs. Those of an item's fields follow the part's own name directly."""
    name = label("observation", part)
    return [label("observation", own).replace(f"{name}.{ITEMS}", name, 1) for own in array_parts(part)]


def _random_values(
    part: Part,
    rows: tuple[int, ...],
    wide: bool,
    random: np.random.Generator,
    module: nn.Module | None = None,
) -> Array:
    """Random inputs [*rows, *part.shape]. A Box is drawn with its normaliser's statistics."""
    values: Array
    if part.discrete:
        values = random.integers(part.sizes, size=(*rows, part.size)) + part.starts
    elif part.kind == "image":
        values = random.random((*rows, part.size)) * (part.high[0] or 1)
    else:
        values = random.standard_normal((*rows, part.size)).reshape(rows[0], -1)
        if isinstance(module, Normaliser):
            values = module.mean.numpy().ravel() + module.deviation.numpy().ravel() * values
        elif "int" in part.dtype:  # it may hold ids
            values = values > 0
    dtype = np.int8 if part.kind == "bits" else np.float32 if part.wide and not wide else part.wire_dtype
    return values.reshape(*rows, *part.shape).astype(dtype)


def _random_padded(part: Part, rows: int, wide: bool, random: np.random.Generator) -> list[Array]:
    bound = part.shape[0]
    lengths = random.integers(min(2, bound), bound + 1, rows)
    if part.kind == "text":
        return [random.integers(97, 123, (rows, bound), np.uint8) * (np.arange(bound) < lengths[:, None])]
    links = [random.integers(min(2, bound), size=(rows, bound, 2))] * part.is_edges
    return [lengths, *links, *(_random_values(field, (rows, bound), wide, random) for field in part.fields)]


def _needs_float64(saved: Agent, part: Part, module: nn.Module) -> bool:
    """Whether this policy would notice if the part's numbers came as float32."""
    if isinstance(module, Normaliser):
        return bool((module.mean.abs() / FLOAT32_INTEGERS > _MOST_ROUNDING * module.deviation).any())
    return saved.config.policy.leaves_raw(part)


def _is_usable(part: Part, x: Tensor, frames: int) -> Tensor:
    """Whether each row [B] of a part in the wire format is finite and, if discrete, in its space."""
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
        self.output_names = [label("action", part) for part in saved.spec.action]
        self.output_names += ["next_state"] * bool(saved.module.state_size) + ["valid"]
        self._gate = ActionGate(saved.spec, torch)
        pairs = zip(saved.spec.observation, saved.module.inputs.parts, strict=True)
        self._wide = [part for part, module in pairs if _needs_float64(saved, part, module)]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        spec, named = self._spec, dict(zip(self.input_names, inputs, strict=True))
        observations = [
            to_wire(part, [named[name] for name in _ports(part)], self._frames, torch)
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
        actions = torch.where(valid[:, None], actions, self._fallback_actions(actions, mask))
        return *self._gate.leaves(actions), *states, valid

    @cached_property
    @torch.no_grad()
    def ports(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """A one-row example of each input and of each output, by name."""
        inputs = self.example(1, np.random.default_rng(0))
        outputs = [own.numpy() for own in self(*map(torch.from_numpy, inputs))]
        by_input = dict(zip(self.input_names, inputs, strict=True))
        return by_input, dict(zip(self.output_names, outputs, strict=True))

    def _fallback_actions(self, like: Tensor, mask: Tensor | None) -> Tensor:
        """The fallback, since an export cannot raise: each Box's centre, and the first allowed action."""
        spec = self._spec
        columns = [self.policy.action_centre.expand(like.shape[0], -1)] if spec.continuous else []
        if mask is not None:
            columns += [own.float().argmax(1, keepdim=True).float() for own in mask.split(spec.choices, 1)]
        elif spec.choices:
            columns.append(torch.zeros_like(like[:, spec.continuous :]))
        return torch.cat(columns, 1)

    def example(self, rows: int, random: np.random.Generator) -> list[Array]:
        """Random inputs that the policy can take."""
        arrays: list[Array] = []
        stacks = (rows, self._frames) if self._frames > 1 else (rows,)
        for part, module in zip(self._spec.observation, self.policy.inputs.parts, strict=True):
            if part in self._seen and part.padded:
                arrays += _random_padded(part, rows, part in self._wide, random)
            elif part in self._seen:
                arrays.append(_random_values(part, stacks, part in self._wide, random, module))
        if self._spec.masked:
            scores = [random.random((rows, size)) for size in self._spec.choices]
            arrays.append(np.hstack([own >= 0.3 * own.max(1, keepdims=True) for own in scores]))
        if size := self.policy.state_size:
            arrays.append(random.uniform(-1, 1, (rows, size)).astype(np.float32))
        return arrays

    def _blank(self, part: Part, other: Tensor) -> Tensor:
        """Zeros in place of a part that only the critic sees."""
        shape = (other.shape[0], *part.stacked_shape(self._frames))
        return torch.zeros(shape, dtype=getattr(torch, part.wire_dtype.name))
