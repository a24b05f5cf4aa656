"""Checkpoints on disk: written atomically, verified when read, and pruned only after a newer one is safe.

checkpoints/step-000000102400/state.json           the format, a digest, and `RunState`
checkpoints/step-000000102400/arrays.safetensors   every array, by name
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import structlog
from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny

from rollcast_config.changes import Change, UpdateResult, hold_secrets
from rollcast_config.migrations import migrate
from rollcast_config.settings import validate
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.storage.arrays import Arrays, pack
from rollcast_learner.storage.chunks import Chunk, ChunkStore, PastVersion, sha256
from rollcast_learner.storage.migrations import EpisodeFinder, split_stacks
from rollcast_learner.storage.provenance import Provenance
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.mapping import page_out
from rollcast_proto.secrets import has_secrets
from rollcast_proto.spaces import Array
from rollcast_runtime.files import MOMENT_SECONDS, PATIENCE_SECONDS, move, patiently, read_json, replace_file
from rollcast_runtime.runfolder import FORMAT, RunFolder, require_format
from rollcast_runtime.system import sync_file, sync_folder
from rollcast_runtime.trust import require_trust
from rollcast_runtime.variables import Marks

log = structlog.get_logger()

ARITHMETIC = 4
"""Rises with each release that computes other bits from the same config."""

_DISCARDED = ".discarded-"
_FILES = {"state.json", "arrays.safetensors"}


class RunState(BaseModel):
    """What state.json holds."""

    model_config = ConfigDict(populate_by_name=True)

    config: SerializeAsAny[Config]
    provenance: Provenance = Field(validation_alias="pedigree", serialization_alias="pedigree")
    device: str = ""
    origin: str = "."
    started: float = 0.0
    arithmetic: int = 1
    version: int = 0
    seconds: float = 0.0
    timed_steps: int = 0
    timed_seconds: float = 0.0
    least_held_out_loss: float | None = None  # the loss of the `best` policy
    log_sizes: dict[str, int] = {}
    chunks: list[Chunk] = []
    pool: list[PastVersion] = []
    frozen: Chunk | None = None  # one file with the frozen arrays, keyed by their hashes
    frozen_names: dict[str, str] = {}  # by array name, its key in that file
    algorithm: dict[str, Any] = {}  # the algorithm's state other than arrays
    changes: list[Change] = []
    asked_changes: dict[str, Any] = {}  # the last `--change` flags, so that a restart does not repeat them
    callback_state: dict[str, Any] = {}
    first_code: str = ""  # a checksum of the user's files as the run began
    marks: Marks = {}  # checksums of variables outside `self` that training has changed
    steering: Marks = {}  # checksums of the code of callbacks that can change the run
    callback_marks: Marks = {}  # checksums of variables that those callbacks have changed
    unanswered: UpdateResult | None = None  # the last update's, if a callback failed and must be called again
    format: int = Field(default=FORMAT, exclude=True)  # of the checkpoint that this was read from
    has_gaps: bool = Field(default=False, exclude=True)  # damaged chunks have been left out

    @property
    def shared_files(self) -> list[Chunk]:
        return [*self.chunks, *self.pool, *([self.frozen] if self.frozen else [])]

    @property
    def steps(self) -> int:
        return self.version * self.config.horizon_steps


@dataclass(frozen=True)
class Checkpoint:
    state: RunState
    arrays: dict[str, Array]


class DamagedChunks(ValueError):
    """A checkpoint that is intact except for some of its replay chunks."""

    def __init__(self, checkpoint: Checkpoint, chunks: list[Chunk]) -> None:
        super().__init__(f"the replay chunk {chunks[0].name} does not match its digest")
        self.checkpoint = checkpoint
        self.chunks = chunks


def _digest(format: int, state: object, arrays_sha256: str) -> str:
    """A checkpoint's SHA-256. In format 1, it does not cover the format number."""
    covered = state if format == 1 else [format, state]
    return sha256(json.dumps(covered, sort_keys=True).encode() + arrays_sha256.encode())


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> str:
    """Write arrays durably, without copying them in memory, and return the file's SHA-256."""
    path.touch()
    mode = path.stat().st_mode  # which safetensors would make private
    try:
        safetensors.numpy.save_file(
            {name: np.require(a, requirements="C") for name, a in arrays.items()}, path
        )
    except safetensors.SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        raise (OSError(int(number[1]), os.strerror(int(number[1])), str(path)) if number else error) from None
    path.chmod(mode)
    for array in (array for array in arrays.values() if not array.flags.writeable):
        page_out(array)
    with path.open("r+b") as file:
        sync_file(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_flipped(value: object, format: int) -> bool:
    """Whether the digit of `format`, with one bit flipped, reads as `value`."""
    return type(value) is int and 0 <= value <= 9 and (value ^ format).bit_count() == 1


class Checkpoints:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._folder = run / "checkpoints"
        self.chunks = ChunkStore(run)

    def newest(self, accept_damage: bool = False) -> Checkpoint | None:
        """The newest intact checkpoint. Newer damaged ones are renamed, not deleted.

        If none is intact, `accept_damage` takes the newest that lacks only some replay chunks.
        """
        damaged: dict[Path, Exception] = {}
        for path in reversed(self._run.checkpoints()):
            try:
                checkpoint = self.read(path)
            except UsageError:
                raise
            except (OSError, ValueError, KeyError, TypeError) as error:
                damaged[path] = error
            else:
                self._set_aside(damaged, path)
                return checkpoint
        if not damaged:
            return None
        usable = {path: error for path, error in damaged.items() if isinstance(error, DamagedChunks)}
        if usable and accept_damage:
            self._set_aside(damaged, max(usable))
            return _without_damage(usable[max(usable)])
        causes = "; ".join(f"{path.name}: {error}" for path, error in damaged.items())
        offer = (
            " To resume without that chunk, which is not exact, add --set checkpoint.accept_damage=true."
            if usable
            else ""
        )
        raise RollcastError(
            f"every checkpoint in {self._folder} is damaged ({causes}). Restore one, "
            f"or use another --out.{offer}"
        )

    def require(self, path: Path) -> Checkpoint:
        """Read this checkpoint with no fallback, or raise an error that says what is wrong with it."""
        try:
            return self.read(path)
        except UsageError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RollcastError(f"{path} cannot be read: {error}.") from None

    def read(self, path: Path) -> Checkpoint:
        record = json.loads((path / "state.json").read_bytes())
        data = (path / "arrays.safetensors").read_bytes() if (path / "arrays.safetensors").exists() else b""
        if isinstance(record, dict) and "state" not in record:  # a later format may be laid out otherwise
            require_format(record["format"], path)
        saved, hashed = record["state"], sha256(data)
        formats = [n for n in range(1, FORMAT + 1) if _digest(n, saved, hashed) == record["sha256"]]
        if formats and _is_flipped(record["format"], formats[0]):
            raise ValueError("its format number is damaged")
        require_format(record["format"], path)
        if not formats:
            raise ValueError("its content does not match its digest")
        require_trust(saved["config"], self._run.path, Path(saved["origin"]))
        config = validate(migrate(saved["config"], formats[0]))
        state = RunState.model_validate(saved | {"config": config, "format": formats[0]})
        if state.format < 4:  # its env probe used other actions and another packing
            state.provenance.fingerprints = []
        checkpoint = Checkpoint(state, safetensors.numpy.load(data))
        if state.frozen:
            if not self.chunks.is_intact(state.frozen):
                raise ValueError(f"its frozen weights in {state.frozen.name} do not match their digest")
            checkpoint.arrays.update(self._read_frozen(state.frozen, state.frozen_names))
        if damaged := [chunk for chunk in state.shared_files if not self.chunks.is_intact(chunk)]:
            raise DamagedChunks(checkpoint, damaged)
        return checkpoint

    def read_raw(self, path: Path) -> tuple[dict[str, Any], Arrays]:
        """The state as stored, and the arrays. Unlike `read`, it needs no user code and no replay buffer."""
        record = json.loads((path / "state.json").read_bytes())
        saved, data = record["state"], (path / "arrays.safetensors").read_bytes()
        if _digest(record["format"], saved, sha256(data)) != record["sha256"]:
            raise ValueError("its content does not match its digest")
        arrays = safetensors.numpy.load(data)
        if saved.get("frozen"):
            arrays |= self._read_frozen(Chunk(**saved["frozen"]), saved["frozen_names"])
        return saved, arrays

    def _read_frozen(self, chunk: Chunk, keys: Mapping[str, str]) -> Arrays:
        held = safetensors.numpy.load(self.chunks.read(chunk))
        return {name: held[key] for name, key in keys.items()}

    def draft(
        self,
        state: RunState,
        arrays: Mapping[str, Array],
        buffers: Mapping[str, ReplayBuffer],
        frozen: Collection[str] = (),
    ) -> None:
        """Write a checkpoint, which takes effect only once it is committed.

        This also updates `state.chunks`, writing only the buffers' new rows. The `frozen` arrays, and copies
        of them such as in a target network, are written once for all checkpoints.
        """
        self._folder.mkdir(exist_ok=True)
        state.chunks = [c for pair in buffers.items() for c in self.chunks.write_buffer(*pair, state.chunks)]
        self._write_frozen(state, arrays, frozen)
        self._draft(state, arrays, FORMAT)

    def commit(self, steps: int, state: RunState) -> None:
        """Make the draft the checkpoint at `steps`, and prune. `state` may be newer than the draft."""
        path = self._folder / f"step-{steps:012d}"
        # It is there already if a change has been withdrawn, or a run that never trained has begun anew.
        self._discard(path)
        move(self._folder / ".draft", path)
        sync_folder(self._folder)
        self._prune(state.config.checkpoint.keep, {chunk.name for chunk in state.shared_files})

    def adopt(self, checkpoint: Checkpoint, source: "Checkpoints", link: bool = False) -> None:
        """Copy another run's checkpoint here, with any edits to its state. With `link`, link its chunks."""
        self._folder.mkdir(exist_ok=True)
        for chunk in checkpoint.state.shared_files:
            self.chunks.copy_from(source.chunks, chunk, link)
        self._draft(checkpoint.state, checkpoint.arrays, checkpoint.state.format)
        self.commit(checkpoint.state.steps, checkpoint.state)

    def _draft(self, state: RunState, arrays: Mapping[str, Array], format: int) -> None:
        draft = self._folder / ".draft"
        self._discard(draft)
        draft.mkdir()
        try:
            own = {name: array for name, array in arrays.items() if name not in state.frozen_names}
            fields = json.loads(json.dumps(state.model_dump(by_alias=True)))
            private = has_secrets([fields["config"], fields["asked_changes"]]) or hold_secrets(state.changes)
            hashed = _write_arrays(draft / "arrays.safetensors", own)
            record = {"format": format, "sha256": _digest(format, fields, hashed), "state": fields}
            replace_file(draft / "state.json", json.dumps(record, indent=1).encode(), private=private)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def _write_frozen(self, state: RunState, arrays: Mapping[str, Array], frozen: Collection[str]) -> None:
        shapes = {arrays[name].shape for name in frozen}
        keys = {
            name: sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())[:24]
            for name, array in arrays.items()
            if array.shape in shapes
        }
        held = {keys[name]: arrays[name] for name in frozen}
        if not held.keys() <= set(state.frozen_names.values()) or not held:
            state.frozen = self.chunks.write(pack(held)) if held else None
        state.frozen_names = {name: key for name, key in keys.items() if key in held}

    def fill(self, buffers: Mapping[str, ReplayBuffer], state: RunState) -> None:
        spec, depth = state.provenance.spec, state.config.env.frame_stack
        assert spec is not None
        as_saved = state.format > 1 and not state.has_gaps
        episodes = EpisodeFinder(state.config.env.count)
        for policy, buffer in buffers.items():
            chunks = [chunk for chunk in state.chunks if chunk.policy == policy]
            buffer.empty(chunks[0].first if chunks and as_saved else 0, keeps_last_frames=as_saved)
            for chunk in chunks:
                stretch = safetensors.numpy.load_file(self.chunks.folder / chunk.name)
                if state.format == 1:
                    stretch = split_stacks(stretch, spec, depth, buffer.written * (depth + 1))
                buffer.load(episodes.add_places(stretch) if state.format < 3 else stretch)
        if state.format < 3 or not as_saved:  # the rows have changed, so the next checkpoint has them all
            state.chunks = []
            state.has_gaps = False

    def _set_aside(self, damaged: dict[Path, Exception], used: Path) -> None:
        for path in [path for path in damaged if path > used]:
            log.warning(
                "a checkpoint is damaged", checkpoint=path.name, cause=damaged[path], going_back_to=used.name
            )
            names = (path.with_name("damaged-" * times + path.name) for times in itertools.count(1))
            move(path, next(name for name in names if not name.exists()))

    def _prune(self, keep: int, needed: set[str]) -> None:
        """Delete old checkpoints, and the chunks that neither a checkpoint nor a user's copy of one needs.

        A checkpoint that the user has added files to is kept. Files locked on Windows are left for the next
        time.
        """
        for path in self._run.checkpoints()[:-keep]:
            if {file.name for file in path.iterdir()} <= _FILES:
                with contextlib.suppress(PermissionError):
                    self._discard(path, MOMENT_SECONDS)
        for path in self._folder.glob(f"{_DISCARDED}*"):
            shutil.rmtree(path, ignore_errors=True)
        if not self.chunks.folder.exists():
            return
        ours = self._run.checkpoints()
        for file in self._folder.glob("*/state.json"):
            try:
                saved = read_json(file)["state"]
                shared = [*saved["chunks"], *saved.get("pool", ()), saved.get("frozen")]
                needed |= {Chunk(**chunk).name for chunk in shared if chunk}
            except (TypeError, KeyError, ValueError):
                if file.parent in ours:
                    return  # a damaged checkpoint's needs are unknown until it has been pruned itself
        self.chunks.remove_all_but(needed)

    def _discard(self, path: Path, patience: float = PATIENCE_SECONDS) -> None:
        """Delete a folder. It is renamed first, so that a kill cannot leave half a checkpoint."""
        if path.exists():
            discarded = self._folder / f"{_DISCARDED}{uuid.uuid4().hex}"
            patiently(path, lambda: path.rename(discarded), patience)
            shutil.rmtree(discarded, ignore_errors=True)


def _without_damage(damage: DamagedChunks) -> Checkpoint:
    state = damage.checkpoint.state
    rows = sum(chunk.end - chunk.first for chunk in damage.chunks)
    lost = f"{rows} transitions of the replay buffer" if rows else "past versions of the pool"
    state.provenance.note(f"{lost} were damaged on disk, and left out")
    state.pool = [past for past in state.pool if past not in damage.chunks]
    state.chunks = [chunk for chunk in state.chunks if chunk not in damage.chunks]
    state.has_gaps = True
    return damage.checkpoint
