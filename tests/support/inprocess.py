"""Runs in the test's own process, from settings to a summary."""

from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from rollcast.loading import env_for, load
from rollcast.local_source import LocalSource
from rollcast.results.evaluation import Match, play_here
from rollcast.results.watch import Evaluator
from rollcast.run_settings import describe_run, resolve_for_env
from rollcast.steering.callbacks import make_callbacks
from rollcast_config.reading import parse_assignment
from rollcast_config.settings import check_settings, merge
from rollcast_learner.data_source import source_for
from rollcast_learner.loop import train
from rollcast_learner.run import open_run, running
from rollcast_policy.devices import choose_device
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.trust import remember


def settings_for(env, /, *assignments, **tables):
    return check_settings(merge(tables, *map(parse_assignment, assignments), {"env": {"id": env}}))


def resolved(settings):
    return resolve_for_env(settings, cuda=False)


class LocalRun(LocalSource):
    """The training loop, an update at a time. It resumes if `out` has a checkpoint, and skips the probe."""

    def __init__(self, out, env, /, *assignments, device="cpu", callback=None, change=None, **tables):
        settings = settings_for(env, *assignments, **tables)
        remember(settings)
        self.out = Path(out)
        self.out.mkdir(exist_ok=True)
        self.device = choose_device(device)
        self.folder = folder = RunFolder(self.out)
        super().__init__(folder, self.device, probe=False)
        evaluator = Evaluator(folder, play_here).of
        callbacks = partial(make_callbacks, folder, evaluator, passed=[callback] if callback else [])
        self.source = source_for(settings, folder, self, describe_run)
        self.state, self.writer = open_run(settings, folder, self.source, self.device, change, callbacks)
        self.config, self.spec, self.policy = self.state.config, self.state.spec, self.state.policy
        self._given = None
        self.writer.catch_up()
        self.source.start(self.state)

    @property
    def algorithm(self):
        return self.state.learners[0].algorithm

    def collect(self):
        given, self._given = self._given, None
        return given or super().collect()

    def update(self, fragments=None):
        """Train on the next horizon, which may have been collected already, and give its row."""
        self._given = fragments
        return next(train(self.state, self.source, self.writer))

    def finish(self, updates=None):
        """Train to the end, or for some more `updates`, and give the summary."""
        list(islice(train(self.state, self.source, self.writer), updates))
        self.writer.conclude("finished" if updates is None else "interrupted")
        self.close()
        return read_json(self.out / "summary.json")

    def stop(self, updates):
        """Train for some more `updates`, and end as at a signal."""
        with running(self.folder, self.state, self.source, self.writer):
            list(islice(train(self.state, self.source, self.writer), updates))

    def score(self, episodes=10):
        match, env = Match(load(self.out), seed=0), env_for(self.config)
        return np.mean([match.play(env, episode)[0] for episode in range(episodes)])
