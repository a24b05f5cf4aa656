"""`rollcast eval --watch`: evaluates each policy that a run saves, without affecting training."""

import contextlib
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace

import structlog
import torch

from rollcast.loading import load
from rollcast.results.evaluation import Match, Scores, play_guarded
from rollcast.results.status import is_live
from rollcast.results.video import preview
from rollcast_learner.run_logs import EventFile
from rollcast_proto.errors import RollcastError
from rollcast_runtime.csv_files import Evaluation, read_evaluations, write_evaluations
from rollcast_runtime.files import move, read_json
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import Lifetime

log = structlog.get_logger()

_POLL_SECONDS = 0.1
_REMINDER_SECONDS = 60.0


class Evaluator:
    """Evaluates the policies that eval.csv lacks. Only one may exist for a folder."""

    def __init__(
        self,
        folder: RunFolder,
        play: Callable[[Match, int], Scores] = play_guarded,
        episodes: int | None = None,
        seed: int | None = None,
        sample: bool = False,
    ) -> None:
        self._folder = folder
        self._play = play
        self._episodes = episodes
        self._seed = seed
        self._sample = sample
        self._events: EventFile | None = None
        self._logged_steps = 0
        self._warned = False
        self._can_record = True

    def catch_up(self) -> None:
        # A learner that resumes truncates these files, so they are read again each time.
        while lacking := self._folder.policy_steps() - read_evaluations(self._folder).keys():
            with contextlib.suppress(FileNotFoundError):
                self._evaluate(min(lacking))

    def of(self, steps: int) -> Evaluation:
        self.catch_up()
        return read_evaluations(self._folder)[steps]

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def _evaluate(self, steps: int) -> None:
        path = self._folder.policy_at(steps)
        saved, agent = path.read_bytes(), load(path)
        settings = agent.config.eval
        seed = agent.config.seed if self._seed is None else self._seed
        match = Match(agent, seed, self._sample or settings.sample)
        scores = self._play(match, self._episodes or settings.episodes)
        if path.read_bytes() != saved:  # a resumed learner has replaced it meanwhile
            return
        if scores.faults:
            dropped, cause = len(scores.faults), scores.faults[0].strip().splitlines()[-1]
            log.warning("episodes were dropped from an evaluation", steps=steps, dropped=dropped, cause=cause)
        mean, std = (scores.mean, scores.std) if scores.returns else (None, None)
        row = Evaluation(mean, std, len(scores.returns), len(scores.faults), scores.info)
        if settings.best_by.removeprefix("-") not in row.as_row() and not self._warned:
            self._warned = True
            log.warning(f"eval.best_by is {settings.best_by}, but no episode gave a number under that key")
        self._log_events(steps, row)
        if settings.video and self._can_record:
            self._record(match, steps)
        write_evaluations(self._folder, read_evaluations(self._folder) | {steps: row}, agent.config)
        log.info("evaluated", steps=steps, mean_return=mean and round(mean, 2))

    def _record(self, match: Match, steps: int) -> None:
        """Record a video from a repeat of the first episode, so that rendering cannot affect a score."""
        video = self._folder.video_at(steps)
        draft = video.with_name(".draft.mp4")
        try:
            draft.unlink(missing_ok=True)
            if faults := play_guarded(replace(match, video=draft.absolute()), 1).faults:
                log.warning("an evaluation has no video", steps=steps, traceback=faults[0])
                return
            assert self._events is not None
            self._events.add_gif(steps, "eval/video", preview(draft))
            move(draft, video)
        except (RollcastError, subprocess.SubprocessError) as error:
            self._can_record = False
            log.warning(f"eval.video records nothing, and training goes on: {error}")

    def _log_events(self, steps: int, row: Evaluation) -> None:
        if self._events is None or steps <= self._logged_steps:
            self.close()
            self._events = EventFile(self._folder / "tensorboard/eval", steps - 1)
        scalars = {name: value for name, value in row.as_row().items() if name not in ("episodes", "dropped")}
        self._events.add(steps, {f"eval/{name}": value for name, value in scalars.items()})
        self._logged_steps = steps


def watch_run(
    folder: RunFolder, episodes: int | None, seed: int | None, sample: bool, lifetime: Lifetime
) -> None:
    """Continue eval.csv until the run is over and every policy has been evaluated.

    An extended run looks finished until its learner has started, so if this may start first, use `stay`.
    """
    torch.set_num_threads(1)
    evaluations = Evaluator(folder, play_guarded, episodes, seed, sample)
    last_live = time.monotonic()
    remind_at = last_live + 5
    with folder.lock("evaluator"), contextlib.closing(evaluations):
        while True:
            live = is_live(read_json(folder / "status.json"))
            ended = (read_json(folder / "summary.json") or {}).get("status") in ("finished", "failed")
            over = lifetime.is_over or (ended and not live and not lifetime.stay)
            last_live = time.monotonic() if live else last_live
            alone_seconds = time.monotonic() - last_live
            evaluations.catch_up()
            if over:
                return
            if lifetime.patience is not None and alone_seconds > lifetime.patience:
                raise RollcastError(f"no learner has worked in {folder.path} for {lifetime.patience:g} s.")
            if time.monotonic() > remind_at and not folder.last_policy.exists():
                remind_at = time.monotonic() + _REMINDER_SECONDS
                log.warning("waiting for a run to start", folder=str(folder.path))
            time.sleep(_POLL_SECONDS)
