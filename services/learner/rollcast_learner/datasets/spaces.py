"""A dataset's spaces: declared in `columns`, inferred from its values, or stored by Minari."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_learner.datasets.arrays import DataError, rows_of
from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.config import EnvConfig
from rollcast_proto.gym_spaces import TRIAL_BOUND, parts_of
from rollcast_proto.nesting import value_at
from rollcast_proto.padding import ITEMS, LENGTH, LINKS, label
from rollcast_proto.spaces import FLOAT32_INTEGERS, Array, EnvSpec, Part

Space = spaces.Space[Any]

RECORDED_EXTRAS = "policy_extras"
"""The info of a Minari episode that holds the extras of the policy's decisions, by their quoted names."""
_LENGTHS = {stack: spaces.Box(0, 2**31 - 1 - stack, (), np.int32) for stack in (False, True)}
"""The space of a stored Sequence's length, by its `stack`.

The bounds tell a stored Sequence from an ordinary Dict, since `minari.combine_datasets` drops other metadata.
"""
FEW_VALUES = 16
"""Actions with at most this many distinct values may be discrete, even if they are saved as floats."""
_MOST_OPTIONS = 32
"""Integer actions with more values than this may be set points, even if they count up from 0."""
_LEAST_LEVELS, _LARGE = 256, 1024
"""An action beyond `_LARGE` needs at least `_LEAST_LEVELS` float32 values within its range."""


def storable_space(space: Space, parts: Sequence[Part] = ()) -> Space:
    """An observation space in a form that Minari can store, with the arrays of `rollcast_proto.padding`.

    Each episode is padded to its own longest observation, so `items` has the space of one item.
    `parts` are those of the whole space.
    """

    def padded(item: Space | None, stack: bool = True, **others: Space) -> Space:
        return spaces.Dict({LENGTH: _LENGTHS[stack], **others} | ({} if item is None else {ITEMS: item}))

    if isinstance(space, spaces.Sequence):
        return padded(space.feature_space, bool(space.stack))
    if isinstance(space, spaces.Graph):
        links = {LINKS: spaces.Box(0, 2**31 - 1, (2,), np.int32)}
        return spaces.Dict(nodes=padded(space.node_space), edges=padded(space.edge_space, True, **links))
    if space.dtype is not None and space.dtype.kind == "U" and not isinstance(space, spaces.Text):
        return spaces.Text(TRIAL_BOUND, min_length=0)
    stored: Any = _with_branches(space, storable_space)
    for part in parts:
        if part.discrete and isinstance(value_at(stored, part.path), spaces.Box):  # MiniGrid's grid of codes
            stored[part.name] = spaces.MultiDiscrete(np.reshape(part.sizes, part.shape), part.dtype)
    return stored  # type: ignore[no-any-return]


def original_space(space: Space) -> Space:
    """The inverse of `storable_space`."""
    branches: dict[str, Any] = space.spaces if isinstance(space, spaces.Dict) else {}
    for stack, length in _LENGTHS.items():
        if branches.get(LENGTH) == length and ITEMS in branches:
            return spaces.Sequence(branches[ITEMS], stack=stack)
    edges = branches.get("edges")
    if isinstance(edges, spaces.Dict) and LINKS in edges.spaces and edges.get(LENGTH) == _LENGTHS[True]:
        return spaces.Graph(branches["nodes"][ITEMS], edges.get(ITEMS))
    return _with_branches(space, original_space)


def _with_branches(space: Space, change: Callable[[Space], Space]) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict(OrderedDict((key, change(inner)) for key, inner in space.spaces.items()))
    return spaces.Tuple(map(change, space.spaces)) if isinstance(space, spaces.Tuple) else space


def part_of(
    name: str,
    array: Array,
    columns: ColumnsConfig,
    mask_width: int | None = None,
    env: EnvConfig | None = None,
) -> Part:
    """The part for the array [N, ...] with this dotted name. `mask_width` is the width of its masks."""
    role, *path = name.split(".")
    space = _declared(name, array.shape[1:], columns)
    if space is None and role == "observations" and array.dtype.kind == "U":
        space = spaces.Text(TRIAL_BOUND)
    elif space is None:
        array = rows_of(name, array, len(array), array.shape[1:], array.dtype.newbyteorder("="))
        space = (
            _action_space(name, array, mask_width) if role == "actions" else _observation_space(name, array)
        )
    for key in reversed(path):
        space = spaces.Dict({key: space})
    return parts_of(space, role.removesuffix("s"), env)[0]


def require_declared(spec: EnvSpec, columns: ColumnsConfig) -> None:
    """Require the run's spaces to agree with `columns.bounds` and `columns.choices`."""
    parts = {label("observations", part): part for part in spec.observation}
    parts |= {label("actions", part): part for part in spec.action}
    if columns.observations or columns.actions:
        raise DataError("columns.observations and columns.actions apply only to tables. Unset them.")
    for name in columns.names:
        if name in columns.bounds and name in columns.choices:
            raise DataError(f"{name} has both columns.bounds and columns.choices. Keep one.")
        if name not in parts:
            raise DataError(f"`columns` names {name}, but the run has {', '.join(parts)}. Use one of those.")
        own, said = parts[name], part_of(name, np.empty((0, *parts[name].shape)), columns)
        bounds = [np.array(part.bounds(), np.float32).tolist() for part in (own, said)]
        if (own.sizes, own.starts, bounds[0]) != (said.sizes, said.starts, bounds[1]):
            raise DataError(
                f"`columns` gives {name} another space than the env's or the dataset's, {own}. Unset it."
            )


def _declared(name: str, shape: tuple[int, ...], columns: ColumnsConfig) -> Space | None:
    try:
        if name in columns.bounds:
            if not name.startswith("actions"):
                raise DataError(f"columns.bounds has {name}, but only actions have bounds. Remove it.")
            low, high = (np.broadcast_to(np.float64(side), shape or 1) for side in columns.bounds[name])
            return action_box(name, low.reshape(shape), high.reshape(shape))
        if name in columns.choices:
            choices = columns.choices[name]
            lists = choices if isinstance(choices[0], list) else [choices]
            if any(options != list(range(options[0], options[0] + len(options))) for options in lists):
                raise DataError(f"the choices of the array {name} must be whole numbers that count up by 1.")
            starts, sizes = np.array([(min(options), len(options)) for options in lists]).T
            starts, sizes = (np.broadcast_to(side, int(np.prod(shape))) for side in (starts, sizes))
            return _discrete(starts, sizes, shape)
    except DataError:
        raise
    except (ValueError, TypeError) as error:
        raise DataError(
            f"`columns` does not fit {name}, whose rows have the shape {list(shape)} ({error}). "
            "Give one entry for all of a row's elements, or one for each."
        ) from None
    return None


def _discrete(starts: Array, sizes: Array, shape: tuple[int, ...]) -> Space:
    if len(sizes) == 1:
        return spaces.Discrete(int(sizes[0]), start=int(starts[0]))
    return spaces.MultiDiscrete(sizes.reshape(shape), start=starts.reshape(shape))


def _observation_space(name: str, array: Array) -> Space:
    shape = array.shape[1:]
    if array.dtype == np.uint8 and array[0].size > 1:
        return spaces.Box(0, 255, shape, np.uint8)
    if array.dtype.kind not in "iu":
        return spaces.Box(-np.inf, np.inf, shape, np.float64 if array.itemsize > 4 else np.float32)
    if max(-int(array.min()), int(array.max())) <= FLOAT32_INTEGERS:
        raise _ambiguous(name, array, "save the array as floats")
    return spaces.Box(np.iinfo(np.int64).min, np.iinfo(np.int64).max, shape, np.int64)  # ids or time stamps


def _action_space(name: str, array: Array, mask_width: int | None) -> Space:
    shape, table = array.shape[1:], array.reshape(len(array), -1)
    floats = array.dtype.kind == "f"
    if not (floats and (table % 1).any()):
        if mask_width and table.shape[1] == 1:
            return spaces.Discrete(mask_width)
        values = [np.unique(column).astype(float) for column in table.T]
        sizes = np.array([len(own) for own in values])
        counts_up = all(np.array_equal(own, np.arange(len(own))) for own in values)
        if not floats and counts_up and sizes.min() > 1 and sizes.max() <= _MOST_OPTIONS:
            return _discrete(0 * sizes, sizes, shape)
        if not floats or sizes.max() <= FEW_VALUES or all(abs(own[0]) <= 1 for own in values):
            raise _ambiguous(name, array, f"set columns.bounds.{name}=[LOW,HIGH]")
    return action_box(name, np.asarray(array.min(0), float), np.asarray(array.max(0), float))


def action_box(name: str, low: Array, high: Array) -> spaces.Box:
    coarse = (abs(low) > _LARGE) & (low < high) & (high - low < _LEAST_LEVELS * abs(low) / FLOAT32_INTEGERS)
    if coarse.any():
        raise DataError(
            f"{name} lies between {low[coarse][0]} and {high[coarse][0]}, which a policy's float32 can "
            "hardly tell apart. Save each action as an offset from there."
        )
    return spaces.Box(low.astype(np.float32), high.astype(np.float32), low.shape)


def _ambiguous(name: str, array: Array, fix_for_box: str) -> DataError:
    return DataError(
        f"{name} holds whole numbers from {array.min():.0f} to {array.max():.0f}, so its space is "
        "ambiguous. Name the env. Without one, list every value of a discrete space, as in "
        f"columns.choices.{name}=[0,1,2], or for a Box {fix_for_box}."
    )
