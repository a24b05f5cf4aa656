"""Checkpoints on disk: written whole or not at all, verified when read, pruned last.

checkpoints/step-000000102400/state.json           the format, a digest, and `RunState`
checkpoints/step-000000102400/arrays.safetensors   every array
checkpoints/replay/<first>-<end>-<hash>.safetensors   replay rows, shared between checkpoints
"""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import structlog
from pydantic import BaseModel

from rollcast_learner.replay_buffer import ReplayBuffer
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.runfolder import FORMAT, read_json, replace_file, require_format, sync_folder

log = structlog.get_logger()

ARITHMETIC = 2
"""Rises with each release that computes other bits from the same config."""

_CHUNK_BYTES = 1 << 26


class Chunk(BaseModel):
    first: int
    end: int
    sha256: str

    @property
    def name(self) -> str:
        return f"{self.first:012d}-{self.end:012d}-{self.sha256[:12]}.safetensors"


class Pedigree(BaseModel):
    """What every worker must match for the run to stay exact, and what has already gone wrong."""

    spec: EnvSpec | None = None
    env_code: str = ""
    env_versions: dict[str, str] = {}
    repeatable: bool = True
    probe: str = ""
    inexact: list[str] = []
    recoveries: int = 0

    def note(self, reason: str) -> None:
        if reason not in self.inexact and len(self.inexact) < 20:
            self.inexact.append(reason)
            log.warning("the run is no longer exact", reason=reason)


class RunState(BaseModel):
    config: Config
    pedigree: Pedigree
    device: str
    origin: str
    started: float
    arithmetic: int = 1
    version: int = 0
    seconds: float = 0.0
    timed_steps: int = 0
    timed_seconds: float = 0.0
    log_sizes: dict[str, int] = {}
    chunks: list[Chunk] = []

    @property
    def steps(self) -> int:
        return self.version * self.config.horizon_steps


@dataclass(frozen=True)
class Checkpoint:
    state: RunState
    arrays: dict[str, Array]


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _digest(state: object, arrays: bytes) -> str:
    return _sha256(json.dumps(state, sort_keys=True).encode() + _sha256(arrays).encode())


def _pack(arrays: Mapping[str, Array]) -> bytes:
    return safetensors.numpy.save({name: np.require(a, requirements="C") for name, a in arrays.items()})


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder, self._replay = folder, folder / "replay"

    def newest(self) -> Checkpoint | None:
        """The newest sound checkpoint. Damaged ones after it are set aside, not deleted."""
        damaged: dict[Path, Exception] = {}
        for path in reversed(self._all()):
            try:
                checkpoint = self._read(path)
            except UsageError:
                raise
            except (OSError, ValueError, KeyError, TypeError) as error:
                damaged[path] = error
                continue
            for bad, cause in damaged.items():
                log.warning(
                    "a checkpoint is damaged", checkpoint=bad.name, cause=cause, going_back_to=path.name
                )
                shutil.rmtree(aside := bad.with_name(f"damaged-{bad.name}"), ignore_errors=True)
                bad.rename(aside)
            return checkpoint
        if damaged:
            causes = "; ".join(f"{path.name}: {error}" for path, error in damaged.items())
            raise RollcastError(
                f"every checkpoint in {self._folder} is damaged ({causes}). "
                "Restore one, or use another --out."
            )
        return None

    def write(self, state: RunState, arrays: Mapping[str, Array], buffer: ReplayBuffer | None) -> None:
        """Also brings `state.chunks` up to date, writing only the buffer's new rows."""
        draft, path = self._folder / ".draft", self._folder / f"step-{state.steps:012d}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            if buffer is not None:
                state.chunks = self._append_chunks(state.chunks, buffer)
            data, fields = _pack(arrays), json.loads(json.dumps(state.model_dump()))
            replace_file(draft / "arrays.safetensors", data)
            record = {"format": FORMAT, "sha256": _digest(fields, data), "state": fields}
            replace_file(draft / "state.json", json.dumps(record, indent=1).encode())
            draft.rename(path)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        sync_folder(self._folder)
        self._prune(state.config.checkpoint.keep)

    def fill(self, buffer: ReplayBuffer, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            buffer.written = chunk.first
            buffer.add(safetensors.numpy.load_file(self._replay / chunk.name))

    def _all(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"))

    def _read(self, path: Path) -> Checkpoint:
        record = json.loads((path / "state.json").read_bytes())
        require_format(record["format"], path)
        data = (path / "arrays.safetensors").read_bytes()
        if _digest(record["state"], data) != record["sha256"]:
            raise ValueError("its content does not match its digest")
        state = RunState.model_validate(record["state"])
        for chunk in state.chunks:
            if _sha256((self._replay / chunk.name).read_bytes()) != chunk.sha256:
                raise ValueError(f"the replay chunk {chunk.name} does not match its digest")
        return Checkpoint(state, safetensors.numpy.load(data))

    def _append_chunks(self, chunks: list[Chunk], buffer: ReplayBuffer) -> list[Chunk]:
        self._replay.mkdir(exist_ok=True)
        oldest, rows = buffer.written - len(buffer), max(1, _CHUNK_BYTES // buffer.row_bytes)
        kept = [chunk for chunk in chunks if chunk.end > oldest]
        for first in range(kept[-1].end if kept else oldest, buffer.written, rows):
            end = min(first + rows, buffer.written)
            data = _pack(buffer.rows(np.arange(first, end)))
            kept.append(Chunk(first=first, end=end, sha256=_sha256(data)))
            replace_file(self._replay / kept[-1].name, data)
        return kept

    def _prune(self, keep: int) -> None:
        for path in self._all()[:-keep]:
            shutil.rmtree(path.rename(self._folder / ".draft"))  # so that a kill leaves no half of it
        if self._replay.exists():
            try:
                states = [read_json(path / "state.json")["state"] for path in self._all()]
                needed = {Chunk(**chunk).name for state in states for chunk in state["chunks"]}
            except (TypeError, KeyError, ValueError):
                return  # a damaged checkpoint's needs are unknown until it has been pruned itself
            for file in self._replay.iterdir():
                if file.name not in needed:
                    file.unlink()
