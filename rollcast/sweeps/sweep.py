"""Training a sweep's runs, some at a time, and keeping its results.csv.

Everything is in the sweep's folder, so the same command resumes it after a kill.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from rollcast.launch.launcher import launch
from rollcast.launch.on_ray import RayCluster, RayTask
from rollcast.launch.options import TrainOptions, ray_shares
from rollcast.launch.signals import caught_signals
from rollcast.results.comparison import compare_runs, comparison_text, last_value, shown_value
from rollcast.steering.forks import prepare_fork
from rollcast.sweeps.population import Population
from rollcast.sweeps.search import PRUNER, TRIAL_FILE, Search
from rollcast.sweeps.trials import Grid, SweepOptions, Trial, Trials, Varied, first_env
from rollcast_config.changes import changeable_keys, stop_at_step, write_changes
from rollcast_config.reading import read_saved_settings
from rollcast_config.settings import check_settings, merge, nested, split_facts, unflatten, validate
from rollcast_proto.config import Settings
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.secrets import with_secrets, without_secrets
from rollcast_runtime.csv_files import cell, csv_lines
from rollcast_runtime.files import read_json, replace_file, write_json
from rollcast_runtime.machine import usable_cores
from rollcast_runtime.processes import Child, ForkServer, Work
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.streams import write_line
from rollcast_runtime.trust import remember, trusting

log = structlog.get_logger()

_POLL_SECONDS = 0.05
_SAVING_SECONDS = 60.0
_SUMMARISED = ("steps", "mean_return", "seconds", "weights_sha256")
FIRST_STOP = ".stop.jsonl"


@dataclass(frozen=True, kw_only=True)
class SweepPlan(SweepOptions):
    settings: Settings
    varied: Varied
    folder: RunFolder
    by: str  # a column of progress.csv, or eval.COLUMN; with a leading minus, the lowest is the best
    training: TrainOptions  # of every run
    trust: bool


def run_sweep(plan: SweepPlan) -> tuple[int, str]:
    """Run until the end or a signal. Returns the exit status, and a report if the sweep ended."""
    if plan.population and (plan.trials or plan.seeds > 1):
        raise UsageError("--population chooses its own trials and seeds, so leave out --trials and --seeds.")
    envs = [settings["env"] for settings in _checked_variants(plan)]
    exclusive = any(env.get("exclusive") for env in envs)
    may_be_hardware = not all(env.get("vector") for env in envs)
    if exclusive and (may_be_hardware or plan.jobs is None):
        if (plan.jobs or 1) > 1:
            log.warning("the env is exclusive, so the runs train one at a time, whatever --jobs says")
        plan = replace(plan, jobs=1)
    with plan.folder.lock("sweep"), caught_signals() as caught, contextlib.ExitStack() as stack:
        sweep = _Sweep(plan, _choose_trials(plan), exclusive, stack)
        sweep.run(caught)
    return (128 + caught[0], "") if caught else (0, sweep.report())


def _checked_variants(plan: SweepPlan) -> Iterator[Settings]:
    """The settings as they were given, and then with each varied value, or each end of a range, alone."""
    yield plan.settings
    for key, space in plan.varied.items():
        for value in space if isinstance(space, list) else (space["low"], space["high"]):
            yield check_settings(merge(plan.settings, nested(key, value)))


def _choose_trials(plan: SweepPlan) -> Trials:
    """The folder is claimed last, so that a refused population or grid leaves it empty."""
    folder, seeds = plan.folder.path, [plan.settings.get("seed", 0) + number for number in range(plan.seeds)]
    if plan.trials:
        _claim_folder(plan)
        return Search(folder, plan.varied, seeds, plan.trials)
    trials: Trials
    if plan.population:
        trials = Population(folder, plan.settings, plan.varied, plan.population, plan.generations)
    else:
        trials = Grid(plan.varied, seeds)
    _claim_folder(plan)
    return trials


def _claim_folder(plan: SweepPlan) -> None:
    """More seeds or trials may be added to a sweep. Nothing else may differ."""
    asked = {"settings": plan.settings, "vary": plan.varied, "search": plan.trials is not None, "by": plan.by}
    if plan.population:
        asked |= {"population": plan.population, "generations": plan.generations}
    asked, path = without_secrets(asked), plan.folder / "sweep.json"
    if not path.exists():
        if any(not file.name.startswith(".") for file in plan.folder.path.iterdir()):
            raise UsageError(f"{plan.folder.path} holds something other than a sweep. Choose another --out.")
        write_json(path, asked)
    elif _identity(with_secrets(read_json(path), asked)) != _identity(asked):
        raise UsageError(
            f"{plan.folder.path} holds another sweep, as its sweep.json shows. Choose another --out."
        )


def _identity(asked: dict[str, Any]) -> str:
    """What makes a sweep the same one. Secrets may be renewed, and a varied env replaces any other."""
    env = first_env(asked["vary"])
    settings, _ = split_facts(merge(asked["settings"], nested("env.id", env) if env else {}))
    return json.dumps(without_secrets(asked | {"settings": settings}), sort_keys=True)


def _train_run(settings: Settings, trial: Trial, out: Path, options: TrainOptions, trust: bool) -> int:
    """Train one run. This is called in a child process, or on a node of a Ray cluster."""
    options.service.set_up("train")
    remember(settings)
    with trusting(trust):
        if trial.parent:
            parent = out.with_name(trial.parent.run_name(trial.seeds[0]))
            changeable = changeable_keys(validate(read_saved_settings(parent)))
            changes = {key: value for key, value in trial.values.items() if key in changeable}
            settings = prepare_fork(RunFolder(parent), RunFolder(out), None, None, changes, trial.until)
        elif trial.until:
            write_changes(out / FIRST_STOP, [stop_at_step(trial.until)])
            settings = settings | {"changes": str(out / FIRST_STOP)}
        return launch(settings, out, options)[1]


class _Sweep:
    def __init__(self, plan: SweepPlan, trials: Trials, exclusive: bool, stack: contextlib.ExitStack) -> None:
        self._plan = plan
        self._trials = trials
        self._start: Callable[[Work], Child | RayTask]
        if plan.ray is None:
            self._jobs = plan.jobs or 1
            servers = plan.training.env_servers or max(1, usable_cores() // self._jobs)
            server = stack.enter_context(contextlib.closing(ForkServer([__name__])))
            self._start = partial(Child, "run", origin=server, relay=partial(write_line, sys.stderr))
        else:
            cluster = stack.enter_context(contextlib.closing(RayCluster(plan.ray)))
            servers = plan.training.env_servers or 1
            gpus = 0 if plan.training.device == "cpu" else cluster.resources("GPU")
            self._jobs = plan.jobs or gpus or max(1, cluster.resources("CPU") // servers)
            share = ray_shares(gpus, 0, self._jobs).replica
            self._start = partial(cluster.submit, "run", cores=servers, gpus=share, needs_port=False)
        # An exclusive env needs a server for each group, however many cores there are.
        self._training = plan.training if exclusive else replace(plan.training, env_servers=servers)
        self._running: set[Child | RayTask] = set()
        self._errors: dict[Path, RollcastError] = {}

    def run(self, caught: list[int]) -> None:
        waiting = iter(self._trials)
        active: list[Iterator[None]] = []
        try:
            while not caught:
                while len(active) < self._jobs and (trial := next(waiting, None)):
                    active.append(self._train_trial(trial))
                if not active:
                    break
                active = [work for work in active if next(work, False) is None]
                time.sleep(_POLL_SECONDS)
        finally:
            for job in self._running:
                job.stop()
            for job in self._running:
                job.close(_SAVING_SECONDS)
            rows = self._write_results()
        if not caught:
            self._raise_if_failed(rows)

    def report(self) -> str:
        if not isinstance(self._trials, Population):
            return comparison_text(compare_runs([self._plan.folder.path], self._plan.by))
        line = self._trials.lineage()
        winner = self._winner(self._trials)
        score = shown_value(self._score(winner))
        lines = [f"the winner is {winner.path}, with {self._plan.by.removeprefix('-')} {score}"]
        for trial in [own for own in line if not own.parent or own.values != own.parent.values]:
            values = ", ".join(f"{key}={shown_value(value)}" for key, value in trial.values.items())
            lines.append(f"from step {trial.parent.until if trial.parent else 0:,}: {values}")
        return "\n".join(lines)

    def _train_trial(self, trial: Trial) -> Iterator[None]:
        """Train the trial's runs in turn, and yield while waiting for them."""
        scores: list[float | None] = []
        for seed in trial.seeds:
            run = self._run(trial, seed)
            if not run.is_finished():
                yield from self._train(trial, seed, run)
            score = None if self._status(run) == "failed" else self._score(run)
            scores.append(score and (-score if self._plan.by.startswith("-") else score))
            if self._status(run) in ("failed", "pruned"):
                break
        self._trials.finish(trial, scores, pruned=self._status(run) == "pruned")
        self._write_results()

    def _train(self, trial: Trial, seed: int, run: RunFolder) -> Iterator[None]:
        plan = self._plan
        settings = merge(plan.settings, unflatten(trial.values), {"seed": seed})
        run.path.mkdir(exist_ok=True)
        if plan.trials is not None and seed == trial.seeds[0]:
            settings["callbacks"] = [*settings.get("callbacks", ()), PRUNER]
            write_json(run / TRIAL_FILE, {"number": trial.number, "by": plan.by, "pruned": False})
        try:
            job = self._start(
                partial(_train_run, check_settings(settings), trial, run.path, self._training, plan.trust)
            )
            self._running.add(job)
            while not job.done:
                yield
                job.keep_alive()
            log.info(f"{run.path.name} is {self._status(run)}", **trial.values, score=self._score(run))
        except RollcastError as error:
            self._errors[run.path] = error
            log.warning(f"{run.path.name} failed, and the sweep goes on", traceback=str(error))
        for ended in [job for job in self._running if job.done or job.error()]:
            self._running.remove(ended)
            ended.close()

    def _run(self, trial: Trial, seed: int) -> RunFolder:
        return RunFolder(self._plan.folder / trial.run_name(seed))

    def _winner(self, population: Population) -> RunFolder:
        trial = population.lineage()[-1]
        return self._run(trial, trial.seeds[0])

    def _score(self, run: RunFolder) -> float | None:
        return last_value(run.path, self._plan.by.removeprefix("-"))

    def _status(self, run: RunFolder) -> str:
        if run.path in self._errors:
            return "failed"
        record = read_json(run / TRIAL_FILE)
        # Before format 3 a record lacks the key, and the run has a column instead.
        if run.is_finished() and record and record.get("pruned", last_value(run.path, "pruned")):
            return "pruned"
        return str((read_json(run / "summary.json") or {}).get("status", "interrupted"))

    def _write_results(self) -> list[dict[str, Any]]:
        rows = []
        for trial in self._trials.so_far():
            for seed in trial.seeds:
                if (run := self._run(trial, seed)).path.exists():
                    summary = read_json(run / "summary.json") or {}
                    values = {
                        k: v if isinstance(v, str | int | float) else json.dumps(v)
                        for k, v in without_secrets(trial.values).items()
                    }
                    row = {"run": run.path.name, "trial": trial.number, "seed": seed, **values}
                    results = {key: summary.get(key) for key in _SUMMARISED}
                    rows.append({**row, "status": self._status(run), **results, "score": self._score(run)})
        if rows:
            lines = [list(map(cell, rows[0])), *([cell(value) for value in row.values()] for row in rows)]
            replace_file(self._plan.folder / "results.csv", csv_lines(lines))
        return rows

    def _raise_if_failed(self, rows: list[dict[str, Any]]) -> None:
        finished = [row for row in rows if row["status"] == "finished"]
        if not finished and self._errors:
            error = next(iter(self._errors.values()))
            raise type(error)(f"every run of the sweep failed, the first with: {error}")
        trials = self._trials
        if isinstance(trials, Population) and self._status(winner := self._winner(trials)) == "failed":
            cause = self._errors.get(winner.path) or read_json(winner / "summary.json").get("error")
            raise RollcastError(
                f"the population has no winner, since its last generation failed. The generation before is "
                f"kept. {winner.path.name} failed with: {cause}"
            )
        if finished and all(row["score"] is None for row in finished):
            raise UsageError(
                f"no run has a number under {self._plan.by!r}. Choose another --by, or more steps."
            )
