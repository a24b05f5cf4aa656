"""`rollcast compare`. Runs that differ only in their seed form one experiment."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.intervals import bootstrap_interval, interquartile_mean, mean_interval
from rollcast_config.changes import LOG_NAME, read_changes
from rollcast_config.reading import read_saved_settings
from rollcast_config.settings import flatten
from rollcast_proto.config import is_operational
from rollcast_proto.errors import UsageError, printable
from rollcast_proto.secrets import without_secrets
from rollcast_runtime.csv_files import column_name, number_in, read_rows
from rollcast_runtime.files import read_json

EVALUATED = "eval."
"""The prefix that selects a column of eval.csv."""

_PRESET_KEYS = {"env.id", "algo"}
"""Keys that select presets. Where one differs, a label need not list the presets' differences too."""

_DECISIVE = ("data", "callbacks", "stop_at")
"""Keys that count as operational, since a resume may change them, but that affect what a run learns."""


@dataclass(frozen=True)
class Experiment:
    paths: list[Path]
    settings: dict[str, Any]
    differing: dict[str, Any]  # its value, or None, for each setting in which the experiments differ

    @property
    def label(self) -> str:
        title = f"{self.settings['env.id']} {self.settings['algo']}"
        shown = [f"{key}={shown_value(value)}" for key, value in self.differing.items() if value is not None]
        return ", ".join(shown) or ("unchanged" if self.differing else title)


def shown_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def find_experiments(paths: Sequence[Path], brief: bool = False) -> list[Experiment]:
    """Group runs into experiments. A sweep's folder stands for all its runs.

    If `brief`, an experiment's settings are compared only with those of the same env and algorithm.
    """
    groups: dict[str, tuple[list[Path], dict[str, Any]]] = {}
    data_names: dict[str, str] = {}
    for path in {run.resolve(): run for given in paths for run in _runs_in(given)}.values():
        settings = _read_settings(path)
        if sha256 := read_summary(path).get("data_sha256"):  # datasets are identified by their content
            name = f"{settings.get('data')} ({sha256[:8]})"
            settings["data"] = data_names.setdefault(sha256, name)
        groups.setdefault(json.dumps(settings, sort_keys=True), ([], settings))[0].append(path)
    everyone = [settings for _, settings in groups.values()]
    experiments = []
    for members, settings in groups.values():
        peers = [other for other in everyone if all(other[key] == settings[key] for key in _PRESET_KEYS)]
        shown = _PRESET_KEYS.union(_differing(peers if brief else everyone))
        keys = [key for key in _differing(everyone) if key in shown]
        experiments.append(Experiment(members, settings, {key: settings.get(key) for key in keys}))
    return experiments


def _differing(all_settings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if any(other.get(key) != all_settings[0].get(key) for other in all_settings)]


def _runs_in(path: Path) -> list[Path]:
    if (path / "sweep.json").exists():
        return sorted(file.parent for file in path.glob("*/progress.csv"))
    return [path]


def _read_settings(path: Path) -> dict[str, Any]:
    """The settings that define a run's experiment, including any `--change` but not callbacks' changes."""
    try:
        config = without_secrets(read_saved_settings(path))
    except (OSError, ValueError):
        raise UsageError(f"{path} holds no run. Give the --out folder of one.") from None
    # A search gives its pruner to each trial's first seed alone.
    config["callbacks"] = [
        own for own in config.get("callbacks", ()) if not own.startswith("rollcast.sweeps.")
    ]
    settings = {key: value for key, value in flatten(config) if key != "seed" and not is_operational(key)}
    settings |= {key: config[key] for key in _DECISIVE if config.get(key) not in (None, [])}
    varied = (read_json(path.resolve().parent / "sweep.json") or {}).get("vary", {})
    settings |= {
        key: value for key, value in flatten(config) if any(f"{key}.".startswith(f"{own}.") for own in varied)
    }
    changes = read_changes(path / LOG_NAME) if (path / LOG_NAME).exists() else []
    return settings | {
        f"{c.key} from step {c.step}": without_secrets({c.key: c.value})[c.key]
        for c in changes
        if c.by == "user"
    }


def read_log(run: Path, name: str = "progress.csv") -> list[dict[str, str]]:
    """The rows of one of a run's CSV files, or none if the file is missing."""
    return read_rows(run / name) if (run / name).is_file() else []


def read_summary(run: Path) -> dict[str, Any]:
    return read_json(run / "summary.json") or {}


def last_value(run: Path, key: str) -> float | None:
    """The last number in a column of progress.csv, or of eval.csv."""
    rows = read_log(run, "eval.csv" if key.startswith(EVALUATED) else "progress.csv")
    numbers = (number_in(row.get(column_name(key.removeprefix(EVALUATED)))) for row in reversed(rows))
    return next((number for number in numbers if number is not None), None)


def compare_runs(paths: Sequence[Path], key: str = "mean_return") -> list[dict[str, Any]]:
    """A row for each experiment, the highest score first, or with a leading minus on `key`, the lowest.

    A run that failed has no score, and the experiments that had such a run come last.
    """
    sign, key = -1 if key.startswith("-") else 1, key.removeprefix("-")
    rows: list[dict[str, Any]] = []
    for experiment in find_experiments(paths):
        succeeded = [path for path in experiment.paths if read_summary(path).get("status") != "failed"]
        scores = [score for path in succeeded if (score := last_value(path, key)) is not None]
        rows.append(
            {
                "runs": list(map(str, experiment.paths)),
                "settings": experiment.differing,
                "seeds": len(experiment.paths),
                "failed": len(experiment.paths) - len(succeeded),
                "steps": int(min(last_value(path, "steps") or 0 for path in succeeded or experiment.paths)),
                "key": key,
                "scores": scores,
                "mean": statistics.fmean(scores) if scores else None,
                "interval": mean_interval(scores),
                "iqm": float(interquartile_mean(np.array(scores))) if scores else None,
                "iqm_interval": bootstrap_interval(scores),
            }
        )
    if not any(row["scores"] or row["failed"] == row["seeds"] for row in rows):
        raise UsageError(
            f"no run has a number under {key!r}. Name a column of progress.csv, or eval.COLUMN. "
            "For runs with no env, use --key=-held_out_loss."
        )
    return sorted(rows, key=lambda row: (row["mean"] is None, row["failed"] > 0, -sign * (row["mean"] or 0)))


def comparison_text(rows: list[dict[str, Any]]) -> str:
    def span(interval: Sequence[float] | None) -> str:
        return "{:.4g} to {:.4g}".format(*interval) if interval else ""

    titles = rows[0]["key"], "95% interval", "IQM", "95% interval"
    table = [["run", *rows[0]["settings"], "seeds", "steps", *titles]]
    for row in rows:
        name = Path(row["runs"][0]).resolve().name
        seeds = f"{row['seeds']} ({row['failed']} failed)" if row["failed"] else row["seeds"]
        scores = row["mean"], span(row["interval"]), row["iqm"], span(row["iqm_interval"])
        table.append(list(map(shown_value, [name, *row["settings"].values(), seeds, row["steps"], *scores])))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)
    return printable("\n".join(lines))
