"""`rollcast verify`: retraining between a run's checkpoints, to check that the weights are reproduced."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import structlog
import torch

from rollcast.local_source import LocalSource
from rollcast.placement import device_for
from rollcast.run_settings import describe_run
from rollcast_config.changes import LOG_NAME, STOP, write_changes
from rollcast_config.settings import merge, validate
from rollcast_learner.data_source import source_for
from rollcast_learner.evidence import read_digests
from rollcast_learner.loop import train
from rollcast_learner.run import open_run
from rollcast_learner.storage.checkpoints import ARITHMETIC, Checkpoint, Checkpoints, RunState
from rollcast_learner.storage.migrations import name_tensors
from rollcast_learner.storage.sources import copies_in
from rollcast_learner.train_state import TrainState
from rollcast_policy.devices import choose_device
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import DIGESTS, RunFolder
from rollcast_runtime.source_files import source_files

log = structlog.get_logger()

_SCRATCH_SETTINGS = {"checkpoint": {"every_seconds": 1e12}, "eval": {"every_steps": 0}}


@dataclass
class Verdict:
    agree: bool = True
    checked: list[tuple[int, int]] = field(default_factory=list)  # from and to, in updates
    first_differing_update: int | None = None
    differs: str | None = None  # "episodes", or "weights" if only the weights differ
    notes: list[str] = field(default_factory=list)  # what may explain a difference

    def __str__(self) -> str:
        if self.agree:
            first, last = self.checked[0][0], self.checked[-1][1]
            return f"updates {first + 1} to {last} repeat: the same weights and the same episodes"
        what = "differ" if self.differs == "episodes" else "agree, and only the weights differ"
        where = f"update {self.first_differing_update} is the first that does not repeat"
        return "\n".join([f"{where}: the episodes {what}", *self.notes])


def verify_run(folder: RunFolder, device: str) -> Verdict:
    """Retrain each span between two kept checkpoints, or from the start if only one is kept."""
    paths = folder.checkpoints()
    if not paths or paths[-1].name.endswith("-000000000000"):
        raise UsageError(f"{folder.path} has no checkpoint after an update. Give the --out folder of a run.")
    verdict = Verdict()
    chosen = choose_device(device_for(device, {"env": {}}, folder))
    for earlier, later in pairwise(paths) if len(paths) > 1 else [(None, paths[0])]:
        with tempfile.TemporaryDirectory(prefix="rollcast-", ignore_cleanup_errors=True) as scratch:
            start = None if earlier is None else Checkpoints(folder).require(earlier)
            end = Checkpoints(folder).require(later)
            _repeat(folder, start, end, RunFolder(Path(scratch)), chosen, verdict)
        if not verdict.agree:
            break
    return verdict


def _repeat(
    folder: RunFolder,
    start: Checkpoint | None,
    end: Checkpoint,
    scratch: RunFolder,
    device: torch.device,
    verdict: Verdict,
) -> None:
    if end.state.config.env.exclusive:
        raise UsageError(
            "the run has env.exclusive, so its env is never replayed, and it cannot be verified."
        )
    first, last = start.state.version if start else 0, end.state.version
    log.info("training again", first_update=first + 1, last_update=last)
    recorded = read_digests(folder / DIGESTS)
    difference = None
    settings = _prepare(folder, start, end, scratch)
    with contextlib.closing(LocalSource(scratch, device)) as envs:
        source = source_for(settings, scratch, envs, describe_run)
        state, writer = open_run(settings, scratch, source, device)
        if start is None:  # otherwise loading the checkpoint has checked the data's hash
            end.state.provenance.require_data(state.data_sha256, state.config.data)
        source.start(state)
        for _ in train(state, source, writer):
            if state.version in recorded:
                difference = recorded[state.version].difference(writer.evidence.latest)
            if difference or state.version == last:
                break
            # A run must be reproducible through crashes too, so the envs are rebuilt and replayed halfway.
            if state.version == (first + last) // 2 and all(source.points):
                envs.rebuild_groups()
    verdict.checked.append((first, last))
    if difference or not _same_weights(state, end):
        verdict.agree = False
        verdict.first_differing_update = state.version
        verdict.differs = "episodes" if difference == "episodes" else "weights"
        verdict.notes = _explanations(end.state, state.run)


def _prepare(folder: RunFolder, start: Checkpoint | None, end: Checkpoint, scratch: RunFolder) -> Settings:
    """Put the earlier state in `scratch`, with the later config and changes, and return the settings."""
    changes = [change for change in end.state.changes if change.key != STOP]
    write_changes(scratch / LOG_NAME, changes)
    own = {"changes": str(scratch / LOG_NAME), "env": {"accept_new_code": True}}
    settings = merge(end.state.config.model_dump(exclude_none=True), _SCRATCH_SETTINGS, own)
    if copies_in(folder).is_dir():
        shutil.copytree(copies_in(folder), copies_in(scratch))
    if start is not None:
        start.state.config = validate(settings)
        start.state.changes = changes
        start.state.provenance.inexact = []
        start.state.unanswered = None
        start.state.log_sizes = {}
        start.state.steering = {}
        Checkpoints(scratch).adopt(start, Checkpoints(folder), link=True)
    return settings


def _same_weights(state: TrainState, end: Checkpoint) -> bool:
    version = end.state.version
    ours = state.save()
    theirs = name_tensors(end.arrays, ours, state.policy).arrays if end.state.format == 1 else end.arrays
    names = [name for name in ours.arrays if name.startswith(f"weights/{version}/")]
    return all(np.array_equal(ours.arrays[name], theirs.get(name, ())) for name in names)


def _explanations(run: RunState, repeat: RunState) -> list[str]:
    provenance = run.provenance
    notes = [f"the run itself noted: {reason}" for reason in provenance.inexact]
    notes += [f"this repeat noted: {reason}" for reason in repeat.provenance.inexact]
    if changed := provenance.changed(source_files.hashes()):
        notes.append(f"the code in {', '.join(changed)} has changed since")
    if provenance.lasting:
        notes.append(
            f"state inside the env outlives a seed, and a replay loses it: {', '.join(provenance.lasting)}"
        )
    if run.arithmetic != ARITHMETIC:
        notes.append("the run was trained by a release of Rollcast that computes other bits")
    elif run.device != repeat.device:
        notes.append(f"the run was trained on {run.device}, and this is {repeat.device}")
    return notes
