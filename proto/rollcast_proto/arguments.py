"""Encodes Python values, such as those of `env.kwargs`, in a form that TOML, JSON and the wire all support.

Strings, numbers, booleans, lists and dictionaries with string keys are unchanged. Any other value becomes a
table with one key, `"$python" = [kind, ...]`.
"""

import datetime
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

TAG = "$python"

Kinds = Mapping[str, Callable[..., Any]]
"""For each kind, the function that builds a value from its items."""

KINDS: Kinds = {
    "none": lambda: None,
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "dict": lambda *pairs: dict(pairs),
    "array": lambda values, dtype=None: np.array(values, dtype),
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
}


def tagged(value: Any) -> dict[str, list[Any]] | None:
    """Encode the outermost level of `value`. Returns None if it needs no tag, or cannot be encoded."""
    if value is None:
        return {TAG: ["none"]}
    if isinstance(value, tuple):
        return {TAG: ["tuple", *value]}
    if isinstance(value, set | frozenset):
        return {TAG: ["set", *sorted(value, key=repr)]}
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        return {TAG: ["dict", *map(list, value.items())]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {TAG: ["array", value.tolist(), value.dtype.name]}
    for kind in (datetime.datetime, datetime.date, datetime.time):
        if isinstance(value, kind):
            return {TAG: [kind.__name__, value.isoformat()]}
    return None


def is_tagged(value: Any) -> bool:
    return isinstance(value, Mapping) and TAG in value


def untagged(value: Any, kinds: Kinds = KINDS) -> Any:
    """Decode a value recursively. Raises ValueError for a malformed tag."""
    if type(value) is list:
        return [untagged(item, kinds) for item in value]
    if type(value) is np.ndarray and not value.flags.writeable:  # as it comes off the wire
        return value.copy()
    if type(value) is not dict:
        return value
    if TAG not in value:
        return {key: untagged(item, kinds) for key, item in value.items()}
    try:
        kind, *items = value[TAG]
        return kinds[kind](*[untagged(item, kinds) for item in items])
    except (KeyError, TypeError, ValueError):
        raise ValueError(f'"{TAG}" must be a list of a kind ({", ".join(kinds)}) and its items') from None
