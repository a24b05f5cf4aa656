"""An Optuna search, kept in a journal in the sweep's folder. The runs report to it themselves."""

import json
import statistics
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from rollcast.results.comparison import EVALUATED
from rollcast.steering.callbacks import Update
from rollcast.sweeps.trials import Trial, Varied, is_whole
from rollcast_proto.errors import missing_extra
from rollcast_runtime.files import read_json, write_json

PRUNER = f"{__name__}:prune"
TRIAL_FILE = "trial.json"
"""A file in each run that may be pruned, with the trial's `number`, the score `by`, and `pruned`."""

RUNGS = 4
"""After each quarter of its steps, a run is compared with the finished trials' median at that point."""
_RANDOM_TRIALS = 5
_UNPRUNED_TRIALS = 3


class Search:
    def __init__(self, folder: Path, varied: Varied, seeds: list[int], count: int) -> None:
        self._varied = varied
        self._seeds = seeds
        self._count = count
        self._study = _Study(folder)

    def __iter__(self) -> Iterator[Trial]:
        study = self._study.study
        for number in [past.number for past in study.trials if not past.state.is_finished()]:
            yield self._sample(self._study.trial(number))
        while len(study.trials) < self._count:
            yield self._sample(study.ask())

    def so_far(self) -> list[Trial]:
        drawn = [past for past in self._study.study.trials if past.params.keys() == self._varied.keys()]
        return [self._trial(past.number, past.params) for past in drawn]

    def finish(self, trial: Trial, scores: list[float | None], pruned: bool) -> None:
        study, states = self._study.study, self._study.optuna.trial.TrialState
        numbers = [score for score in scores if score is not None]
        if pruned or len(numbers) < len(scores):
            study.tell(trial.number, state=states.PRUNED if pruned else states.FAIL)
        else:
            study.tell(trial.number, statistics.fmean(numbers))

    def _sample(self, trial: Any) -> Trial:
        """Sample a trial's values, or keep those it has. Each draw is seeded, so a resumed sweep agrees."""
        self._seed_sampler(trial.number, 0)
        trial.relative_params  # noqa: B018  (samples the parameters that are drawn jointly)
        for place, (key, space) in enumerate(self._varied.items(), 1):
            self._seed_sampler(trial.number, place)
            if isinstance(space, list):
                trial.suggest_categorical(key, list(map(json.dumps, space)))
            else:
                (trial.suggest_int if is_whole(space) else trial.suggest_float)(key, **space)
        return self._trial(trial.number, trial.params)

    def _seed_sampler(self, number: int, place: int) -> None:
        seed = zlib.crc32(repr((self._seeds[0], number, place)).encode())
        sampler = self._study.optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        self._study.study.sampler = sampler

    def _trial(self, number: int, params: dict[str, Any]) -> Trial:
        values = {
            key: json.loads(params[key]) if isinstance(space, list) else params[key]
            for key, space in self._varied.items()
        }
        return Trial(number, values, self._seeds)


def prune(update: Update) -> None:
    """The pruning callback. Outside its sweep, as when a trial's config.toml is rerun, it does nothing."""
    horizons = update.config.horizons
    rung = update.number * RUNGS // horizons
    if rung == (update.number - 1) * RUNGS // horizons or rung >= RUNGS:
        return
    if not (record := read_json(update.path / TRIAL_FILE)):
        return
    key = record["by"].removeprefix("-")
    row = (update.evaluation() or {}) if key.startswith(EVALUATED) else update.metrics
    if (score := row.get(key.removeprefix(EVALUATED))) is not None:
        study = _Study(update.path.parent)
        trial = study.trial(record["number"])
        if rung not in study.study.trials[trial.number].intermediate_values:
            trial.report(-score if record["by"].startswith("-") else score, rung)
        if trial.should_prune():
            write_json(update.path / TRIAL_FILE, record | {"pruned": True})
            update.stop()


class _Study:
    def __init__(self, folder: Path) -> None:
        try:
            import optuna
            from optuna.storages.journal import JournalFileBackend
        except ImportError:
            raise missing_extra("--trials", "optuna") from None
        self.optuna = optuna
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        lock: Any = FileLock(folder / ".optuna.lock")  # Optuna's own locks outlive a killed process
        backend = JournalFileBackend(str(folder / "optuna.log"), lock)
        self._storage = optuna.storages.JournalStorage(backend)
        self.study = optuna.create_study(
            storage=self._storage,
            study_name="sweep",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            load_if_exists=True,
        )

    def trial(self, number: int) -> Any:
        study_id = self._storage.get_study_id_from_name("sweep")
        return self.optuna.Trial(
            self.study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        )
