"""`.npz` and HDF5 files with a row for each step. Arrays are read one at a time, and never unpickled."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollcast_learner.datasets.arrays import Arrays, DataError, diverged_rows, frames_of, require_allowed
from rollcast_learner.datasets.joins import fingerprints, gaps_in, successors
from rollcast_learner.datasets.spaces import part_of
from rollcast_learner.datasets.steps import MASKS, Reader, Steps, frame_bytes, require_room
from rollcast_proto.columns import HDF5_SUFFIXES, ColumnsConfig
from rollcast_proto.config import EnvConfig
from rollcast_proto.errors import missing_extra
from rollcast_proto.padding import array_parts, label
from rollcast_proto.spaces import Array, EnvSpec, Part

_MASKS, _NEXT_MASKS = "action_masks", "next_action_masks"
_FLAGS = {
    "terminations": ("terminations", "terminals", "terminated"),
    "truncations": ("truncations", "timeouts", "truncated", "infos.TimeLimit.truncated"),
    "dones": ("dones", "done", "episode_terminals"),
    _MASKS: (_MASKS, "infos.action_mask"),
    _NEXT_MASKS: (_NEXT_MASKS,),
}
"""The accepted names of each boolean array. `dones` marks an episode's end of either kind."""
NEXT = "next_observations", "next_obs"
_NO_ENDS = (
    "no episode ends in it: terminations and truncations are missing or all false. Mark each episode's last "
    "step in one of them. For one continuous log, mark its last row in truncations."
)
_INTERLEAVED = (
    "its time limits come in adjacent rows, as they do where the rows of several envs alternate, so the next "
    "row may not be the next step. Save next_observations, or sort the rows by episode and then by time."
)


class ArrayReader(Arrays, Reader):
    def __init__(self, *files: Mapping[str, Any]) -> None:
        self._files = files
        super().__init__(files[0] if len(files) == 1 else _Concatenated(files))

    def spec(self, columns: ColumnsConfig, env: EnvConfig, earlier: EnvSpec | None) -> EnvSpec:
        """Each part's space comes from `columns`, or else from the `earlier` run, or else from its array."""
        mask_names = self.present(_FLAGS[_MASKS])
        parts = []
        for role, known in (
            ("observations", earlier and earlier.observation),
            ("actions", earlier and earlier.action),
        ):
            kept = {label(role, part): part for part in known or ()}
            names = list(kept) or self._leaves(role)
            alone = role == "actions" and len(names) == 1 and mask_names
            width = np.atleast_1d(self.read(mask_names[0])).shape[-1] if alone else None
            new = [name for name in names if name not in kept or name in columns.names]
            kept |= {name: part_of(name, self.filled(name), columns, width, env) for name in new}
            parts.append(tuple(kept.values()))
        masked = bool(mask_names or (earlier and earlier.masked)) and any(part.discrete for part in parts[1])
        return EnvSpec(family="other", observation=parts[0], action=parts[1], masked=masked)

    def pieces(self, spec: EnvSpec) -> Iterator[Arrays]:
        yield self

    def steps(self, spec: EnvSpec, info_keys: Sequence[str]) -> Steps:
        columns = self.columns(spec, info_keys)
        count = len(columns["actions"])
        terminated, ends, unclear = self._ends(count)
        firsts = (next(name for name in file if name.startswith("actions")) for file in self._files)
        lengths = [len(file[name]) for file, name in zip(self._files[:-1], firsts, strict=False)]
        ends[np.cumsum(lengths, dtype=int) - 1] = True
        require_room(count * frame_bytes(spec))
        frames = [frames_of(self.read, "observations", part, count) for part in spec.observation]
        steps = Steps(dict(enumerate(frames)), columns | {"terminated": terminated}, ends, unclear)
        del frames  # otherwise `_join` would keep a second copy of each
        if spec.masked and (masks := self._flags(_MASKS, count, (sum(spec.choices),))) is not None:
            require_allowed(_MASKS, spec, masks, columns["actions"])
            steps.observed[MASKS] = masks
        if any(map(self._next_roles, spec.observation)):
            self._join(steps, spec)
        elif not ends.any():
            steps.unclear_ends = _NO_ENDS
        elif _looks_interleaved(ends & ~terminated):
            steps.unclear_order = _INTERLEAVED
        steps.ends[-1] = True
        return steps

    def require_understood(self) -> None:
        harmless = "infos.", "metadata.", "infos/", "metadata/", _MASKS, _NEXT_MASKS
        if unknown := [name for name in self.unread if not name.startswith(harmless)]:
            raise DataError(
                f"the run has no use for {', '.join(unknown[:20])}, which may change what its other arrays "
                "mean. The known arrays are observations, actions, rewards, terminations, truncations, "
                "next_observations and action_masks. Rename or remove any other, or save it as infos.NAME."
            )

    def as_in_format_3(self, steps: Steps, spec: EnvSpec) -> Steps:
        """Format 3 knew fewer array names, and assumed that each row leads to the next."""
        count = len(steps.ends)
        terminated, truncated = (
            np.any(
                [np.zeros(count), *(self.read(name).ravel() for name in self.present(_FLAGS[kind][:2]))], 0
            )
            for kind in ("terminations", "truncations")
        )
        read = steps.arranged(np.arange(count), np.append((terminated | truncated)[:-1], True))
        rows = None if NEXT[0] in self._next_roles(spec.observation[0]) else count
        observed = {name: array[:rows] for name, array in read.observed.items()}
        if (masks := observed.pop(MASKS, None)) is not None and self.present([_MASKS]):
            masks[count:] = True
            observed[MASKS] = masks
        return Steps(observed, read.columns | {"terminated": terminated}, read.ends)

    def _ends(self, count: int) -> tuple[Array, Array, str | None]:
        """The terminations [N], the ends of either kind [N], and an error text if they are ambiguous."""
        given = [self._flags(kind, count) for kind in ("terminations", "truncations", "dones")]
        terminated, truncated, done = (np.zeros(count, bool) if own is None else own for own in given)
        if given[2] is None:
            return terminated, terminated | truncated, _NO_ENDS if given[0] is given[1] is None else None
        name = self.present(_FLAGS["dones"])[0]
        if given[0] is None:
            alone = (
                f"{name} does not tell a termination from a time limit. Save terminations or truncations "
                "beside it, even if all are false."
            )
            return done & ~truncated, done | truncated, alone if given[1] is None else None
        wrong = (terminated & ~done) | (done & ~terminated & ~truncated & (given[1] is not None))
        if wrong.any():
            raise DataError(
                f"{name} disagrees with the terminations and truncations in row {wrong.argmax()}. "
                "Keep only the arrays that are right."
            )
        return terminated, done | truncated, None

    def _join(self, steps: Steps, spec: EnvSpec) -> None:
        """End a segment wherever the next row is not the next step, and append its final observation."""
        count, seen, terminated = len(steps.ends), steps.observed, steps.columns["terminated"]
        reached: dict[str | int, Array] = {
            place: self._next_frames(part, terminated) for place, part in enumerate(spec.observation)
        }
        if MASKS in seen and (masks := self._flags(_NEXT_MASKS, count, seen[MASKS].shape[1:])) is not None:
            reached[MASKS] = masks
        # If either array was saved as float32, float64 observations match only after rounding.
        rounded = [
            place
            for place, part in enumerate(spec.observation)
            if seen[place].dtype == np.float64
            and self.float32_names
            & {label(role, own) for role in ("observations", *NEXT) for own in array_parts(part)}
        ]
        before, after = (
            fingerprints(
                [side[name].astype(np.float32) if name in rounded else side[name] for name in reached]
            )
            for side in (seen, reached)
        )
        steps.following, alike = successors(before, after, steps.ends)
        steps.partial = (steps.following < 0) & ~steps.ends
        steps.unjoined = int(np.count_nonzero(steps.partial))
        steps.partial[1:] |= steps.partial[:-1].copy()  # the rest of the episode may follow its gap
        steps.ends = gaps_in(steps.following, np.arange(count))
        if MASKS in seen:
            masks = reached.get(MASKS, seen[MASKS][alike] | (alike < 0)[:, None])
            reached[MASKS] = masks | ~masks.any(1, keepdims=True)
        for name in seen:
            finals = reached.pop(name)[steps.ends]
            seen[name] = np.concatenate([seen[name], finals])

    def _next_roles(self, part: Part) -> list[str]:
        return [role for role in NEXT if self.present([label(role, array_parts(part)[0])])]

    def _next_frames(self, part: Part, terminated: Array) -> Array:
        def read(name: str) -> Array:
            reached = self.read(name)
            if len(rows := diverged_rows(reached, terminated)):
                before = self.read(".".join(["observations", *name.split(".")[1:]]))
                if before.size == reached.size:
                    reached[rows] = before.reshape(reached.shape)[rows]
            return reached

        if not (roles := self._next_roles(part)):
            raise DataError("next_observations has only some of the observation's keys. Give all or none.")
        return _require_equal(
            {label(role, part): frames_of(read, role, part, len(terminated)) for role in roles}
        )

    def _flags(self, kind: str, count: int, shape: tuple[int, ...] = ()) -> Array | None:
        arrays = {name: self.flags(name, count, shape) for name in self.present(_FLAGS[kind])}
        return _require_equal(arrays) if arrays else None

    def _leaves(self, role: str) -> list[str]:
        """The names of the arrays for this role, in the order of a Dict space's parts."""
        nested = sorted(
            (name for name in self.names if name.startswith(f"{role}.")), key=lambda name: name.split(".")
        )
        return self.present([role]) or nested or [role]


def open_arrays(paths: Sequence[Path]) -> ArrayReader:
    files = [_hdf5(path) if path.suffix.lower() in HDF5_SUFFIXES else _npz(path) for path in paths]
    for path, file in zip(paths, files, strict=True):
        if different := sorted(set(file) ^ set(files[0])):
            raise DataError(
                f"only one of {paths[0].name} and {path.name} has {different[0]}. Make them match."
            )
    return ArrayReader(*files)


def _npz(path: Path) -> Mapping[str, Any]:
    if not zipfile.is_zipfile(path):
        raise DataError(
            "it is not a whole .npz file. Write one with numpy.savez, or if it is a table, end its name in "
            ".csv, .parquet or .xlsx."
        )
    file: Any = np.load(path, allow_pickle=False)
    require_room(sum(member.file_size for member in file.zip.infolist()))
    return file  # type: ignore[no-any-return]


def _hdf5(path: Path) -> Mapping[str, Any]:
    """The arrays of a file in D4RL's layout. An array in a group is named GROUP.ARRAY."""
    try:
        import h5py

        found: dict[str, Any] = {}
        h5py.File(path, "r").visititems(found.__setitem__)
    except ImportError:
        raise missing_extra("an HDF5 file", "tables") from None
    except OSError as error:
        raise DataError(f"it is not a whole HDF5 file ({error}). Copy it again.") from None
    arrays = {name.replace("/", "."): own for name, own in found.items() if isinstance(own, h5py.Dataset)}
    if linked := [name for name, own in arrays.items() if own.external or own.is_virtual]:
        raise DataError(f"{linked[0]} is stored in other files. Save it inside this one.")
    require_room(sum(own.nbytes for own in arrays.values()))
    return arrays


class _Concatenated(Mapping[str, Array]):
    """The arrays of several files, concatenated."""

    def __init__(self, files: Sequence[Mapping[str, Any]]) -> None:
        self._files = files

    def __getitem__(self, name: str) -> Array:
        return np.concatenate([file[name] for file in self._files])

    def __contains__(self, name: object) -> bool:
        return name in self._files[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._files[0])

    def __len__(self) -> int:
        return len(self._files[0])


def _looks_interleaved(limits: Array) -> bool:
    """Whether truncations come in adjacent rows, as when parallel envs reach their time limits together."""
    adjacent, count = np.count_nonzero(limits[1:] & limits[:-1]), np.count_nonzero(limits)
    return bool(adjacent >= max(2, count / 2) and count <= len(limits) / 4)


def _require_equal(arrays: dict[str, Array]) -> Array:
    """The content of arrays that are aliases of each other. They must be equal."""
    (name, first), *others = arrays.items()
    for other, array in others:
        if (differs := (array != first).reshape(len(first), -1).any(1)).any():
            raise DataError(
                f"{name} and {other} are names for the same array, but differ in row {differs.argmax()}. "
                "Keep only the one that is right."
            )
    return first
