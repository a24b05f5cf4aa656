"""Reading infos: `env.info_keys` gives one value for each episode, and `env.step_keys` one for each step."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollcast_proto.errors import UsageError
from rollcast_proto.messages import SUCCESS
from rollcast_proto.packing import LARGEST_REWARD, BadValue

LONGEST_TEXT = 1000
LONGEST_TRACE = 100_000

_FOLDS: dict[str, Any] = {"max": max, "min": min, "sum": operator.add, "mean": operator.add}


def plain(value: Any) -> Any:
    """Convert any info value to a number, a flat list of numbers, a string or None."""
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bool | int):
        return int(value) if abs(value) < 2**63 else str(value)[:LONGEST_TEXT]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= LONGEST_TEXT:
        return [plain(item) for item in value.flat]
    return None if value is None else str(value)[:LONGEST_TEXT].encode(errors="replace").decode()


def success_of(last_info: Any) -> dict[str, Any]:
    """`is_success` is so common that it is always read, though only at an episode's end."""
    if isinstance(last_info, dict) and SUCCESS in last_info:
        return {SUCCESS: plain(last_info[SUCCESS])}
    return {}


_ABSENT = object()


def _nested(info: Any, name: str) -> Any:
    """The value under a dotted name. A key may itself hold dots."""
    if not isinstance(info, Mapping):
        return _ABSENT
    if name in info:
        return info[name]
    for place in (place for place, character in enumerate(name) if character == "."):
        if (value := _nested(info.get(name[:place]), name[place + 1 :])) is not _ABSENT:
            return value
    return _ABSENT


def _names(info: Mapping[Any, Any], depth: int = 3) -> list[str]:
    names = []
    for key, value in info.items():
        nested = isinstance(value, Mapping) and depth
        names += [f"{key}.{inner}" for inner in _names(value, depth - 1)] if nested else [str(key)]
    return names


def _listed(info: Mapping[Any, Any]) -> str:
    return ", ".join(sorted(_names(info))[:40]) or "no keys"


class InfoTracker:
    """Accumulates one env's `env.info_keys` over an episode, skipping steps that lack a key."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [(key, *key.partition(":")[::2]) for key in keys]
        self._values: dict[str, Any] = {}
        self._counts: dict[str, int] = {}
        self.last: Mapping[Any, Any] = {}

    def add(self, info: Mapping[Any, Any]) -> None:
        values = self._values
        self.last = info
        for key, name, how in self._keys:
            if (found := _nested(info, name)) is _ABSENT:
                continue
            value = plain(found)
            if how == "trace":
                if len(trace := values.setdefault(key, [])) < LONGEST_TRACE:
                    trace.append(value)
            elif not how:
                values[key] = value
            elif isinstance(value, int | float):
                values[key] = _FOLDS[how](values[key], float(value)) if key in values else float(value)
                self._counts[key] = self._counts.get(key, 0) + 1

    def complaint(self) -> str | None:
        """A warning that names the keys which the episode never gave, or None."""
        if not (missing := [key for key, _, _ in self._keys if key not in self._values]):
            return None
        return (
            f"env.info_keys has {', '.join(missing)}, but a whole episode gave no value for that. "
            f"Its last info had: {_listed(self.last)}"
        )

    def finish(self) -> dict[str, Any]:
        values, counts = self._values, self._counts
        self._values = {}
        self._counts = {}
        return {key: value / counts[key] if key.endswith(":mean") else value for key, value in values.items()}


class StepInfos:
    """Reads `env.step_keys` into `values` [n, keys], with 0 where an env's latest info lacks a key."""

    def __init__(self, keys: Sequence[str], count: int) -> None:
        self.keys = keys
        self.values = np.zeros((count, len(keys)))
        self._unseen = dict.fromkeys(keys)
        self._last: Mapping[Any, Any] = {}

    def read(self, row: int, info: Mapping[Any, Any]) -> None:
        self._last = info
        for place, key in enumerate(self.keys):
            self.values[row, place] = self._numbers(key, _nested(info, key), 1)[0]

    def read_batch(self, infos: Mapping[Any, Any]) -> None:
        """In Gymnasium's form, an env that lacks a key has 0 in its array."""
        self._last = infos
        for place, key in enumerate(self.keys):
            self.values[:, place] = self._numbers(key, _nested(infos, key), len(self.values))

    def complaints(self) -> list[str]:
        """A warning that names the keys which no step has given. Only the first call can return one."""
        unseen, self._unseen = ", ".join(self._unseen), {}
        text = f"env.step_keys has {unseen}, but no step has given that yet, so it is 0. The last info had: "
        return [text + _listed(self._last)] if unseen else []

    def _numbers(self, key: str, found: Any, count: int) -> Any:
        if found is _ABSENT:
            return [0.0]
        self._unseen.pop(key, None)
        numbers = np.ravel(found)
        if numbers.dtype.kind not in "biuf" or len(numbers) not in (1, count):
            raise UsageError(
                f"env.step_keys has {key}, which must be one number at each step, but the env gave "
                f"{str(found)[:100]}. Give each number a key of its own."
            )
        if not (np.abs(numbers.astype(float)) <= LARGEST_REWARD).all():
            raise BadValue(f"info[{key!r}] is not a finite float32")
        if numbers.dtype.kind in "iu" and (inexact := np.abs(numbers.astype(float)) >= 2**53).any():
            raise UsageError(
                f"env.step_keys has {key}, whose value {numbers[inexact][0]} has more digits than a double. "
                "Split it into two keys."
            )
        return numbers
