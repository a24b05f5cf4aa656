"""An env's capabilities and known properties, as declared by its config and by each adapter."""

from dataclasses import dataclass
from typing import Any

from rollcast_proto.config import EnvConfig
from rollcast_proto.spaces import Family


@dataclass(frozen=True)
class Traits:
    can_be_copied: bool = True  # a process may make several instances
    can_be_probed: bool = True  # it may get actions that no policy has just chosen, as in a probe or a replay
    can_be_seeded_alone: bool = False  # a vector env whose `reset` takes a seed or None for each env
    is_pure: bool = False  # it is made of pure functions, so it hides no state and uses no global generator
    unrepeatable: str | None = None  # why it does not repeat, if a probe could miss that
    family: Family = "other"
    sticky_actions: float = 0.0
    time_limit: int | None = None
    simulator: Any = None  # the object that does the simulating, under every wrapper and adapter
    libraries: tuple[str, ...] = ()  # what the env computes with, besides the simulator's own package


def configured_traits(config: EnvConfig) -> Traits:
    """The traits that are known before the env is built."""
    if config.exclusive:
        return Traits(can_be_copied=False, can_be_probed=False, unrepeatable="env.exclusive is set")
    return Traits()


class Adapter:
    """A layer of Rollcast's own, which gives some simulator Gymnasium's API."""

    @property
    def inner(self) -> Any:
        """The next layer, if there is one whose attributes may be read and set."""
        return getattr(self, "env", None)

    def declare(self, traits: Traits) -> Traits:
        return traits
