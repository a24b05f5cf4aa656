"""The bounds to which sets, graphs and texts are padded, and how one that Rollcast has guessed grows."""

from collections.abc import Mapping

from rollcast_proto.env_config import MAX_ITEMS, EnvConfig
from rollcast_proto.errors import TooManyItems
from rollcast_proto.spaces import EnvSpec, Kind


def with_bounds(spec: EnvSpec, bounds: Mapping[str, int]) -> EnvSpec:
    """`spec`, in which the padded parts that `bounds` names have those bounds."""
    if spec.kinds:
        kinds = [Kind(agents=kind.agents, spec=with_bounds(kind.spec, bounds)) for kind in spec.kinds]
        return spec.changed(kinds=kinds)
    parts = [
        part.changed(shape=(bounds[part.name], *part.shape[1:]))
        if part.padded and part.name in bounds
        else part
        for part in spec.observation
    ]
    return spec.changed(observation=parts)


def sized_like(spec: EnvSpec, other: EnvSpec) -> EnvSpec:
    """`spec` with the bounds of `other`, and with as many options to point at."""
    if spec.kinds:
        pairs = zip(spec.kinds, other.kinds, strict=True)
        kinds = [Kind(agents=own.agents, spec=sized_like(own.spec, like.spec)) for own, like in pairs]
        return spec.changed(kinds=kinds)
    return with_bounds(spec, other.item_bounds).changed(action=other.action)


def grown(spec: EnvSpec, config: EnvConfig, overflow: TooManyItems) -> EnvSpec:
    """`spec` with twice the room in the parts that overflowed. A bound that the user has set stays."""
    bounds = {name: 2 * spec.item_bounds[name] for name in overflow.names}
    if config.max_items or not bounds or max(bounds.values()) > MAX_ITEMS:
        raise overflow
    return with_bounds(spec, bounds)


def padding_to(spec: EnvSpec, config: EnvConfig) -> EnvConfig:
    """The config keeps the bounds that a run began with. This copy builds envs that pad as `spec` does."""
    return config if config.max_items else config.model_copy(update={"item_bounds": spec.item_bounds})
