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
"""In the folder of a run that may be pruned: its trial's number, the score that counts, and if it was."""

RUNGS = 4
"""A run is judged after each quarter of its steps, against the median of the finished trials there."""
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
            yield self._drawn(self._study.trial(number))
        while len(study.trials) < self._count:
            yield self._drawn(study.ask())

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

    def _drawn(self, trial: Any) -> Trial:
        """A trial that was begun before keeps its values. Each draw has a seed, so a kill moves none."""
        self._seed_sampler(trial.number, 0)
        trial.relative_params  # noqa: B018  (those that are drawn together)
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
    """A callback. Outside its sweep, as when a trial is repeated from its config.toml, it does nothing."""
    horizons = update.config.horizons
    rung = update.number * RUNGS // horizons
    if rung == (update.number - 1) * RUNGS // horizons or rung >= RUNGS:
        return
    if not (ticket := read_json(update.path / TRIAL_FILE)):
        return
    key = ticket["by"].removeprefix("-")
    row = (update.evaluation() or {}) if key.startswith(EVALUATED) else update.metrics
    if (score := row.get(key.removeprefix(EVALUATED))) is not None:
        study = _Study(update.path.parent)
        trial = study.trial(ticket["number"])
        if rung not in study.study.trials[trial.number].intermediate_values:
            trial.report(-score if ticket["by"].startswith("-") else score, rung)
        if trial.should_prune():
            write_json(update.path / TRIAL_FILE, ticket | {"pruned": True})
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
        lock: Any = FileLock(folder / ".optuna.lock")  # Optuna's own outlive a process that is killed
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
