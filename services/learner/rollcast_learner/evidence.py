"""The checks behind a run's `exact` flag: checksums of each update, of variables, and of callbacks.

Unlike the other logs, digests.csv is not cut back on a resume, so recomputed updates can be compared with it.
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


_MAX_BYTES = 1 << 20
"""The checksum of a larger array of observations covers only some of its rows."""


class Digest(NamedTuple):
    plan: str  # the user's settings and changes. Updates with different plans may differ
    episodes: str  # the observations, actions and rewards
    weights: str
    changes: str  # the callbacks' changes so far, or empty if they have not answered
    callbacks: str  # the callbacks' identities

    def difference(self, other: "Digest") -> str | None:
        if self.episodes != other.episodes:
            return "episodes"
        if self.weights != other.weights:
            return "weights"
        comparable = self.callbacks == other.callbacks and self.changes and other.changes
        return "changes" if comparable and self.changes != other.changes else None


def checksum(*values: Any) -> str:
    total = 0
    for value in values:
        data = np.ascontiguousarray(value).data if isinstance(value, np.ndarray) else repr(value).encode()
        total = zlib.crc32(data, total)
    return f"{total:08x}"


def _subsampled(frames: Array) -> Array:
    return frames[:: frames.nbytes // _MAX_BYTES | 1]


def read_digests(path: Path) -> dict[int, Digest]:
    """Read the digests by update number, skipping any line that a crash has cut short."""
    lines = path.read_text("utf-8-sig", "replace").splitlines(keepends=True) if path.is_file() else []
    rows = (line.strip().split(",") for line in lines if line.endswith("\n"))
    return {int(row[0]): Digest(*row[1:]) for row in rows if len(row) == 6 and row[0].isdecimal()}


class Digests:
    def __init__(self, folder: RunFolder, version: int, repeated: Path | None = None) -> None:
        """Continue after `version`. A new run may be compared with the digests of a run it `repeated`."""
        self._path = folder / DIGESTS
        self._source = repeated or self._path
        self.ahead = {update: row for update, row in read_digests(self._source).items() if update > version}
        """The earlier digests of updates that this run has yet to compute."""

    def open(self) -> None:
        self._write(read_digests(self._source).items())

    def add(self, update: int, digest: Digest) -> str | None:
        """Record a digest, and return the field that differs from an earlier one of the same plan."""
        earlier = self.ahead.pop(update, None)
        if earlier is None and not self.ahead:
            with patiently(self._path, lambda: self._path.open("ab")) as file:
                file.write(csv_lines([[update, *digest]]))
            return None
        same_plan = earlier is not None and earlier.plan == digest.plan
        difference = earlier.difference(digest) if earlier and same_plan else None
        other_changes = earlier and earlier.changes and digest.changes and earlier.changes != digest.changes
        if difference or other_changes or not same_plan:  # the later digests no longer apply
            self.ahead.clear()
            kept = [row for row in read_digests(self._path).items() if row[0] < update]
            self._write([*kept, (update, digest)])
        return difference

    def _write(self, rows: Iterable[tuple[int, Digest]]) -> None:
        lines = [[update, *digest] for update, digest in rows]
        replace_file(self._path, csv_lines([["update", *Digest._fields], *lines]), durable=False)


class Evidence:
    def __init__(self, folder: RunFolder, state: TrainState, new: bool, repeated: Path | None) -> None:
        """Create it before `state` is loaded. `repeated` is as for `Digests`, and applies to a new run."""
        run = state.run
        self._run = run
        self._state = state
        self._first_marks = state.marks()
        self._callbacks_checked = False  # since this learner process started
        if new:
            run.first_code = checksum(sorted(run.provenance.files.items()))
        self.digests = Digests(folder, run.version, repeated if new else None)

        fork = read_json(folder / FORK) or {}
        self.fork_version: int = fork.get("version", 0)
        """The update up to which a fork must match its parent."""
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
        """Record checksums of the user's variables that training has changed. Call it before a checkpoint."""
        now, marks = self._state.marks(), self._run.marks
        marks |= {name: now[name] for name in [*changed(self._first_marks, now), *marks] if name in now}

    def check_callbacks(self, answer: CallbackAnswer | None) -> None:
        """Compare the callbacks with those that last steered the run. None means that there are none."""
        run, answer = self._run, answer or CallbackAnswer({})
        if not self._callbacks_checked:
            self._callbacks_checked = True
            for name in changed(answer.steering, run.steering):
                how = "was edited" if name in answer.steering else "was not given again"
                run.provenance.note(f"the callback {name} steered the run, and {how}")
            before = answer.marks_before
            if lost := [name for name in changed(before, run.callback_marks) if name in before]:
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
                horizon.actions, horizon.raw_rewards, horizon.ends, *map(_subsampled, horizon.frames)
            ),
            weights=checksum(weights),
            changes=checksum(steered) if answered else "",
            callbacks=checksum(sorted(run.steering)),
        )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3])
