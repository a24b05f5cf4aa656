"""`rollcast plot`: returns, evaluations and any other column, with a band across seeds."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.outputs import writing
from rollcast.results.comparison import EVALUATED, find_experiments
from rollcast_proto.errors import UsageError, missing_extra, printable
from rollcast_proto.messages import SUCCESS
from rollcast_proto.spaces import Array
from rollcast_runtime.csv_files import HELD_OUT_LOSS, REWARD_PER_STEP, column_name, number_in, read_rows

_WINDOW = 100
_POINTS = 400
_DPI = 110
_RETURN = "return (last 100 episodes)"

Curve = tuple[Array, Array]


@dataclass(frozen=True)
class _Run:
    curves: dict[str, Curve]
    info_keys: list[str]


def plot(
    *runs: str | Path, out: str | Path | None = None, x: str = "steps", keys: Sequence[str] | None = None
) -> Any:
    """Plot learning curves, as `rollcast plot` does.

    Runs that differ only in their seed are drawn as their median, with a band from the lowest to the highest.

    Args:
        *runs: The folders of runs or sweeps.
        out: An image file in which to save the figure.
        x: The horizontal axis: `"steps"` or `"time"`.
        keys: What to plot below the return: columns of `progress.csv` or `monitor.csv`, or `eval.COLUMN`. The
            default is the logged info keys.

    Returns:
        A matplotlib figure, which a notebook displays.
    """
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ImportError:
        raise missing_extra("rollcast plot", "plot") from None

    class Shown(Figure):
        def _repr_png_(self) -> bytes:
            self.savefig(data := io.BytesIO(), format="png", dpi=_DPI)
            return data.getvalue()

    if x not in ("steps", "time"):
        raise UsageError(f"--x must be steps or time, not {x!r}.")
    if not (experiments := find_experiments([Path(run) for run in runs], brief=True)):
        raise UsageError("there is no run to plot. Give the --out folder of one.")
    read = [[_read_run(path, x) for path in experiment.paths] for experiment in experiments]
    panels = _panels([run for members in read for run in members], keys)
    figure = Shown(figsize=(7.5, 1 + 2.8 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for number, (experiment, members) in enumerate(zip(experiments, read, strict=True)):
        colour = f"C{number % 10}"
        label = _literal(experiment.label + (f", {len(members)} seeds" if len(members) > 1 else ""))
        for panel, axis in zip(panels, axes, strict=True):
            column = "mean_return" if panel == _RETURN else panel
            _draw(axis, [run.curves[column] for run in members if column in run.curves], colour, label)
            if dots := [run.curves[key] for run in members if (key := EVALUATED + column) in run.curves]:
                axis.plot(
                    *np.concatenate(dots, 1), "o", color=colour, markersize=3, label=f"{label}, evaluated"
                )
    for panel, axis in zip(panels, axes, strict=True):
        axis.set_ylabel(_literal(panel))
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].legend(frameon=False)
    axes[-1].set_xlabel("steps" if x == "steps" else "seconds")
    axes[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    if out is not None:
        with writing(Path(out), Path(out).suffix):
            figure.savefig(out, dpi=_DPI)
    return figure


def _panels(runs: list[_Run], keys: Sequence[str] | None) -> list[str]:
    found = list(dict.fromkeys(key for run in runs for key in run.curves))
    keys = [column_name(key) for key in keys or ()]
    if unknown := [key for key in keys if key not in found]:
        raise UsageError(f"no run has numbers under {unknown[0]!r}. There are: {', '.join(found)}.")
    by_policy = [key for key in found if key.endswith("/mean_return") and not key.startswith(EVALUATED)]
    usual = [SUCCESS, "elo", *by_policy]
    info_keys = dict.fromkeys(key for run in runs for key in (*run.info_keys, *usual) if key in run.curves)
    panels = [key for key in keys or info_keys if key != "mean_return"]
    returns = [run.curves.get(prefix + "mean_return") for run in runs for prefix in ("", EVALUATED)]
    if not any(returns):
        if REWARD_PER_STEP in found:
            return list(dict.fromkeys([REWARD_PER_STEP, *panels]))
        return list(dict.fromkeys(panels)) or [HELD_OUT_LOSS if HELD_OUT_LOSS in found else REWARD_PER_STEP]
    zero_sum = "elo" in panels and not any(curve[1].any() for curve in returns if curve)
    return panels if zero_sum else [_RETURN, *panels]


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


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$").lstrip("_")


def _read_run(path: Path, x: str) -> _Run:
    try:
        progress, monitor = _read_table(path / "progress.csv"), _read_table(path / "monitor.csv", skip=1)
    except (OSError, ValueError):
        raise UsageError(f"{path} holds no run. Give the --out folder of one.") from None
    if not progress or not (monitor or REWARD_PER_STEP in progress):
        raise UsageError(f"{path} has finished no episode yet, so there is nothing to plot.")
    along = progress["steps" if x == "steps" else "seconds"]
    ended = np.minimum(progress["episodes"].astype(int), len(monitor.get("r", ())))
    info_keys = list(monitor)[3:]
    columns = {key: (along, _recent_mean(monitor[key], ended)) for key in info_keys}
    columns = {key: (along, values) for key, values in progress.items()} | columns
    if (path / "eval.csv").exists() and (evaluations := _read_table(path / "eval.csv")):
        when = np.interp(evaluations["steps"], progress["steps"], along)
        columns |= {EVALUATED + key: (when, values) for key, values in evaluations.items()}
    finite = {name: (a[np.isfinite(b)], b[np.isfinite(b)]) for name, (a, b) in columns.items()}
    return _Run({name: curve for name, curve in finite.items() if len(curve[0])}, info_keys)


def _recent_mean(values: Array, ended: Array) -> Array:
    """For each episode count in `ended`, the mean over the last `_WINDOW` episodes, ignoring NaN."""
    sums, counts = (np.cumsum([0, *terms]) for terms in (np.nan_to_num(values), np.isfinite(values)))
    first = np.maximum(ended - _WINDOW, 0)
    with np.errstate(invalid="ignore"):
        means: Array = (sums[ended] - sums[first]) / (counts[ended] - counts[first])
    return means


def _read_table(path: Path, skip: int = 0) -> dict[str, Array]:
    """Columns of numbers, with NaN for anything else."""
    rows = read_rows(path, skip)
    return {
        name: np.array([number_in(row[name]) for row in rows], float) for name in (rows[0] if rows else ())
    }
