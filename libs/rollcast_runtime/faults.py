"""The seeds and actions that led to each env fault or crash, for `rollcast reproduce`. A run keeps them in:

faults/3.json   the traceback, the envs, their seeds, and the attributes that had been set on them
faults/3.npy    their actions since, [steps, envs, width]
"""

import contextlib
import io
import os
from pathlib import Path
from typing import Any, Literal

import numpy as np
import structlog
from pydantic import BaseModel, ValidationError

from rollcast_proto.errors import UsageError
from rollcast_proto.mapping import LARGE_LOG_BYTES, page_out
from rollcast_proto.messages import ActionHistory, EnvChange
from rollcast_proto.restart import MAX_REPLAY_STEPS
from rollcast_proto.secrets import has_secrets
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.files import read_json, replace_file, write_json
from rollcast_runtime.runfolder import RunFolder

log = structlog.get_logger()

MOST_FAULTS = 100
"""The most faults that are stored. Beyond it, each new fault overwrites the last."""


NOT_SEEDED = -1
_END, _CAPACITY, _WIDTH, _COUNT = range(4)
_FIRST_CAPACITY = 32


class ActionLog:
    """Each env's last seed, and the actions that it has taken since.

    An env server keeps the log in a memory-mapped file, which is as fast as memory and survives a crash. The
    file has four int64 (end step, capacity, width, count), each env's seed and first step, and a ring buffer.
    """

    def __init__(self, count: int, width: int, path: Path | None, keeps_actions: bool = True) -> None:
        self._path = path if keeps_actions else None
        self._keeps_actions = keeps_actions
        self._header = self._allocate(0, (4 + 2 * count,), np.int64)
        self._header[[_WIDTH, _COUNT]] = width, count
        self.seeds, self.seeded_at = self._header[4:].reshape(2, count)
        self.seeded_at[:] = NOT_SEEDED
        self._ring = np.zeros((0, count, width), np.float32)
        self._safe_until = 0

    @property
    def end(self) -> int:
        return int(self._header[_END])

    def add(self, step: int, actions: Array) -> None:
        """Record actions. Call this before the envs take them, since a step may crash."""
        if not self._keeps_actions:
            return
        if step >= self._safe_until:
            self._make_room(step)
        self._ring[step % len(self._ring)] = actions
        self._header[_END] = step + 1

    def page_out(self) -> None:
        if self._ring.nbytes > LARGE_LOG_BYTES:
            page_out(self._ring)

    def history(self, row: int | None) -> ActionHistory | None:
        """The history of one env, or with None, of every env that has been seeded."""
        return _history(self._header, self._ring, row) if self._keeps_actions else None

    def close(self) -> None:
        if self._path is not None:
            with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
                self._path.unlink(missing_ok=True)

    def _make_room(self, step: int) -> None:
        oldest = int(self.seeded_at[self.seeded_at != NOT_SEEDED].min(initial=step))
        if len(self._ring) <= min(step - oldest, MAX_REPLAY_STEPS):
            kept = np.arange(max(oldest, step - len(self._ring)), step)
            actions = self._ring[kept % max(1, len(self._ring))]
            capacity = max(_FIRST_CAPACITY, 2 * len(self._ring))
            self._ring = self._allocate(self._header.nbytes, (capacity, *self._ring.shape[1:]), np.float32)
            self._ring[kept % capacity] = actions
            self._header[_CAPACITY] = capacity
        self._safe_until = oldest + len(self._ring)

    def _allocate(self, offset: int, shape: tuple[int, ...], dtype: Any) -> Array:
        array = np.zeros(shape, dtype)
        if self._path is None:
            return array
        try:
            with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                file.seek(offset)
                file.write(array.data)  # so that a full disk raises here, and not in the mapping
                file.flush()
                return np.asarray(np.memmap(file, dtype, "r+", offset, shape))
        except OSError:  # the run goes on, and a crash leaves no history
            self.close()
            self._path = None
            return array


def read_history(path: Path, row: int | None) -> ActionHistory | None:
    """Read the action log that a dead server left behind."""
    try:
        data = path.read_bytes()
        _, capacity, width, count = np.frombuffer(data, np.int64, 4).tolist()
        header = np.frombuffer(data, np.int64, 4 + 2 * count)
        ring = np.frombuffer(data, np.float32, capacity * count * width, header.nbytes)
        return _history(header, ring.reshape(capacity, count, width), row)
    except (OSError, ValueError):
        return None


def _history(header: Array, ring: Array, row: int | None) -> ActionHistory | None:
    seeds, seeded_at = header[4:].reshape(2, -1)
    rows = np.flatnonzero(seeded_at != NOT_SEEDED)
    if not len(rows := rows if row is None else rows[rows == row]):
        return None
    end = max(int(header[_END]), int(seeded_at[rows].max()))
    steps = np.arange(max(int(seeded_at[rows].min()), end - len(ring)), end)
    actions = ring[steps % max(1, len(ring))][:, rows]
    return ActionHistory(rows=rows, seeds=seeds[rows], seeded_at=seeded_at[rows], actions=actions, end=end)


class FaultRecord(BaseModel):
    kind: Literal["exception", "crash"]  # a hang counts as a crash
    traceback: str
    group: int
    rows: list[int]  # in the group
    seeds: list[int]
    seeded_at: list[int]
    end: int  # the fault came in step `end` - 1, or in the reset after it
    changes: list[EnvChange]
    spec: EnvSpec


class Faults:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._folder = run / "faults"
        self._places: set[str] | None = None

    def numbers(self) -> list[int]:
        return sorted(int(file.stem) for file in self._folder.glob("*.json") if file.stem.isdigit())

    def add(self, record: FaultRecord, actions: Array) -> None:
        """Store a fault, unless a replay or a resumed run has met the same one before."""
        if self._places is None:
            self._places = {_place(read_json(self._folder / f"{n}.json") or {}) for n in self.numbers()}
        fields = record.model_dump()
        if _place(fields) in self._places:
            return
        number = min(max(self.numbers(), default=0) + 1, MOST_FAULTS)
        self._folder.mkdir(exist_ok=True)
        np.save(data := io.BytesIO(), actions)
        replace_file(self._folder / f"{number}.npy", data.getvalue(), durable=False)
        write_json(self._folder / f"{number}.json", fields, durable=False, private=has_secrets(fields))
        if number < MOST_FAULTS:
            self._places.add(_place(fields))
        if number == 1:
            log.warning(f"to replay the env's failure, run: rollcast reproduce {self._run.path}")

    def read(self, number: int | None) -> tuple[int, FaultRecord, Array]:
        """A stored fault with its number and its actions. None selects the latest."""
        if not (numbers := self.numbers()):
            raise UsageError(
                f"{self._run.path} has no recorded env fault. Give the --out folder of a run that had one."
            )
        if (number := numbers[-1] if number is None else number) not in numbers:
            raise UsageError(f"there is no fault {number}. The run has {numbers[0]} to {numbers[-1]}.")
        try:
            record = FaultRecord.model_validate(read_json(self._folder / f"{number}.json"))
            return number, record, np.load(self._folder / f"{number}.npy")
        except (OSError, ValueError, ValidationError) as error:
            raise UsageError(f"fault {number} in {self._folder} cannot be read: {error}") from None


def _place(fields: dict[str, object]) -> str:
    return repr([fields.get(name) for name in ("group", "rows", "seeds", "end")])
