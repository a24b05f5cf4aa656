"""Checks that a resolved config's settings suit each other, the env and the algorithm."""

from fnmatch import fnmatchcase

from rollcast_config.algorithms import algorithm_class, is_off_policy, is_offline
from rollcast_config.roles import roles
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.games import two_sides
from rollcast_proto.packing import padding_frame
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.usercode import users_code


def check_config(config: Config, spec: EnvSpec) -> None:
    """Refuse a config that does not suit this env."""
    algorithm = algorithm_class(config.algo)
    _check_keys(config, spec)
    _check_seeds(config)
    padding_frame(spec.observation, config.env)  # which refuses a list of the wrong length
    for view in spec.views:
        _check_items(config, view)
    _check_agents(config, spec)
    if config.limits and (spec.agents or is_offline(config.algo) or config.algo == "distil"):
        raise UsageError(
            "limits need a single agent that learns online from its rewards and costs, which "
            f"{'a game' if spec.agents else config.algo} does not allow. Unset them. To measure a trained "
            "policy's costs, pass the limits to `rollcast eval` with --set."
        )
    unfit = {
        "policy.recurrent": config.policy.recurrent != "none",
        "limits": config.limits,
        "env.step_keys": config.env.step_keys,
        "eval.every_steps": config.eval.every_steps,
        "another env.count than 1": config.env.count != 1,
        "rollout.lag = 0": not config.rollout.lag,
    }
    if config.live and any(unfit.values()):
        raise UsageError(
            f"--learn cannot train with {next(key for key, is_set in unfit.items() if is_set)}. "
            "Remove that setting, or use --log, and then train with --data."
        )
    if config.rollout.greedy_from and not is_off_policy(config.algo):
        raise UsageError(f"{config.algo} needs exploration noise to learn, so unset rollout.greedy_from.")
    if config.held_out and not is_offline(config.algo):
        raise UsageError(f"held_out is for bc and iql, and {config.algo} would not use it. Unset it.")
    if spec.agents and not algorithm.trains_games:
        raise UsageError(
            f"{config.algo} cannot train several agents, which {config.env.id} has. Choose another --algo."
        )
    with users_code(f"{config.algo}'s check"):
        for view in spec.views:
            algorithm.check(config, view)


def _check_seeds(config: Config) -> None:
    env = config.env
    if env.same_seed == 1:
        return
    if not config.rollout.whole_episodes:
        raise UsageError("env.same_seed needs episodes that start together. Set rollout.whole_episodes=true.")
    if env.vector:
        raise UsageError("env.same_seed cannot seed the envs inside a vector env. Unset it, or env.vector.")
    if env.count % env.same_seed:
        raise UsageError(
            f"env.same_seed is {env.same_seed}, but it must divide env.count, which is {env.count}."
        )


def _check_items(config: Config, spec: EnvSpec) -> None:
    policy = config.policy
    if policy.points_at is not None:
        if not any(
            part.is_pointed_at(policy.points_at) and not policy.hides(part) for part in spec.observation
        ):
            raise UsageError(
                f"policy.points_at is {policy.points_at!r}, which is no Sequence or Graph that the actor "
                f"sees. The env has {spec}. Give its key, or `observation` if it has no keys."
            )
        if spec.continuous or len(spec.choices) != 1:
            raise UsageError(f"policy.points_at needs one Discrete action, but the env has {spec}. Unset it.")
    if policy.attention_heads and policy.item_width % policy.attention_heads:
        raise UsageError(
            f"policy.attention_heads must divide policy.item_width, which is {policy.item_width}."
        )


def _check_keys(config: Config, spec: EnvSpec) -> None:
    parts = [part for view in spec.views for part in view.observation if part.path and not part.central]
    raw = config.policy.raw_inputs
    if raw and not config.policy.factory:
        raise UsageError("policy.raw_inputs is for a network of your own. Set policy.factory, or unset it.")
    named = [("critic_only", key) for key in config.policy.critic_only]
    for setting, key in named + [("raw_inputs", key) for key in (raw if isinstance(raw, list) else ())]:
        if not any(part.is_under(key) for part in parts):
            names = ", ".join(dict.fromkeys(part.name for part in parts)) or "none, since it is not a Dict"
            raise UsageError(f"policy.{setting} has {key!r}, but the observation's keys are: {names}.")
    if any(all(map(config.policy.hides, view.observation)) for view in spec.views):
        raise UsageError("policy.critic_only hides the whole observation from the actor. Remove a key.")


def _check_agents(config: Config, spec: EnvSpec) -> None:
    if not spec.agents:
        asked = {
            "agents.policies": config.agents.policies,
            "policy.central_critic": config.policy.central_critic,
            "selfplay.pool": config.selfplay.pool,
        }
        if keys := [key for key, value in asked.items() if value]:
            raise UsageError(
                f"{keys[0]} is for PettingZoo's games, but {config.env.id} has one agent. Unset it."
            )
        return
    if config.data and config.policy.central_critic:
        raise UsageError(
            "a dataset holds each agent's observations, but policy.central_critic needs the game's state. "
            "Unset that key, or leave out --data."
        )
    for pattern in config.agents.policies:
        if not any(fnmatchcase(agent, pattern) for agent in spec.agents):
            raise UsageError(f"agents.policies has {pattern!r}, but the agents are {', '.join(spec.agents)}.")
    roles(config, spec)
    if config.selfplay.pool and two_sides(spec) is None:
        raise UsageError(
            f"self-play needs two players, or two teams with names such as red_0 and blue_0, "
            f"but the agents are {', '.join(spec.agents)}. Set selfplay.pool=0."
        )
