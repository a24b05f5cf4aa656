"""Writes configuration.md from the code. A test fails if the page is out of step."""

import json
from pathlib import Path

from pydantic import BaseModel

from rollcast_config import presets
from rollcast_config.settings import MAX_DEPTH, MAX_FILE_BYTES, flatten, merge
from rollcast_proto.config import Config

PAGE = Path(__file__).with_name("configuration.md")

INTRODUCTION = f"""# Configuration

<!-- Written by make_configuration.py. -->

Give settings in a `--config` file, or one at a time with `--set KEY=VALUE`, where the value is TOML, a Python
literal or a bare word.
A file is TOML or YAML, in UTF-8 or UTF-16, of at most {MAX_FILE_BYTES // 1024} KiB and {MAX_DEPTH} levels.
A count may be written `1e6`, `1_000_000` or `1M`. The [presets](#presets) change some of the defaults below.
"""

LAYERS = {
    "every new run": merge(presets.ANY_ENV, presets.NEW_RUN),
    "only Box actions": presets.CONTINUOUS,
    "pictures": presets.PIXELS,
    "classic control": presets.CLASSIC,
    "MuJoCo": presets.MUJOCO,
    "Atari": presets.ATARI,
    "memory": presets.MEMORY,
    "`policy.factory`": presets.OWN_NETWORK,
    "SAC and OAC": presets.OFF_POLICY,
}


def shown(value: object) -> str:
    return "unset" if value in (None, "") else json.dumps(value)


def table(model: type[BaseModel], prefix: str) -> list[str]:
    fields = {
        name: field for name, field in model.model_fields.items() if not isinstance(field.default, BaseModel)
    }
    rows = [
        f"| `{prefix}{name}` | {shown(field.default)} | {field.description} |"
        for name, field in fields.items()
    ]
    return [f"## {prefix.rstrip('.') or 'Top level'}", "", "| key | default | |", "|---|---|---|", *rows, ""]


def page() -> str:
    lines = [INTRODUCTION, *table(Config, "")]
    for name, field in Config.model_fields.items():
        lines += table(type(field.default), f"{name}.") if isinstance(field.default, BaseModel) else []
    lines += [
        "## Presets",
        "",
        "Each that applies is laid over those above it. A preset's `env.group_size` is lowered",
    ]
    lines += [
        "to make four groups, and raised to make at most 64. A GPU gets larger groups, and so do vector envs that are",
        "neither Atari nor MuJoCo. No default follows the number of cores.",
        "",
        "| for | settings |",
        "|---|---|",
    ]
    for label, layer in LAYERS.items():
        lines.append(f"| {label} | {', '.join(f'`{key}` {shown(value)}' for key, value in flatten(layer))} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
