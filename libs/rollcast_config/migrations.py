"""Upgrades stored configs as they are read, so that defaults can change without affecting old runs."""

import copy
from collections.abc import Mapping
from typing import Any

from rollcast_config.settings import FACTS_TABLE, flatten, merge, refuse_facts, split_facts
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import FORMAT, require_format

MIGRATIONS: dict[int, Settings] = {
    2: {
        "policy": {"scale_actions": False, "convolve_floats": False, "normalize_pixels": False}
        | {"noise_hold": 1, "full_gain_inputs": 0},
        "ppo": {"recompute_every": 0},
    },
    3: {
        "policy": {"convolve_tables": True, "robust_scaling": False, "embed_choices": False},
        "ppo": {"saturation_coef": 0.0},
    },
    4: {"ppo": {"novelty": 0.0, "steady_kl": 0.0, "std_speed": 1.0, "deadline_baseline": False}},
}
"""For the keys that each format added, the values that reproduce what earlier runs did."""


def migrate(settings: Settings, format: int) -> Settings:
    for number in range(format + 1, FORMAT + 1):
        settings = merge(copy.deepcopy(MIGRATIONS[number]), settings)
    return settings


def migrate_file(content: Mapping[str, Any]) -> Settings:
    """Return a config file's settings, including the resolved keys (`FACTS`) if Rollcast wrote the file.

    Such a file states its `format` from format 3 on. Before format 4, the resolved keys were mixed with the
    settings, and always included `extensions`.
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
