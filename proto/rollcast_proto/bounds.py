"""The bounds to which sets, graphs and texts are padded, and how one that Rollcast has guessed grows."""

from collections.abc import Mapping

from rollcast_proto.env_config import MAX_ITEMS, EnvConfig
from rollcast_proto.errors import TooManyItems
from rollcast_proto.spaces import EnvSpec, Kind


def with_bounds(spec: EnvSpec, bounds: Mapping[str, int]) -> EnvSpec:
    """Return `spec` with new bounds for the padded parts that `bounds` names."""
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
    """Return `spec` with the bounds of `other`, and its action space, which for a pointer follows them."""
    if spec.kinds:
        pairs = zip(spec.kinds, other.kinds, strict=True)
        kinds = [Kind(agents=own.agents, spec=sized_like(own.spec, like.spec)) for own, like in pairs]
        return spec.changed(kinds=kinds)
    return with_bounds(spec, other.item_bounds).changed(action=other.action)


def grown(spec: EnvSpec, config: EnvConfig, overflow: TooManyItems) -> EnvSpec:
    """Double the bounds of the parts that overflowed. If the user has set the bound, raise `overflow`."""
    bounds = {name: 2 * spec.item_bounds[name] for name in overflow.names}
    if config.max_items or not bounds or max(bounds.values()) > MAX_ITEMS:
        raise overflow
    return with_bounds(spec, bounds)


def padding_to(spec: EnvSpec, config: EnvConfig) -> EnvConfig:
    """Copy `config`, which keeps the run's initial bounds, so that its envs pad as `spec` does."""
    return config if config.max_items else config.model_copy(update={"item_bounds": spec.item_bounds})
