"""The steps of a data set as arrays on the wire, and the checks that bring a file's arrays into that form."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rollcast_proto.packing import LARGEST_REWARD, pack_part
from rollcast_proto.spaces import Array, EnvSpec, Part
from rollcast_runtime.machine import size_text, usable_memory

_BLOCK_BYTES = 1 << 22
_ROUNDING = 1e-6


class Misfit(ValueError):
    """An array that cannot be trained on. The text names it, the cause and the fix."""


@dataclass
class Steps:
    """N steps, in stretches of rows that each lead to the next.

    E rows may follow in `frames` and `masks`: what each stretch's last step led to.
    """

    frames: list[Array]  # per part [N + E, ...]
    masks: Array | None  # [N + E, options]
    actions: Array  # [N, width]
    rewards: Array | None  # [N]
    terminated: Array  # [N]
    ends: Array  # [N]: the last step of each stretch
    infos: dict[str, Array]  # each [N]
    unclear_ends: str | None = None  # why the file does not tell how its episodes end
    unclear_order: str | None = None  # why the next row may not be the next step
    following: Array | None = None  # [N]: the row of the next step or -1, where rows may be out of order
    unjoined: int = 0  # the steps in mid-episode for which that is -1

    def sha256(self) -> str:
        digest = hashlib.sha256()
        arrays = [*self.frames, self.masks, self.actions, self.rewards, self.terminated, self.ends]
        for column in self.infos.values():
            arrays.append(single if np.array_equal(single := column.astype(np.float32), column) else column)
        for array in arrays:
            digest.update(b"none" if array is None else array.data)
        return digest.hexdigest()

    def reached(self) -> Array:
        """[N]: the frame that each step led to. Where that is unknown, the one before it stands in."""
        count = len(self.ends)
        frames, lasts = np.arange(1, count + 1, dtype=np.int32), np.flatnonzero(self.ends)
        frames[lasts] = count + np.arange(len(lasts)) if len(self.frames[0]) > count else lasts
        return frames

    def arranged(self, order: Array, ends: Array) -> "Steps":
        """A copy with the rows in this `order`, in stretches with these `ends`."""
        frames = np.concatenate([order, self.reached()[order[ends]]])
        return Steps(
            frames=[part[frames] for part in self.frames],
            masks=None if self.masks is None else self.masks[frames],
            actions=self.actions[order],
            rewards=None if self.rewards is None else self.rewards[order],
            terminated=self.terminated[order],
            ends=ends,
            infos={key: column[order] for key, column in self.infos.items()},
        )


def require_room(size: int) -> None:
    if size > (room := usable_memory()):
        raise Misfit(
            f"it takes {size_text(size)}, and this machine has {size_text(room)}. Use fewer episodes."
        )


def label(role: str, part: Part) -> str:
    return f"{role}.{part.name}" if part.path else role


def rows_of(
    name: str, value: Any, count: int, shape: tuple[int, ...] = (), dtype: DTypeLike | None = np.float32
) -> Array:
    """`count` rows of finite numbers of this shape, in `dtype` or their own. Axes of length 1 come and go."""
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
            f"{name} has rows of the shape {list(array.shape[1:])}, but the run's space has {list(shape)}. "
            "Use data of an env with the same spaces."
        )
    with np.errstate(over="ignore"):
        array = np.ascontiguousarray(array, dtype)
    if array.dtype.kind == "f" and not _is_finite(np.array([array.min(), array.max()])).all():
        why = "which is NaN, infinite or too large for float32"
        _refuse(name, ~_is_finite(array), array, why, "Fill it in, or drop its episode.")
    return array.reshape(count, *shape)


def blown_up(reached: Array, terminated: Array) -> Array:
    """The rows whose episode terminates in an observation that is not finite.

    No target reads that observation, so the one before it can stand in, as it does in an env.
    """
    if reached.dtype.kind != "f" or reached.shape[:1] != terminated.shape:
        return np.zeros(0, int)
    rows = np.flatnonzero(terminated)
    broken: Array = rows[~_is_finite(reached[rows]).all(tuple(range(1, reached.ndim)))]
    return broken


def _is_finite(array: Array) -> Array:
    fits: Array = abs(array) <= np.float32(LARGEST_REWARD)
    return fits


def flags_of(name: str, value: Any, count: int, shape: tuple[int, ...] = ()) -> Array:
    array = rows_of(name, value, count, shape, None)
    _refuse(name, (array != 0) & (array != 1), array, "which is neither 0 nor 1", "Give true or false.")
    return array.astype(bool)


def infos_of(key: str, value: Any, count: int) -> Array:
    """As doubles, so that ids keep their digits."""
    name, given = f"infos.{key}", np.asarray(value)
    column = rows_of(name, given, count, dtype=np.float64)
    if given.dtype.kind in "iu":
        why = "which has more digits than a double"
        _refuse(name, abs(column) >= 2**53, column, why, "Split it into two keys.")
    return column


def frames_of(name: str, part: Part, value: Any, count: int) -> Array:
    """One part of `count` observations. It may reuse the memory of `value`."""
    if part.padded:
        return _texts(name, part, value, count)
    array = rows_of(name, value, count, part.shape, part.wire_dtype if part.wire_dtype.kind == "f" else None)
    if part.discrete:
        array = _indices(name, part, array)
    elif array.dtype != part.wire_dtype:
        with np.errstate(invalid="ignore"):
            lost = array != array.astype(part.wire_dtype)
        fix = "Give whole numbers as the env does, and pixels from 0 to 255."
        _refuse(name, lost, array, f"which is no {part.wire_dtype}", fix)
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
        array = rows_of(name, value, count, part.shape, None if part.discrete else np.float32)
        array = array.reshape(count, -1)
        if part.discrete:
            choices.append(_indices(name, part, array).astype(np.float32))
            continue
        low, high = (bound.astype(np.float32) for bound in part.bounds())
        outside = (array < low - _ROUNDING * abs(low)) | (array > high + _ROUNDING * abs(high))
        bounds = f"which is out of the run's bounds, {low.min():g} to {high.max():g}"
        fix = (
            "Give actions in the env's own units, clipped as it got them. Without an env, widen the bounds "
            f"with columns.bounds.{name}=[LOW,HIGH]."
        )
        _refuse(name, outside, array, bounds, fix)
        boxes.append(array)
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
    indices: Array = array.reshape(len(array), -1) - np.array(part.starts, np.int64)
    wrong = (indices < 0) | (indices >= part.sizes) | (indices % 1 != 0)
    why = f"which is out of the bounds of the run's space ({part})"
    _refuse(name, wrong, array, why, "Use data of an env with the same spaces.")
    return indices


def _refuse(name: str, wrong: Array, array: Array, why: str, fix: str) -> None:
    if wrong.any():
        place = int(wrong.argmax())
        raise Misfit(f"{name} has {array.flat[place]:.10g} in row {place // array[0].size}, {why}. {fix}")
