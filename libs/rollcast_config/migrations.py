"""Stored configs, brought up to date as they are read. So a key's default can be today's best."""

from collections.abc import Callable, Mapping
from typing import Any

from rollcast_config.settings import FACTS_TABLE, flatten, merge, refuse_facts, split_facts
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import FORMAT, require_format


def _to_format_2(settings: Settings) -> Settings:
    policy: Settings = {"scale_actions": False, "convolve_floats": False, "normalize_pixels": False}
    policy |= {"noise_hold": 1, "full_gain_inputs": 0}
    return merge({"policy": policy, "ppo": {"recompute_every": 0}}, settings)


def _to_format_3(settings: Settings) -> Settings:
    return merge(
        {
            "policy": {"convolve_tables": True, "robust_scaling": False, "embed_choices": False},
            "ppo": {"saturation_coef": 0.0},
        },
        settings,
    )


def _to_format_4(settings: Settings) -> Settings:
    return merge({"ppo": {"novelty": 0.0, "steady_kl": 0.0, "std_speed": 1.0}}, settings)


MIGRATIONS: dict[int, Callable[[Settings], Settings]] = {2: _to_format_2, 3: _to_format_3, 4: _to_format_4}
"""Each gives the keys that its format added the values which mean what a run did before."""


def migrate(settings: Settings, format: int) -> Settings:
    for number in range(format + 1, FORMAT + 1):
        settings = MIGRATIONS[number](settings)
    return settings


def migrate_file(content: Mapping[str, Any]) -> Settings:
    """The settings in a config file, with the resolved facts of one that Rollcast wrote.

    Such a file has its `format` from format 3 on. Until format 4 its facts stood among the settings, and
    `extensions` was always one of them.
    """
    settings = dict(content)
    has_facts_inline = settings.get("extensions") == [] or {"extensions", "inference"} <= settings.keys()
    format = settings.pop("format", 1 if has_facts_inline else FORMAT)
    if type(format) is not int or format < 1:
        raise UsageError(f"format is {format!r}, but only Rollcast sets that key. Remove it.")
    require_format(format, "the config")
    facts = settings.pop(FACTS_TABLE, {})
    only_facts = isinstance(facts, Mapping) and not dict(flatten(split_facts(facts)[0]))
    if not only_facts or (facts and "format" not in content):
        raise UsageError(f"only Rollcast writes the table `{FACTS_TABLE}`. Put your settings outside it.")
    return migrate(merge(settings if has_facts_inline else refuse_facts(settings), facts), format)
