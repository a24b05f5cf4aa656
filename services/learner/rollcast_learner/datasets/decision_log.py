"""The log of `serve`: each decision, joined with its reward and with the next decision of its session.

The log is one SQLite database, so batches are atomic, ids are unique, and a learner can read while the server
writes. A step is closed, and never changes again, once its reward and next observation are known and the step
before it is closed. Steps are numbered as they close, and are trained on in that order.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollcast_proto.errors import UsageError
from rollcast_proto.gate import ActionGate
from rollcast_proto.messages import End
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.runfolder import FORMAT, require_format

FILE = "decisions.sqlite"
CLOSED_AT_ONCE = 256

_TABLES = """
CREATE TABLE IF NOT EXISTS about (format INTEGER, spec TEXT);
CREATE TABLE IF NOT EXISTS decisions (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, time REAL, session TEXT, version INTEGER,
    checksum INTEGER, answer BLOB, action BLOB, log_prob REAL, executed_action BLOB,
    reward REAL, is_default INTEGER DEFAULT 0, ending INTEGER DEFAULT 0, previous INTEGER, next INTEGER,
    closed INTEGER, score REAL, length INTEGER
);
CREATE TABLE IF NOT EXISTS observations (
    number INTEGER PRIMARY KEY, mask BLOB, frames BLOB, last_frames BLOB
);
CREATE INDEX IF NOT EXISTS by_session ON decisions (session, number) WHERE session IS NOT NULL;
CREATE UNIQUE INDEX IF NOT EXISTS by_closing ON decisions (closed) WHERE closed IS NOT NULL;
CREATE INDEX IF NOT EXISTS unrewarded ON decisions (time) WHERE reward IS NULL;
CREATE INDEX IF NOT EXISTS unfollowed ON decisions (time) WHERE next IS NULL AND ending = 0;
"""


class Decision(NamedTuple):
    id: str
    session: str | None
    reset: bool
    frames: list[Array]
    mask: Array | None
    action: Array  # as the policy sampled it, before any clipping
    log_prob: float
    version: int
    checksum: int  # of the request
    answer: bytes


class Outcome(NamedTuple):
    id: str
    reward: float
    terminated: bool
    truncated: bool
    last_frames: list[Array] | None
    executed_action: Array | None


class LogFull(OSError):
    """The log could not be written, and the transaction was rolled back."""


class Conflict(Exception):
    def __init__(self, text: str, status: int = 409, field: str = "id") -> None:
        super().__init__(text)
        self.status, self.field = status, field


def open_log(folder: Path) -> tuple[sqlite3.Connection, EnvSpec]:
    """Open the log read-only, and return it with its spaces."""
    try:
        uri = f"{(folder / FILE).absolute().as_uri()}?mode=ro"
        database = sqlite3.connect(uri, uri=True, isolation_level=None)
        format, spec = database.execute("SELECT format, spec FROM about").fetchone()
    except (sqlite3.Error, TypeError) as error:
        raise UsageError(
            f"{folder} is not a complete log of `serve` ({error}). Copy all its files."
        ) from None
    require_format(format, folder)
    database.row_factory = sqlite3.Row
    return database, EnvSpec.model_validate_json(spec)


def frames_in(blobs: Sequence[bytes], spec: EnvSpec) -> list[Array]:
    """Stored observations as one array [N, ...] for each part."""
    layout = np.dtype([(str(n), part.wire_dtype, part.wire_shape) for n, part in enumerate(spec.observation)])
    rows = np.frombuffer(b"".join(blobs), layout)
    return [rows[str(place)].copy() for place in range(len(spec.observation))]


def rows_in(blobs: Sequence[bytes], dtype: Any = np.float32) -> Array:
    return np.frombuffer(b"".join(blobs), dtype).reshape(len(blobs), -1).copy()


def _blob(arrays: Sequence[Array] | None) -> bytes | None:
    return None if arrays is None else b"".join(array.tobytes() for array in arrays)


class DecisionLog:
    """The writer of a log. Only one may have a folder open at a time."""

    def __init__(
        self,
        folder: Path,
        spec: EnvSpec,
        reward_seconds: float,
        session_seconds: float,
        default_reward: float,
    ) -> None:
        self._spec, self._default_reward = spec, default_reward
        self._reward_seconds, self._session_seconds, self._opened = (
            reward_seconds,
            session_seconds,
            time.time(),
        )
        try:
            self._database = sqlite3.connect(folder / FILE, isolation_level=None)
            self._database.row_factory, self._run = sqlite3.Row, self._database.execute
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;" + _TABLES)
            if not (about := self._run("SELECT * FROM about").fetchone()):
                self._run("INSERT INTO about VALUES (?, ?)", (FORMAT, spec.model_dump_json()))
        except sqlite3.Error as error:
            raise UsageError(f"cannot open the log in {folder}: {error}. Choose another folder.") from None
        if about:
            require_format(about["format"], folder)
            logged = EnvSpec.model_validate_json(about["spec"])
            if any(
                getattr(logged, name) != getattr(spec, name) for name in ("observation", "action", "masked")
            ):
                raise UsageError(
                    f"{folder} is a log of {logged}, but the policy has {spec}. Use a new folder."
                )

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction that survives a crash or a power cut once the block has ended."""
        try:
            self._run("BEGIN IMMEDIATE")
            yield
            self._run("COMMIT")
        except sqlite3.OperationalError as error:
            raise LogFull(f"the log cannot be written ({error}). Make room on its disk.") from None
        finally:
            self._database.rollback()

    def answer_to(self, id: str) -> tuple[int, bytes] | None:
        row = self._run("SELECT checksum, answer FROM decisions WHERE id = ?", (id,)).fetchone()
        return row and (row[0], row[1])

    def add(self, made: Decision) -> None:
        before = self._latest_of(made.session)
        goes_on = before is not None and not before["ending"]
        previous = before["number"] if goes_on and not made.reset else None
        ending = End.NONE if made.session else End.TERMINATED
        answered = made.version, made.checksum, made.answer, made.action.tobytes()
        number = self._run(
            "INSERT INTO decisions (id, time, session, version, checksum, answer, action, log_prob, ending, "
            "previous) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (made.id, time.time(), made.session, *answered, made.log_prob, ending, previous),
        ).lastrowid
        mask = None if made.mask is None else made.mask.tobytes()
        self._run("INSERT INTO observations VALUES (?, ?, ?, NULL)", (number, mask, _blob(made.frames)))
        if goes_on:
            change = {"ending": End.TRUNCATED} if made.reset else {"next": number}
            self._update(before["number"], **change)
            self._close_from(before["number"])

    def add_outcome(self, outcome: Outcome) -> tuple[bool, str | None]:
        """Returns whether the outcome is new, and the session whose current episode it ended, if any."""
        query = (
            "SELECT decisions.*, mask, last_frames FROM decisions JOIN observations USING (number) "
            "WHERE id = ?"
        )
        if not (row := self._run(query, (outcome.id,)).fetchone()):
            raise Conflict("names no decision in the log.", 404)
        if row["is_default"]:
            raise Conflict("names a decision that was closed with --default-reward. Raise --reward-wait.")
        number, executed = row["number"], outcome.executed_action
        executed_blob, last_frames = (
            None if executed is None else executed.tobytes(),
            _blob(outcome.last_frames),
        )
        if row["reward"] is not None:
            differing = {
                "reward": row["reward"] != outcome.reward,
                "terminated": outcome.terminated and row["ending"] != End.TERMINATED,
                "truncated": outcome.truncated and not row["ending"],
                "observation": last_frames not in (None, row["last_frames"]),
                "executed_action": executed_blob not in (None, row["executed_action"]),
            }
            if fields := ", ".join(field for field, differs in differing.items() if differs):
                raise Conflict(f"names a decision that already has its outcome, which differs in: {fields}.")
            return False, None
        masks = rows_in([row["mask"]], bool) if row["mask"] else None
        if executed is not None and not ActionGate(self._spec).allows(executed[None], masks)[0]:
            why = "is forbidden by the decision's mask, so no policy could learn it. Correct the mask."
            raise Conflict(why, 400, "executed_action")
        self._update(number, reward=outcome.reward, executed_action=executed_blob)
        ends = outcome.terminated or outcome.truncated
        if ends:  # a decision that followed with no `reset` begins the next episode
            self._update(number, ending=End.TERMINATED if outcome.terminated else End.TRUNCATED, next=None)
            self._update(row["next"], previous=None)
        if last_frames is not None:
            self._run("UPDATE observations SET last_frames = ? WHERE number = ?", (last_frames, number))
        self._close_from(number)
        self._close_from(row["next"] if ends else None)
        is_latest = ends and row["session"] and self._latest_of(row["session"])["number"] == number
        return True, row["session"] if is_latest else None

    def close_overdue(self) -> int:
        """Apply default rewards and truncate idle sessions. Returns the number of default rewards."""
        unrewarded = self._overdue("reward IS NULL", self._reward_seconds)
        idle = self._overdue("next IS NULL AND ending = 0", self._session_seconds)
        with self.transaction() if unrewarded or idle else contextlib.nullcontext():
            for number in unrewarded:
                self._update(number, reward=self._default_reward, is_default=1)
                self._close_from(number)
            for number in idle:
                self._update(number, ending=End.TRUNCATED)
                self._close_from(number)
        return len(unrewarded)

    def _overdue(self, state: str, seconds: float) -> list[int]:
        """The decisions that have been in this state for too long. The wait restarts with the server."""
        due = time.time() - seconds
        query = (
            f"SELECT number FROM decisions WHERE {state} AND time < ? ORDER BY time LIMIT {CLOSED_AT_ONCE}"
        )
        return [row[0] for row in self._run(query, (due if due > self._opened else 0,))]

    def _latest_of(self, session: str | None) -> Any:
        query = "SELECT number, ending FROM decisions WHERE session = ? ORDER BY number DESC LIMIT 1"
        return self._run(query, (session,)).fetchone() if session else None

    def _update(self, number: int | None, **values: Any) -> None:
        self._run(
            f"UPDATE decisions SET {' = ?, '.join(values)} = ? WHERE number = ?", (*values.values(), number)
        )

    def _close_from(self, number: int | None) -> None:
        """Close this step if it can be, and then each later one of its episode that has waited for it."""
        while number is not None:
            row = self._run(
                "SELECT d.next, d.reward + coalesce(p.score, 0), 1 + coalesce(p.length, 0) FROM decisions d "
                "LEFT JOIN decisions p ON p.number = d.previous WHERE d.number = ? AND d.closed IS NULL AND "
                "d.reward IS NOT NULL AND (d.ending OR d.next) "
                "AND (d.previous IS NULL OR p.closed IS NOT NULL)",
                (number,),
            ).fetchone()
            if row is None:
                return
            self._update(number, closed=closed_steps(self._database), score=row[1], length=row[2])
            number = row[0]


def closed_steps(database: sqlite3.Connection) -> int:
    query = "SELECT coalesce(max(closed) + 1, 0) FROM decisions WHERE closed IS NOT NULL"
    return int(database.execute(query).fetchone()[0])
