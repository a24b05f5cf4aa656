"""A data set of Minari's, read through its own library, an episode at a time."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast_config.settings import flatten
from rollcast_learner.datasets.steps import (
    Misfit,
    Steps,
    actions_of,
    blown_up,
    flags_of,
    frames_of,
    infos_of,
    label,
    leaf_of,
    require_allowed,
    require_room,
    rows_of,
)
from rollcast_proto.config import ColumnsConfig
from rollcast_proto.errors import missing_extra
from rollcast_proto.games import MASK
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.spaces import Array, EnvSpec, Part

try:
    import h5py  # type: ignore[import-untyped]  # noqa: F401  (Minari imports it late)
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage.datasets_root_dir import get_dataset_path
except ImportError:
    raise missing_extra("a Minari data set", "minari") from None

_DAMAGE = (OSError, ValueError, KeyError, TypeError, AssertionError, ImportError)


class MinariSet:
    def __init__(self, name: str) -> None:
        """`name` is its folder, or its id."""
        folder = Path(name) if Path(name).exists() else get_dataset_path(name)
        if not folder.exists():
            raise Misfit(
                "there is no such file or folder, and Minari has no data set with that id here. "
                "`minari list local` shows those that it has, and `minari download` fetches one."
            )
        folder = folder / "data" if (folder / "data").is_dir() else folder
        try:
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise ValueError("it lacks its spaces, and to learn them Minari would run code that it names")
            self._set = minari.MinariDataset(folder)
        except _DAMAGE as error:
            raise Misfit(f"Minari cannot open it: {error}. Give the folder of a whole data set.") from None
        if not self._set.total_steps:
            raise Misfit("it has no steps. Record some.")
        self.unread: dict[str, None] = {}
        self._episode_ends = np.zeros(0, bool)

    def spec(self, columns: ColumnsConfig | None = None, earlier: EnvSpec | None = None) -> EnvSpec:
        """It states its own spaces."""
        action = parts_of(self._set.action_space, "action")
        masked = any(part.discrete for part in action) and MASK in (self._first_episode().infos or {})
        observation = parts_of(self._set.observation_space, "observation")
        return EnvSpec(family="other", observation=observation, action=action, masked=masked)

    def examples(self, part: Part) -> Array:
        _require_same("observations", self.spec().observation, (part,))
        return np.asarray(leaf_of(label("observations", part), part, self._first_episode().observations))

    def steps(self, spec: EnvSpec, info_keys: list[str]) -> Steps:
        own = self.spec()
        _require_same("observations", own.observation, spec.observation)
        _require_same("actions", own.action, spec.action)
        read = {part.path for part in spec.observation}
        self.unread = {label("observations", part): None for part in own.observation if part.path not in read}
        infos = dict(flatten(self._first_episode().infos or {})).keys() - {
            *map(_dotted, info_keys),
            *[MASK] * spec.masked,
        }
        self.unread |= {f"infos.{key}": None for key in sorted(infos)}
        count, rows = self._set.total_steps, self._set.total_steps + self._set.total_episodes
        require_room(rows * sum(part.size * part.wire_dtype.itemsize for part in spec.observation))
        steps = Steps(
            frames=[np.zeros((rows, *part.wire_shape), part.wire_dtype) for part in spec.observation],
            masks=np.zeros((rows, sum(spec.choices)), bool) if spec.masked and own.masked else None,
            actions=np.zeros((count, spec.action_width), np.float32),
            rewards=np.zeros(count, np.float32),
            terminated=np.zeros(count, bool),
            ends=np.zeros(count, bool),
            infos={key: infos_of(key, np.zeros(count), count) for key in info_keys},
        )
        marked = np.zeros(count, bool)
        first = number = 0
        try:
            for episode in self._set.iterate_episodes():
                first += _copy(episode, spec, steps, marked, first, count + number)
                number += 1
        except Misfit as error:
            raise Misfit(f"in episode {number}, {error}") from None
        except _DAMAGE as error:
            raise Misfit(
                f"Minari cannot read episode {number} ({error!r}). Copy the data set again."
            ) from None
        if first != count:
            raise Misfit(
                f"its episodes have {first} steps, and its metadata {count}. Copy the data set again."
            )
        self._episode_ends = steps.ends
        # A row that is marked as an end is one, even in the middle of what Minari calls an episode.
        return steps.arranged(np.arange(count), steps.ends | marked) if (marked > steps.ends).any() else steps

    def require_understood(self) -> None:
        """Minari's format gives each array its meaning."""

    def as_in_format_3(self, steps: Steps, spec: EnvSpec) -> Steps:
        """Runs up to that format read only the flags of an episode's last step."""
        read = steps.arranged(np.arange(len(steps.ends)), self._episode_ends)
        return replace(read, terminated=read.terminated & read.ends)

    def _first_episode(self) -> Any:
        try:
            return self._set[0]
        except _DAMAGE as error:
            raise Misfit(f"Minari cannot read episode 0 ({error!r}). Copy the data set again.") from None


def _copy(episode: Any, spec: EnvSpec, steps: Steps, marked: Array, first: int, final: int) -> int:
    """Into the rows from `first` on, and its last observation into the row `final`. Gives its length.

    `marked` gets its terminations and truncations.
    """
    length = len(episode.rewards)
    rows = slice(first, first + length)
    names = [label("actions", part) for part in spec.action]
    values = [leaf_of(name, part, episode.actions) for name, part in zip(names, spec.action, strict=True)]
    steps.actions[rows] = actions_of(names, spec, values, length)
    steps.terminated[rows] = flags_of("terminations", episode.terminations, length)
    for part, frames in zip(spec.observation, steps.frames, strict=True):
        name = label("observations", part)
        seen = _with_last(name, leaf_of(name, part, episode.observations), length)
        if not part.padded and len(blown_up(np.asarray(seen[-1:]), steps.terminated[rows][-1:])):
            seen = np.concatenate([seen[:-1], seen[-2:-1]])
        own = frames_of(name, part, seen, length + 1)
        frames[rows], frames[final] = own[:-1], own[-1]
    assert steps.rewards is not None
    steps.rewards[rows] = rows_of("rewards", episode.rewards, length)
    marked[rows] = steps.terminated[rows] | flags_of("truncations", episode.truncations, length)
    steps.ends[rows.stop - 1] = True
    infos = dict(flatten(episode.infos or {}))
    if steps.masks is not None:
        name = f"infos.{MASK}"
        masks = flags_of(name, _with_last(name, infos[MASK], length), length + 1, steps.masks.shape[1:])
        require_allowed(name, spec, masks, steps.actions[rows])
        steps.masks[rows], steps.masks[final] = masks[:-1], masks[-1] | ~masks[-1].any()
    for key, column in steps.infos.items():
        if (numbers := infos.get(_dotted(key))) is None:
            raise Misfit(f"infos.{key} is missing, which env.step_keys names. Record the infos too.")
        column[rows] = infos_of(key, numbers[1:] if len(numbers) == length + 1 else numbers, length)
    return length


def _dotted(key: str) -> str:
    """HDF5 takes a slash in a key for nesting."""
    return key.replace("/", ".")


def _with_last(name: str, values: Any, length: int) -> Any:
    if len(values) != length + 1:
        raise Misfit(
            f"{name} has {len(values)} rows for {length} steps, but a Minari episode has one more than its "
            "steps: the one from the reset, and then one after each step, the last included. Record them all."
        )
    return values


def _require_same(role: str, its: tuple[Part, ...], ours: tuple[Part, ...]) -> None:
    """Its observations may have more keys than the env's."""
    found = {part.path: part for part in its}
    for part in ours:
        own = found.get(part.path)
        both_discrete = own is not None and own.discrete and part.discrete  # MiniGrid's codes are a Box there
        more = role == "actions" and len(its) > len(ours)
        if (
            own is None
            or more
            or own.form.shape != part.form.shape
            or (both_discrete and own.sizes != part.sizes)
        ):
            raise Misfit(
                f"its {role} have the space ({', '.join(map(str, its))}), but the env's have "
                f"({', '.join(map(str, ours))}). Use data of an env with the same spaces."
            )
        if role == "actions" and not (own.discrete or part.discrete):
            stated, wanted = np.array(own.bounds()), np.array(part.bounds())
            if (np.isfinite(stated) & np.isfinite(wanted) & ~np.isclose(stated, wanted)).any():
                raise Misfit(
                    f"its {label(role, part)} have the bounds {stated.tolist()}, and the env's "
                    f"{wanted.tolist()}, so their units may differ. Give the env the wrappers that the data "
                    "was recorded with."
                )
