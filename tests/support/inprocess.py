"""Runs in the test's own process, from settings to a summary."""

import time
from pathlib import Path

import numpy as np

from rollcast.agent import env_for, load
from rollcast.check import resolve_for_env
from rollcast.local_run import InProcessRun
from rollcast.results.evaluation import Match
from rollcast_config.assignments import parse_assignment
from rollcast_config.resume import resume
from rollcast_config.settings import check_settings, merge, validate
from rollcast_learner.control.pedigree import Pedigree
from rollcast_learner.storage.checkpoints import ARITHMETIC, Checkpoints, RunState
from rollcast_learner.trainer import Trainer
from rollcast_policy.devices import choose_device, describe_device
from rollcast_runtime.runfolder import RunFolder, read_json


def settings_for(env, /, *assignments, **tables):
    return check_settings(merge(tables, *map(parse_assignment, assignments), {"env": {"id": env}}))


def resolved(settings):
    return resolve_for_env(settings, cuda=False, probe=False)


class LocalRun(InProcessRun):
    """Resumes if `out` has a checkpoint."""

    def __init__(self, out, env, /, *assignments, device="cpu", **tables):
        settings = settings_for(env, *assignments, **tables)
        self.out = Path(out)
        self.device = choose_device(device)
        folder = RunFolder(self.out)
        self.out.mkdir(exist_ok=True)
        if checkpoint := Checkpoints(folder).newest(validate(settings).checkpoint.accept_damage):
            state, arrays = checkpoint.state, checkpoint.arrays
            state.config = resume(state.config, settings, state.steps)
        else:
            config, spec = resolved(settings)
            machine = {"device": describe_device(self.device), "arithmetic": ARITHMETIC}
            state = RunState(
                config=config, pedigree=Pedigree(spec=spec), origin=".", started=time.time(), **machine
            )
            arrays = None
        super().__init__(Trainer(folder, state, arrays, self.device), self.device)

    @property
    def algorithm(self):
        return self.trainer.model.runner.algorithm

    def finish(self, updates=None):
        """Train to the end, or for some more `updates`, and give the summary."""
        for _ in range(self.config.horizons - self.trainer.state.version if updates is None else updates):
            self.update()
        self.trainer.conclude("finished" if updates is None else "interrupted")
        self.close()
        return read_json(self.out / "summary.json")

    def score(self, episodes=10):
        match, env = Match(load(self.out), seed=0), env_for(self.config)
        return np.mean([match.play(env, episode)[0] for episode in range(episodes)])
