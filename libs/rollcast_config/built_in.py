"""The registry of built-in algorithms, which the `rollcast` package fills when it is imported."""

from collections.abc import Callable
from typing import Any, NamedTuple


class BuiltIn(NamedTuple):
    """Loaders for an algorithm's class and its settings. They are separate, as the settings need no torch."""

    algorithm: Callable[[], Any]
    table: Callable[[], Any]


BUILT_IN: dict[str, BuiltIn] = {}


class Configurable:
    """A marker base of `rollcast.Algorithm`, so that this layer can recognise one without importing it."""
