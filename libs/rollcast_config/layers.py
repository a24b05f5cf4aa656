"""A config as an ordered list of layers of settings, each of which knows its origin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rollcast_config.settings import entry, merge, nested, validate
from rollcast_config.timeline import with_values
from rollcast_proto.config import Settings

DEFAULT, PRESET, DERIVED = "default", "preset", "derived"
INHERITED, FILE, FLAG = "inherited", "file", "flag"
"""The origins, from the weakest to the strongest."""

_ABSENT = object()


class Layer(NamedTuple):
    origin: str
    settings: Settings


def merged(layers: Sequence[Layer]) -> Settings:
    return merge(*(layer.settings for layer in layers))


class Layers:
    """A stack of layers: `chosen` overrides `defaults`, and a later layer overrides an earlier one."""

    def __init__(self, defaults: Sequence[Layer], chosen: Sequence[Layer]) -> None:
        self.defaults = list(defaults)
        self.chosen = list(chosen)
        self.config = validate(merged([*defaults, *chosen]))
        """The layers so far, as one config."""

    def derive(self, key: str, value: Any) -> None:
        """Add a default for the dotted `key`. It is not validated, so `value` must have the key's type."""
        if all(entry(layer.settings, key.split("."), _ABSENT) is _ABSENT for layer in self.chosen):
            self._add(self.defaults, key, value)

    def require(self, key: str, value: Any) -> None:
        """Like `derive`, but the value also overrides one that the user chose."""
        self._add(self.chosen, key, value)

    def origin(self, path: Sequence[str]) -> str:
        """The origin of the value at `path`, ignoring a derived layer that repeats the value below it."""
        origin, below = DEFAULT, entry(type(self.config)().model_dump(include={path[0]}), path, _ABSENT)
        for layer in (*self.defaults, *self.chosen):
            value = entry(layer.settings, path, _ABSENT)
            if value is not _ABSENT and (layer.origin != DERIVED or value != below):
                origin, below = layer.origin, value
        return origin

    def _add(self, layers: list[Layer], key: str, value: Any) -> None:
        layers.append(Layer(DERIVED, nested(key, value)))
        copy = with_values(self.config, {key: value})
        # Rebuilt, since a copy keeps its original's cached properties, such as `horizon_steps`.
        self.config = copy.model_construct(**{name: getattr(copy, name) for name in type(copy).model_fields})
