"""Converts Gymnasium's spaces to the flat lists of parts that the services work with."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_proto.config import EnvConfig
from rollcast_proto.errors import UsageError
from rollcast_proto.nesting import KeyPath, leaves, value_at
from rollcast_proto.spaces import FLOAT32_INTEGERS, Array, Part, image_layout

TRIAL_BOUND = 1 << 12
"""The provisional bound of a padded part, until the env has been inspected."""
MOST_TEXT_BYTES = 512
"""A Text whose space allows more gets its bound as a Sequence does."""
_MIN_ACTION_LEVELS = 256
_MINIGRID_CODES = (11, 6, 4)  # objects, colours and states


def parts_of(space: spaces.Space[Any], role: str, config: EnvConfig | None = None) -> tuple[Part, ...]:
    """`role` is `observation` or `action`. `config` has the bounds of the padded parts."""
    parts = [_bounded(part, config or EnvConfig()) for part in _parts(space, role)]
    if isinstance(space, spaces.Dict) and type(space.spaces.get("mission")).__name__.endswith("MissionSpace"):
        parts = [_as_codes(part) for part in parts]
    if config and config.frame_stack > 1 and any(part.padded for part in parts):
        raise UsageError(
            "a Sequence, a Graph or a Text cannot be stacked. "
            "Use policy.recurrent in place of env.frame_stack."
        )
    return tuple(parts)


def has_unsorted_choices(action: spaces.Space[Any]) -> bool:
    """Whether a flat mask is ambiguous: Gymnasium keeps a Dict's own order, and the wire sorts it."""
    inner = getattr(action, "spaces", ())
    if not isinstance(inner, dict):
        return any(map(has_unsorted_choices, inner))
    keys = [key for key, own in inner.items() if any(part.discrete for part in _parts(own, "action"))]
    return keys != sorted(keys, key=str) or any(map(has_unsorted_choices, inner.values()))


def _bounded(part: Part, config: EnvConfig) -> Part:
    if not part.padded:
        return part
    bound = config.item_bounds.get(part.name, part.shape[0])
    if part.shape[0] == TRIAL_BOUND:
        bound = config.max_items or bound
    if part.kind == "text" and part.shape[0] == TRIAL_BOUND:  # what suits a set is too low for a sentence
        bound = max(bound, MOST_TEXT_BYTES // 2)
    return part.changed(shape=(bound, *part.shape[1:]))


def _as_codes(part: Part) -> Part:
    """Treat MiniGrid's grid as discrete codes, although the env declares it as an image."""
    if (part.name, part.kind, part.dtype, part.shape[2:]) != ("image", "vector", "uint8", (3,)):
        return part
    codes: dict[str, Any] = {"sizes": _MINIGRID_CODES * (part.size // 3), "starts": (0,) * part.size}
    return Part(path=part.path, nesting=part.nesting, kind="choice", shape=part.shape, dtype="uint8", **codes)


def _items(space: spaces.Space[Any] | None, where: dict[str, Any], stacked: bool, lead: int = 1) -> Part:
    """`space` is that of one item, and `lead` counts the columns before its fields."""
    fields = [] if space is None else sorted(_parts(space, "item"), key=lambda part: part.kind == "choice")
    shape = TRIAL_BOUND, lead + sum(field.size for field in fields)
    table = Part(**where, kind="items", shape=shape, dtype="float32", fields=tuple(fields), stacked=stacked)
    return table.changed(wide=any(field.wide for field in fields))


def _text_bytes(space: spaces.Space[Any]) -> int:
    if not isinstance(space, spaces.Text):
        return TRIAL_BOUND
    most = space.max_length * max((len(character.encode()) for character in space.character_set), default=1)
    return max(1, most) if most <= MOST_TEXT_BYTES else TRIAL_BOUND


def _parts(space: spaces.Space[Any], role: str) -> Iterator[Part]:
    for path, leaf in leaves(space, is_leaf=lambda inner: not getattr(inner, "spaces", None)):
        holders = (value_at(space, path[:depth]) for depth in range(len(path)))
        nesting = tuple("dict" if isinstance(holder, spaces.Dict) else "tuple" for holder in holders)
        yield from _leaf_parts(leaf, role, path, nesting)


def _leaf_parts(space: spaces.Space[Any], role: str, path: KeyPath, nesting: KeyPath) -> Iterator[Part]:
    where: dict[str, Any] = {"path": path, "nesting": nesting}
    if isinstance(space, spaces.Box) and space.low.size:
        yield Part(**where, shape=space.shape, dtype=space.dtype.name, **_box(space, role))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        shape, dtype, starts = space.shape or (), str(space.dtype), np.ravel(space.start).tolist()
        yield Part(**where, kind="choice", shape=shape, dtype=dtype, sizes=sizes, starts=starts)
    elif isinstance(space, spaces.MultiBinary):
        size = int(np.prod(space.shape))
        yield Part(
            **where, kind="bits", shape=space.shape, dtype="int8", sizes=(2,) * size, starts=(0,) * size
        )
    elif role == "observation" and isinstance(space, spaces.Sequence):
        yield _items(space.feature_space, where, space.stack)
    elif role == "observation" and isinstance(space, spaces.Graph):
        for key, item, lead in (("nodes", space.node_space, 1), ("edges", space.edge_space, 3)):
            yield _items(item, {"path": (*path, key), "nesting": (*nesting, "graph")}, True, lead)
    elif role == "observation" and space.dtype is not None and space.dtype.kind == "U":
        yield Part(**where, kind="text", shape=(_text_bytes(space),), dtype="uint8")
    else:
        entry = f" at {'.'.join(map(str, path))!r}" if path else ""
        fixes = {
            "observation": "Drop it with gymnasium.wrappers:FilterObservation, or turn it into arrays of a "
            "fixed size with gymnasium.wrappers:TransformObservation.",
            "item": "Give the items of a Sequence or a Graph a fixed size, and make it a key of its own.",
            "action": "Map a Box or a discrete space onto it with gymnasium.wrappers:TransformAction.",
        }
        raise UsageError(
            f"the {role} space has a {type(space).__name__}{entry}, which Rollcast cannot train on. "
            + fixes[role]
        )


def _box(space: spaces.Box, role: str) -> dict[str, Any]:
    if role == "action":
        _require_float32_actions(space)
        return {"kind": "vector", "low": _bounds(space.low), "high": _bounds(space.high)}
    top = float(space.high.max())
    pixel_range = space.low.min() == 0 and (top == 255 or (top == 1 and space.dtype.kind == "f"))
    if pixel_range and role == "observation" and (layout := image_layout(space.shape)):
        return {"kind": "image", "high": (top,), "channels_last": layout[2]}
    if space.dtype.kind in "iu":  # for a network that looks them up
        low = float(space.low.min())
        return {"kind": "vector", "low": (low,), "high": (top,), "wide": max(-low, top) > FLOAT32_INTEGERS}
    return {"kind": "vector", "wide": space.dtype == np.float64}


def _require_float32_actions(space: spaces.Box) -> None:
    low, high = space.low.astype(float), space.high.astype(float)
    coarse = (low < high) & (high - low < _MIN_ACTION_LEVELS * np.abs(low) / FLOAT32_INTEGERS)
    if space.dtype.itemsize > 2 and space.dtype != np.float32 and coarse.any():
        raise UsageError(
            f"an action lies between {low[coarse][0]} and {high[coarse][0]}, which a policy's float32 can "
            "hardly tell apart. Let the env take an offset from the lower bound as its action instead."
        )


def _bounds(values: Array) -> list[float | None]:
    # Envs write "unbounded" as the largest float about as often as they write infinity.
    return [float(value) if abs(value) < 1e37 else None for value in values.astype(float).flat]
