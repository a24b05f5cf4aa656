"""The steps of a data set as arrays on the wire, and the checks that bring a file's arrays into that form."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollcast_proto.packing import pack_part
from rollcast_proto.spaces import Array, EnvSpec, Part
from rollcast_runtime.machine import size_text, usable_memory

_BLOCK_BYTES = 1 << 22
_ROUNDING = 1e-6


class Misfit(ValueError):
    """An array that cannot be trained on. The text names it, the cause and the fix."""


@dataclass
class Steps:
    """N steps, episode after episode. E rows may follow in `frames` and `masks`: each episode's last."""

    frames: list[Array]  # per part [N + E, ...]
    masks: Array | None  # [N + E, options]
    actions: Array  # [N, width]
    rewards: Array | None  # [N]
    terminated: Array  # [N]
    ends: Array  # [N]: the last step of each episode
    infos: dict[str, Array]  # each [N]

    def sha256(self) -> str:
        digest = hashlib.sha256()
        arrays = [*self.frames, self.masks, self.actions, self.rewards, self.terminated, self.ends]
        for array in [*arrays, *self.infos.values()]:
            digest.update(b"none" if array is None else array.data)
        return digest.hexdigest()


def require_room(size: int) -> None:
    if size > (room := usable_memory()):
        raise Misfit(
            f"it takes {size_text(size)}, and this machine has {size_text(room)}. Use fewer episodes."
        )


def label(role: str, part: Part) -> str:
    return f"{role}.{part.name}" if part.path else role


def rows_of(name: str, value: Any, count: int, shape: tuple[int, ...] = ()) -> Array:
    """`count` rows of finite numbers of this shape. Axes of length 1 may come and go."""
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise Misfit(f"{name} holds {array.dtype} values, not numbers. Convert them.")
    if array.ndim == 0 or len(array) != count:
        raise Misfit(
            f"{name} has {len(array) if array.ndim else 'no'} rows, but the lengths must agree, "
            f"and the actions call for {count}. Give each array a row for each step."
        )
    if [size for size in array.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise Misfit(
            f"{name} has rows of the shape {list(array.shape[1:])}, but the env's space has {list(shape)}. "
            "Use data of an env with the same spaces."
        )
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else None)
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        _refuse(
            name, ~np.isfinite(array), array, "which is NaN or infinite", "Fill it in, or drop its episode."
        )
    return array.reshape(count, *shape)


def flags_of(name: str, value: Any, count: int, shape: tuple[int, ...] = ()) -> Array:
    array = rows_of(name, value, count, shape)
    _refuse(name, (array != 0) & (array != 1), array, "which is neither 0 nor 1", "Give true or false.")
    return array.astype(bool)


def frames_of(name: str, part: Part, value: Any, count: int) -> Array:
    """One part of `count` observations. It may reuse the memory of `value`."""
    if part.padded:
        return _texts(name, part, value, count)
    array = rows_of(name, value, count, part.shape)
    if part.discrete:
        array = _indices(name, part, array)
    elif part.wire_dtype == np.uint8 and array.dtype != np.uint8:
        _refuse(name, array != array.clip(0, 255).round(), array, "which is no pixel", "Scale it to 0..255.")
    array = array.astype(part.wire_dtype, copy=not array.flags.writeable)
    frames = array.reshape(count, *part.wire_shape)
    if part.channels_last:
        for first in range(0, count, rows := max(1, _BLOCK_BYTES // array[0].nbytes)):
            block = np.moveaxis(array[first : first + rows], -1, -3).copy()
            frames[first : first + rows] = block.reshape(-1, *part.wire_shape)
    return frames


def actions_of(names: Sequence[str], spec: EnvSpec, values: Sequence[Any], count: int) -> Array:
    """`names` and `values` are those of the action's parts."""
    boxes, choices = [], []
    for name, part, value in zip(names, spec.action, values, strict=True):
        array = rows_of(name, value, count, part.shape).reshape(count, -1)
        if part.discrete:
            choices.append(_indices(name, part, array).astype(np.float32))
            continue
        low, high = (bound.astype(np.float32) for bound in part.bounds())
        outside = (array < low - _ROUNDING * abs(low)) | (array > high + _ROUNDING * abs(high))
        bounds = f"which is out of the env's bounds, {low.min():g} to {high.max():g}"
        _refuse(name, outside, array, bounds, "Give actions in the env's own units, clipped as it got them.")
        boxes.append(array.astype(np.float32, copy=False))
    columns = boxes + choices
    return columns[0] if len(columns) == 1 else np.concatenate(columns, 1)


def require_allowed(name: str, spec: EnvSpec, masks: Array, actions: Array) -> None:
    options = actions[:, spec.continuous :].astype(np.int64) + np.cumsum([0, *spec.choices[:-1]])
    forbidden = ~np.take_along_axis(masks[: len(actions)], options, 1)
    fix = "Give each step the mask of the observation that it acted on."
    _refuse("actions", forbidden, actions[:, spec.continuous :], f"which {name} does not allow", fix)


def leaf_of(name: str, part: Part, nested: Any) -> Any:
    for key in part.path:
        if isinstance(nested, Mapping) and key not in nested:
            raise Misfit(f"{name} is missing. Use data of an env with the same spaces.")
        nested = nested[key]
    return nested


def _texts(name: str, part: Part, value: Any, count: int) -> Array:
    if part.kind != "text":
        raise Misfit(
            f"{name} is a Sequence or a Graph in the env, and no array can hold those. Use --algo distil."
        )
    texts = np.asarray(value)
    if texts.dtype.kind != "U" or texts.shape != (count,):
        raise Misfit(
            f"{name} has {texts.dtype} {list(texts.shape)}. Give a string for each of the {count} rows."
        )
    alone = Part(kind="text", shape=part.shape, dtype=part.dtype)
    return np.stack([pack_part(alone, text) for text in texts])


def _indices(name: str, part: Part, array: Array) -> Array:
    indices: Array = array.reshape(len(array), -1) - np.array(part.starts, np.int32)
    wrong = (indices < 0) | (indices >= part.sizes) | (indices % 1 != 0)
    why = f"which is out of the bounds of the env's space ({part})"
    _refuse(name, wrong, array, why, "Use data of an env with the same spaces.")
    return indices


def _refuse(name: str, wrong: Array, array: Array, why: str, fix: str) -> None:
    if wrong.any():
        place = int(wrong.argmax())
        raise Misfit(f"{name} has {array.flat[place]:g} in row {place // array[0].size}, {why}. {fix}")
