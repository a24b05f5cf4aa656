"""An `.npz` file with a row for each step. Its arrays are read one at a time, and never unpickled."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rollcast_learner.datasets.joins import fingerprints, gaps_in, successors
from rollcast_learner.datasets.spaces import part_of
from rollcast_learner.datasets.steps import (
    Misfit,
    Steps,
    actions_of,
    blown_up,
    flags_of,
    frames_of,
    infos_of,
    label,
    require_allowed,
    require_room,
    rows_of,
)
from rollcast_proto.config import ColumnsConfig
from rollcast_proto.spaces import Array, EnvSpec, Part

MASKS, NEXT_MASKS = "action_masks", "next_action_masks"
_FLAGS = {
    "terminations": ("terminations", "terminals", "terminated"),
    "truncations": ("truncations", "timeouts", "truncated", "infos.TimeLimit.truncated"),
    "dones": ("dones", "done", "episode_terminals"),
    MASKS: (MASKS, "infos.action_mask"),
    NEXT_MASKS: (NEXT_MASKS,),
}
"""The names that an array of flags may have. `dones` marks an episode's end of either kind."""
_NEXT = "next_observations", "next_obs"
_NO_ENDS = (
    "no episode ends in it: terminations and truncations are missing or all false. Mark the last step of "
    "each episode in one of them, or of one long log in truncations."
)
_INTERLEAVED = (
    "its time limits come in adjacent rows, as they do where the rows of several envs alternate, so the next "
    "row may not be the next step. Save next_observations, or sort the rows by episode and then by time."
)
_DAMAGE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)


class NpzFile:
    def __init__(self, path: Path) -> None:
        if not zipfile.is_zipfile(path):
            raise Misfit("it is not a whole .npz file. Write one with numpy.savez.")
        self._file = np.load(path, allow_pickle=False)
        require_room(sum(member.file_size for member in self._file.zip.infolist()))
        self.unread = dict.fromkeys(self._file.files)
        self._singles: set[str] = set()  # the arrays that have been read, and were saved as float32

    def spec(self, columns: ColumnsConfig, earlier: EnvSpec | None) -> EnvSpec:
        """A part's space is what `columns` declares, or else the `earlier` run's, or else its array's."""
        mask_names = self._present(_FLAGS[MASKS])
        parts = []
        for role, known in (
            ("observations", earlier and earlier.observation),
            ("actions", earlier and earlier.action),
        ):
            kept = {label(role, part): part for part in known or ()}
            names = list(kept) or self._leaves(role)
            alone = role == "actions" and len(names) == 1 and mask_names
            width = np.atleast_1d(self._read(mask_names[0])).shape[-1] if alone else None
            new = [name for name in names if name not in kept or name in columns.names]
            kept |= {name: part_of(name, self._numbers(name), columns, width) for name in new}
            parts.append(tuple(kept.values()))
        masked = bool(mask_names or (earlier and earlier.masked)) and any(part.discrete for part in parts[1])
        return EnvSpec(family="other", observation=parts[0], action=parts[1], masked=masked)

    def examples(self, part: Part) -> Array:
        return self._read(label("observations", part))

    def steps(self, spec: EnvSpec, info_keys: list[str]) -> Steps:
        names = [label("actions", part) for part in spec.action]
        values = [self._read(name) for name in names]
        if not (count := len(np.atleast_1d(values[0]))):
            raise Misfit(f"{names[0]} has no rows. Give a row for each step.")
        actions = actions_of(names, spec, values, count)
        del values
        terminated, ends, unclear = self._ends(count)
        masks = self._flags(MASKS, count, (sum(spec.choices),)) if spec.masked else None
        if masks is not None:
            require_allowed(MASKS, spec, masks, actions)
        rewards = rows_of("rewards", self._read("rewards"), count) if "rewards" in self._file else None
        infos = {key: infos_of(key, self._read(f"infos.{key}"), count) for key in info_keys}
        require_room(count * sum(part.size * part.wire_dtype.itemsize for part in spec.observation))
        frames = [
            frames_of(name := label("observations", part), part, self._read(name), count)
            for part in spec.observation
        ]
        steps = Steps(frames, masks, actions, rewards, terminated, ends, infos, unclear)
        if any(self._present([label(role, part) for role in _NEXT]) for part in spec.observation):
            self._join(steps, spec)
        elif not ends.any():
            steps.unclear_ends = _NO_ENDS
        elif _looks_interleaved(ends & ~terminated):
            steps.unclear_order = _INTERLEAVED
        steps.ends[-1] = True
        return steps

    def require_understood(self) -> None:
        harmless = "infos.", "infos/", "metadata/", MASKS, NEXT_MASKS
        if unknown := [name for name in self.unread if not name.startswith(harmless)]:
            raise Misfit(
                f"the run has no use for {', '.join(unknown[:20])}, which may change what its other arrays "
                "mean. It reads the run's observations and actions, rewards, terminations, truncations, "
                "next_observations and action_masks. Rename each, leave it out, or save it as infos.NAME."
            )

    def as_in_format_3(self, steps: Steps, spec: EnvSpec) -> Steps:
        """Runs up to that format knew fewer names, and took each row to lead to the next."""
        count = len(steps.ends)
        terminated, truncated = (
            np.any(
                [np.zeros(count), *(self._read(name).ravel() for name in self._present(_FLAGS[kind][:2]))], 0
            )
            for kind in ("terminations", "truncations")
        )
        read = steps.arranged(np.arange(count), np.append((terminated | truncated)[:-1], True))
        rows = None if label(_NEXT[0], spec.observation[0]) in self._file else count
        masks = read.masks[:rows] if read.masks is not None and MASKS in self._file else None
        if masks is not None:
            masks[count:] = True
        return replace(read, frames=[part[:rows] for part in read.frames], masks=masks, terminated=terminated)

    def _ends(self, count: int) -> tuple[Array, Array, str | None]:
        """Where episodes terminate, where they end either way, and why the two cannot be told, if so."""
        given = [self._flags(kind, count) for kind in ("terminations", "truncations", "dones")]
        terminated, truncated, done = (np.zeros(count, bool) if own is None else own for own in given)
        if given[2] is None:
            return terminated, terminated | truncated, _NO_ENDS if given[0] is given[1] is None else None
        name = self._present(_FLAGS["dones"])[0]
        if given[0] is None:
            alone = (
                f"{name} does not tell a termination from a time limit. Save terminations or truncations "
                "beside it, even if all are false."
            )
            return done & ~truncated, done | truncated, alone if given[1] is None else None
        wrong = (terminated & ~done) | (done & ~terminated & ~truncated & (given[1] is not None))
        if wrong.any():
            raise Misfit(
                f"{name} disagrees with the terminations and truncations in row {wrong.argmax()}. "
                "Keep only the arrays that are right."
            )
        return terminated, done | truncated, None

    def _join(self, steps: Steps, spec: EnvSpec) -> None:
        """End a stretch wherever the next row is not the next step, and add what its last row led to."""
        count, parts = len(steps.ends), len(steps.frames)
        reached = [self._next_frames(part, steps.terminated) for part in spec.observation]
        masks = steps.masks
        next_masks = None if masks is None else self._flags(NEXT_MASKS, count, masks.shape[1:])
        sides = [list(map(self._comparable, spec.observation, side)) for side in (steps.frames, reached)]
        if masks is not None and next_masks is not None:
            sides = [[*sides[0], masks], [*sides[1], next_masks]]
        following, alike = successors(fingerprints(sides[0]), fingerprints(sides[1]), steps.ends)
        del sides
        steps.following = following
        steps.unjoined = int(np.count_nonzero((following < 0) & ~steps.ends))
        steps.ends = gaps_in(following, np.arange(count))
        for part in range(parts):
            finals = reached.pop(0)[steps.ends]
            steps.frames[part] = np.concatenate([steps.frames[part], finals])
        if masks is not None:
            finals = (masks[alike] | (alike < 0)[:, None] if next_masks is None else next_masks)[steps.ends]
            steps.masks = np.concatenate([masks, finals | ~finals.any(1, keepdims=True)])

    def _comparable(self, part: Part, frames: Array) -> Array:
        """A double that was saved as float32 in one array equals itself in another only once rounded."""
        rounded = any(label(role, part) in self._singles for role in ("observations", *_NEXT))
        return frames.astype(np.float32) if rounded and frames.dtype == np.float64 else frames

    def _next_frames(self, part: Part, terminated: Array) -> Array:
        arrays = {}
        for name in self._present([label(role, part) for role in _NEXT]):
            reached = self._read(name)
            if len(rows := blown_up(reached, terminated)) and reached[0].size == part.size:
                before = self._read(label("observations", part))
                reached[rows] = before[rows].reshape(reached[rows].shape)
            arrays[name] = frames_of(name, part, reached, len(terminated))
        if not arrays:
            raise Misfit("next_observations has only some of the observation's keys. Give all or none.")
        return _agreed(arrays)

    def _flags(self, kind: str, count: int, shape: tuple[int, ...] = ()) -> Array | None:
        arrays = {
            name: flags_of(name, self._read(name), count, shape) for name in self._present(_FLAGS[kind])
        }
        return _agreed(arrays) if arrays else None

    def _numbers(self, name: str) -> Array:
        array = np.atleast_1d(self._read(name))
        if not array.size:
            raise Misfit(f"{name} has no rows. Give a row for each step.")
        return rows_of(name, array, len(array), array.shape[1:], array.dtype.newbyteorder("="))

    def _leaves(self, role: str) -> list[str]:
        """The names of its arrays, in the order of a Dict space's parts."""
        nested = [name for name in self._file if name.startswith(f"{role}.")]
        return (
            sorted(nested, key=lambda name: name.split(".")) if nested and role not in self._file else [role]
        )

    def _present(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self._file]

    def _read(self, name: str) -> Array:
        if name not in self._file:
            held = ", ".join(self._file.files[:20]) or "nothing"
            raise Misfit(f"it has no array {name}, only {held}. Save one under that name.")
        self.unread.pop(name, None)
        try:
            array = np.asarray(self._file[name])
        except _DAMAGE as error:
            if "allow_pickle" in str(error):
                raise Misfit(
                    f"{name} holds Python objects, which would have to be unpickled. Save arrays of numbers "
                    f"with rows of one shape, and a Dict's as {name}.KEY."
                ) from None
            raise Misfit(f"{name} cannot be read ({error}). Save the file again.") from None
        if array.dtype.kind == "f" and array.itemsize == 4:
            self._singles.add(name)
        return array


def _looks_interleaved(limits: Array) -> bool:
    """Envs that run side by side reach their time limits together, which reads as episodes of one step."""
    adjacent, count = np.count_nonzero(limits[1:] & limits[:-1]), np.count_nonzero(limits)
    return bool(adjacent >= max(2, count / 2) and count <= len(limits) / 4)


def _agreed(arrays: dict[str, Array]) -> Array:
    """The content of arrays that have other names for the same thing."""
    (name, first), *others = arrays.items()
    for other, array in others:
        if (differs := (array != first).reshape(len(first), -1).any(1)).any():
            raise Misfit(
                f"{name} and {other} are names for the same array, but differ in row {differs.argmax()}. "
                "Keep only the one that is right."
            )
    return first
