"""`rollcast record`: a policy's episodes as a Minari dataset."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym

from rollcast.agent import Agent
from rollcast.loading import load
from rollcast.results.evaluation import Match, Played, Scores, play_episodes, settings_for
from rollcast.results.players import Observer
from rollcast.results.recorders import GameRecorder, SoloRecorder
from rollcast_config.roles import roles
from rollcast_env_server.factory.build import Env
from rollcast_env_server.games.game import Game
from rollcast_learner.datasets.loading import folder_name
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import has_secrets
from rollcast_runtime.files import move
from rollcast_runtime.trust import trusting


def _dataset_of(agent: Agent, player: Any, folder: Path) -> Path:
    """The folder for one agent's episodes. With several policies, each has a dataset inside `folder`."""
    listed = roles(agent.config, agent.spec)
    names = {seat.name: folder_name(role.name) for role in listed for seat in role.seats}
    return (folder / names[str(player)] if len(listed) > 1 else folder) / "data"


@dataclass(frozen=True)
class _Recording(Match):
    folder: Path = Path()

    def play(self, env: Env, episode: int, *observers: Observer) -> Played:
        spec, config = self.agent.spec, self.config.env
        game = env.unwrapped
        recorder = GameRecorder(game, config) if isinstance(game, Game) else SoloRecorder(env, spec, config)
        played = super().play(env, episode, *observers, recorder.add)
        seed = None if spec.agents else self.seeds(episode)[0]  # no seed repeats one agent's episode
        steps = [
            (own.agent, own.spaces, self._registered(), own.episode() | {"seed": seed})
            for own in recorder.episodes
            if own.rewards  # `eval.max_steps` may cut a game before an agent's first step has closed
        ]
        return played._replace(steps=steps)

    def keep(self, played: Played) -> None:
        from rollcast_learner.datasets.minari_sets import append_episode

        for agent, *episode in played.steps:
            append_episode(_dataset_of(self.agent, agent, self.folder), *episode)

    def _registered(self) -> Any:
        """The env's Gymnasium spec, if that alone lets Minari recreate the env."""
        env, spec = self.config.env, self.agent.spec
        changed = env.kwargs or env.wrappers or env.add_timestep or env.max_episode_steps or env.vector
        found = None if changed or spec.agents or spec.family == "atari" else gym.registry.get(env.id)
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
    """Roll out a policy and save its episodes as a Minari dataset, as `rollcast record` does.

    Images and float64 values are stored losslessly. The dataset also has the action masks, the infos in
    `env.step_keys` and, under the info `policy_extras`, the extras of the policy's decisions. After
    `minari.combine_datasets`, an extra is loaded only if it has the same dtype and shape in every episode.
    Minari cannot store a Sequence or a Graph, so each becomes a Dict of padded arrays until it is loaded.

    Args:
        run: A run's folder or a policy file.
        out: A new folder. A string that ends in a version, such as `"cartpole/weak-v0"`, is instead an id in
            Minari's local store, unless its first part is an existing folder.
        episodes: The number of episodes.
        at: Which of the run's policies to use: `"last"`, `"best"` or a number of steps.
        env: An env to use instead of the run's: an id, `file.py:factory`, or a callable.
        seed: The seed from which the episodes' seeds are derived. The default is the run's.
        sample: Sample actions instead of acting greedily, for more varied data.
        config: Settings of `env`, `eval` and `atari` that override the run's, as a nested dictionary.
        trust: Allow the run to load code that you have not named yourself.

    Returns:
        The dataset's `path` and the episodes' `scores`. The result can itself be used as a path.
    """
    from rollcast_learner.datasets.minari_sets import finish_set, place_for  # Minari is an extra

    if episodes < 1:
        raise UsageError(f"episodes is {episodes}, but it must be 1 or more.")
    with trusting(trust):
        agent = load(run, at)
        folder, dataset_id = place_for(Path(out) if len(agent.policies) > 1 else out)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent)
        except OSError as error:
            raise UsageError(f"cannot write {folder}: {error.strerror}. Choose another --out.") from None
        with scratch:
            draft = Path(scratch.name, "set").absolute()
            seed = agent.config.seed if seed is None else seed
            match = _Recording(agent, seed, sample, settings_for(env, config), folder=draft)
            scores = play_episodes(match, episodes)
            sets = {_dataset_of(agent, player, draft) for player in agent.spec.agents or [None]}
            if not any(data.exists() for data in sets):
                raise UsageError(
                    "no agent finished a step, so there is nothing to record. Raise eval.max_steps."
                )
            for data in filter(Path.exists, sets):
                finish_set(data, dataset_id, agent.config.algo)
            move(draft, folder)
    return Recorded(folder, scores)
