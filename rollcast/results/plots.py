"""`rollcast plot`: returns, evaluations and info keys, with a band across seeds."""

import csv
import itertools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollcast_config.settings import flatten
from rollcast_proto.config import OPERATIONAL
from rollcast_proto.errors import UsageError, missing_extra, printable
from rollcast_proto.spaces import Array

_WINDOW = 100
_POINTS = 400
_RETURN, _EVALUATION = "return (last 100 episodes)", "evaluation"

Curve = tuple[Array, Array]


@dataclass(frozen=True)
class _Run:
    name: str
    settings: dict[str, Any]  # those that make it another experiment
    curves: dict[str, Curve]


def plot_runs(paths: Sequence[Path], out: Path, x: str = "steps", keys: Sequence[str] | None = None) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ImportError:
        raise missing_extra("rollcast plot", "plot") from None
    if x not in ("steps", "time"):
        raise UsageError(f"--x must be steps or time, not {x!r}.")
    runs = [_read_run(path, x) for path in paths]
    found = list(
        dict.fromkeys(key for run in runs for key in run.curves if key not in (_RETURN, _EVALUATION))
    )
    if unknown := [key for key in keys or () if key not in found]:
        raise UsageError(
            f"monitor.csv has no numbers under {unknown[0]!r}. Its info keys are: {found or 'none'}."
        )
    panels = [_RETURN, *(keys or found)]
    figure = Figure(figsize=(7.5, 1 + 2.8 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for number, (label, members) in enumerate(_experiments(runs)):
        colour = f"C{number % 10}"
        for panel, axis in zip(panels, axes, strict=True):
            _draw(axis, [run.curves[panel] for run in members if panel in run.curves], colour, label)
        evaluations = [run.curves[_EVALUATION] for run in members if _EVALUATION in run.curves]
        if evaluations:
            axes[0].plot(
                *np.concatenate(evaluations, 1), "o", color=colour, markersize=3, label=f"{label}, evaluated"
            )
    for panel, axis in zip(panels, axes, strict=True):
        axis.set_ylabel(_literal(panel))
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].legend(frameon=False)
    axes[-1].set_xlabel("steps" if x == "steps" else "seconds")
    axes[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=110)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {out}: {error}") from None


def _draw(axis: Any, curves: list[Curve], colour: str, label: str) -> None:
    """The median of the seeds, and a band from the lowest to the highest, wherever a seed has data."""
    if not curves:
        return
    grid = np.linspace(min(x[0] for x, _ in curves), max(x[-1] for x, _ in curves), _POINTS)
    values = np.ma.masked_invalid([np.interp(grid, x, y, left=np.nan, right=np.nan) for x, y in curves])
    axis.plot(
        grid, np.ma.median(values, 0), color=colour, label=label, marker="." if grid[0] == grid[-1] else None
    )
    if len(curves) > 1:
        axis.fill_between(grid, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)


def _experiments(runs: list[_Run]) -> list[tuple[str, list[_Run]]]:
    groups: list[list[_Run]] = []
    for run in runs:
        group = next((group for group in groups if group[0].settings == run.settings), None)
        groups.append([run]) if group is None else group.append(run)
    titles = [f"{group[0].settings['env.id']} {group[0].settings['algo']}" for group in groups]
    labels = [
        (title if titles.count(title) == 1 else group[0].name)
        + (f", {len(group)} seeds" if len(group) > 1 else "")
        for title, group in zip(titles, groups, strict=True)
    ]
    return list(zip(map(_literal, labels), groups, strict=True))


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$").lstrip("_")


def _read_run(path: Path, x: str) -> _Run:
    try:
        config = tomllib.loads((path / "config.toml").read_text(encoding="utf-8"))
        progress, monitor = _read_table(path / "progress.csv"), _read_table(path / "monitor.csv", skip=1)
    except (OSError, ValueError):
        raise UsageError(f"{path} holds no run. Give the --out folder of one.") from None
    if not np.isfinite(progress["mean_return"]).any():
        raise UsageError(f"{path} has finished no episode yet, so there is nothing to plot.")
    along = progress["steps" if x == "steps" else "seconds"]
    columns = {_RETURN: (along, progress["mean_return"])}
    ended = np.minimum(progress["episodes"].astype(int), len(monitor["r"]))
    for key in list(monitor)[3:]:
        columns[key] = along, _recent_mean(monitor[key], ended)
    if (path / "eval.csv").exists():
        evaluations = _read_table(path / "eval.csv")
        columns[_EVALUATION] = (
            np.interp(evaluations["steps"], progress["steps"], along),
            evaluations["mean_return"],
        )
    curves = {
        name: (a[np.isfinite(b)], b[np.isfinite(b)])
        for name, (a, b) in columns.items()
        if np.isfinite(b).any()
    }
    settings = {
        key: value for key, value in flatten(config) if key != "seed" and not key.startswith(OPERATIONAL)
    }
    return _Run(path.resolve().name, settings, curves)


def _recent_mean(values: Array, ended: Array) -> Array:
    """For each count in `ended`, the mean of the numbers among the last episodes up to it."""
    sums, counts = (np.cumsum([0, *terms]) for terms in (np.nan_to_num(values), np.isfinite(values)))
    first = np.maximum(ended - _WINDOW, 0)
    with np.errstate(invalid="ignore"):
        means: Array = (sums[ended] - sums[first]) / (counts[ended] - counts[first])
    return means


def _read_table(path: Path, skip: int = 0) -> dict[str, Array]:
    """Columns of numbers, with NaN for anything else. A row that is still being written is left out."""

    def number(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            return np.nan

    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(line for line in itertools.islice(file, skip, None) if line.endswith("\n"))
    table = np.array([list(map(number, row)) for row in rows if len(row) == len(header)]).reshape(
        -1, len(header)
    )
    return dict(zip(header, table.T, strict=True))
