"""Python values, such as infos and spaces, in forms that the codec can carry. There is no pickle.

They take the tagged form of `rollcast_proto.arguments`, with a few more kinds. None, bytes and arrays of
numbers are sent as they are. An object of any other type arrives as its `repr`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast_proto.arguments import KINDS, TAG, Kinds, tagged, untagged
from rollcast_proto.codec import can_carry
from rollcast_proto.spaces import Array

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
Columns = list[Any]
"""A compact form, [key, array, key, array, ...], for infos in which every env has the same numeric keys.
It omits Gymnasium's `_key` masks, since each would be all true."""
_NUMBERS = frozenset({bool, int, float, np.int32, np.int64, np.float32, np.float64})


def _object_array(dtype: str, shape: list[int], *items: Any) -> Array:
    return np.fromiter(items, dtype, len(items)).reshape(shape)


_KINDS: Kinds = {
    **KINDS,
    "objects": _object_array,
    "scalar": lambda array: array[()],
    "int": int,
    "frozenset": lambda *items: frozenset(items),
    "graph": spaces.GraphInstance,
    "space": lambda name, arguments: {own: getattr(spaces, own) for own in _SPACES}[name](**arguments),
}
_PLAIN = frozenset({type(None), bool, float, str, bytes})


def to_wire(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN or (kind is int and abs(value) < 2**63):
        return value
    if isinstance(value, np.ndarray) and can_carry(value.dtype):
        return value
    if kind is tuple:  # every call and every step's result is one
        return {TAG: ["tuple", *map(to_wire, value)]}
    if isinstance(value, np.generic):
        return {TAG: ["scalar", np.asarray(value)]} if can_carry(value.dtype) else to_wire(value.item())
    if isinstance(value, list):
        return list(map(to_wire, value))
    if isinstance(value, dict) and all(type(key) is str and key != TAG for key in value):
        return {key: to_wire(item) for key, item in value.items()}
    return {TAG: list(map(to_wire, form))} if (form := _form(value)) else repr(value)


def _form(value: Any) -> list[Any] | None:
    """The value's kind, followed by its items as they are."""
    if isinstance(value, np.ndarray):
        return ["objects", value.dtype.str, list(value.shape), *value.ravel().tolist()]
    if isinstance(value, dict):
        return ["dict", *map(list, value.items())]
    if isinstance(value, spaces.GraphInstance | frozenset):
        return ["frozenset" if isinstance(value, frozenset) else "graph", *value]
    if isinstance(value, int):
        return ["int", str(int(value))]
    for name, arguments in _SPACES.items() if isinstance(value, spaces.Space) else ():
        if isinstance(value, getattr(spaces, name)):
            return ["space", name, arguments(value)]
    return form[TAG] if (form := tagged(value)) else None


def from_wire(value: Any) -> Any:
    return untagged(value, _KINDS)


class ColumnEnvs(gym.vector.SyncVectorEnv):
    """`step` gives its infos as `Columns` where they fit, and in Gymnasium's form otherwise."""

    _keys: tuple[Any, ...] = ()
    _rows: list[tuple[Any, ...]] | None = None

    def step(self, actions: Any) -> Any:
        self._rows = []
        try:
            *results, infos = super().step(actions)
            if self._rows is None:
                return *results, infos
            arrays = (np.array(values, type(values[0])) for values in zip(*self._rows, strict=True))
            return *results, [item for pair in zip(self._keys, arrays, strict=True) for item in pair]
        finally:
            self._rows = None

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> Any:
        if (rows := self._rows) is not None:
            keys, values = tuple(env_info), tuple(env_info.values())
            if (keys == self._keys or not rows) and _NUMBERS.issuperset(map(type, values)):
                self._keys = keys
                rows.append(values)
                return vector_infos
            self._rows = None
            for env, row in enumerate(rows):
                vector_infos = super()._add_info(vector_infos, dict(zip(self._keys, row, strict=True)), env)
        return super()._add_info(vector_infos, env_info, env_num)


class _OwnOptions(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], options: Any) -> None:
        super().__init__(env)
        self._options = options or None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=self._options)


class SeparateInfoEnvs(gym.vector.SyncVectorEnv):
    """Returns a tuple of the envs' infos, since Gymnasium's arrays force one dtype and shape on each key."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """`options` may be a list with an entry for each env."""
        self._infos: tuple[dict[Any, Any], ...] = tuple({} for _ in self.envs)
        envs = self.envs
        if isinstance(options, list):
            self.envs = [_OwnOptions(*pair) for pair in zip(envs, options, strict=True)]
            options = None
        try:
            return super().reset(seed=seed, options=options)[0], self._infos
        finally:
            self.envs = envs

    def step(self, actions: Any) -> Any:
        self._infos = tuple({} for _ in self.envs)
        return *super().step(actions)[:4], self._infos

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> Any:
        self._infos[env_num].update(env_info)
        return vector_infos


def join_columns(shares: Sequence[Columns]) -> dict[Any, Array]:
    """Join servers' `Columns` with the same keys into Gymnasium's form, using the first one's dtypes."""
    infos = {}
    for key, *arrays in zip(shares[0][::2], *(share[1::2] for share in shares), strict=True):
        infos[key] = column = np.concatenate(arrays, dtype=arrays[0].dtype, casting="unsafe")
        infos[f"_{key}"] = np.ones(len(column), bool)
    return infos
