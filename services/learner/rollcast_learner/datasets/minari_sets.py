"""A data set of Minari's, read through its own library, an episode at a time."""

from pathlib import Path
from typing import Any

import numpy as np

from rollcast_learner.datasets.steps import (
    Misfit,
    Steps,
    actions_of,
    flags_of,
    frames_of,
    label,
    leaf_of,
    require_allowed,
    require_room,
    rows_of,
)
from rollcast_proto.errors import missing_extra
from rollcast_proto.games import MASK
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.spaces import EnvSpec, Part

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

    def spec(self) -> EnvSpec:
        action = parts_of(self._set.action_space, "action")
        masked = any(part.discrete for part in action) and MASK in (self._episode_infos() or {})
        observation = parts_of(self._set.observation_space, "observation")
        return EnvSpec(family="other", observation=observation, action=action, masked=masked)

    def steps(self, spec: EnvSpec, info_keys: list[str]) -> Steps:
        own = self.spec()
        _require_same("observations", own.observation, spec.observation)
        _require_same("actions", own.action, spec.action)
        count, rows = self._set.total_steps, self._set.total_steps + self._set.total_episodes
        require_room(rows * sum(part.size * part.wire_dtype.itemsize for part in spec.observation))
        steps = Steps(
            frames=[np.zeros((rows, *part.wire_shape), part.wire_dtype) for part in spec.observation],
            masks=np.zeros((rows, sum(spec.choices)), bool) if spec.masked and own.masked else None,
            actions=np.zeros((count, spec.action_width), np.float32),
            rewards=np.zeros(count, np.float32),
            terminated=np.zeros(count, bool),
            ends=np.zeros(count, bool),
            infos={key: np.zeros(count, np.float32) for key in info_keys},
        )
        first = number = 0
        try:
            for episode in self._set.iterate_episodes():
                first += _copy(episode, spec, steps, first, count + number)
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
        return steps

    def _episode_infos(self) -> Any:
        try:
            return self._set[0].infos
        except _DAMAGE as error:
            raise Misfit(f"Minari cannot read episode 0 ({error!r}). Copy the data set again.") from None


def _copy(episode: Any, spec: EnvSpec, steps: Steps, first: int, final: int) -> int:
    """Into the rows from `first` on, and its last observation into the row `final`. Gives its length."""
    length = len(episode.rewards)
    rows = slice(first, first + length)
    names = [label("actions", part) for part in spec.action]
    values = [leaf_of(name, part, episode.actions) for name, part in zip(names, spec.action, strict=True)]
    steps.actions[rows] = actions_of(names, spec, values, length)
    for part, frames in zip(spec.observation, steps.frames, strict=True):
        name = label("observations", part)
        own = frames_of(name, part, leaf_of(name, part, episode.observations), length + 1)
        frames[rows], frames[final] = own[:-1], own[-1]
    assert steps.rewards is not None
    steps.rewards[rows] = rows_of("rewards", episode.rewards, length)
    steps.terminated[rows.stop - 1] = flags_of("terminations", episode.terminations, length)[-1]
    steps.ends[rows.stop - 1] = True
    if steps.masks is not None:
        masks = flags_of(f"infos.{MASK}", episode.infos[MASK], length + 1, steps.masks.shape[1:])
        require_allowed(f"infos.{MASK}", spec, masks, steps.actions[rows])
        steps.masks[rows], steps.masks[final] = masks[:-1], masks[-1] | ~masks[-1].any()
    for key, column in steps.infos.items():
        if key not in (episode.infos or {}):
            raise Misfit(f"infos.{key} is missing, which env.step_keys names. Record the infos too.")
        column[rows] = rows_of(f"infos.{key}", episode.infos[key][-length:], length)
    return length


def _require_same(role: str, its: tuple[Part, ...], ours: tuple[Part, ...]) -> None:
    """It may have more keys than the env."""
    found = {part.path: part for part in its}
    for part in ours:
        own = found.get(part.path)
        both_discrete = own is not None and own.discrete and part.discrete  # MiniGrid's codes are a Box there
        if own is None or own.form.shape != part.form.shape or (both_discrete and own.sizes != part.sizes):
            raise Misfit(
                f"its {role} have the space ({', '.join(map(str, its))}), but the env's have "
                f"({', '.join(map(str, ours))}). Use data of an env with the same spaces."
            )
