"""The source for learning from live traffic. Each horizon is the next closed steps of the decision log."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.datasets.decision_log import closed_steps, frames_in, open_log, rows_in
from rollcast_learner.run import EnvSource
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.train_state import TrainState
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import End, Report, Weights
from rollcast_proto.packing import padding_frame
from rollcast_runtime.runfolder import RunFolder

_POLL_SECONDS = 0.01
_ROWS = """
SELECT d.*, o.mask, o.frames, coalesce(n.frames, o.last_frames, o.frames) AS reached, n.mask AS next_mask
FROM decisions d JOIN observations o USING (number) LEFT JOIN observations n ON n.number = d.next
WHERE d.closed >= ? AND d.closed < ? ORDER BY d.session, d.number
"""
_EARLIER = "SELECT previous, frames FROM decisions JOIN observations USING (number) WHERE number = ?"


class LogSource(EnvSource):
    def __init__(self, folder: RunFolder, is_stopping: Callable[[], bool]) -> None:
        super().__init__(folder)
        self._database, self._spec = open_log(folder / "log")
        self._is_stopping = is_stopping

    def inspect(self, config: Config, provenance: Provenance) -> None:
        if refusal := provenance.admit(Report(spec=self._spec, versions={}), accept_new_code=False):
            raise UsageError(f"the log is not this run's: {refusal}")

    def acts_on_gpu(self) -> bool:
        return False

    def start(self, state: TrainState) -> None:
        self._state, self.points = state, state.points
        if closed_steps(self._database) < state.run.steps:
            raise UsageError("the run has trained on more steps than its log has. Restore the complete log.")

    def has_next(self) -> bool:
        return closed_steps(self._database) >= self._state.run.steps + self._state.config.horizon_steps

    def next(self) -> Horizon | None:
        """Wait until the log has enough steps for a horizon, however long that takes."""
        while not (self._is_stopping() or self.has_next()):
            time.sleep(_POLL_SECONDS)
        return None if self._is_stopping() else self.one_more()

    def one_more(self) -> Horizon | None:
        config, first = self._state.config, self._state.run.steps
        if not self.has_next():
            return None
        return self._horizon(self._database.execute(_ROWS, (first, first + config.horizon_steps)).fetchall())

    def publish(self, weights: dict[int, Weights]) -> None:
        """The HTTP server loads new weights from the run's last policy file instead."""

    def _horizon(self, rows: list[Any]) -> Horizon:
        """A horizon of one env, with each session's steps in order. Unfinished sessions are bootstrapped."""
        spec, state, every = self._spec, self._state, bytes([1] * sum(self._spec.choices))
        columns = {
            name: np.zeros((len(rows), *own.shape), own.dtype) for name, own in state.schema.columns.items()
        }
        columns["actions"], columns["active"][:] = rows_in([row["action"] for row in rows]), True
        for name, field in (("rewards", "reward"), ("log_probs", "log_prob"), ("ends", "ending")):
            columns[name][:] = [row[field] for row in rows]
        for name, field in (("masks", "mask"), ("next_masks", "next_mask")) if spec.masked else ():
            columns[name] = rows_in([row[field] or every for row in rows], bool)

        depth = state.config.env.frame_stack
        blobs = [blob for row in rows for blob in (*self._stack(row, depth), row["reached"])]
        by_step = {name: column[:, None] for name, column in columns.items()}
        horizon = Horizon.of_columns(state.version, by_step, frames_in(blobs, spec))
        horizon.executed_actions = rows_in([row["executed_action"] or row["action"] for row in rows])[:, None]
        horizon.seen = np.arange(len(blobs)).reshape(len(rows), 1, depth + 1)[..., :-1].copy()
        horizon.reached = horizon.seen + 1
        followed = [row["next"] == later["number"] for row, later in pairwise(rows)]
        horizon.cleared = ~np.array([*followed, False])[:, None]
        horizon.truncated = horizon.bootstrapped = horizon.cleared & ~horizon.terminated
        horizon.episodes = [(row["score"], row["length"]) for row in rows if row["ending"] != End.NONE]
        return horizon

    def _stack(self, row: Any, depth: int) -> list[bytes]:
        """The frames that the policy saw, oldest first."""
        frames = [row["frames"]]
        while len(frames) < depth and row["previous"] is not None:
            row = self._database.execute(_EARLIER, (row["previous"],)).fetchone()
            frames.insert(0, row["frames"])
        padding = padding_frame(self._spec.observation, self._state.config.env)
        filler = b"".join(own.tobytes() for own in padding) if padding else frames[0]
        return [filler] * (depth - len(frames)) + frames
