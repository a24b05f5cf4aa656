"""Forms for a vector env's infos.

`Columns` is a quick one for the same keys from every env, all plain numbers.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast_proto.spaces import Array

Columns = list[Any]
"""Keys and their arrays in turn. There are no masks, since each would be all true."""

_NUMBERS = frozenset({bool, int, float, np.int32, np.int64, np.float32, np.float64})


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
    """Gives a tuple of each env's info as it is, since Gymnasium's arrays force one dtype and shape on a
    key."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        """`options` may be a list of each env's own."""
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
    """Gymnasium's form of `shares` that have the same keys. The first one's dtypes stand."""
    infos = {}
    for key, *arrays in zip(shares[0][::2], *(share[1::2] for share in shares), strict=True):
        infos[key] = column = np.concatenate(arrays, dtype=arrays[0].dtype, casting="unsafe")
        infos[f"_{key}"] = np.ones(len(column), bool)
    return infos
