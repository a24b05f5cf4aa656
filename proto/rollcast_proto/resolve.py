"""From a user's settings to a whole, consistent config. Nothing here depends on the number of servers."""

import math

import numpy as np

from rollcast_proto.config import OPERATIONAL, Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.presets import preset
from rollcast_proto.settings import flatten, merge, validate
from rollcast_proto.spaces import EnvSpec

CUDA_ROWS = 4096


def resolve(settings: Settings, spec: EnvSpec, *, cuda: bool, cores: int) -> Config:
    """Fill in the preset, and the keys whose defaults follow from others."""
    base = merge(preset(validate(settings), spec), settings)
    draft = validate(base)
    group_size = settings.get("env", {}).get("group_size") or _default_group_size(
        draft.env.count, draft.env.group_size
    )
    group_size = min(group_size, draft.env.count)
    groups = math.ceil(draft.env.count / group_size)
    minibatch = min(draft.ppo.minibatch, draft.horizon_steps)
    if draft.policy.recurrent != "none":
        minibatch = max(minibatch, draft.rollout.horizon)
    derived = {
        "atari": {"sticky_actions": spec.sticky_actions},
        "ppo": {"minibatch": minibatch},
        "learner": {"threads": _default_threads(draft, spec, cores)},
        "inference": {"slots": max(1, min(groups, CUDA_ROWS // group_size)) if cuda else 1},
    }
    config = validate(merge(base, derived, settings, {"env": {"group_size": group_size}}))
    (_check_on_policy if config.algo == "ppo" else _check_off_policy)(config, spec)
    return config


def _default_group_size(count: int, preferred: int) -> int:
    """The family's size, grown for large counts, but always two groups so that one steps while one waits."""
    return min(math.ceil(count / 2), max(preferred, min(32, count // 16)))


def _default_threads(config: Config, spec: EnvSpec, cores: int) -> int:
    # Only convolutions gain from threads. At lag 1, acting needs cores at the same time.
    return max(1, min(cores // (1 + config.rollout.lag), 8)) if spec.has_images else 1


def _check_on_policy(config: Config, spec: EnvSpec) -> None:
    minibatch, horizon = config.ppo.minibatch, config.rollout.horizon
    if minibatch > config.horizon_steps:
        raise UsageError(
            f"ppo.minibatch is {minibatch}, but a horizon has only {config.horizon_steps} steps "
            f"({config.env.count} envs × {horizon}). Lower it, or raise env.count."
        )
    if config.policy.recurrent != "none" and minibatch < horizon:
        raise UsageError(
            f"ppo.minibatch is {minibatch}, but with memory a minibatch holds whole sequences of "
            f"{horizon} steps. Raise it, or lower rollout.horizon."
        )


def _check_off_policy(config: Config, spec: EnvSpec) -> None:
    algo = config.algo
    if spec.choices:
        raise UsageError(f"{algo} needs Box actions, but this env has discrete ones. Use --algo ppo.")
    if not np.isfinite(spec.action_bounds()).all():
        raise UsageError(
            f"{algo} squashes actions into their bounds, but this env's are infinite. "
            "Give its Box finite bounds, in the env or with a wrapper, or use --algo ppo."
        )
    if config.policy.recurrent != "none":
        raise UsageError(
            f"{algo} trains on single transitions, so it cannot train memory. "
            "Unset policy.recurrent and try env.frame_stack, or use --algo ppo."
        )
    if config.sac.buffer < config.horizon_steps:
        raise UsageError(
            f"sac.buffer is {config.sac.buffer}, but one horizon has {config.horizon_steps} steps. Raise it."
        )


def resume(saved: Config, settings: Settings, done_steps: int) -> Config:
    """The config that goes on from `saved`. Keys that `settings` leaves out keep their saved values."""
    before = saved.model_dump(exclude_none=True)
    asked = validate(merge(before, settings, {"extensions": before["extensions"]}))
    after = asked.model_dump(exclude_none=True)
    after["env"]["group_size"] = min(asked.env.group_size, asked.env.count)
    old, new = dict(flatten(before)), dict(flatten(after))
    changed = [
        f"{key} (was {old.get(key)!r}, now {new.get(key)!r})"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key) and key != "steps" and not key.startswith(OPERATIONAL)
    ]
    if not changed and asked.horizons < saved.horizons:
        changed.append(f"steps (was {saved.steps}, now {asked.steps}; it can only grow)")
    if changed:
        raise UsageError(
            f"this folder holds a run with other settings: {', '.join(changed)}. "
            "Use another --out, with --init-from to start from this run's weights."
        )
    if asked.horizons > saved.horizons and done_steps:
        after["extensions"].append({"at": done_steps, "planned": saved.steps})
    return validate(after)
