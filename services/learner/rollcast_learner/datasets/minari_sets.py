"""Minari datasets, read and written through Minari's own library, an episode at a time."""

import contextlib
import re
from collections.abc import Iterator, Sequence, Sized
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from rollcast_config.settings import flatten
from rollcast_learner.datasets.arrays import (
    EXTRA,
    INFO,
    Arrays,
    DataError,
    diverged_rows,
    frames_of,
    require_allowed,
)
from rollcast_learner.datasets.spaces import RECORDED_EXTRAS, original_space
from rollcast_learner.datasets.steps import MASKS, Reader, Steps, frame_bytes, require_room
from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.config import EnvConfig
from rollcast_proto.errors import TooManyItems, UsageError, missing_extra
from rollcast_proto.games import MASK
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.nesting import value_at
from rollcast_proto.padding import array_parts, label
from rollcast_proto.spaces import Array, EnvSpec, Part

try:
    import h5py  # noqa: F401  (Minari imports it late)
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_dataset import DATASET_ID_RE
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage.datasets_root_dir import get_dataset_path
except ImportError:
    raise missing_extra("a Minari dataset", "minari") from None

_DAMAGE = (OSError, ValueError, KeyError, TypeError, AssertionError, ImportError)


class MinariReader(Reader):
    def __init__(self, name: str) -> None:
        """`name` is the dataset's folder or id."""
        folder = Path(name) if Path(name).exists() else get_dataset_path(name)
        if not folder.exists():
            raise DataError(
                "there is no such file or folder, and Minari has no dataset with that id here. "
                "`minari list local` shows those that it has, and `minari download` fetches one."
            )
        folder = folder / "data" if (folder / "data").is_dir() else folder
        try:
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise ValueError("it does not store its spaces, and Minari would run code to find them")
            self._set = minari.MinariDataset(folder)
        except _DAMAGE as error:
            raise DataError(f"Minari cannot open it: {error}. Give the folder of a whole dataset.") from None
        if not self._set.total_steps:
            raise DataError("it has no steps. Record some.")
        self._episode_ends = np.zeros(self._set.total_steps, bool)

    def spec(self, columns: ColumnsConfig, env: EnvConfig, earlier: EnvSpec | None) -> EnvSpec:
        action = parts_of(self._set.action_space, "action")
        with _in_episode(0):
            masked = any(part.discrete for part in action) and MASK in (self._set[0].infos or {})
        observation = parts_of(original_space(self._set.observation_space), "observation", env)
        return EnvSpec(family="other", observation=observation, action=action, masked=masked)

    def pieces(self, spec: EnvSpec, info_keys: Sequence[str] = ()) -> Iterator[Arrays]:
        own = self.spec(ColumnsConfig(), EnvConfig(), None)
        parts = {"observations": _array_parts(own.observation), "actions": own.action}
        _require_same("observations", parts["observations"], _array_parts(spec.observation))
        _require_same("actions", own.action, spec.action)
        episodes = self._set.iterate_episodes()
        for number in range(self._set.total_episodes):
            with _in_episode(number):
                yield _arrays_of(next(episodes), parts, info_keys)

    def steps(self, spec: EnvSpec, info_keys: Sequence[str]) -> Steps:
        count, rows = self._set.total_steps, self._set.total_steps + self._set.total_episodes
        require_room(rows * frame_bytes(spec))
        whole, first = Steps({}, {}, np.zeros(count, bool)), 0
        for number, arrays in enumerate(self.pieces(spec, info_keys)):
            with _in_episode(number):
                own = _steps_of(arrays, spec, info_keys)
                if not number:
                    self.unread = arrays.unread
                    whole.observed = {name: _zeros(rows, like) for name, like in own.observed.items()}
                    whole.columns = {name: _zeros(count, like) for name, like in own.columns.items()}
                self._keep_shared_extras(whole.columns, own.columns)
                places, first = slice(first, first + len(own.ends)), first + len(own.ends)
                for name, array in whole.observed.items():
                    array[places], array[count + number] = own.observed[name][:-1], own.observed[name][-1]
                for name, column in whole.columns.items():
                    column[places] = own.columns[name]
                whole.ends[places] = own.ends
                self._episode_ends[first - 1] = True
        if first != count:
            raise DataError(
                f"its episodes have {first} steps, and its metadata {count}. Copy the dataset again."
            )
        # A termination or truncation ends the episode, even in the middle of what Minari calls an episode.
        marked, whole.ends = whole.ends, self._episode_ends
        return whole.arranged(np.arange(count), whole.ends | marked) if (marked > whole.ends).any() else whole

    def as_in_format_3(self, steps: Steps, spec: EnvSpec) -> Steps:
        """Format 3 read only the flags of an episode's last step."""
        read = steps.arranged(np.arange(len(steps.ends)), self._episode_ends)
        read.columns["terminated"] &= read.ends
        return read

    def _keep_shared_extras(self, whole: dict[str, Array], episode: dict[str, Array]) -> None:
        """Drop any extra whose dtype or shape differs between episodes, as in combined recordings."""
        forms = [
            {(name, own.dtype, own.shape[1:]) for name, own in side.items()} for side in (whole, episode)
        ]
        for name in sorted({name for name, _, _ in forms[0] ^ forms[1]}):
            whole.pop(name, None)
            self.unread[name] = None


@contextlib.contextmanager
def _in_episode(number: int) -> Iterator[None]:
    try:
        yield
    except (DataError, TooManyItems) as error:
        raise DataError(f"in episode {number}, {error}") from None
    except _DAMAGE as error:
        raise DataError(f"Minari cannot read episode {number} ({error!r}). Copy the dataset again.") from None


def _arrays_of(episode: Any, parts: dict[str, tuple[Part, ...]], info_keys: Sequence[str]) -> Arrays:
    """An episode's arrays, named as in an `.npz` file. Observations and masks have one extra row."""
    held = {
        label(role, part): value_at(getattr(episode, role), part.path)
        for role in parts
        for part in parts[role]
    }
    held |= {name: getattr(episode, name) for name in ("rewards", "terminations", "truncations")}
    keys = {key.replace("/", "."): key for key in info_keys}  # HDF5 takes a slash in a key for nesting
    for key, values in flatten(episode.infos or {}):
        table, _, extra = key.partition(".")
        name = EXTRA + unquote(extra) if table == RECORDED_EXTRAS else INFO + keys.get(key, key)
        has_reset = key != MASK and isinstance(values, Sized) and len(values) == len(episode.rewards) + 1
        held[name] = values[1:] if has_reset else values
    return Arrays(held)


def _steps_of(episode: Arrays, spec: EnvSpec, info_keys: Sequence[str]) -> Steps:
    """One episode's steps. `ends` has its terminations and truncations, and `observed` one extra row."""
    columns = episode.columns(spec, info_keys)
    length = len(columns["actions"])
    columns["terminated"] = terminated = episode.flags("terminations", length)

    def read(name: str) -> Array:
        if len(seen := episode.read(name)) != length + 1:
            raise DataError(
                f"{name} has {len(seen)} rows for {length} steps, but a Minari episode has one more than its "
                "steps: the one from the reset, and then one after each step, the last included. "
                "Record them all."
            )
        return (
            np.concatenate([seen[:-1], seen[-2:-1]])
            if len(diverged_rows(seen[-1:], terminated[-1:]))
            else seen
        )

    frames = [frames_of(read, "observations", part, length + 1) for part in spec.observation]
    steps = Steps(dict(enumerate(frames)), columns, terminated | episode.flags("truncations", length))
    for name in episode.present([INFO + MASK] * spec.masked):
        steps.observed[MASKS] = masks = episode.flags(name, len(read(name)), (sum(spec.choices),))
        require_allowed(name, spec, masks, columns["actions"])
        masks[-1] |= ~masks[-1].any()
    return steps


def _zeros(rows: int, like: Array) -> Array:
    return np.zeros((rows, *like.shape[1:]), like.dtype)


def _array_parts(parts: Sequence[Part]) -> tuple[Part, ...]:
    return tuple(own for part in parts for own in array_parts(part))


def _require_same(role: str, its: tuple[Part, ...], ours: tuple[Part, ...]) -> None:
    """Require the dataset's spaces to match the env's. Its observations may have additional keys."""
    found = {part.path: part for part in its}
    for part in ours:
        own = found.get(part.path)
        # Sizes are compared only if both are discrete, since a dataset may store MiniGrid's codes as a Box.
        other_sizes = own is not None and own.discrete and part.discrete and own.sizes != part.sizes
        more = role == "actions" and len(its) > len(ours)
        if own is None or more or other_sizes or own.form.shape != part.form.shape:
            raise DataError(
                f"its {role} have the space ({', '.join(map(str, its))}), but the env's have "
                f"({', '.join(map(str, ours))}). Use data of an env with the same spaces."
            )
        if role == "actions" and not (own.discrete or part.discrete):
            stated, wanted = np.array(own.bounds()), np.array(part.bounds())
            if (np.isfinite(stated) & np.isfinite(wanted) & ~np.isclose(stated, wanted)).any():
                raise DataError(
                    f"its {label(role, part)} have the bounds {stated.tolist()}, and the env's "
                    f"{wanted.tolist()}, so their units may differ. Give the env the wrappers that the data "
                    "was recorded with."
                )


def place_for(out: str | Path) -> tuple[Path, str]:
    """A new dataset's folder and id. `out` is an id if it has a version and its first part is no folder."""
    if str(out).lower().endswith(".npz"):
        raise UsageError(f"a Minari dataset is a folder, so it cannot be named {out}. Leave out the .npz.")
    match = DATASET_ID_RE.fullmatch(out) if isinstance(out, str) else None
    if match and match["version"] and not Path(Path(out).parts[0]).exists():
        folder, dataset_id = get_dataset_path(out), str(out)
    else:
        folder = Path(out)
        name = re.sub(r"[^-\w]+", "-", folder.absolute().name)
        dataset_id = name if re.search(r".-v\d+$", name) else f"{name}-v0"
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and a recording replaces nothing. Choose another --out.")
    return folder, dataset_id


def append_episode(folder: Path, spaces: tuple[Any, Any], env_spec: Any, fields: dict[str, Any]) -> None:
    """Add an episode. The first one creates the dataset, with these observation and action `spaces`."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        MinariStorage.new(folder, *spaces, env_spec, jpeg_encoding=False)
    MinariStorage.read(folder).update_episodes([EpisodeBuffer(**fields)])


def finish_set(folder: Path, dataset_id: str, algorithm: str) -> None:
    about = {"dataset_id": dataset_id, "algorithm_name": algorithm, "minari_version": minari.__version__}
    MinariStorage.read(folder).update_metadata(about)
