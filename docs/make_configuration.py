"""Writes configuration.md from the docstrings of the config keys. A test fails if the page is out of step."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path

import rollcast
from rollcast_config import presets
from rollcast_config.algorithms import algorithm_class, config_model
from rollcast_config.built_in import BUILT_IN
from rollcast_config.reading import MAX_FILE_BYTES
from rollcast_config.settings import MAX_DEPTH
from rollcast_proto.config import Config
from rollcast_proto.config_types import Table

PAGE = Path(__file__).with_name("configuration.md")

INTRODUCTION = f"""# Configuration

<!-- Written by make_configuration.py. -->

This page lists every hyperparameter and setting. A run needs none of them, since a [preset](#presets) for its kind of
env provides the defaults. This command prints every setting that a run would get, with two of them changed:

```console
rollcast config CartPole-v1 --set ppo.lr=3e-4 --set 'policy.hidden=[128,128]'
```

`train` takes the same flags. The value after `--set KEY=` is TOML, a Python literal or a bare word. You can also keep
settings in a file, and pass it with `--config`:

```toml
steps = "500k"

[env]
id = "CartPole-v1"

[ppo]
lr = 3e-4
```

A config file is TOML or YAML, in UTF-8 or UTF-16, with at most {MAX_FILE_BYTES // 1024} KiB and {MAX_DEPTH} levels of nesting. A count may be written
as `1e6`, `1_000_000` or `1M`.

Any float in an algorithm's table may be a linear schedule, which is updated once per horizon. With
`ppo.clip = {{ start = 0.2, end = 0.05, fraction = 0.5 }}`, the clip range falls over the first half of `steps`, and then
stays constant. The tables below write that as 0.2 → 0.05 over 50%. Without `fraction`, a schedule spans the whole run.

## Where a value comes from

`--why` prints each value with its origin. A preset may come from a base class, such as `OffPolicy`.
In Python, `rollcast.config(...).origins` has the same information.

```console
rollcast config Hopper-v5 --algo sac --steps 50k --why
```

Each origin in this table overrides those above it.

| origin | the value comes from |
|---|---|
| `default` | the tables below |
| `preset pictures`, `preset pictures of PPO` | a [preset](#presets), named by its label and by the class that defines it, if any |
| `derived` | a rule that depends on other settings or on the env, such as an algorithm's `derive` |
| `inherited` | the policy of `--init-from`. After `bc`, `iql` or `distil`, the inherited `algo` is `ppo` |
| `file` | `--config`, the `config` argument in Python, or the `config.toml` of the run in `--out` |
| `flag` | `--set`, another flag or its `ROLLCAST_` environment variable, or another argument in Python |

Two `derived` rules override even your own value: `env.group_size` is lowered to `env.count`, and `eval.video` turns
evaluations on.

A run's own `config.toml` also has a `format`, by which later releases interpret it, and a table `resolved`, which
Rollcast needs to repeat the run. Only Rollcast sets them.

Each built-in algorithm reads the table with its name, and OAC also reads `sac`. The presets change some of the defaults
below.
"""

PRESETS = """## Presets

A preset is a set of defaults with a label. Which labels apply depends on the env's spaces and interface, the device and
your other settings. Only `atari` depends on where an env comes from, and nothing depends on the number of cores.

| label | applies to |
|---|---|
{labels}

In the next table, each row that applies overrides the rows above it. A specific label therefore overrides a general
one, and under one label a subclass overrides its parent. `off_policy` stands for the running algorithm's table.

| label | algorithms | settings |
|---|---|---|
{settings}

A preset's `env.group_size` is adjusted to make between 4 and 64 groups. On a GPU it grows sooner, to make 32 groups of
up to 32 envs. Vector envs other than Atari's get larger groups too, and
[more than 64 envs](simulators.md#defaults-for-many-envs) change some other defaults.
"""


def shown(value: object) -> str:
    if isinstance(value, dict) and "start" in value:
        value = rollcast.Linear(**value)
    if isinstance(value, rollcast.Linear):
        span = f" over {100 * value.fraction:g}%" if value.fraction < 1 else ""
        return f"{float(value)} → {value.end}{span}"
    return "unset" if value in (None, "") else json.dumps(value)


def descriptions(model: type[Table]) -> dict[str, str]:
    """The docstring of each key that this class declares itself."""
    [definition] = ast.parse(inspect.getsource(model)).body
    return {
        key.target.id: " ".join(docstring.value.value.split())
        for key, docstring in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    }


def section(model: type[Table], tables: dict[str, Table]) -> str:
    """The keys that `model` declares, with their defaults in each of the `tables` that inherit them."""
    rows = []
    for key, description in descriptions(model).items():
        names = ", ".join(f"`{f'{name}.{key}'.lstrip('.')}`" for name in tables)
        defaults = [shown(getattr(table, key)) for table in tables.values()]
        default = ", ".join(defaults) if len(set(defaults)) > 1 else defaults[0]
        rows.append(f"| {names} | {default} | {description} |\n")
    heading = ", ".join(tables) or "Top level"
    return f"## {heading}\n\n| key | default | meaning |\n|---|---|---|\n{''.join(rows)}"


def key_sections() -> list[str]:
    tables = {name: value for name, value in config_model("ppo")() if isinstance(value, Table)}
    ancestors = dict.fromkeys(model for table in tables.values() for model in reversed(type(table).__mro__))
    return [section(Config, {"": Config()})] + [
        section(model, {name: table for name, table in tables.items() if isinstance(table, model)})
        for model in ancestors
        if issubclass(model, Table) and descriptions(model)
    ]


def preset_owners() -> list[tuple[str, dict]]:
    """Each set of presets, parents first, with the built-in algorithms that have it."""
    algorithms = list(map(algorithm_class, BUILT_IN))
    owners = [("all", presets.NETWORKS), ("all but BC, IQL", presets.ROLLOUTS)]
    for owner in dict.fromkeys(owner for algorithm in algorithms for owner in reversed(algorithm.__mro__)):
        users = ", ".join(algorithm.__name__ for algorithm in algorithms if issubclass(algorithm, owner))
        owners.append((users, vars(owner).get("presets", {})))
    return owners


def listed(preset: dict, prefix: str = "") -> str:
    return ", ".join(
        listed(value, f"{key}.")
        if isinstance(value, dict) and not prefix
        else f"`{prefix}{key}` {shown(value)}"
        for key, value in preset.items()
    )


def page() -> str:
    labels = [f"| `{label}` | {meaning} |" for label, meaning in presets.LABELS.items()]
    settings = [
        f"| `{label}` | {users} | {listed(owned[label])} |"
        for label in presets.LABELS
        for users, owned in preset_owners()
        if label in owned
    ]
    preset_section = PRESETS.format(labels="\n".join(labels), settings="\n".join(settings))
    return "\n".join([INTRODUCTION, *key_sections(), preset_section])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
