"""From a live env's Gymnasium spaces to the `EnvSpec` that the other services work with."""

from typing import Any

from rollcast_env_server.factory.atari import AtariGame, AtariGames
from rollcast_env_server.factory.build import Env, find_wrapper, layers, simulator
from rollcast_env_server.factory.jax_envs import JaxEnvs
from rollcast_env_server.factory.rsl_rl_envs import RslRlEnvs
from rollcast_env_server.games.game import Game
from rollcast_proto.config import EnvConfig
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.spaces import EnvSpec, Family


def describe(env: Env, first_info: dict[Any, Any], config: EnvConfig) -> EnvSpec:
    """`first_info` is from a `reset`, and tells whether the env gives masks."""
    if isinstance(env.unwrapped, Game):
        return env.unwrapped.wire_spec
    action = parts_of(env.action_space, "action")
    game = find_wrapper(env, (AtariGame, AtariGames))
    has_masks = "action_mask" in first_info or env.has_wrapper_attr("action_masks")
    return EnvSpec(
        family="atari" if game else _family(env),
        observation=parts_of(env.observation_space, "observation", config),
        action=action,
        masked=has_masks and any(part.discrete for part in action),
        sticky_actions=game.sticky_actions if game else 0.0,
    )


def goal_layer(env: Env) -> Any:
    """The outermost of an env and its wrappers that has a `compute_reward`, or None."""
    return next((layer for layer in layers(env) if callable(getattr(layer, "compute_reward", None))), None)


def _family(env: Env) -> Family:
    for layer in layers(env):
        if isinstance(layer, JaxEnvs | RslRlEnvs):
            return layer.task.family if isinstance(layer, JaxEnvs) else "robot"
    modules = " ".join(kind.__module__ for kind in type(simulator(env)).__mro__)
    if "gymnasium.envs.mujoco" in modules or "envpool.mujoco" in modules:
        return "mujoco"
    classic = "gymnasium.envs.classic_control" in modules or "envpool.classic_control" in modules
    return "classic" if classic else "other"
