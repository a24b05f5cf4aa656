"""What `exact` rests on when a run goes on, or is computed again: digests, marks, and its callbacks.

Unlike the other logs, digests.csv is not cut back to the checkpoint: what lies past that is the evidence.
"""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast_config.changes import CallbackAnswer
from rollcast_config.settings import flatten
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.train_state import TrainState
from rollcast_proto.config import is_operational
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import without_secrets
from rollcast_proto.spaces import Array
from rollcast_runtime.csv_files import csv_lines
from rollcast_runtime.files import patiently, read_json, replace_file
from rollcast_runtime.runfolder import DIGESTS, FORK, RunFolder
from rollcast_runtime.variables import changed

_DIFFERS = {
    "episodes": "the envs played otherwise",
    "weights": "the same episodes gave other weights",
    "changes": "the callbacks made other changes",
}


_MOST_BYTES = 1 << 20
"""Of a larger array of observations, only some rows are summed."""


class Digest(NamedTuple):
    plan: str  # all that the user chose. Updates of different plans may differ.
    episodes: str  # what the envs showed, took and paid
    weights: str
    changes: str  # that callbacks have made so far, or nothing if they have not answered
    callbacks: str  # which of them there were

    def difference(self, other: "Digest") -> str | None:
        if self.episodes != other.episodes:
            return "episodes"
        if self.weights != other.weights:
            return "weights"
        asked_alike = self.callbacks == other.callbacks and self.changes and other.changes
        return "changes" if asked_alike and self.changes != other.changes else None


def checksum(*values: Any) -> str:
    total = 0
    for value in values:
        data = np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode()
        total = zlib.crc32(data, total)
    return f"{total:08x}"


def sampled(frames: Array) -> Array:
    return frames[:: frames.nbytes // _MOST_BYTES | 1]


def read_digests(path: Path) -> dict[int, Digest]:
    """By update. A line that a crash has cut short is left out."""
    lines = path.read_text("utf-8-sig", "replace").splitlines(keepends=True) if path.is_file() else []
    rows = (line.strip().split(",") for line in lines if line.endswith("\n"))
    return {int(row[0]): Digest(*row[1:]) for row in rows if len(row) == 6 and row[0].isdecimal()}


class Digests:
    def __init__(self, folder: RunFolder, version: int, repeated: Path | None = None) -> None:
        """Go on after `version`. A new run may be held to the digests of one that it has `repeated`."""
        self._path = folder / DIGESTS
        self._source = repeated or self._path
        self.ahead = {update: row for update, row in read_digests(self._source).items() if update > version}
        """Those of the updates that are still to come."""

    def open(self) -> None:
        self._write(read_digests(self._source).items())

    def add(self, update: int, digest: Digest) -> str | None:
        """Gives what differs from an earlier computation of the same plan, if anything does."""
        earlier = self.ahead.pop(update, None)
        if earlier is None and not self.ahead:
            with patiently(self._path, lambda: self._path.open("ab")) as file:
                file.write(csv_lines([[update, *digest]]))
            return None
        same_plan = earlier is not None and earlier.plan == digest.plan
        difference = earlier.difference(digest) if earlier and same_plan else None
        other_changes = earlier and earlier.changes and digest.changes and earlier.changes != digest.changes
        if difference or other_changes or not same_plan:  # the later ones are of another history
            self.ahead.clear()
            self._write(
                [*(row for row in read_digests(self._path).items() if row[0] < update), (update, digest)]
            )
        return difference

    def _write(self, rows: Iterable[tuple[int, Digest]]) -> None:
        lines: list[list[Any]] = [
            ["update", *Digest._fields],
            *([update, *digest] for update, digest in rows),
        ]
        replace_file(self._path, csv_lines(lines), durable=False)


class Evidence:
    def __init__(self, folder: RunFolder, state: TrainState, new: bool, repeated: Path | None) -> None:
        """Make it before `state` is loaded. A new run is held to the digests that it has `repeated`."""
        run = state.run
        self._run = run
        self._state = state
        self._first_marks = state.marks()
        self._heard = False  # from the callbacks, in this life of the learner
        if new:
            run.first_code = checksum(sorted(run.provenance.files.items()))
        self.digests = Digests(folder, run.version, repeated if new else None)

        fork = read_json(folder / FORK) or {}
        self.fork_version: int = fork.get("version", 0)
        """Up to this update, the run must be its parent."""
        for reason in fork.get("inexact", ()):
            run.provenance.note(reason)

        settings = flatten(without_secrets(run.config.model_dump(exclude={"steps", "extensions"})))
        chosen = sorted(item for item in settings if not is_operational(item[0]))
        self._fixed_plan = checksum(chosen, run.first_code + run.provenance.data, run.device, run.arithmetic)

    def check_restored(self, saved: Snapshot) -> None:
        run = self._run
        if names := self._state.unrestored(saved):
            what = "the algorithm's views and modes" if names[0] == "self" else f"self.{names[0]}"
            run.provenance.note(f"no checkpoint can hold {what}, which the resume did not bring back")
        if lost := changed(self._state.marks(), run.marks):
            run.provenance.note(
                f"{_listed(lost)} had changed in training, outside `self`, and the resume lost that"
            )

    def note_marks(self) -> None:
        """Call this before a checkpoint. Variables that training has not changed are of no concern."""
        now, marks = self._state.marks(), self._run.marks
        marks |= {name: now[name] for name in [*changed(self._first_marks, now), *marks] if name in now}

    def check_callbacks(self, answer: CallbackAnswer | None) -> None:
        """Hold the callbacks to those that last steered the run. None stands for no callback at all."""
        run, answer = self._run, answer or CallbackAnswer({})
        if not self._heard:
            self._heard = True
            for name in changed(answer.steering, run.steering):
                how = "was edited" if name in answer.steering else "was not given again"
                run.provenance.note(f"the callback {name} steered the run, and {how}")
            lost = [
                name
                for name in changed(answer.marks_before, run.callback_marks)
                if name in answer.marks_before
            ]
            if lost:
                run.provenance.note(
                    f"a callback keeps state in {_listed(lost)}, which is not in update.state"
                )
        run.steering = answer.steering
        moved = [*changed(answer.marks_before, answer.marks_after), *run.callback_marks]
        run.callback_marks = {name: answer.marks_after[name] for name in moved if name in answer.marks_after}

    def require_parent(self, horizon: Horizon, weights: Array) -> None:
        update = horizon.number + 1
        if update > self.fork_version or (earlier := self.digests.ahead.get(update)) is None:
            return
        if difference := earlier.difference(self._digest(horizon, weights, answered=False)):
            raise UsageError(
                f"the fork is not its parent: in update {update} {_DIFFERS[difference]}. The parent was not "
                "exact, or its code, its --init-from source or its machine has changed since. "
                "Fork at a checkpoint that it has kept."
            )

    def add(self, horizon: Horizon, answered: bool) -> None:
        update = horizon.number + 1
        self.latest = self._digest(horizon, self._state.versions[update], answered)
        if difference := self.digests.add(update, self.latest):
            self._run.provenance.note(
                f"update {update} differs from an earlier computation of it: {_DIFFERS[difference]}"
            )

    def _digest(self, horizon: Horizon, weights: Array, answered: bool) -> Digest:
        run, config = self._run, self._run.config
        asked = self._state.timeline.made_by("user", horizon.number)
        steered = self._state.timeline.made_by("callback", horizon.number + 1 + config.rollout.lag)
        return Digest(
            plan=checksum(self._fixed_plan, config.planned_steps(horizon.number), asked),
            episodes=checksum(
                horizon.actions, horizon.raw_rewards, horizon.ends, *map(sampled, horizon.frames)
            ),
            weights=checksum(weights),
            changes=checksum(steered) if answered else "",
            callbacks=checksum(sorted(run.steering)),
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3])
