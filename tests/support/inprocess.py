"""A run in one process: the real groups, engine, codec and trainer, with no sockets between them."""

import time
from pathlib import Path

from rollcast.agent import env_for, load
from rollcast.evaluation import play
from rollcast_env_server.group import Group
from rollcast_env_server.inspection import inspect_env
from rollcast_inference.batching import Batcher, Waiting
from rollcast_inference.engine import Engine
from rollcast_learner.checkpoints import Checkpoints, Pedigree, RunState
from rollcast_learner.runlogs import TIME_COLUMNS
from rollcast_learner.trainer import Trainer
from rollcast_policy.devices import choose_device
from rollcast_proto import codec, restart
from rollcast_proto.checks import Checks
from rollcast_proto.messages import Grant, Start, Weights, worker_settings
from rollcast_proto.resolve import resolve, resume
from rollcast_proto.settings import check_settings, merge, parse_assignment, validate
from rollcast_runtime.runfolder import RunFolder, read_json


def settings_for(env, /, *assignments, **tables):
    return check_settings(merge(tables, *map(parse_assignment, assignments), {"env": {"id": env}}))


def resolved(settings):
    asked = validate(settings)
    spec = inspect_env(asked.env, asked.atari, probe=False).spec
    return resolve(settings, spec, cuda=False), spec


def start_message(config, spec, state_size):
    return Start(settings=worker_settings(config, replica=True), spec=spec, state_size=state_size)


def over_the_wire(message):
    return codec.decode([bytes(frame) for frame in codec.encode(message)])


class LocalRun:
    """Resumes if `out` has a checkpoint."""

    def __init__(self, out, env, /, *assignments, device="cpu", **tables):
        settings = settings_for(env, *assignments, **tables)
        self.out = Path(out)
        self.device = choose_device(device)
        if checkpoint := Checkpoints(self.out / "checkpoints").newest():
            state, arrays = checkpoint.state, checkpoint.arrays
            state.config = resume(state.config, settings, state.steps)
        else:
            config, spec = resolved(settings)
            state = RunState(
                config=config, pedigree=Pedigree(spec=spec), device="", origin=".", started=time.time()
            )
            arrays = None
        self.config, self.spec = config, spec = state.config, state.pedigree.spec
        self.trainer = trainer = Trainer(RunFolder(self.out), state, arrays, self.device)
        size = trainer.policy.state_size
        self.engine = Engine(start_message(config, spec, size), self.device)
        self.checks, self.points, self.rows = Checks(config, spec, size), list(trainer.points), []
        grants = [Grant(group=g, lease=1, horizon=state.version, point=p) for g, p in enumerate(self.points)]
        self.groups = [Group(config, spec, size, over_the_wire(grant), [0]) for grant in grants]
        for group in self.groups:
            list(group.prepare())

    def collect(self):
        """The next horizon's fragments."""
        for version, values in sorted(self.trainer.versions.items()):
            self.engine.load(Weights(version=version, values=values))
        batcher, fragments = Batcher(self.config.inference.slots), {}
        for _ in range(self.config.rollout.horizon):
            for group in self.groups:
                batcher.add(Waiting(b"", group.request(), 0))
            for _, reply in [answer for answers in self.engine.drain(batcher) for answer in answers]:
                if fragment := self.groups[reply.group].act(reply):
                    fragments[reply.group] = over_the_wire(fragment)
                    list(self.groups[reply.group].between_horizons())
        for number, fragment in fragments.items():
            self.checks.fragment(fragment)
            self.points[number] = restart.advance(self.points[number], fragment)
            for note in fragment.notes:
                self.trainer.state.pedigree.note(note)
        return [fragments[number] for number in sorted(fragments)]

    def update(self):
        self.trainer.update(self.collect(), list(self.points))
        self.rows.append(self.trainer.record(dict.fromkeys(TIME_COLUMNS[:3], 0.0)))
        return self.rows[-1]

    def finish(self, updates=None):
        """Train to the end, or for some more `updates`, and give the summary."""
        for _ in range(self.config.horizons - self.trainer.state.version if updates is None else updates):
            self.update()
        self.trainer.conclude("finished" if updates is None else "interrupted")
        for group in self.groups:
            group.envs.close()
        return read_json(self.out / "summary.json")

    def score(self, episodes=10):
        return play(load(self.out), env_for(self.config), episodes, seed=0, sample=False).mean
