"""Writes configuration.md from the code. A test fails if the page is out of step."""

import json
from pathlib import Path

from pydantic import BaseModel

import rollcast
from rollcast_config import presets
from rollcast_config.algorithms import algorithm_class, config_model
from rollcast_config.built_in import BUILT_IN
from rollcast_config.reading import MAX_FILE_BYTES
from rollcast_config.settings import MAX_DEPTH, flatten
from rollcast_proto.config import FACTS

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

## Where a value comes from

With `--why`, each value is printed on one line with its origin. In Python, `rollcast.config(...).origins` has the same by key.

```console
rollcast config Hopper-v5 --algo sac --steps 50k --why
```

In this table, each origin beats those above it.

| origin | the value comes from |
|---|---|
| `default` | the tables below |
| `preset pictures`, `preset pictures of PPO` | a [preset](#presets), named by its label and by the class that gives it, if one does |
| `derived` | a rule that follows other settings or the env, such as the one for `env.group_size`, or an algorithm's `derive` |
| `inherited` | the policy of `--init-from`. After `bc`, `iql` or `distil`, the inherited `algo` is `ppo` |
| `file` | `--config`, the `config` argument in Python, or the `config.toml` of the run in `--out` |
| `flag` | `--set`, another flag or its `ROLLCAST_` variable, or another argument in Python |

Two rules replace even a value that you gave, which then shows as `derived`: `env.group_size` is lowered to `env.count`,
and `eval.video` turns evaluations on.

A run's own `config.toml` ends with the table `resolved`. It holds what Rollcast needs to repeat that run, such as the
place of its log of changes. Its keys are not settings, so `--set` and a file of your own refuse them.
"""

PRESETS = """## Presets

A preset follows the env's spaces, its interface, the device and your other settings. Only `atari` follows where an env comes from.
The labels run from the most general to the most specific, and each row that applies beats the rows above it. So a specific
label beats a general one, whichever class gives it, and under one label a subclass beats its parent.

A preset's `env.group_size` is lowered to make four groups, and raised to make at most 64. On a GPU it grows sooner, to make
32 groups of up to 32 envs. Vector envs other than Atari's get larger groups too, and
[more than 64 envs](simulators.md#defaults-for-many-envs) change some defaults. No default follows the number of cores.

| label | for | algorithms | settings |
|---|---|---|---|"""

Config = config_model("ppo")


def shown(value: object) -> str:
    if isinstance(value, rollcast.Linear):
        return f"from {float(value)} to {value.end}, over {value.fraction:.0%} of the run"
    return "unset" if value in (None, "") else json.dumps(value)


def table(model: type[BaseModel], prefix: str) -> list[str]:
    fields = {
        name: field
        for name, field in model.model_fields.items()
        if not isinstance(field.default, BaseModel) and prefix + name not in FACTS
    }
    rows = [
        f"| `{prefix}{name}` | {shown(field.default)} | {field.description} |"
        for name, field in fields.items()
    ]
    return [f"## {prefix.rstrip('.') or 'Top level'}", "", "| key | default | |", "|---|---|---|", *rows, ""]


def preset_owners() -> list[tuple[str, dict]]:
    """Each set of presets, parents first, with the built-in algorithms that have it."""
    algorithms = list(map(algorithm_class, BUILT_IN))
    owners = [("all", presets.NETWORKS), ("all but the offline ones", presets.ROLLOUTS)]
    for owner in dict.fromkeys(owner for algorithm in algorithms for owner in reversed(algorithm.__mro__)):
        users = ", ".join(algorithm.__name__ for algorithm in algorithms if issubclass(algorithm, owner))
        owners.append((users, vars(owner).get("presets", {})))
    return owners


def page() -> str:
    lines = [INTRODUCTION, *table(Config, "")]
    for name, field in Config.model_fields.items():
        lines += table(type(field.default), f"{name}.") if isinstance(field.default, BaseModel) else []
    lines.append(PRESETS)
    for label, meaning in presets.LABELS.items():
        for users, held in preset_owners():
            if label in held:
                listed = ", ".join(f"`{key}` {shown(value)}" for key, value in flatten(held[label]))
                lines.append(f"| `{label}` | {meaning} | {users} | {listed} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
