"""The names of a checkpoint's arrays, which are paths such as `weights/12/actor.bias`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from rollcast_proto.messages import RestartPoint
from rollcast_proto.spaces import Array

T = TypeVar("T")
Arrays = dict[str, Array]
Points = list[RestartPoint | None]
"""The restart point of each group."""


def pack(arrays: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save({name: np.require(a, requirements="C") for name, a in arrays.items()})


def prefixed(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def within(prefix: str, arrays: Mapping[str, T]) -> dict[str, T]:
    return {name[len(prefix) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{prefix}/")}


def points_as_arrays(points: Sequence[RestartPoint | None]) -> Arrays:
    return {
        f"points/{group}/{field}": np.asarray(value)
        for group, point in enumerate(points)
        for field, value in point or ()
        if value is not None
    }


def points_from_arrays(arrays: Mapping[str, Array], groups: int) -> Points:
    fields: dict[int, dict[str, Any]] = {}
    for name, array in within("points", arrays).items():
        group, field = name.split("/")
        fields.setdefault(int(group), {"state": None})[field] = array.item() if field == "checksum" else array
    return [RestartPoint(**fields[group]) if group in fields else None for group in range(groups)]
