"""Completes a user's settings into a config, for a new or a resumed run, regardless of servers and cores."""

import math
from collections.abc import Sequence
from itertools import pairwise

from rollcast_config.algorithms import algorithm_class
from rollcast_config.compatibility import check_config
from rollcast_config.layers import DERIVED, FILE, Layer, Layers, merged
from rollcast_config.presets import Inspected, preset_layers
from rollcast_config.settings import flatten, merge, validate, value_of
from rollcast_proto.config import FACTS, OPERATIONAL, Config, Extension, Settings, is_under
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import without_secrets
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.usercode import users_code

CUDA_ROWS = 4096
CPU_ROWS = 64
CPU_PASS_MULTIPLIES = 300_000
"""Up to `CPU_ROWS` rows and this many multiplications, a forward pass costs less than the call itself."""
GPU_MULTIPLIES = 10_000_000
"""A pass over a minibatch with fewer multiplications takes a CPU core well under a millisecond."""
MIN_CPU_ROWS = 8
"""With fewer rows, a pass through a large network spends most of its time fetching the weights."""

MAX_HORIZON_BYTES = 1 << 30
"""A run holds several horizons at once, so this keeps the defaults within a laptop's memory."""

MANY_ENVS = 64
"""Above this many envs, the default horizon, batch size and run length depend on their number."""
MIN_HORIZON = 24
MAX_DEFAULT_UPDATES = 200
VIDEOS = 10
LIMIT_EVALUATIONS, LIMIT_EPISODES = 10, 40

MIN_GROUPS = 4
MAX_GROUPS = 64

SLICE_MULTIPLIES = 1_000_000
SLICE_IMAGES = 8
"""The overhead of one slice of a minibatch, in multiplications and in images."""
SLICE_ROWS = 128
RECURRENT_SLICE_ROWS = 1024
"""The minimum rows per slice. Unrolling costs a slice about the same, however few sequences it has."""
MAX_SLICES = 8


def resolve(settings: Settings, spec: EnvSpec, *, cuda: bool, inspected: Inspected | None = None) -> Config:
    """Fill in the presets, and the keys whose defaults depend on other keys."""
    return resolve_layers([Layer(FILE, settings)], spec, cuda, inspected).config


def resolve_layers(given: Sequence[Layer], spec: EnvSpec, cuda: bool, inspected: Inspected | None) -> Layers:
    """Add a new run's defaults below the `given` layers. Each default may depend on the earlier ones."""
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
    check_config(layers.config, spec)
    return layers


def resume(saved: Config, settings: Settings, done_steps: int) -> Config:
    """Return the config with which to resume `saved`. Keys that `settings` omits keep their saved values."""
    return resume_layers(saved, [Layer(FILE, settings)], done_steps).config


def resume_layers(saved: Config, given: Sequence[Layer], done_steps: int) -> Layers:
    if (algo := merged(given).get("algo", saved.algo)) != saved.algo:  # the two may have different tables
        raise _mismatch_error([f"algo (was {saved.algo!r}, now {algo!r})"])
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
        raise _mismatch_error(changed)
    if layers.config.horizons > saved.horizons and done_steps:
        layers.require("extensions", [*saved.extensions, Extension(at=done_steps, planned=saved.steps)])
    return layers


def _mismatch_error(changed: list[str]) -> UsageError:
    return UsageError(
        f"this folder holds a run with other settings: {', '.join(changed)}. "
        "To change a hyperparameter such as the learning rate, use --change. Otherwise use another --out, "
        "with --init-from to start from this run's weights."
    )


def exclusive_size(settings: Settings) -> Settings:
    """Fix an exclusive env's count and group size. It is made only once, so this precedes its inspection."""
    env = settings.get("env", {})
    if not env.get("exclusive"):
        return {}
    count = env.get("count", Config().env.count if env.get("vector") else 1)
    size = min(count, env.get("group_size", count if env.get("vector") else 1))
    if count % size or (size > 1 and not env.get("vector")):
        raise UsageError(
            f"with env.exclusive, each group is one server's only env, so env.group_size cannot be {size}. "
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
    return max(min(horizon, MIN_HORIZON), horizon * 2 * MANY_ENVS // max(count, 2 * MANY_ENVS))


def _steps_for_many_envs(config: Config) -> int:
    """More steps keep the number of updates up."""
    count = config.env.count
    return max(config.steps, min(MAX_DEFAULT_UPDATES, count // 4) * count * config.rollout.horizon)


def _privileged_keys(config: Config, spec: EnvSpec) -> list[str]:
    keys = {str(part.path[0]) for part in spec.observation if part.path}
    hidden = sorted(key for key in keys if key == "critic" or key.startswith("privileged"))
    return hidden if config.env.vector and keys > set(hidden) else []


def _fitting_count(config: Config, spec: EnvSpec) -> int:
    """The preset's number of envs, or fewer if their observations would make a horizon too large."""
    frame = sum(part.size * part.wire_dtype.itemsize for part in spec.observation)
    count = min(config.env.count, MAX_HORIZON_BYTES // (frame * config.rollout.horizon))
    return max(1, count // config.env.same_seed) * config.env.same_seed


def _default_group_size(config: Config, spec: EnvSpec, cuda: bool, inspected: Inspected | None) -> int:
    """Make enough groups for many cores, but none so small that call overhead outweighs its steps.

    For a typical env of its kind, a group of the preset's size takes a few hundred microseconds to step.
    """
    count, preferred = config.env.count, config.env.group_size
    if inspected and inspected.on_gpu:
        return count
    if config.env.vector and spec.family != "atari":  # any size steps about as fast
        return math.ceil(count / min(MAX_GROUPS, max(2, count // 1024)))
    if cuda:  # each step of a group is a message, and each server needs a second group to step meanwhile
        return min(math.ceil(count / MIN_GROUPS), max(preferred, min(32, count // 32)))
    return min(math.ceil(count / MIN_GROUPS), max(preferred, math.ceil(count / MAX_GROUPS)))


def is_small_work(config: Config, spec: EnvSpec) -> bool:
    """Whether a CPU would finish a gradient step in the time that launching it on a GPU takes."""
    return _is_dense(config, spec) and 0 < _batch_rows(config) * _multiplies(config, spec) < GPU_MULTIPLIES


def _is_dense(config: Config, spec: EnvSpec) -> bool:
    """Whether the network is an MLP, whose cost `_multiplies` can estimate."""
    return not (config.convolves(spec) or config.policy.factory)


def _batch_rows(config: Config) -> int:
    """The batch size, or 0 if the algorithm does not declare one."""
    key = algorithm_class(config.algo).batch_key(config)
    return int(value_of(config, key)) if key else 0


def _multiplies(config: Config, spec: EnvSpec) -> int:
    """About how many multiplications one row takes through one dense network."""
    inputs = config.env.frame_stack * sum(map(config.policy.input_width, spec.views[0].observation))
    recurrent = [] if config.policy.recurrent == "none" else [8 * config.policy.recurrent_size]
    return max(1, sum(a * b for a, b in pairwise([inputs, *config.policy.hidden, *recurrent])))


def _default_slots(config: Config, spec: EnvSpec, cuda: bool) -> int:
    if cuda:
        return max(1, min(config.groups, CUDA_ROWS // config.env.group_size))
    rows = min(CPU_ROWS, CPU_PASS_MULTIPLIES // _multiplies(config, spec)) if _is_dense(config, spec) else 0
    # On a CPU there are usually two servers or more, and each pays for every slot, filled or not.
    return max(1, min(config.groups // 2, max(MIN_CPU_ROWS, rows) // config.env.group_size))


def _default_threads(config: Config, spec: EnvSpec) -> int:
    """Choose n slices to minimise work / n + n × overhead, as a power of two that divides evenly."""
    rows = _batch_rows(config) // config.learner.shards
    if config.convolves(spec):
        worth = math.sqrt(rows / SLICE_IMAGES)
    else:
        least = SLICE_ROWS if config.policy.recurrent == "none" else RECURRENT_SLICE_ROWS
        worth = min(rows // least, math.sqrt(rows * _multiplies(config, spec) / SLICE_MULTIPLIES))
    return int(2 ** math.floor(math.log2(max(1, min(worth, MAX_SLICES)))))
