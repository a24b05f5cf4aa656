"""From a user's settings to a whole, consistent config. Nothing here depends on servers or cores."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rollcast_config.presets import NEW_RUN, preset
from rollcast_config.settings import flatten, merge, validate
from rollcast_proto.arguments import untagged
from rollcast_proto.config import OPERATIONAL, Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec

CUDA_ROWS = 4096
CPU_ROWS = 64
CPU_PASS_PRODUCTS = 300_000
"""On a CPU a forward pass takes as many groups as cost less than calling it: so many rows, or products."""
LEAST_CPU_ROWS = 8
"""With fewer, a pass through a large network spends most of its time on fetching the weights."""

LEAST_GROUPS = 4
MOST_GROUPS = 64

SLICE_PRODUCTS = 2_000_000
PICTURE_SLICE_ROWS = 64
MOST_SLICES = 8
"""A slice of a minibatch is worth a thread once a pass over it has so many products, or pictures."""


def resolve(settings: Settings, spec: EnvSpec, *, cuda: bool, generators: Sequence[str] = ()) -> Config:
    """Fill in the preset, and the keys whose defaults follow from others. The env uses these `generators`."""
    # Only a run's own config.toml has `extensions`. A key that such a file lacks is newer than its run.
    settings = merge({} if "extensions" in settings else NEW_RUN, settings)
    base = merge(preset(validate(settings), spec), settings)
    draft = validate(base)
    group_size = settings.get("env", {}).get("group_size") or _default_group_size(draft, spec, cuda)
    group_size = min(group_size, draft.env.count)
    groups = math.ceil(draft.env.count / group_size)
    minibatch = min(draft.ppo.minibatch, draft.horizon_steps)
    if draft.policy.recurrent != "none":
        minibatch = max(minibatch, draft.rollout.horizon)
    trained_rows = minibatch if draft.algo == "ppo" else draft.sac.batch
    # On a CPU there are usually two servers or more, and each pays for every slot, filled or not.
    slots = (
        min(groups, CUDA_ROWS // group_size)
        if cuda
        else min(groups // 2, _cpu_pass_rows(draft, spec) // group_size)
    )
    derived = {
        "env": {"generators": list(generators)},
        "atari": {"sticky_actions": spec.sticky_actions},
        "ppo": {"minibatch": minibatch},
        "learner": {"threads": 1 if cuda else _default_threads(draft, spec, trained_rows)},
        "inference": {"slots": max(1, slots)},
    }
    config = validate(merge(base, derived, settings, {"env": {"group_size": group_size}}))
    (_check_on_policy if config.algo == "ppo" else _check_off_policy)(config, spec)
    return config


def _default_group_size(config: Config, spec: EnvSpec, cuda: bool) -> int:
    """Enough groups to give many cores one each, and none so small that calls cost more than its steps.

    The preset's size is what takes its family a few hundred microseconds to step.
    """
    count, preferred = config.env.count, config.env.group_size
    if config.env.vector and spec.family in ("classic", "other"):  # a step costs about the same at any size
        return math.ceil(count / min(MOST_GROUPS, max(2, count // 1024)))
    if cuda:  # each step of a group is a message, and two groups let one step while the other waits
        return min(math.ceil(count / 2), max(2 * preferred, min(32, count // 16)))
    return min(math.ceil(count / LEAST_GROUPS), max(preferred, math.ceil(count / MOST_GROUPS)))


def _products(config: Config, spec: EnvSpec) -> int:
    """About how many multiplications one row takes through one dense network."""
    inputs = config.env.frame_stack * sum(sum(part.sizes) or part.size for part in spec.observation)
    memory = [] if config.policy.recurrent == "none" else [8 * config.policy.recurrent_size]
    return max(1, sum(a * b for a, b in pairwise([inputs, *config.policy.hidden, *memory])))


def _cpu_pass_rows(config: Config, spec: EnvSpec) -> int:
    if config.convolves(spec) or config.policy.factory:
        return LEAST_CPU_ROWS
    return max(LEAST_CPU_ROWS, min(CPU_ROWS, CPU_PASS_PRODUCTS // _products(config, spec)))


def _default_threads(config: Config, spec: EnvSpec, rows: int) -> int:
    """A power of two, which shares out evenly on most machines."""
    if config.convolves(spec):
        worth = rows // PICTURE_SLICE_ROWS
    else:
        worth = min(rows // 128, rows * _products(config, spec) // SLICE_PRODUCTS)
    return int(2 ** math.floor(math.log2(max(1, min(worth, MOST_SLICES)))))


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
    for key in ("kwargs", "wrappers"):
        if _as_plain_toml(untagged(getattr(asked.env, key))) == before["env"][key]:
            asked = validate(
                merge(asked.model_dump(exclude={"env": {key}}), {"env": {key: before["env"][key]}})
            )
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


def _as_plain_toml(value: Any) -> Any:
    """An argument as the first release saved it, so that the command that began such a run resumes it."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_as_plain_toml(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _as_plain_toml(item) for key, item in value.items()}
    return "None" if value is None else value
