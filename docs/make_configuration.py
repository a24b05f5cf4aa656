"""Writes configuration.md from the code. A test fails if the page is out of step."""

import json
from pathlib import Path

from pydantic import BaseModel

import rollcast
from rollcast.algorithms.sac.base import SoftActorCritic
from rollcast_config import presets
from rollcast_config.algorithms import config_model
from rollcast_config.reading import MAX_FILE_BYTES
from rollcast_config.settings import MAX_DEPTH, flatten

PAGE = Path(__file__).with_name("configuration.md")

INTRODUCTION = f"""# Configuration

<!-- Written by make_configuration.py. -->

A run needs no settings, since a [preset](#presets) for its kind of env fills them in. This prints every setting that a
run would get, with two of them changed:

```console
rollcast config CartPole-v1 --set ppo.lr=3e-4 --set 'policy.hidden=[128,128]'
```

`train` takes the same flags. The value after `--set KEY=` is TOML, a Python literal or a bare word. You can also keep
settings in a file, and pass it with `--config`. Flags beat the file, and the file beats the preset.

```toml
steps = "500k"

[env]
id = "CartPole-v1"

[ppo]
lr = 3e-4
```

A file is TOML or YAML, in UTF-8 or UTF-16, of at most {MAX_FILE_BYTES // 1024} KiB and {MAX_DEPTH} levels.
A count may be written `1e6`, `1_000_000` or `1M`. The presets change some of the defaults below. A file that Rollcast wrote
begins with its `format`, by which a later release reads it as it was meant.

Any number with a decimal point in an algorithm's table may be a linear schedule instead. With
`ppo.clip = {{ start = 0.2, end = 0.05, fraction = 0.5 }}`, the clip falls over the first half of `steps`, and then
stays. Without `fraction` it takes the whole run. A schedule moves once for each horizon.
"""

OWNERS = {
    "all": presets.PRESETS,
    "PPO": rollcast.PPO.presets,
    "off-policy": rollcast.OffPolicy.presets,
    "SAC, OAC and CrossQ": SoftActorCritic.presets,
    "SAC and OAC": rollcast.SAC.presets,
    "CrossQ": rollcast.CrossQ.presets,
    "DQN": rollcast.DQN.presets,
}
Config = config_model("ppo")


def shown(value: object) -> str:
    if isinstance(value, rollcast.Linear):
        return f"from {float(value)} to {value.end}, over {value.fraction:.0%} of the run"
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
        "to make four groups, and raised to make at most 64. On a GPU it grows sooner, to make 32 groups of up to 32 envs.",
        "Vector envs that are neither Atari nor MuJoCo get larger groups too, and [more than 64 envs](simulators.md#defaults-for-many-envs) change some defaults. No default follows the number of cores.",
        "",
        "| algorithms | for | settings |",
        "|---|---|---|",
    ]
    for owner, layers in OWNERS.items():
        for label, layer in layers.items():
            listed = ", ".join(f"`{key}` {shown(value)}" for key, value in flatten(layer))
            lines.append(f"| {owner} | {presets.LABELS[label]} | {listed} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
