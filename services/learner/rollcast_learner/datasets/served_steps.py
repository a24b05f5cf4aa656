"""The log of `serve` as a dataset, with every decision that has a reward so far."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rollcast_learner.datasets.array_files import ArrayReader
from rollcast_learner.datasets.arrays import EXTRA, DataError
from rollcast_learner.datasets.decision_log import FILE, frames_in, open_log, rows_in
from rollcast_learner.datasets.joins import segment_starts
from rollcast_learner.datasets.steps import PROBABILITY, Steps, require_room
from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.config import EnvConfig
from rollcast_proto.gate import ActionGate
from rollcast_proto.messages import End
from rollcast_proto.padding import array_parts, from_wire, label
from rollcast_proto.spaces import EnvSpec

_ROWS = """
SELECT d.number, d.previous, d.next, d.ending, d.reward, d.log_prob, d.executed_action IS NOT NULL,
    coalesce(d.executed_action, d.action), o.mask, o.frames,
    coalesce(n.frames, o.last_frames, o.frames), n.mask
FROM decisions d JOIN observations o USING (number) LEFT JOIN observations n ON n.number = d.next
WHERE d.reward IS NOT NULL ORDER BY d.session, d.number
"""


class ServedSteps(ArrayReader):
    def __init__(self, folder: Path) -> None:
        require_room(3 * (folder / FILE).stat().st_size)
        database, self._spec = open_log(folder)
        with contextlib.closing(database):
            database.row_factory = None
            if not (rows := database.execute(_ROWS).fetchall()):
                raise DataError("no decision in it has a reward yet. Send rewards to /reward.")
        spec, (*numbers, actions, masks, seen, reached, next_masks) = self._spec, zip(*rows, strict=True)
        number, previous, following, endings, rewards, log_probs, replaced = np.array(numbers, float)
        lasts = np.append(following[:-1] != number[1:], True)
        starts = segment_starts(lasts)
        lacks_steps = ~np.isnan(previous[starts]) | (endings[lasts] == End.NONE)
        self._partial = np.repeat(lacks_steps, np.diff(starts, append=len(rows)))

        terminated = endings == End.TERMINATED
        arrays = {"rewards": rewards, "terminations": terminated, "truncations": lasts & ~terminated}
        for role, blobs in (("observations", seen), ("next_observations", reached)):
            for part, frames in zip(spec.observation, frames_in(blobs, spec), strict=True):
                names = (label(role, own) for own in array_parts(part))
                arrays |= zip(names, from_wire(part, frames), strict=True)
        names = (label("actions", part) for part in spec.action)
        arrays |= zip(names, ActionGate(spec).leaves(rows_in(actions)), strict=True)
        if not replaced.any():  # the logged probabilities do not apply to an `executed_action`
            arrays[EXTRA + PROBABILITY] = np.exp(log_probs.clip(-80, 80)).astype(np.float32)
        if any(masks):
            every = bytes([1] * sum(spec.choices))
            for name, blobs in (("action_masks", masks), ("next_action_masks", next_masks)):
                arrays[name] = rows_in([own or every for own in blobs], bool)
            self._spec = spec.changed(masked=True)
        super().__init__(arrays)

    def spec(self, columns: ColumnsConfig, env: EnvConfig, earlier: EnvSpec | None) -> EnvSpec:
        return self._spec

    def steps(self, spec: EnvSpec, info_keys: Sequence[str]) -> Steps:
        steps = super().steps(spec, info_keys)
        steps.partial = self._partial
        return steps
