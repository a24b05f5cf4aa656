"""`policy.factory`: a user's torch module in place of the built-in encoder, and the checks on it."""

import contextlib
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parameter import is_lazy

from rollcast_policy.networks.inputs import Inputs, made_up
from rollcast_policy.networks.normaliser import Normaliser
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Part
from rollcast_runtime.usercode import load_object

_CONTRACT = (
    "The factory takes the observation space and returns a torch.nn.Module that maps a batch of "
    "observations to a float32 tensor [batch, features]. With policy.raw_inputs, doubles stay doubles."
)
_FORWARD_LOCK = threading.Lock()
"""The learner's threads share one module, whose `forward` may store values on `self`."""
_MODAL = (_BatchNorm, _DropoutNd)


class UserEncoder(nn.Module):
    def __init__(self, config: Config, parts: Sequence[Part], inputs: Inputs, seen: Sequence[int]) -> None:
        """`seen` holds the indices of the parts to encode."""
        super().__init__()
        self._reference = str(config.policy.factory)
        self._seen = seen
        self._names = [parts[place].name or "observation" for place in seen] if parts[seen[-1]].path else None
        factory = load_object(self._reference, "policy.factory")
        spaces = [_space_of(config, parts[place], inputs.shapes[place]) for place in seen]
        try:
            module = factory(
                gym.spaces.Dict(dict(zip(self._names, spaces, strict=True))) if self._names else spaces[0]
            )
        except Exception:
            raise self._error(f"raised:\n{traceback.format_exc()}") from None
        if not isinstance(module, nn.Module):
            raise self._error(f"returned a {type(module).__name__}. ")
        self.module = module
        _freeze_norm_statistics(module)
        self.has_modes = any(isinstance(inner, _MODAL) and inner.training for inner in module.modules())
        """Whether the module behaves differently in training and in eval mode, as BatchNorm does."""
        examples = [_example(config, parts, inputs, seed) for seed in (0, 1)]
        self.width = self._check(*examples)
        if config.policy.normalize_obs:
            boxes = [i for i in seen if isinstance(inputs.parts[i], Normaliser) and parts[i].kind == "vector"]
            self._check_standardised(boxes, examples[0])

    def forward(self, inputs: Sequence[Tensor]) -> Any:
        # The module gets contiguous copies, so it may call `view` or change them in place.
        plain = [inputs[place].clone(memory_format=torch.contiguous_format) for place in self._seen]
        evaluating = self.has_modes and not (torch.is_grad_enabled() and plain[0].shape[0] > 1)
        with _FORWARD_LOCK, _eval_mode(self.module) if evaluating else contextlib.nullcontext():
            return self.module(dict(zip(self._names, plain, strict=True)) if self._names else plain[0])

    def _check(self, batch: list[Tensor], other: list[Tensor]) -> int:
        mixed = [torch.cat([x[:1], y[1:]]) for x, y in zip(batch, other, strict=True)]
        try:
            first, again, beside_others = self._probe(batch), self._probe(batch), self._probe(mixed)
        except Exception:
            given = ", ".join(str(list(batch[place].shape)) for place in self._seen)
            raise self._error(
                f"built a module that raised on input {given}:\n{traceback.format_exc()}"
            ) from None
        if not isinstance(first, Tensor):
            raise self._error(f"built a module that returns a {type(first).__name__}. ")
        if first.ndim != 2 or len(first) != 3 or first.dtype != torch.float32:
            raise self._error(f"built a module that gives {first.dtype} {list(first.shape)} for 3 rows. ")
        repeats, apart = torch.equal(first, again), torch.equal(first[0], beside_others[0])
        if not (repeats and apart) and not self.has_modes:
            self.has_modes = True  # it may have custom layers that read `training`
            return self._check(batch, other)
        if not repeats:
            raise self._error(
                "built a module that answers the same input differently, even after .eval(). Draw random "
                "numbers only while it is `training`, as dropout does, and keep any counters in buffers. "
            )
        if not apart:
            raise self._error(
                "built a module whose rows depend on each other, even after .eval(). Let BatchNorm track its "
                "running statistics, or use LayerNorm. "
            )
        return int(first.shape[1])

    def _check_standardised(self, boxes: list[int], example: list[Tensor]) -> None:
        """Try negative inputs in the normalised `boxes`, which break an embedding or a logarithm."""
        batch = [torch.full_like(x, -2.5) if place in boxes else x for place, x in enumerate(example)]
        try:
            trouble = None if self._probe(batch).isfinite().all() else "gives numbers that are not finite"
        except Exception as error:
            trouble = f"raises {error!r}"
        if trouble and boxes:
            raise UsageError(
                f"policy.factory {self._reference} built a module that {trouble} on negative inputs. "
                "Those occur because Boxes are standardised. To get the env's raw values, such as ids, "
                "name them in policy.raw_inputs, or set policy.normalize_obs=false."
            )

    @torch.no_grad()
    def _probe(self, batch: Sequence[Tensor]) -> Any:
        """Run a forward pass, and then restore any buffers that it has updated, as spectral norm does."""
        buffers = {name: tensor.clone() for name, tensor in self.named_buffers() if not is_lazy(tensor)}
        features = self(batch)
        for name, before in buffers.items():
            if self.get_buffer(name).shape == before.shape:
                self.get_buffer(name).copy_(before)
        return features

    def _error(self, how: str) -> UsageError:
        return UsageError(f"policy.factory {self._reference} {how}{_CONTRACT}")


@contextlib.contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    training = [inner for inner in module.modules() if inner.training]
    for inner in training:
        inner.training = False
    try:
        yield
    finally:
        for inner in training:
            inner.training = True


def _freeze_norm_statistics(module: nn.Module) -> None:
    """Put each frozen BatchNorm in eval mode, or its running statistics would still be updated."""
    for inner in module.modules():
        is_affine_norm = isinstance(inner, _BatchNorm) and inner.affine
        if is_affine_norm and not any(p.requires_grad for p in inner.parameters()):
            inner.eval()


def _space_of(config: Config, part: Part, shape: tuple[int, ...]) -> gym.Space[Any]:
    if part.kind == "text":
        return gym.spaces.Box(0, 255, shape, np.int64)
    if part.padded:
        return gym.spaces.Box(-np.inf, np.inf, shape)
    if not config.policy.leaves_raw(part) or part.central:
        standard = part.kind == "vector" or (part.kind == "image" and config.policy.standard_pixels)
        return gym.spaces.Box(-np.inf, np.inf, shape) if standard else gym.spaces.Box(0.0, 1.0, shape)
    if part.kind == "image":
        return gym.spaces.Box(0, part.high[0] or 1, shape, part.wire_dtype.type)
    if part.discrete:
        sizes, starts = (np.resize(own, shape) for own in (part.sizes, part.starts))
        if shape:
            return gym.spaces.MultiDiscrete(sizes, start=starts)
        return gym.spaces.Discrete(int(sizes), start=int(starts))
    if "float" in part.dtype:
        return gym.spaces.Box(-np.inf, np.inf, shape, part.wire_dtype.type)
    low, high = (bound.clip(-(2**62), 2**62).item() for bound in part.bounds()) if part.low else (0, 1)
    return gym.spaces.Box(int(low), int(high), shape, np.int64)


def _example(config: Config, parts: Sequence[Part], inputs: Inputs, seed: int) -> list[Tensor]:
    """Three dummy rows. The parts that are normalised are uniform between 0 and 1."""
    random, frames = np.random.default_rng(seed), config.env.frame_stack
    return [
        convert(torch.from_numpy(made_up(part, 3, frames, random)))
        if part.padded or config.policy.leaves_raw(part)
        else torch.from_numpy(random.random((3, *shape), np.float32))
        for part, convert, shape in zip(parts, inputs.parts, inputs.shapes, strict=True)
    ]
