"""Refusing a run that cannot fit in memory, before anything large is allocated."""

from itertools import pairwise

from rollcast_config.algorithms import algorithm_class
from rollcast_config.settings import value_of
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.restart import MAX_REPLAY_STEPS
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.machine import size_text, usable_memory

_USUAL_EPISODE = 1000
_CONVOLUTIONS_SHRINK = 9


def require_memory(config: Config, spec: EnvSpec, time_limit: int | None) -> None:
    needs = _needs(config, spec, time_limit)
    if (total := sum(needs.values())) > (room := usable_memory()):
        what, keys = largest = max(needs, key=needs.__getitem__)
        sizes = {"env.frame_stack": config.env.frame_stack > 1, "env.max_items": config.env.max_items}
        keys = ", or ".join([*(key for key, is_set in sizes.items() if is_set), keys])
        raise UsageError(
            f"the run needs about {size_text(total)} of memory, "
            f"{size_text(needs[largest])} of it for {what}, "
            f"but this machine has {size_text(room)}. Lower {keys}."
        )


def _needs(config: Config, spec: EnvSpec, time_limit: int | None) -> dict[tuple[str, str], int]:
    """Lower bounds in bytes, keyed by what uses the memory and by the config keys that control it."""
    env, rollout, policy = config.env, config.rollout, config.policy
    frame = sum(part.size * part.wire_dtype.itemsize for part in spec.observation)  # of all agents
    step = 4 * spec.action_width + spec.masked * sum(spec.choices) + 16 * env.frame_stack + 64
    env_steps = env.count * rollout.horizon
    frames = env_steps + env.count * env.frame_stack
    # The fragments of each horizon in flight, one joined horizon, and a game's per-agent copies.
    copies = rollout.lag + 3 + 4 * bool(spec.agents and not spec.turns)

    inputs = env.frame_stack * max(sum(map(policy.input_width, view.observation)) for view in spec.views)
    features = 1 if policy.factory else inputs // _CONVOLUTIONS_SHRINK if config.convolves(spec) else inputs
    recurrent = [] if policy.recurrent == "none" else [policy.recurrent_size, 3 * policy.recurrent_size]
    widths = [features, *policy.hidden, *recurrent]
    weights = 4 * sum(a * b for a, b in pairwise(widths))
    row = 4 * (inputs + sum(widths[1:]))

    batch_key = algorithm_class(config.algo).batch_key(config)
    batch = value_of(config, batch_key) if batch_key else 0
    logged = min(config.horizons * rollout.horizon, time_limit or _USUAL_EPISODE, MAX_REPLAY_STEPS)
    return {
        (f"horizons of {env.count} envs × {rollout.horizon} steps", "env.count or rollout.horizon"): (
            copies * (frames * frame + env_steps * step)
        ),
        # The weights, Adam's two moments, each slice's gradient, and the versions.
        ("the network", "policy.hidden or policy.recurrent_size"): weights * (5 + config.learner.threads),
        ("a gradient step", batch_key): 2 * batch * row,
        ("a forward pass", "inference.slots or env.group_size"): (
            config.inference.slots * env.group_size * max(1, len(spec.agents)) * row
        ),
        ("the actions that are kept for replays", "env.count, or set env.replay=false"): (
            2 * env.replay * env.count * logged * (4 * spec.action_width + 9)
        ),
    }
