"""An `.npz` file with a row for each step. Its arrays are read one at a time, and never unpickled."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast_learner.datasets.steps import (
    Misfit,
    Steps,
    actions_of,
    flags_of,
    frames_of,
    label,
    require_allowed,
    require_room,
    rows_of,
)
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.spaces import Array, EnvSpec, Part

MASKS = "action_masks"
_D4RL_NAMES = {"terminals": "terminations", "timeouts": "truncations"}
_DAMAGE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error)


class NpzFile:
    def __init__(self, path: Path) -> None:
        if not zipfile.is_zipfile(path):
            raise Misfit("it is not a whole .npz file. Write one with numpy.savez.")
        self._file = np.load(path, allow_pickle=False)
        require_room(sum(member.file_size for member in self._file.zip.infolist()))
        self._names = {_D4RL_NAMES.get(name, name): name for name in self._file.files}

    def spec(self) -> EnvSpec:
        """Whole numbers as actions are choices, and others are a Box that just holds them."""
        observation, action = (parts_of(self._space(f"{role}s"), role) for role in ("observation", "action"))
        masked = MASKS in self._names and any(part.discrete for part in action)
        return EnvSpec(family="other", observation=observation, action=action, masked=masked)

    def steps(self, spec: EnvSpec, info_keys: list[str]) -> Steps:
        names = [label("actions", part) for part in spec.action]
        values = [self._read(name) for name in names]
        if not (count := len(np.atleast_1d(values[0]))):
            raise Misfit(f"{names[0]} has no rows. Give a row for each step.")
        terminated, truncated = (
            flags_of(name, self._read(name), count) if name in self._names else np.zeros(count, bool)
            for name in ("terminations", "truncations")
        )
        ends = terminated | truncated
        actions = actions_of(names, spec, values, count)
        del values
        lasts = np.union1d(np.flatnonzero(ends), [count - 1])
        frames = [self._frames(part, count, lasts) for part in spec.observation]
        if len({len(part) for part in frames}) > 1:
            raise Misfit("next_observations has only some of the observation's keys. Give all or none.")
        masks = None
        if spec.masked and MASKS in self._names:
            masks = flags_of(MASKS, self._read(MASKS), count, (sum(spec.choices),))
            require_allowed(MASKS, spec, masks, actions)
            masks = np.pad(masks, ((0, len(frames[0]) - count), (0, 0)), constant_values=True)
        rewards = self._numbers("rewards", count) if "rewards" in self._names else None
        infos = {key: self._numbers(f"infos.{key}", count) for key in info_keys}
        return Steps(frames, masks, actions, rewards, terminated, ends, infos)

    def _frames(self, part: Part, count: int, lasts: Array) -> Array:
        name, next_name = label("observations", part), label("next_observations", part)
        if next_name not in self._names:
            return frames_of(name, part, self._read(name), count)
        finals = frames_of(next_name, part, self._read(next_name), count)[lasts]
        return np.concatenate([frames_of(name, part, self._read(name), count), finals])

    def _numbers(self, name: str, count: int) -> Array:
        return rows_of(name, self._read(name), count).astype(np.float32, copy=False)

    def _read(self, name: str) -> Array:
        if name not in self._names:
            held = ", ".join(list(self._names)[:20]) or "nothing"
            raise Misfit(f"it has no array {name}, only {held}. Save one under that name.")
        try:
            return np.asarray(self._file[self._names[name]])
        except _DAMAGE as error:
            if "allow_pickle" in str(error):
                raise Misfit(
                    f"{name} holds Python objects, which would have to be unpickled. Save arrays of numbers "
                    f"with rows of one shape, and a Dict's as {name}.KEY."
                ) from None
            raise Misfit(f"{name} cannot be read ({error}). Save the file again.") from None

    def _space(self, name: str) -> spaces.Space[Any]:
        inner = [own.removeprefix(f"{name}.") for own in self._names if own.startswith(f"{name}.")]
        if inner and name not in self._names:
            keys = sorted({own.partition(".")[0] for own in inner})
            return spaces.Dict({key: self._space(f"{name}.{key}") for key in keys})
        array = np.atleast_1d(self._read(name))
        if not array.size:
            raise Misfit(f"{name} has no rows. Give a row for each step.")
        shape = array.shape[1:]
        array = rows_of(name, array, len(array), shape)
        if not name.startswith("actions"):
            if array.dtype == np.uint8:
                return spaces.Box(0, 255, shape, np.uint8)
            return spaces.Box(-np.inf, np.inf, shape, np.float32)
        if array.dtype.kind == "f":
            return spaces.Box(array.min(0), array.max(0), shape, np.float32)
        starts = np.minimum(array.min(0), 0).astype(np.int64)
        sizes = array.max(0) + 1 - starts
        if array[0].size > 1:
            return spaces.MultiDiscrete(sizes, start=starts)
        options = self._read(MASKS).shape[-1] if MASKS in self._names else sizes.item()
        return spaces.Discrete(options, start=starts.item())
