"""The named arrays of a file or an episode, checked and converted to the wire format."""

import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rollcast_proto.packing import LARGEST_REWARD, pack_part
from rollcast_proto.padding import LENGTH, array_parts, label, to_wire
from rollcast_proto.schema import EXTRAS, INFOS
from rollcast_proto.spaces import Array, EnvSpec, Part

INFO, EXTRA = f"{INFOS}.", f"{EXTRAS}."
_BLOCK_BYTES = 1 << 22
_ROUNDING = 1e-6
_SAME_SPACES = "Use data of an env with the same spaces."


class DataError(ValueError):
    """Data that cannot be trained on. The message names the array, the cause and the fix."""


class Arrays:
    """Arrays by their dotted names. `unread` holds the names of those that have not been read."""

    def __init__(self, held: Mapping[str, Any]) -> None:
        self._held = held
        self.names = list(held)
        self.unread = dict.fromkeys(held)
        self.float32_names: set[str] = set()  # among the arrays that have been read

    def present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._held]

    def read(self, name: str) -> Array:
        if name not in self._held:
            held = ", ".join(self.names[:20]) or "nothing"
            raise DataError(f"it has no array {name}, only {held}. Save one under that name.")
        self.unread.pop(name, None)
        try:
            array = np.asarray(self._held[name])
        except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            if "allow_pickle" in str(error):
                raise DataError(
                    f"{name} holds Python objects, which would have to be unpickled. Save arrays of numbers "
                    f"with rows of one shape, and a Dict's as {name}.KEY."
                ) from None
            raise DataError(f"{name} cannot be read ({error}). Save the file again.") from None
        if array.dtype.kind == "f" and array.itemsize == 4:
            self.float32_names.add(name)
        return array

    def filled(self, name: str) -> Array:
        if not (array := np.atleast_1d(self.read(name))).size:
            raise DataError(f"{name} has no rows. Give a row for each step.")
        return array

    def flags(self, name: str, count: int, shape: tuple[int, ...] = ()) -> Array:
        array = rows_of(name, self.read(name), count, shape, None)
        _refuse(name, (array != 0) & (array != 1), array, "which is neither 0 nor 1", "Give true or false.")
        return array.astype(bool)

    def columns(self, spec: EnvSpec, info_keys: Sequence[str]) -> dict[str, Array]:
        """The actions, any rewards, the infos and any extras, named as in the replay buffer."""
        columns = {"actions": self._actions(spec)}
        count = len(columns["actions"])
        columns |= {name: rows_of(name, self.read(name), count) for name in self.present(["rewards"])}
        columns |= {INFO + key: self._infos(INFO + key, count) for key in info_keys}
        for name in sorted(name for name in self.names if name.startswith(EXTRA)):
            array = self.read(name)  # an extra may be infinite, like a masked action's logit
            columns[name] = _shaped(name, array, count, array.shape[1:], array.dtype.newbyteorder("="))
        return columns

    def room_needed(self, role: str, part: Part) -> int:
        """The largest number of items, or bytes of text, in any row of this padded part."""
        if not self.present([name := label(role, array_parts(part)[0])]):
            return 0
        array = self.filled(name)
        if part.kind == "items":
            return int(rows_of(name, array, len(array), dtype=None).max())
        return max(len(str(text).encode(errors="replace")) for text in array)

    def _actions(self, spec: EnvSpec) -> Array:
        boxes, choices, count = [], [], 0
        for part in spec.action:
            array = self.filled(name := label("actions", part))
            count, dtype = count or len(array), None if part.discrete else np.float32
            array = rows_of(name, array, count, part.shape, dtype).reshape(count, -1)
            if part.discrete:
                choices.append(_indices(name, part, array).astype(np.float32))
                continue
            low, high = (bound.astype(np.float32) for bound in part.bounds())
            bounds = f"which is out of the run's bounds, {low.min():g} to {high.max():g}"
            fix = (
                "Give actions in the env's own units, as the env received them. Without an env, widen the "
                f"bounds with columns.bounds.{name}=[LOW,HIGH]."
            )
            _refuse(name, ~within_bounds(array, low, high), array, bounds, fix)
            boxes.append(array)
        columns = boxes + choices
        return columns[0] if len(columns) == 1 else np.concatenate(columns, 1)

    def _infos(self, name: str, count: int) -> Array:
        """An info column as float64, so that ids keep their precision."""
        if not self.present([name]):
            raise DataError(f"it has no array {name}, which env.step_keys names. Record the infos too.")
        column = rows_of(name, given := self.read(name), count, dtype=np.float64)
        if given.dtype.kind in "iu":
            why = "which has more digits than a double"
            _refuse(name, abs(column) >= 2**53, column, why, "Split it into two keys.")
        return column


def frames_of(read: Callable[[str], Array], role: str, part: Part, count: int) -> Array:
    """One part of `count` observations in the wire format. It may overwrite the arrays from `read`."""
    if part.kind == "items":
        return _padded_frames(read, role, part, count)
    array = read(name := label(role, part))
    if part.kind == "text":
        if array.dtype.kind != "U" or array.shape != (count,):
            raise DataError(
                f"{name} has {array.dtype} {list(array.shape)}. Give a string for each of the {count} rows."
            )
        alone = part.changed(path=(), nesting=())
        return np.stack([pack_part(alone, text) for text in array])
    array = _values(name, part, array, count, part.shape)
    frames = array.reshape(count, *part.wire_shape)
    if part.kind == "choice" or part.channels_last:  # in blocks, so that there is never a second copy
        for first in range(0, count, rows := max(1, _BLOCK_BYTES // array[0].nbytes)):
            frames[first : first + rows] = to_wire(part, [array[first : first + rows]]).copy()
    return frames


def _values(name: str, part: Part, array: Array, count: int, shape: tuple[int, ...]) -> Array:
    """The array as [count, *shape] in the wire's dtype, once its values are known to fit the space."""
    array = rows_of(name, array, count, shape, part.wire_dtype if part.wire_dtype.kind == "f" else None)
    if part.discrete:
        _indices(name, part, array)
    elif array.dtype != part.wire_dtype:
        with np.errstate(invalid="ignore"):
            lost = array != array.astype(part.wire_dtype)
        fix = "Give whole numbers as the env does, and pixels from 0 to 255."
        _refuse(name, lost, array, f"which does not fit {part.wire_dtype}", fix)
    return array.astype(part.wire_dtype, copy=not array.flags.writeable)


def _padded_frames(read: Callable[[str], Array], role: str, part: Part, count: int) -> Array:
    """A Sequence or Graph part in the wire format. The arrays' padding may have any width and content."""
    length, *others = array_parts(part)
    lengths = rows_of(name := label(role, length), read(name), count, dtype=None)
    _refuse(name, (lengths < 0) | (lengths % 1 != 0), lengths, "which is not a count", "Give whole numbers.")
    why = f"but the run has room for {part.shape[0]}"
    _refuse(name, lengths > part.shape[0], lengths, why, "Raise env.max_items.")
    width = max(1, int(lengths.max()))
    present = np.arange(width) < lengths[:, None]
    arrays = []
    for own in others:
        array = read(name := label(role, own))
        if array.ndim < 2 or array.shape[1] < width:
            raise DataError(
                f"{name} has the shape {list(array.shape)}. Pad each row to {width} items or more."
            )
        array = _shaped(name, array[:, :width], count, (width, *own.shape), None).reshape(count, width, -1)
        array = np.where(present[..., None], array, own.starts or 0)
        arrays.append(_values(name, own, array, count, array.shape[1:]))
    if part.is_edges:
        name = f"{label(role, part).removesuffix('edges')}nodes.{LENGTH}"
        links, nodes = arrays[0], rows_of(name, read(name), count)[:, None, None]
        wrong = present[..., None] & ((links < 0) | (links >= nodes) | (links % 1 != 0))
        _refuse(
            label(role, others[0]),
            wrong,
            links,
            "which is not a node of that graph",
            "Number the nodes from 0.",
        )
    tables = np.zeros((count, *part.shape), part.wire_dtype)
    tables[:, :width] = to_wire(part.changed(shape=(width, part.shape[1])), [lengths, *arrays])
    return tables


def rows_of(
    name: str, array: Array, count: int, shape: tuple[int, ...] = (), dtype: DTypeLike | None = np.float32
) -> Array:
    """The array as [count, *shape] of finite numbers, in `dtype` or, if that is None, in its own."""
    array = _shaped(name, array, count, shape, dtype)
    if array.dtype.kind == "f" and not _is_finite(np.array([array.min(), array.max()])).all():
        why = "which is NaN, infinite or too large for float32"
        _refuse(name, ~_is_finite(array), array, why, "Fill it in, or drop its episode.")
    return array


def _shaped(name: str, array: Array, count: int, shape: tuple[int, ...], dtype: DTypeLike | None) -> Array:
    """The array as [count, *shape]. Axes of length 1 are added or removed as needed."""
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} holds {array.dtype} values, not numbers. Convert them.")
    if array.ndim == 0 or len(array) != count:
        raise DataError(
            f"{name} has {len(array) if array.ndim else 'no'} rows, but the lengths must agree, "
            f"and the actions call for {count}. Give each array a row for each step."
        )
    if [size for size in array.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise DataError(
            f"{name} has rows of the shape {list(array.shape[1:])}, but the run's space has {list(shape)}. "
            + _SAME_SPACES
        )
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, dtype).reshape(count, *shape)


def diverged_rows(reached: Array, terminated: Array) -> Array:
    """The rows whose episode terminates in an observation that is not finite.

    No target reads that observation, so the one before it can stand in, as it does in an env.
    """
    if reached.dtype.kind != "f" or reached.shape[:1] != terminated.shape:
        return np.zeros(0, int)
    rows = np.flatnonzero(terminated)
    broken: Array = rows[~_is_finite(reached[rows]).all(tuple(range(1, reached.ndim)))]
    return broken


def require_allowed(name: str, spec: EnvSpec, masks: Array, actions: Array) -> None:
    options = actions[:, spec.continuous :].astype(np.int64) + np.cumsum([0, *spec.choices[:-1]])
    forbidden = ~np.take_along_axis(masks[: len(actions)], options, 1)
    fix = "Give each step the mask of the observation that it acted on."
    _refuse("actions", forbidden, actions[:, spec.continuous :], f"which {name} does not allow", fix)


def within_bounds(actions: Array, low: Any, high: Any) -> Array:
    """Whether each action is within the bounds, with a tolerance for float32 rounding."""
    fits: Array = (actions >= low - _ROUNDING * abs(low)) & (actions <= high + _ROUNDING * abs(high))
    return fits


def _is_finite(array: Array) -> Array:
    fits: Array = abs(array) <= np.float32(LARGEST_REWARD)
    return fits


def _indices(name: str, part: Part, array: Array) -> Array:
    indices: Array = array.reshape(-1, part.size) - np.array(part.starts, np.int64)
    wrong = (indices < 0) | (indices >= part.sizes) | (indices % 1 != 0)
    _refuse(name, wrong, array, f"which is out of the bounds of the run's space ({part})", _SAME_SPACES)
    return indices


def _refuse(name: str, wrong: Array, array: Array, why: str, fix: str) -> None:
    if wrong.any():
        place = int(wrong.argmax())
        raise DataError(f"{name} has {array.flat[place]:.10g} in row {place // array[0].size}, {why}. {fix}")
