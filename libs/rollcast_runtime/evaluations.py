"""eval.csv and the best policy, which the evaluator writes and a resumed learner cuts back."""

import csv
from typing import NamedTuple

from rollcast_runtime.runfolder import RunFolder, replace_file
from rollcast_runtime.tables import csv_lines


class Evaluation(NamedTuple):
    mean_return: float | None  # None if every episode was dropped
    std_return: float | None
    episodes: int
    dropped: int = 0


Evaluations = dict[int, Evaluation]
"""By the steps of the policy that was played."""


def read_evaluations(folder: RunFolder) -> Evaluations:
    if not (folder / "eval.csv").exists():
        return {}
    _, *rows = csv.reader((folder / "eval.csv").read_text().splitlines())
    return {
        int(steps): Evaluation(float(mean) if mean else None, float(std) if std else None, *map(int, counts))
        for steps, mean, std, *counts in rows
    }


def write_evaluations(folder: RunFolder, rows: Evaluations, before: Evaluations) -> None:
    # The best goes first: if this process dies in between, the row is played again.
    best = _best(rows)
    if best is None:
        folder.best_policy.unlink(missing_ok=True)
    elif best != _best(before) and folder.policy_at(best).exists():
        replace_file(folder.best_policy, folder.policy_at(best).read_bytes())
    lines = [("steps", *Evaluation._fields), *((steps, *rows[steps]) for steps in sorted(rows))]
    replace_file(folder / "eval.csv", csv_lines(lines))


def cut_back(folder: RunFolder, steps: int) -> None:
    """Forget the policies past `steps`, and their scores."""
    for later in [saved for saved in folder.policy_steps() if saved > steps]:
        folder.policy_at(later).unlink()
    rows = read_evaluations(folder)
    if max(rows, default=0) > steps:
        write_evaluations(folder, {at: row for at, row in rows.items() if at <= steps}, rows)


def _best(rows: Evaluations) -> int | None:
    scored = [(row.mean_return, steps) for steps, row in rows.items() if row.mean_return is not None]
    return max(scored)[1] if scored else None
