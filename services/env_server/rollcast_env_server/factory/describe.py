"""Describes a live env's Gymnasium spaces as the `EnvSpec` that the other services use."""

from typing import Any

from rollcast_env_server.factory.build import Env, layers, traits_of
from rollcast_env_server.games.game import Game
from rollcast_proto.config import EnvConfig
from rollcast_proto.gym_spaces import has_unsorted_choices, parts_of
from rollcast_proto.spaces import EnvSpec


def describe(env: Env, first_info: dict[Any, Any], config: EnvConfig) -> EnvSpec:
    """`first_info` is from a `reset`, and tells whether the env gives masks."""
    if isinstance(env.unwrapped, Game):
        return env.unwrapped.wire_spec
    action, traits = parts_of(env.action_space, "action"), traits_of(env)
    has_masks = "action_mask" in first_info or env.has_wrapper_attr("action_masks")
    return EnvSpec(
        family=traits.family,
        observation=parts_of(env.observation_space, "observation", config),
        action=action,
        masked=has_masks and any(part.discrete for part in action),
        unsorted_choices=has_unsorted_choices(env.action_space),
        sticky_actions=traits.sticky_actions,
    )


def goal_layer(env: Env) -> Any:
    """The outermost of an env and its wrappers that has a `compute_reward`, or None."""
    return next((layer for layer in layers(env) if callable(getattr(layer, "compute_reward", None))), None)
