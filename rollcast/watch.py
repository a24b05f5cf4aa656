"""`rollcast eval --watch`: plays each policy that a run saves. Nothing feeds back into training."""

import contextlib
import csv
import time

import structlog
import torch

from rollcast.agent import env_for, load
from rollcast.evaluation import env_errors, play
from rollcast_learner.events import EventFile
from rollcast_runtime.runfolder import RunFolder, read_json, replace_file
from rollcast_runtime.tables import csv_lines

log = structlog.get_logger()

_COLUMNS = ("steps", "mean_return", "std_return", "episodes")
_POLL_SECONDS = 0.25
_REMINDER_SECONDS = 60.0


def watch_run(folder: RunFolder, episodes: int | None, seed: int | None, sample: bool) -> None:
    """Go on from where eval.csv stands, until the run is over and every policy has been played."""
    torch.set_num_threads(1)
    with folder.lock("evaluator"), contextlib.ExitStack() as stack:
        rows, events, remind_at = _read_rows(folder), None, time.monotonic() + 5
        while True:
            status = (read_json(folder / "summary.json") or {}).get("status")
            waiting = [steps for steps in folder.policy_steps() if steps not in rows]
            for steps in waiting:
                rows[steps] = row = _evaluate(folder, steps, episodes, seed, sample)
                if events is None:
                    events = stack.enter_context(
                        contextlib.closing(EventFile(folder / "tensorboard/eval", steps - 1))
                    )
                events.add(steps, {"eval/mean_return": row[0], "eval/std_return": row[1]})
                # The best goes first: if this process dies in between, the row is played again.
                if steps == max(rows, key=lambda at: (rows[at][0], at)):
                    replace_file(folder.best_policy, folder.policy_at(steps).read_bytes())
                replace_file(
                    folder / "eval.csv", csv_lines([_COLUMNS, *([at, *rows[at]] for at in sorted(rows))])
                )
                log.info("evaluated", steps=steps, mean_return=round(row[0], 2))
            if status in ("finished", "failed"):
                return
            if time.monotonic() > remind_at and not folder.last_policy.exists():
                remind_at = time.monotonic() + _REMINDER_SECONDS
                log.warning("waiting for a run to start", folder=str(folder.path))
            time.sleep(_POLL_SECONDS)


def _evaluate(
    folder: RunFolder, steps: int, episodes: int | None, seed: int | None, sample: bool
) -> tuple[float, float, int]:
    agent = load(folder.policy_at(steps))
    config = agent.config
    episodes, seed = episodes or config.eval.episodes, config.seed if seed is None else seed
    with env_errors(), contextlib.closing(env_for(config)) as env:
        scores = play(agent, env, episodes, seed, sample or config.eval.sample)
    return scores.mean, scores.std, episodes


def _read_rows(folder: RunFolder) -> dict[int, tuple[float, float, int]]:
    if not (folder / "eval.csv").exists():
        return {}
    _, *rows = csv.reader((folder / "eval.csv").read_text().splitlines())
    return {int(steps): (float(mean), float(std), int(episodes)) for steps, mean, std, episodes in rows}
