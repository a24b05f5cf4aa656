"""From Gymnasium's spaces to the flat lists of parts that the services work with."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, Part, image_layout


def parts_of(space: spaces.Space[Any], role: str) -> tuple[Part, ...]:
    """`role` is `observation` or `action`."""
    return tuple(_parts(space, role, (), ()))


def _parts(
    space: spaces.Space[Any], role: str, path: tuple[Any, ...], nesting: tuple[Any, ...]
) -> Iterator[Part]:
    where: dict[str, Any] = {"path": path, "nesting": nesting}
    if isinstance(space, spaces.Dict) and space.spaces:
        for key in sorted(space.spaces, key=str):  # so that the order of a user's keys changes nothing
            yield from _parts(space[key], role, (*path, key), (*nesting, "dict"))
    elif isinstance(space, spaces.Tuple) and space.spaces:
        for index, inner in enumerate(space.spaces):
            yield from _parts(inner, role, (*path, index), (*nesting, "tuple"))
    elif isinstance(space, spaces.Box) and space.low.size:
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
    else:
        entry = f" at {'.'.join(map(str, path))!r}" if path else ""
        fixes = {
            "observation": "Drop it with gymnasium.wrappers:FilterObservation, or turn it into arrays of a "
            "fixed size with gymnasium.wrappers:TransformObservation.",
            "action": "Map a Box or a discrete space onto it with gymnasium.wrappers:TransformAction.",
        }
        raise UsageError(
            f"the {role} space has a {type(space).__name__}{entry}, which Rollcast cannot train on. "
            + fixes[role]
        )


def _box(space: spaces.Box, role: str) -> dict[str, Any]:
    if role == "action":
        return {"kind": "vector", "low": _bounds(space.low), "high": _bounds(space.high)}
    top = float(space.high.max())
    pixel_range = space.low.min() == 0 and (top == 255 or (top == 1 and space.dtype.kind == "f"))
    if pixel_range and (layout := image_layout(space.shape)):
        return {"kind": "image", "high": (top,), "channels_last": layout[2]}
    return {"kind": "vector"}


def _bounds(values: Array) -> list[float | None]:
    # Envs write "unbounded" as the largest float about as often as they write infinity.
    return [float(value) if abs(value) < 1e37 else None for value in values.astype(float).flat]
