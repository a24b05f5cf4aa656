"""`rollcast eval --watch`: plays each policy that a run saves. Nothing feeds back into training."""

import contextlib
import time

import structlog
import torch

from rollcast.agent import load
from rollcast.results.evaluation import Match, play_guarded
from rollcast.results.status import is_live
from rollcast_learner.logs.events import EventFile
from rollcast_runtime.evaluations import Evaluation, read_evaluations, write_evaluations
from rollcast_runtime.runfolder import RunFolder, read_json

log = structlog.get_logger()

_POLL_SECONDS = 0.25
_REMINDER_SECONDS = 60.0


def watch_run(folder: RunFolder, episodes: int | None, seed: int | None, sample: bool) -> None:
    """Go on from where eval.csv stands, until the run is over and every policy has been played."""
    torch.set_num_threads(1)
    with folder.lock("evaluator"), contextlib.ExitStack() as stack:
        events, logged_steps, remind_at = None, 0, time.monotonic() + 5
        while True:
            status = (read_json(folder / "summary.json") or {}).get("status")
            over = status in ("finished", "failed") and not is_live(read_json(folder / "status.json"))
            # A learner that resumes cuts these files back, so they are read anew each time.
            if (
                steps := min(folder.policy_steps() - read_evaluations(folder).keys(), default=None)
            ) is not None:
                if (row := _evaluate(folder, steps, episodes, seed, sample)) is None:
                    continue
                if events is None or steps <= logged_steps:
                    events = stack.enter_context(
                        contextlib.closing(EventFile(folder / "tensorboard/eval", steps - 1))
                    )
                events.add(
                    logged_steps := steps,
                    {"eval/mean_return": row.mean_return, "eval/std_return": row.std_return},
                )
                rows = read_evaluations(folder)
                write_evaluations(folder, rows | {steps: row}, rows)
                log.info("evaluated", steps=steps, mean_return=row.mean_return and round(row.mean_return, 2))
            elif over:
                return
            else:
                if time.monotonic() > remind_at and not folder.last_policy.exists():
                    remind_at = time.monotonic() + _REMINDER_SECONDS
                    log.warning("waiting for a run to start", folder=str(folder.path))
                time.sleep(_POLL_SECONDS)


def _evaluate(
    folder: RunFolder, steps: int, episodes: int | None, seed: int | None, sample: bool
) -> Evaluation | None:
    """None if the policy was taken back while it was being played."""
    path = folder.policy_at(steps)
    try:
        saved, agent = path.read_bytes(), load(path)
        config = agent.config
        match = Match(agent, config.seed if seed is None else seed, sample or config.eval.sample)
        scores = play_guarded(match, episodes or config.eval.episodes)
        if path.read_bytes() != saved:
            return None
    except FileNotFoundError:
        return None
    if scores.faults:
        log.warning(
            "episodes were dropped from an evaluation",
            steps=steps,
            dropped=len(scores.faults),
            cause=scores.faults[0].strip().splitlines()[-1],
        )
    mean, std = (scores.mean, scores.std) if scores.returns else (None, None)
    return Evaluation(mean, std, len(scores.returns), len(scores.faults))
