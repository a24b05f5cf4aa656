"""Python values, such as infos and spaces, in forms that the codec can carry. There is no pickle.

None, booleans, numbers, text, bytes and arrays stand for themselves. Anything else is a list that
starts with a tag. An object with no form here arrives as its `repr`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_proto.codec import can_carry

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}

_SPACES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "Box": lambda s: {"low": s.low, "high": s.high, "shape": s.shape, "dtype": s.dtype.name},
    "Discrete": lambda s: {
        "n": s.n,
        "start": s.start,
        **({"dtype": s.dtype.name} if s.dtype != "i8" else {}),
    },
    "MultiDiscrete": lambda s: {"nvec": s.nvec, "start": s.start, "dtype": s.dtype.name},
    "MultiBinary": lambda s: {"n": s.n},
    "Text": lambda s: {"max_length": s.max_length, "min_length": s.min_length, "charset": s.characters},
    "Dict": lambda s: {"spaces": list(s.spaces.items())},
    "Tuple": lambda s: {"spaces": s.spaces},
    "OneOf": lambda s: {"spaces": s.spaces},
    "Sequence": lambda s: {"space": s.feature_space, "stack": s.stack},
    "Graph": lambda s: {"node_space": s.node_space, "edge_space": s.edge_space},
}


def to_wire(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, float, str, bytes) or (kind is int and abs(value) < 2**63):
        return value
    if isinstance(value, np.ndarray):
        if can_carry(value.dtype):
            return value
        return ["objects", value.dtype.str, list(value.shape), *map(to_wire, value.ravel().tolist())]
    if isinstance(value, np.generic):
        return ["scalar", np.asarray(value)] if can_carry(value.dtype) else to_wire(value.item())
    if isinstance(value, dict):
        return ["dict", *(to_wire(item) for pair in value.items() for item in pair)]
    if isinstance(value, spaces.GraphInstance):
        return ["graph", *map(to_wire, value)]
    if isinstance(value, int):
        return ["int", str(int(value))]
    for tag, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [tag, *map(to_wire, value)]
    for name, arguments in _SPACES.items():
        if isinstance(value, getattr(spaces, name)):
            return ["space", name, to_wire(arguments(value))]
    return repr(value)


def from_wire(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if not isinstance(value, list):
        return value
    tag, *rest = value
    if tag == "objects":
        array = np.empty(len(rest) - 2, rest[0])
        for index, item in enumerate(rest[2:]):
            array[index] = from_wire(item)
        return array.reshape(rest[1])
    items = [from_wire(item) for item in rest]
    if tag == "dict":
        return dict(zip(items[::2], items[1::2], strict=True))
    if tag == "scalar":
        return items[0][()]
    if tag == "int":
        return int(items[0])
    if tag == "graph":
        return spaces.GraphInstance(*items)
    if tag == "space" and items[0] in _SPACES:
        return getattr(spaces, items[0])(**items[1])
    return _CONTAINERS[tag](items)
