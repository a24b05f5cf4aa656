"""Defaults by kind of env and network. Each algorithm adds its own, under the same labels."""

from collections.abc import Mapping
from typing import Protocol

from rollcast_config.algorithms import algorithm_class, is_offline, replay_table
from rollcast_config.layers import PRESET, Layer
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec

SEVERAL_ACTIONS, MANY_ACTIONS, MANY_OBSERVATIONS = 3, 5, 10
LONG_RUN_STEPS = 200_000

OFF_POLICY = "off_policy"
"""In a preset, this stands for the running algorithm's table of `OffPolicySettings`."""

LABELS = {
    "any": "every env",
    "continuous": "envs with only Box actions",
    "low_dimensional": "single-agent envs without images, unless `high_dimensional` or `robot` applies",
    "high_dimensional": f"single-agent envs without images or goals, with at least {SEVERAL_ACTIONS} Box "
    f"action elements and {MANY_OBSERVATIONS} Box observation elements, unless `robot` applies",
    "many_actions": f"`high_dimensional` envs with at least {MANY_ACTIONS} Box action elements",
    "long_run": f"`low_dimensional` or `high_dimensional` envs, in runs of at least {LONG_RUN_STEPS:,} steps",
    "pictures": "observations with images",
    "items": "observations with a Sequence, a Graph or a Text",
    "graphs": "observations with a Graph",
    "atari": "Atari games",
    "robot": "envs of rsl_rl, Brax and MuJoCo Playground",
    "machine": "`env.exclusive` without `env.vector`",
    "together": "games with simultaneous moves",
    "turns": "turn-based games",
    "board": "turn-based, two-player, zero-sum games with action masks",
    "cells": "`board` games with integer observations",
    "goals": "goal envs that are not exclusive",
    "gpu": "inference on a GPU",
    "pictures_on_gpu": "images, with inference on a GPU",
    "memory": "`policy.recurrent`",
    "long_memory": '`policy.recurrent = "long"`',
    "own_network": "`policy.factory`",
    "fine_tuning": "`--init-from`",
    "live": "`serve --learn`",
}
"""When a preset applies, from the most general to the most specific."""

NETWORKS: dict[str, Settings] = {
    "pictures": {"policy": {"hidden": [512]}},
    "graphs": {"policy": {"item_layers": 3}},
    "atari": {"env": {"frame_stack": 4}, "policy": {"normalize_pixels": True}},
    "robot": {"policy": {"hidden": [128, 128], "activation": "elu"}},
    "together": {"policy": {"hidden": [128, 128]}},
    "board": {"policy": {"hidden": [256, 256], "activation": "relu"}},
    "cells": {"policy": {"normalize_obs": False}},
    "own_network": {"policy": {"normalize_pixels": False}},
}
"""The presets of every algorithm."""

ROLLOUTS: dict[str, Settings] = {
    "low_dimensional": {"env": {"group_size": 16}},
    "high_dimensional": {"steps": 1_000_000, "env": {"group_size": 8}},
    "pictures": {"steps": 1_000_000},
    "items": {"env": {"group_size": 16}},
    "atari": {"steps": 10_000_000, "env": {"group_size": 4}},
    "robot": {"steps": 10_000_000, "env": {"count": 1024}},
    "machine": {"rollout": {"horizon": 256}},  # at lag 1, the machine waits if an update takes longer
    "together": {"steps": 3_000_000, "env": {"count": 16, "group_size": 8}},
    "turns": {"steps": 1_000_000, "env": {"count": 64, "group_size": 32}},
    "board": {"steps": 500_000, "selfplay": {"pool": 16, "latest_share": 0.9}},
    "live": {"steps": 10**12, "env": {"count": 1}, "rollout": {"horizon": 64, "lag": 1}},
}
"""The presets of every algorithm that steps envs. An offline algorithm's steps are gradient steps."""


class Inspected(Protocol):
    """What the inspection of an env found, besides its spaces. `messages.Report` describes the fields."""

    generators: list[str]
    time_limit: int | None
    on_gpu: bool
    goals: bool
    rivals: bool


def preset_layers(asked: Config, spec: EnvSpec, cuda: bool, inspected: Inspected | None) -> list[Layer]:
    """The presets for this env, given the algorithm and the network that the user asked for.

    A specific label overrides a general one, whichever class defines it. Under one label, a subclass wins.
    """
    rivals = inspected is not None and inspected.rivals
    goals = inspected is not None and inspected.goals
    numbers = sum(part.size for part in spec.observation if part.kind == "vector")
    is_high = spec.continuous >= SEVERAL_ACTIONS and numbers >= MANY_OBSERVATIONS and not goals
    is_plain = spec.family == "other" and not spec.agents and not asked.convolves(spec)
    applies = {
        "any": True,
        "continuous": not any(view.choices for view in spec.views),
        "low_dimensional": is_plain and not is_high,
        "high_dimensional": is_plain and is_high,
        "many_actions": is_plain and is_high and spec.continuous >= MANY_ACTIONS,
        "long_run": is_plain and asked.steps >= LONG_RUN_STEPS,
        "pictures": asked.convolves(spec),
        "items": bool(spec.item_bounds),
        "graphs": any(part.is_edges for view in spec.views for part in view.observation),
        "pictures_on_gpu": cuda and asked.convolves(spec),
        spec.family: True,
        "board": rivals,
        "cells": rivals and not any("float" in part.dtype for part in spec.views[0].observation),
        "machine": asked.env.exclusive and not asked.env.vector,
        "together": bool(spec.agents) and not spec.turns,
        "turns": spec.turns,
        "goals": goals and not asked.env.exclusive,
        "gpu": cuda,
        "memory": asked.policy.recurrent != "none",
        "long_memory": asked.policy.recurrent == "long",
        "own_network": bool(asked.policy.factory),
        "fine_tuning": bool(asked.init_from) and not asked.live,
        "live": asked.live,
    }
    algorithm = algorithm_class(asked.algo)
    own_presets = [(f" of {owner.__name__}", _own_presets(owner)) for owner in reversed(algorithm.__mro__)]
    owners = [("", NETWORKS), ("", {} if is_offline(asked.algo) else ROLLOUTS), *own_presets]
    return [
        Layer(
            f"{PRESET} {label}{owner}",
            {replay_table(algorithm) if key == OFF_POLICY else key: own for key, own in held[label].items()},
        )
        for label in LABELS
        for owner, held in owners
        if applies.get(label) and label in held
    ]


def _own_presets(algorithm: type) -> Mapping[str, Settings]:
    presets: Mapping[str, Settings] = vars(algorithm).get("presets", {})
    if unknown := sorted(presets.keys() - LABELS.keys()):
        raise UsageError(
            f"{algorithm.__name__}.presets has {unknown[0]!r}, but its keys must be in {', '.join(LABELS)}."
        )
    return presets
