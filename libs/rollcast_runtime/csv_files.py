"""Reading and writing a run's CSV files, and choosing the best policy from eval.csv."""

import csv
import io
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError, printable
from rollcast_runtime.files import patiently, remove_file, replace_file
from rollcast_runtime.runfolder import RunFolder

FIRST_COLUMNS = ("update", "steps", "episodes", "mean_return", "mean_length", "steps_per_second", "seconds")
TIME_COLUMNS = ("stepping_seconds", "inference_seconds", "transfer_seconds", "training_seconds")
OWN_COLUMNS = FIRST_COLUMNS + TIME_COLUMNS
"""The columns that progress.csv has for every algorithm."""
REWARD_PER_STEP = "reward_per_step"
"""A column that gives a learning curve even if no episode ends. A user's own metric can override it."""
HELD_OUT_LOSS = "held_out_loss"
"""The column by which a run with no evaluations chooses its `best` policy."""

csv.field_size_limit(2**31 - 1)  # or a long text that was logged could not be read back


def require_free(name: Any) -> None:
    """Refuse a metric name that is one of the built-in columns."""
    if name in OWN_COLUMNS or not isinstance(name, str):
        raise UsageError(
            f"{name!r} cannot be logged: it needs a name that progress.csv does not have already."
        )


def read_rows(path: Path, skip: int = 0) -> list[dict[str, str]]:
    """The rows after `skip` lines, as dictionaries. A row that is still being written is left out."""
    with patiently(path, lambda: path.open(newline="", encoding="utf-8-sig"), seconds=5.0) as file:
        reader = csv.DictReader(line for line in itertools.islice(file, skip, None) if line.endswith("\n"))
        reader.fieldnames = [column_name(name) for name in reader.fieldnames or ()]
        return list(reader)


def column_name(name: str) -> str:
    """The key in `read_rows` of the column that was logged as `name`."""
    text = str(cell(name))
    return text[1:] if cell(text[1:]) == text else text


def number_in(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None


def cell(value: Any) -> Any:
    """Escape text for a CSV cell, so that it has one line and no spreadsheet takes it for a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value).replace("\n", "\\n")
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


class Evaluation(NamedTuple):
    mean_return: float | None  # None if every episode was dropped
    std_return: float | None
    episodes: int
    dropped: int
    info: dict[str, float]  # means, which are further columns

    def as_row(self) -> dict[str, Any]:
        own = {name: value for name, value in self._asdict().items() if name != "info"}
        return own | {
            f"info.{key}" if key in (*own, "steps") else key: mean for key, mean in self.info.items()
        }


Evaluations = dict[int, Evaluation]
"""Evaluations, keyed by the training steps of the evaluated policy."""


def read_evaluations(folder: RunFolder) -> Evaluations:
    evaluations = {}
    for row in read_rows(folder / "eval.csv") if (folder / "eval.csv").exists() else ():
        steps = int(row.pop("steps"))
        scores = number_in(row.pop("mean_return")), number_in(row.pop("std_return"))
        counts = int(row.pop("episodes")), int(row.pop("dropped", 0))
        info = {key: mean for key, text in row.items() if (mean := number_in(text)) is not None}
        evaluations[steps] = Evaluation(*scores, *counts, info)
    return evaluations


def write_evaluations(folder: RunFolder, evaluations: Evaluations, config: Config) -> None:
    # Write the best policy first: if this process then dies, the evaluation is repeated.
    rows = [
        {"steps": steps} | {column_name(key): value for key, value in evaluations[steps].as_row().items()}
        for steps in sorted(evaluations)
    ]
    if (best := _best(rows, config.eval.best_by, config.limits)) is None:
        remove_file(folder.best_policy)
    elif folder.policy_at(best).exists():
        policy = folder.policy_at(best).read_bytes()
        if not (folder.best_policy.exists() and folder.best_policy.read_bytes() == policy):
            replace_file(folder.best_policy, policy)
    columns = list(
        dict.fromkeys(["steps", *Evaluation._fields[:-1], *(name for row in rows for name in row)])
    )
    replace_file(
        folder / "eval.csv",
        csv_lines([map(cell, columns), *([row.get(name) for name in columns] for row in rows)]),
    )


def cut_back(folder: RunFolder, steps: int, config: Config) -> None:
    """Delete the policies saved after `steps`, with their evaluations and videos."""
    for later in [saved for saved in folder.policy_steps() if saved > steps]:
        remove_file(folder.video_at(later))
        remove_file(folder.policy_at(later))
    evaluations = read_evaluations(folder)
    if max(evaluations, default=0) > steps:
        write_evaluations(folder, {at: row for at, row in evaluations.items() if at <= steps}, config)


def _best(rows: list[dict[str, Any]], best_by: str, limits: dict[str, float]) -> int | None:
    """The training steps of the best policy. Ties go to the higher return, and then to the later policy.

    An evaluation that dropped most of its episodes ranks last, since it may have kept only the easy ones. The
    others rank by how far they exceed the `limits`, and then by `best_by`.
    """
    key, sign = column_name(best_by.removeprefix("-")), -1 if best_by.startswith("-") else 1

    def excess(row: dict[str, Any]) -> float:
        costs = ((row.get(column_name(f"{name}:sum")) or 0, limit) for name, limit in limits.items())
        return float(sum(max(cost - limit, 0) / (abs(limit) or 1) for cost, limit in costs))

    scored = [
        (row["episodes"] >= row["dropped"], -excess(row), sign * row[key], row["mean_return"], row["steps"])
        for row in rows
        if row.get(key) is not None
    ]
    return int(max(scored)[-1]) if scored else None
