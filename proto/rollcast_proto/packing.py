"""Converts an env's own observations, actions and masks to the arrays on the wire."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rollcast_proto.config import EnvConfig
from rollcast_proto.errors import TooManyItems, UsageError
from rollcast_proto.gate import nest
from rollcast_proto.nesting import leaves, map_leaves, value_at
from rollcast_proto.spaces import Array, EnvSpec, Part

LARGEST_REWARD = float(np.finfo(np.float32).max)

EXECUTED = "executed_action"
"""The info key of the action that an env took in place of the policy's."""


class BadValue(ValueError):
    """An observation, a reward or a mask that does not fit its space."""

    fix = "Make the env keep to its spaces."


class SeveralRewards(BadValue):
    fix = (
        "If each is another agent's, make the env a game: a PettingZoo ParallelEnv, whose observations, "
        "actions and rewards are dicts by agent. If one agent has several objectives, combine them with a "
        "gymnasium.RewardWrapper in env.wrappers."
    )


def pack_part(part: Part, observation: Any, frames: int = 1) -> Array:
    """Take `part` out of an observation, in its wire shape. With `frames`, its leaves are stacks."""
    if part.padded:
        return _pack_padded(part, _entry(part, observation))
    array = _leaf(part, observation)
    expected = part.shape if frames == 1 else (frames, *part.shape)
    if array.shape != expected and not array.size == frames * part.size == 1:
        raise BadValue(f"{_label(part)} has shape {array.shape}, but its space says {expected}")
    return _to_wire(part, array, frames).reshape(part.stacked_shape(frames))


def pack_batch(part: Part, observations: Any, count: int) -> Array:
    """`pack_part` for a vector env's observations, whose leaves are known to have a row for each env."""
    if part.padded:
        return np.stack([_pack_padded(part, entry) for entry in _entry(part, observations)])
    return _to_wire(part, _leaf(part, observations), count).reshape(count, *part.wire_shape)


def widened(spec: EnvSpec, observation: Any) -> EnvSpec:
    """Mark as `wide` each Box that is declared as float32, but whose values would lose digits in it."""

    def values_of(part: Part) -> Array:
        if part.kind == "items":
            return pack_part(part.changed(wide=True), observation)
        return _leaf(part, observation)

    with contextlib.suppress(TooManyItems):  # its bound is about to grow
        spec = widened_for(spec, values_of)
    return spec


def widened_for(spec: EnvSpec, values_of: Callable[[Part], Array]) -> EnvSpec:
    """Like `widened`, but judged by any number of values for each part."""

    def loses_digits(part: Part) -> bool:
        values: Array = values_of(part) if part.kind in ("vector", "items") and not part.wide else np.zeros(0)
        with np.errstate(over="ignore", invalid="ignore"):
            return values.dtype.kind in "if" and bool(
                np.any(np.abs(values.astype(np.float32) - values) > 1e-4)
            )

    def wide(part: Part) -> Part:
        return part.changed(
            wide=True, fields=[wide(own) if own.kind == "vector" else own for own in part.fields]
        )

    parts = tuple(wide(part) if loses_digits(part) else part for part in spec.observation)
    goals = [
        part for part in parts if part.name in ("achieved_goal", "desired_goal") and part.kind == "vector"
    ]
    if len({part.wire_dtype for part in goals}) > 1:  # hindsight substitutes one for the other
        parts = tuple(part.changed(wide=True, dtype="float64") if part in goals else part for part in parts)
    return spec if parts == spec.observation else spec.changed(observation=parts)


def _leaf(part: Part, observation: Any) -> Array:
    return np.asarray(_entry(part, observation))


def _entry(part: Part, observation: Any) -> Any:
    """The part's value in the observation. For a graph's nodes or edges, that is the whole graph."""
    try:
        return value_at(observation, part.path[:-1] if part.nesting[-1:] == ("graph",) else part.path)
    except (KeyError, IndexError, TypeError):
        raise BadValue(f"the observation has no entry {part.name!r}, which its space has") from None


def _pack_padded(part: Part, entry: Any) -> Array:
    return _pack_text(part, entry) if part.kind == "text" else _pack_items(part, entry)


def _pack_text(part: Part, text: Any) -> Array:
    if not isinstance(text, str):
        raise BadValue(f"{_label(part)} is a {type(text).__name__}, but its space is of text")
    encoded = text.encode(errors="replace")
    _require_room(part, len(encoded), "bytes")
    return np.frombuffer(encoded.ljust(part.size, b"\0"), np.uint8).copy()


def _pack_items(part: Part, entry: Any) -> Array:
    table = np.zeros(part.shape, part.wire_dtype)
    try:
        items, count = _items_of(part, entry)
        _require_room(part, count, "items")
        if not count:
            return table
        table[:count, 0] = 1
        if part.is_edges:
            table[:count, 1:3] = links = np.reshape(entry.edge_links, (count, 2))
            if links.min() < 0 or links.max() >= _rows_in(entry.nodes):
                raise BadValue(f"{_label(part)} has a link to a node that is not there")
        for field, columns in zip(part.fields, part.field_columns, strict=True):
            values = (
                _leaf(field, items) if part.stacked else np.array([_entry(field, item) for item in items])
            )
            table[:count, columns] = _to_wire(field, values, count).reshape(count, field.size)
    except (BadValue, TooManyItems):
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise BadValue(f"{_label(part)} does not fit its space ({error})") from None
    return table


def _items_of(part: Part, entry: Any) -> tuple[Any, int]:
    if part.is_edges:
        return entry.edges, 0 if entry.edge_links is None else np.size(entry.edge_links) // 2
    items = entry.nodes if part.nesting[-1:] == ("graph",) else entry
    return items, _rows_in(items) if part.stacked else len(items)


def _rows_in(stacked: Any) -> int:
    return next((len(field) for _, field in leaves(stacked)), 0)


def _require_room(part: Part, count: int, unit: str) -> None:
    if count > part.shape[0]:
        raise TooManyItems(
            f"{_label(part)} has {count} {unit}, but there is room for {part.shape[0]}. Set env.max_items to "
            "the most that it can have. A run that has begun can go on in a new --out, with --init-from.",
            [part.name],
        )


def pointed_mask(part: Part, observation: Any, options: int) -> Array:
    """A pointer's action mask, which allows each item that is present, or the first action if none is."""
    mask: Array = np.arange(options) < max(1, _items_of(part, _entry(part, observation))[1])
    return mask


def _to_wire(part: Part, array: Array, rows: int) -> Array:
    if array.dtype.kind not in "biuf":
        raise BadValue(f"{_label(part)} holds {array.dtype} values, not numbers")
    if part.channels_last:
        return np.moveaxis(array, -1, -3)
    if part.kind == "choice":
        indices: Array = array.reshape(rows, -1) - part.starts
        if not ((indices >= 0) & (indices < part.sizes)).all():
            raise BadValue(f"{_label(part)} is {array}, which is outside its space")
        return indices
    if part.wide and array.dtype.kind == "f" and "int" in part.dtype and (array % 1).any():
        raise BadValue(f"{_label(part)} is {array}, but its space holds integers")
    return array


def _label(part: Part) -> str:
    return f"the observation's {part.name!r}" if part.path else "the observation"


def observation_writer(parts: Sequence[Part]) -> Callable[[Sequence[Array], int, Any], None]:
    """Give `write(arrays, row, observation)`, which copies each part into `arrays[part][row]`."""

    def write(arrays: Sequence[Array], row: int, observation: Any) -> None:
        for part, array in zip(parts, arrays, strict=True):
            array[row] = pack_part(part, observation)

    first = parts[0]
    shape = first.shape
    if (
        first.path
        or first.discrete
        or first.padded
        or first.channels_last
        or first.wire_dtype == np.int64
        or first.wire_shape not in (shape, (1, *shape))
    ):
        return write

    def write_plain(arrays: Sequence[Array], row: int, observation: Any) -> None:
        if type(observation) is np.ndarray and observation.shape == shape:
            arrays[0][row] = observation
        else:
            write(arrays, row, observation)

    return write_plain


def padding_frame(parts: Sequence[Part], env: EnvConfig) -> list[Array] | None:
    """The wire arrays that pad a frame stack at an episode's start. None means the first frame is used."""
    if env.frame_stack == 1 or env.frame_padding == "first":
        return None
    frame = [np.zeros(part.wire_shape, part.wire_dtype) for part in parts]
    if isinstance(numbers := env.frame_padding, list):
        boxes = [array for part, array in zip(parts, frame, strict=True) if part.kind == "vector"]
        if len(numbers) != (size := sum(box.size for box in boxes)):
            raise UsageError(
                f"env.frame_padding has {len(numbers)} numbers, but one frame has {size}. "
                "Give as many, or set it to first or zeros."
            )
        for box in boxes:
            box.flat[:], numbers = numbers[: box.size], numbers[box.size :]
    return frame


def padding_observation(parts: Sequence[Part], env: EnvConfig) -> Any:
    """`padding_frame` in the form of the env's own observations."""
    if (frame := padding_frame(parts, env)) is None:
        return None
    values_by_part = []
    for part, array in zip(parts, frame, strict=True):
        values = array + part.starts if part.kind == "choice" else array
        values_by_part.append((part, values.reshape(part.shape).astype(part.dtype)))
    return nest(values_by_part)


def pack_reward(reward: Any) -> float:
    if isinstance(reward, float | np.float32) and abs(float(reward)) <= LARGEST_REWARD:
        return float(reward)
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise (SeveralRewards if array.size > 1 else BadValue)(
            f"the reward must be one number, but it is {reward!r}"
        )
    if not abs(number := float(array.item())) <= LARGEST_REWARD:
        raise BadValue(f"the reward is {number}, which is not a finite float32")
    return number


def pack_action(spec: EnvSpec, action: Any, is_executed: bool = True) -> Array:
    """Convert an env's action to a wire row. An action that has yet to be executed is clipped."""
    columns = []
    for part in sorted(spec.action, key=lambda part: part.discrete):
        try:
            values = np.asarray(value_at(action, part.path), float).reshape(part.size) - (part.starts or 0)
        except (KeyError, IndexError, TypeError, ValueError):
            values = np.full(part.size, np.nan)
        low, high = (0, np.subtract(part.sizes, 1)) if part.discrete else part.bounds()
        nearest = np.clip(values.round() if part.discrete else values, low, high)
        fits = np.allclose(values, nearest, 1e-5, 1e-9) or not (is_executed or part.discrete)
        if not (fits and (np.abs(values) <= LARGEST_REWARD).all()):
            raise UsageError(
                f"{EXECUTED if is_executed else 'the action'} is {str(action)[:100]}, which is not in the "
                f"action space ({part}). Give it in the form and the units of the policy's actions."
            )
        columns.append(nearest)
    return np.concatenate(columns).astype(np.float32)


def pack_mask(spec: EnvSpec, mask: Any) -> Array:
    """Flatten a mask, flat already or nested like the action space, into one bool row."""
    return _checked_masks(spec, flat_mask(_unambiguous(spec, mask)))


def flat_mask(mask: Any) -> Array:
    return _allowed(np.concatenate([np.ravel(leaf) for leaf in _mask_leaves(mask)]))


def _allowed(mask: Array) -> Array:
    if mask.dtype.kind in "if" and not (mask >= 0).all():
        raise BadValue(
            f"the action mask holds {mask.min():g}. It must be true or 1 for an allowed action, and false or "
            "0 for a forbidden one. For a mask that is added to logits, give `mask == 0`"
        )
    return mask.astype(bool, copy=False)


def pack_masks(spec: EnvSpec, masks: Any, rows: Array) -> Array:
    """`pack_mask` for the `rows` [n] of a vector env's masks that are true."""
    arrays = _mask_leaves(_unambiguous(spec, stacked_masks(masks) if isinstance(masks, list) else masks))
    joined = np.concatenate([np.reshape(leaf, (len(rows), -1)) for leaf in arrays], 1)
    return _checked_masks(spec, _allowed(joined[rows]))


def stacked_masks(masks: Sequence[Any]) -> Any:
    """Stack single envs' masks into a vector env's, with the same nesting."""
    return map_leaves(
        lambda *rows: None if rows[0] is None else np.stack(rows), *masks, is_leaf=_holds_scalars
    )


def _unambiguous(spec: EnvSpec, mask: Any) -> Any:
    if spec.unsorted_choices and len(_mask_leaves(mask)) < sum(part.discrete for part in spec.action):
        raise BadValue(
            "the action mask is flat, and could follow the Dict's own order of keys or the sorted one. "
            "Give it as a dict, with the keys of the action space"
        )
    return mask


def _checked_masks(spec: EnvSpec, masks: Array) -> Array:
    if masks.shape[-1] != sum(spec.choices):
        raise BadValue(
            f"the action mask has {masks.shape[-1]} entries, but the actions have {sum(spec.choices)} options"
        )
    first = 0
    for size in spec.choices:
        if not masks[..., first : first + size].any(-1).all():
            raise BadValue("the action mask is all false: it must allow at least one action")
        first += size
    return masks


def _mask_leaves(mask: Any) -> list[Any]:
    if type(mask) is np.ndarray:  # the usual form, at every step
        return [mask]
    return [leaf for _, leaf in leaves(mask, _holds_scalars) if leaf is not None]


def _holds_scalars(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(map(np.isscalar, value))


def uniform_actions(spec: EnvSpec, random: np.random.Generator, rows: int, masks: Array | None) -> Array:
    """Sample actions [rows, width] uniformly from those that the masks allow."""
    centre, reach = spec.action_span()
    columns = [centre + reach * (2 * random.random((rows, spec.continuous), np.float32) - 1)]
    if spec.choices:
        scores = random.random((rows, sum(spec.choices))) + (0 if masks is None else masks)
        columns += [options.argmax(1) for options in np.split(scores, np.cumsum(spec.choices)[:-1], 1)]
    return np.column_stack(columns)
