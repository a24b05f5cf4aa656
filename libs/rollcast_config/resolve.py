"""From a user's settings to a whole, consistent config, for a new run and for one that goes on.

Nothing here depends on servers or cores.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

from rollcast_config.algorithms import algorithm_class, is_off_policy, is_offline
from rollcast_config.layers import DERIVED, FILE, Layer, Layers, merged
from rollcast_config.presets import Inspected, preset_layers
from rollcast_config.roles import check_agents
from rollcast_config.settings import flatten, merge, validate, value_of
from rollcast_proto.config import FACTS, OPERATIONAL, Config, Extension, Settings, is_under
from rollcast_proto.errors import UsageError
from rollcast_proto.packing import padding_frame
from rollcast_proto.secrets import without_secrets
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.usercode import users_code

CUDA_ROWS = 4096
CPU_ROWS = 64
CPU_PASS_PRODUCTS = 300_000
"""On a CPU a forward pass takes as many groups as cost less than calling it: so many rows, or products."""
GPU_PRODUCTS = 10_000_000
"""A pass over a minibatch with fewer products than this takes a CPU core well under a millisecond."""
LEAST_CPU_ROWS = 8
"""With fewer, a pass through a large network spends most of its time on fetching the weights."""

MOST_HORIZON_BYTES = 1 << 30
"""A run holds several horizons at once, so this keeps the defaults within a laptop's memory."""

MANY_ENVS = 64
"""With more than this, the horizon, the batches and the run's length follow the number of envs."""
LEAST_HORIZON = 24
MOST_DEFAULT_UPDATES = 200
VIDEOS = 10
LIMIT_EVALUATIONS, LIMIT_EPISODES = 10, 40

LEAST_GROUPS = 4
MOST_GROUPS = 64

SLICE_PRODUCTS = 1_000_000
SLICE_IMAGES = 8
"""A slice of a minibatch has a fixed cost of about that of a pass with so many products, or images."""
SLICE_ROWS = 128
RECURRENT_SLICE_ROWS = 1024
"""The fewest in a slice. A sequence's steps cost a slice much the same, however few sequences it has."""
MOST_SLICES = 8


def resolve(settings: Settings, spec: EnvSpec, *, cuda: bool, inspected: Inspected | None = None) -> Config:
    """Fill in the presets, and the keys whose defaults follow from others."""
    return resolve_layers([Layer(FILE, settings)], spec, cuda, inspected).config


def resolve_layers(given: Sequence[Layer], spec: EnvSpec, cuda: bool, inspected: Inspected | None) -> Layers:
    """Lay the defaults of a new run under the `given` layers. Each sees those that come before it."""
    acting = Layer(DERIVED, {"agents": {"acting": 1 if spec.turns else max(1, len(spec.agents))}})
    found = {
        "env": {"generators": list(inspected.generators if inspected else [])},
        "atari": {"sticky_actions": spec.sticky_actions},
    }
    presets = preset_layers(validate(merged(given)), spec, cuda, inspected)
    layers = Layers([*presets, Layer(DERIVED, found)], [*given, acting])
    episode = inspected.time_limit if inspected and layers.config.rollout.whole_episodes else None
    if episode:
        layers.derive("rollout.horizon", episode)
    layers.derive("env.count", _fitting_count(layers.config, spec))
    if layers.config.env.count > MANY_ENVS:
        if not layers.config.rollout.whole_episodes:
            layers.derive("rollout.horizon", _horizon_for_many_envs(layers.config))
        layers.derive("steps", _steps_for_many_envs(layers.config))
    if hidden := _privileged_keys(layers.config, spec):
        layers.derive("policy.critic_only", hidden)

    if layers.config.limits and not layers.config.env.exclusive:  # so that there is a `best`
        layers.derive("eval.every_steps", max(1, layers.config.steps // LIMIT_EVALUATIONS))
        layers.derive("eval.episodes", LIMIT_EPISODES)

    algorithm = algorithm_class(layers.config.algo)
    with users_code(f"{layers.config.algo}'s derive"):
        own = Layer(DERIVED, algorithm.derive(layers.config))
    layers = Layers(layers.defaults, [own, *layers.chosen])

    layers.derive("env.group_size", _default_group_size(layers.config, spec, cuda, inspected))
    _reconcile(layers)
    layers.derive("inference.slots", _default_slots(layers.config, spec, cuda))
    layers.derive("learner.threads", 1 if cuda else _default_threads(layers.config, spec))
    layers.require("env.item_bounds", {} if layers.config.env.max_items else spec.item_bounds)
    _check(layers.config, spec)
    return layers


def resume(saved: Config, settings: Settings, done_steps: int) -> Config:
    """The config that goes on from `saved`. Keys that `settings` leaves out keep their saved values."""
    return resume_layers(saved, [Layer(FILE, settings)], done_steps).config


def resume_layers(saved: Config, given: Sequence[Layer], done_steps: int) -> Layers:
    if (algo := merged(given).get("algo", saved.algo)) != saved.algo:  # the two may have different tables
        raise _other_settings([f"algo (was {saved.algo!r}, now {algo!r})"])
    layers = Layers([Layer(FILE, saved.model_dump(exclude_none=True))], given)
    _reconcile(layers)
    asked = layers.config
    old, new = (  # a secret may be renewed
        dict(flatten(without_secrets(side.model_dump(exclude_none=True)))) for side in (saved, asked)
    )
    changed = [
        f"{key} (was {old.get(key)!r}, now {new.get(key)!r})"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and not is_under(key, "steps", *OPERATIONAL, *FACTS)
    ]
    for key in FACTS.keys() - OPERATIONAL:
        layers.require(key, value_of(saved, key))
    if not changed and layers.config.horizons < saved.horizons:
        changed.append(f"steps (was {saved.steps}, now {asked.steps}; it can only grow)")
    if changed:
        raise _other_settings(changed)
    if layers.config.horizons > saved.horizons and done_steps:
        layers.require("extensions", [*saved.extensions, Extension(at=done_steps, planned=saved.steps)])
    return layers


def _other_settings(changed: list[str]) -> UsageError:
    return UsageError(
        f"this folder holds a run with other settings: {', '.join(changed)}. "
        "To change a rate or a coefficient from here on, use --change. Otherwise use another --out, "
        "with --init-from to start from this run's weights."
    )


def exclusive_size(settings: Settings) -> Settings:
    """An exclusive env is made only once, so its size must be known before anyone has looked at it."""
    env = settings.get("env", {})
    if not env.get("exclusive"):
        return {}
    count = env.get("count", Config().env.count if env.get("vector") else 1)
    size = min(count, env.get("group_size", count if env.get("vector") else 1))
    if count % size or (size > 1 and not env.get("vector")):
        raise UsageError(
            f"with env.exclusive, each group is the one env of a server, so env.group_size cannot be {size}. "
            "Unset it, or for a vector env make it divide env.count."
        )
    return {"env": {"count": count, "group_size": size}}


def with_exclusive_size(settings: Settings) -> Settings:
    return merge(settings, exclusive_size(settings))


def _reconcile(layers: Layers) -> None:
    """Replace even a user's value where another setting rules it out."""
    config = layers.config
    if config.env.exclusive and not config.env.vector and (config.eval.every_steps or config.eval.video):
        raise UsageError(
            "an evaluation would open the exclusive env a second time. Unset eval.every_steps and "
            "eval.video, and run `rollcast eval` once training has ended."
        )
    if config.eval.video and not config.eval.every_steps:
        layers.require("eval.every_steps", max(1, config.steps // VIDEOS))
    layers.require("env.group_size", min(config.env.group_size, config.env.count))
    for name, form in (("step_keys", "{}"), ("info_keys", "{}:sum")) if config.limits else ():
        keys = [*getattr(config.env, name), *map(form.format, config.limits)]
        layers.require(f"env.{name}", list(dict.fromkeys(keys)))


def _horizon_for_many_envs(config: Config) -> int:
    """A shorter horizon keeps updates frequent."""
    count, horizon = config.env.count, config.rollout.horizon
    return max(min(horizon, LEAST_HORIZON), horizon * 2 * MANY_ENVS // max(count, 2 * MANY_ENVS))


def _steps_for_many_envs(config: Config) -> int:
    """More steps keep the number of updates up."""
    count = config.env.count
    return max(config.steps, min(MOST_DEFAULT_UPDATES, count // 4) * count * config.rollout.horizon)


def _privileged_keys(config: Config, spec: EnvSpec) -> list[str]:
    keys = {str(part.path[0]) for part in spec.observation if part.path}
    hidden = sorted(key for key in keys if key == "critic" or key.startswith("privileged"))
    return hidden if config.env.vector and keys > set(hidden) else []


def _fitting_count(config: Config, spec: EnvSpec) -> int:
    """The preset's envs, or fewer where each shows so much that a horizon of them would be huge."""
    frame = sum(part.size * part.wire_dtype.itemsize for part in spec.observation)
    count = min(config.env.count, MOST_HORIZON_BYTES // (frame * config.rollout.horizon))
    return max(1, count // config.env.same_seed) * config.env.same_seed


def _default_group_size(config: Config, spec: EnvSpec, cuda: bool, inspected: Inspected | None) -> int:
    """Enough groups to give many cores one each, and none so small that calls cost more than its steps.

    The preset's size is what takes a usual env of its kind a few hundred microseconds to step.
    """
    count, preferred = config.env.count, config.env.group_size
    if inspected and inspected.on_gpu:
        return count
    if config.env.vector and spec.family != "atari":  # any size steps about as fast
        return math.ceil(count / min(MOST_GROUPS, max(2, count // 1024)))
    if cuda:  # each step of a group is a message, and each server needs a second group to step meanwhile
        return min(math.ceil(count / LEAST_GROUPS), max(preferred, min(32, count // 32)))
    return min(math.ceil(count / LEAST_GROUPS), max(preferred, math.ceil(count / MOST_GROUPS)))


def is_small_work(config: Config, spec: EnvSpec) -> bool:
    """Whether a CPU would be done with a gradient step before a GPU had been sent it."""
    return _is_dense(config, spec) and 0 < _batch_rows(config) * _products(config, spec) < GPU_PRODUCTS


def _is_dense(config: Config, spec: EnvSpec) -> bool:
    """Whether `_products` tells the network's cost."""
    return not (config.convolves(spec) or config.policy.factory)


def _batch_rows(config: Config) -> int:
    """The rows of a gradient step, or 0 if the algorithm does not tell."""
    key = algorithm_class(config.algo).batch_key(config)
    return int(value_of(config, key)) if key else 0


def _products(config: Config, spec: EnvSpec) -> int:
    """About how many multiplications one row takes through one dense network."""
    inputs = config.env.frame_stack * sum(map(config.policy.input_width, spec.views[0].observation))
    recurrent = [] if config.policy.recurrent == "none" else [8 * config.policy.recurrent_size]
    return max(1, sum(a * b for a, b in pairwise([inputs, *config.policy.hidden, *recurrent])))


def _default_slots(config: Config, spec: EnvSpec, cuda: bool) -> int:
    if cuda:
        return max(1, min(config.groups, CUDA_ROWS // config.env.group_size))
    rows = min(CPU_ROWS, CPU_PASS_PRODUCTS // _products(config, spec)) if _is_dense(config, spec) else 0
    # On a CPU there are usually two servers or more, and each pays for every slot, filled or not.
    return max(1, min(config.groups // 2, max(LEAST_CPU_ROWS, rows) // config.env.group_size))


def _default_threads(config: Config, spec: EnvSpec) -> int:
    """A power of two, to share out evenly. With n slices, the time is the work over n plus n fixed costs."""
    rows = _batch_rows(config) // config.learner.shards
    if config.convolves(spec):
        worth = math.sqrt(rows / SLICE_IMAGES)
    else:
        least = SLICE_ROWS if config.policy.recurrent == "none" else RECURRENT_SLICE_ROWS
        worth = min(rows // least, math.sqrt(rows * _products(config, spec) / SLICE_PRODUCTS))
    return int(2 ** math.floor(math.log2(max(1, min(worth, MOST_SLICES)))))


def _check(config: Config, spec: EnvSpec) -> None:
    """Refuse a config that does not suit this env."""
    algorithm = algorithm_class(config.algo)
    _check_keys(config, spec)
    _check_seeds(config)
    padding_frame(spec.observation, config.env)  # which refuses a list of the wrong length
    for view in spec.views:
        _check_items(config, view)
    check_agents(config, spec)
    if config.limits and (spec.agents or is_offline(config.algo) or config.algo == "distil"):
        raise UsageError(
            "limits are kept by trying one agent's actions and pricing their costs, which "
            f"{'a game' if spec.agents else config.algo} does not allow. Unset them. To measure a trained "
            "policy's costs, give them to `rollcast eval` with --set."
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
            "Do without that, or use --log, and then train with --data."
        )
    if config.rollout.greedy_from and not is_off_policy(config.algo):
        raise UsageError(f"{config.algo} learns from its own noise, so unset rollout.greedy_from.")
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
                f"sees. The env has {spec}. Give its key, or `observation` if it is the whole."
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
        raise UsageError("policy.critic_only hides the whole observation from the actor. Leave it a key.")
