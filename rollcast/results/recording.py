"""`rollcast record`: a policy's episodes as a Minari data set."""

import contextlib
import re
import tempfile
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from rollcast.agent import load
from rollcast.results.evaluation import Match, Played, Scores, play_episodes, settings_for
from rollcast_env_server.envs.infos import StepInfos
from rollcast_env_server.factory.batches import row_of
from rollcast_env_server.factory.build import Env
from rollcast_env_server.factory.masks import mask_reader
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError, missing_extra
from rollcast_proto.games import MASK
from rollcast_proto.packing import BadValue, flat_mask, pack_reward
from rollcast_proto.secrets import has_secrets
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.files import move
from rollcast_runtime.trust import trusting


def _minari() -> Any:
    """It is an extra, and `rollcast.record` must be importable without it."""
    try:
        import h5py  # type: ignore[import-untyped]  # noqa: F401  (Minari imports it late)
        import minari.data_collector
        import minari.dataset.minari_dataset
        import minari.dataset.minari_storage
        import minari.storage.datasets_root_dir
    except ImportError:
        raise missing_extra("rollcast record", "minari") from None
    return minari


def _storage() -> Any:
    return _minari().dataset.minari_storage.MinariStorage


class _Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps one episode. Of a stack of frames it keeps the newest, so the data is as the env gave it."""

    def __init__(self, env: Env, config: Config, spec: EnvSpec) -> None:
        super().__init__(env)
        self._stacked = config.env.frame_stack > 1
        self.frame_space = env.env.observation_space if self._stacked else env.observation_space  # type: ignore[attr-defined]
        self._options = sum(spec.choices) * spec.masked
        self._gives_doubles = any(part.wide and part.dtype == "float32" for part in spec.observation)
        self._read_mask = mask_reader(env)
        self._observations: list[Any] = []
        self._steps: list[tuple[Any, float, bool]] = []
        self._step_infos = StepInfos(config.env.step_keys, 1)
        self._numbers: list[Array] = []  # of `env.step_keys`, as training reads them
        self._masks: list[Array] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._seed = seed
        observation, info = self.env.reset(seed=seed, options=options)
        with contextlib.suppress(UsageError, BadValue):  # training does not read those of a reset
            self._step_infos.read(0, info)
        self._keep(observation, info)
        return observation, info

    def step(self, action: Any) -> Any:
        taken = deepcopy(action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps.append((taken, pack_reward(reward), bool(terminated)))
        self._step_infos.read(0, info)
        self._keep(observation, info)
        return observation, reward, terminated, truncated, info

    def episode(self) -> Any:
        actions, rewards, terminations = map(list, zip(*self._steps, strict=True))
        infos = dict(zip(self._step_infos.keys, np.array(self._numbers).T, strict=True))
        return _minari().data_collector.EpisodeBuffer(
            seed=self._seed,
            observations=_joined(self.frame_space, self._observations, self._gives_doubles),
            actions=_joined(self.action_space, actions),
            rewards=rewards,
            terminations=terminations,
            truncations=[False] * (len(rewards) - 1) + [not terminations[-1]],
            infos=infos | ({MASK: np.array(self._masks)} if self._options else {}),
        )

    def _keep(self, observation: Any, info: dict[Any, Any]) -> None:
        self._observations.append(deepcopy(row_of(observation, -1) if self._stacked else observation))
        self._numbers.append(self._step_infos.values[0].copy())
        if self._options:  # an env may give no mask after its last step
            mask = self._read_mask(info)
            self._masks.append(np.ones(self._options, bool) if mask is None else flat_mask(mask))


def _joined(space: gym.Space[Any], values: list[Any], doubles: bool = False) -> Any:
    """With `doubles`, a Box that is float32 only in name keeps the digits that the env gave it."""

    def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, np.float64 if doubles and dtype == np.float32 else dtype)

    blank: Any = create_empty_array(space, len(values), zeros)
    return concatenate(space, values, blank)


@dataclass(frozen=True)
class _Recording(Match):
    folder: Path = Path()

    def play(self, env: Env, episode: int, before_step: Callable[[], None] = lambda: None) -> Played:
        recorder = _Recorder(env, self.config, self.agent.spec)
        played = super().play(recorder, episode, before_step)
        if not self.folder.exists():
            spaces = recorder.frame_space, recorder.action_space
            _storage().new(self.folder, *spaces, self._registered(), jpeg_encoding=False)
        _storage().read(self.folder).update_episodes([recorder.episode()])
        return played

    def _registered(self) -> Any:
        """Minari can make the env again only if its id alone says what it is."""
        env = self.config.env
        changed = env.kwargs or env.wrappers or env.add_timestep or env.max_episode_steps or env.vector
        found = None if changed or self.agent.spec.family == "atari" else gym.registry.get(env.id)
        return (
            found if found and isinstance(found.entry_point, str) and not has_secrets(found.kwargs) else None
        )


@dataclass(frozen=True)
class Recorded:
    path: Path
    scores: Scores

    def __fspath__(self) -> str:
        return str(self.path)


def record(
    run: str | Path,
    out: str | Path,
    *,
    episodes: int = 100,
    at: str | int = "last",
    env: str | Callable[..., Any] | None = None,
    seed: int | None = None,
    sample: bool = False,
    config: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Recorded:
    """Play as `evaluate` does, and keep the episodes. `out` is a new folder, or an id for Minari."""
    if episodes < 1:
        raise UsageError(f"episodes is {episodes}, but it must be 1 or more.")
    folder, dataset_id = _place(out)
    with trusting(trust):
        agent = load(run, at)
        if agent.spec.agents:
            raise UsageError("a Minari data set holds one agent's steps, and this run's env has several.")
        if agent.spec.item_bounds:
            raise UsageError("`rollcast record` keeps observations of a fixed size, and this run's vary.")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent)
        except OSError as error:
            raise UsageError(f"cannot write {folder}: {error.strerror}. Choose another --out.") from None
        with scratch:
            draft = Path(scratch.name, "set", "data").absolute()
            draft.parent.mkdir()
            seed = agent.config.seed if seed is None else seed
            match = _Recording(agent, seed, sample, settings_for(env, config), folder=draft)
            scores = play_episodes(match, episodes)
            about = {"dataset_id": dataset_id, "algorithm_name": agent.config.algo}
            _storage().read(draft).update_metadata(about | {"minari_version": _minari().__version__})
            move(draft.parent, folder)
    return Recorded(folder, scores)


def _place(out: str | Path) -> tuple[Path, str]:
    """Its folder and its id. Text that could be either is a folder if its first part is one here."""
    if str(out).lower().endswith(".npz"):
        raise UsageError(f"a Minari data set is a folder, so {out} is no name for it. Leave out the .npz.")
    minari = _minari()
    match = minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(out) if isinstance(out, str) else None
    if match and match["version"] and not Path(Path(out).parts[0]).exists():
        folder, dataset_id = minari.storage.datasets_root_dir.get_dataset_path(out), str(out)
    else:
        folder = Path(out)
        name = re.sub(r"[^-\w]+", "-", folder.absolute().name)
        dataset_id = name if re.search(r".-v\d+$", name) else f"{name}-v0"
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and a recording replaces nothing. Choose another --out.")
    return folder, dataset_id
