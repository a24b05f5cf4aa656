"""`--init-from`: the settings that a new run inherits from the policy that it starts from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollcast_config.algorithms import algorithm_class, is_offline, tables_of
from rollcast_config.layers import DERIVED, INHERITED, Layer, merged
from rollcast_config.resolve import exclusive_size
from rollcast_config.settings import merge, unflatten, value_of
from rollcast_policy.multi_agent import members_of
from rollcast_policy.networks.layers import Dense
from rollcast_policy.saved import SavedPolicy, read_source
from rollcast_proto.columns import ColumnsConfig, is_table
from rollcast_proto.config import Settings
from rollcast_runtime.trust import remember
from rollcast_runtime.usercode import SCRIPT, find_file, load_module

_ARCHITECTURE_KEYS: Any = {
    "policy": True,
    "env": {"frame_stack", "frame_padding"},
    "atari": {"size"},
    "agents": {"policies"},
}
_ALGORITHM_SPECIFIC_KEYS = ("critic_hidden", "noise_hold")


def new_run_layers(given: Sequence[Layer]) -> list[Layer]:
    """Add to a new run's `given` layers the settings that must be known before its env is first built."""
    settings = merged(given)
    inherited = [Layer(INHERITED, _inherited(settings))] if "init_from" in settings else []
    return [*inherited, *given, Layer(DERIVED, exclusive_size(settings))]


def _inherited(settings: Settings) -> Settings:
    """The algorithm and the network's architecture, as read from `init_from`."""
    saved = read_source(settings["init_from"])
    source = saved.config
    algo = settings.get("algo", "ppo" if is_offline(source.algo) or source.algo == "distil" else source.algo)
    ours, theirs = (tables_of(algorithm_class(name)).keys() for name in (algo, source.algo))
    inherited = source.model_dump(include=_ARCHITECTURE_KEYS, exclude_none=True)
    inherited["policy"].setdefault("activation", None)  # or this env's preset could choose another
    if algo != source.algo and not ours & theirs:
        inherited["policy"] = _for_another_algorithm(inherited["policy"], saved)
    keys = {key: value_of(source, key) for key in algorithm_class(source.algo).network_keys} | saved.handover
    own = unflatten({key: value for key, value in keys.items() if key.partition(".")[0] in ours})
    inherited["policy"] |= {
        key: _resolvable_reference(name, saved) for key, name in source.policy.own_code.items()
    }
    if source.columns.observations and "data" in settings and is_table(settings["data"]):
        inherited["columns"] = source.columns.model_dump(exclude_defaults=True)
        given = merge(inherited["columns"], settings.get("columns", {}))
        ColumnsConfig.model_validate(given).require_order_of(source.columns)
    named = settings.get("algo") or _resolvable_reference(algo, saved)
    return merge({"algo": named}, inherited, own)


def _resolvable_reference(reference: str, saved: SavedPolicy) -> str:
    """Rewrite a reference to the source run's code, so that it resolves from the new run's folder."""
    source, _, name = reference.rpartition(":")
    if source in ("", SCRIPT) or Path(saved.origin) == Path.cwd():
        return reference
    file = Path(load_module(source).__file__ or "").resolve()
    relative = source if source.endswith(".py") else f"{source.replace('.', '/')}.py"
    places = [relative, f"{relative.removesuffix('.py')}/__init__.py"]
    if any(find_file(place, [Path.cwd()]) == file for place in places):
        return reference
    if all(find_file(place, [Path(saved.origin)]) != file for place in places):  # it is installed
        return reference
    absolute = f"{file.as_posix()}:{name}"
    remember({"algo": absolute})  # reading the source policy has already checked that it is trusted
    return absolute


def _for_another_algorithm(policy: Settings, saved: SavedPolicy) -> Settings:
    """Make the defaults of unset keys explicit, since the new algorithm's defaults may differ."""
    policy = {key: value for key, value in policy.items() if key not in _ALGORITHM_SPECIFIC_KEYS}
    if (actor := members_of(saved.policy)[0].actor_parts()) is None:
        return policy
    layers = [layer for layer in actor.modules["hidden"].children() if isinstance(layer, Dense)]
    if saved.policy.state_size:
        policy["recurrent_place"] = "after" if "memory" in actor.modules else "before"
    return policy | {"squash": actor.squashed, "activation": layers[0].activation if layers else None}
