"""Rolling out a policy for whole episodes."""

import contextlib
import itertools
import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import structlog
import torch

from rollcast.agent import Agent
from rollcast.loading import env_for, load
from rollcast.results.players import OUTCOMES, RANDOM, GameEpisode, Observer, SoloEpisode, Step
from rollcast.results.video import recording
from rollcast.run_settings import given_names, with_names
from rollcast_config.settings import check_settings, merge, refuse_facts, validate
from rollcast_env_server.envs.infos import InfoTracker, success_of
from rollcast_env_server.factory.build import Env, time_limit
from rollcast_env_server.factory.generators import OwnStreams
from rollcast_env_server.games.game import Game
from rollcast_policy.fitting import same_spaces
from rollcast_proto.bounds import grown, padding_to, sized_like
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import ForbiddenAction, RollcastError, TooManyItems, UsageError, printable
from rollcast_proto.secrets import scrubbed
from rollcast_proto.seeding import Purpose, stream
from rollcast_runtime import system
from rollcast_runtime.guarding import GuardedEpisodes
from rollcast_runtime.trust import remember

log = structlog.get_logger()

MOST_PLAYERS = 32 if system.CAN_FORK else 4
"""The most processes for overlapping an env that waits. Spawning costs more, since each imports torch."""


class Played(NamedTuple):
    score: float
    length: int
    info: dict[str, Any]
    steps: Any = None  # whatever `Match.keep` needs
    seed: int = 0  # the env's
    reported: Sequence[str] = ()


@dataclass(frozen=True)
class Scores:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the error of each dropped episode
    seeds: list[int] = field(default_factory=list)  # the env's seed for each of the `returns`
    reported: set[str] = field(default_factory=set)  # the keys of `limits` that some step's info had

    def add(self, result: "Played | str") -> None:
        if isinstance(result, str):
            return self.faults.append(scrubbed(result))
        self.returns.append(result.score)
        self.lengths.append(result.length)
        self.seeds.append(result.seed)
        self.reported.update(result.reported)
        self.infos.append(scrubbed(result.info))

    @property
    def count(self) -> int:
        """The episodes that were played, the dropped ones included."""
        return len(self.returns) + len(self.faults)

    @property
    def info(self) -> dict[str, float]:
        """For each info key, the mean over the episodes that had a number there."""
        numbers: dict[str, list[float]] = {}
        for key, value in (item for info in self.infos for item in info.items()):
            if isinstance(value, int | float):
                numbers.setdefault(key, []).append(value)
        return {key: statistics.fmean(values) for key, values in numbers.items()}

    @property
    def outcomes(self) -> dict[str, int]:
        """Against an opponent, the counts of `wins`, `draws` and `losses`."""
        keys = [key for key in OUTCOMES if self.infos and key in self.infos[0]]
        return {key: sum(info[key] for info in self.infos) for key in keys}

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def as_dict(self) -> dict[str, Any]:
        return {
            "returns": self.returns,
            "lengths": self.lengths,
            "seeds": self.seeds,
            "mean_return": self.mean,
            "std_return": self.std,
            "dropped": len(self.faults),
            "info": self.info,
            **self.outcomes,
        }

    def __str__(self) -> str:
        length = statistics.fmean(self.lengths)
        episodes = f"{len(self.returns)} episodes of {length:.0f} steps"
        dropped = f"; {len(self.faults)} more dropped, since the env failed" if self.faults else ""
        info = "".join(f"\n{printable(key)} {mean:.4g}" for key, mean in self.info.items())
        return f"mean return {self.mean:.2f} ± {self.std:.2f} over {episodes}{dropped}{info}"


@dataclass(frozen=True)
class Match:
    """An agent, and the settings with which it is rolled out."""

    agent: Agent
    seed: int
    sample: bool = False
    settings: Settings = field(default_factory=dict)  # overrides of env, eval, atari and limits
    video: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the policy as its path, so that a spawned child reads the file itself."""
        rest = [getattr(self, own.name) for own in fields(self)[1:]]
        return _loaded_match, (type(self), self.agent.saved.path.absolute(), *rest)

    @cached_property
    def config(self) -> Config:
        """The run's config, with the evaluation's env settings applied."""
        if other := sorted(self.settings.keys() - {"env", "eval", "atari", "limits"}):
            raise UsageError(
                f"an evaluation can only set keys of env, eval, atari and limits, not of {other[0]}."
            )
        saved = self.agent.config.model_dump()
        form = validate(merge(saved, self.settings)).eval
        wrappers = {} if form.wrappers is None else {"wrappers": form.wrappers}
        config = validate(merge(saved, {"env": {"kwargs": form.kwargs, **wrappers}}, self.settings))
        self.agent.saved.require_env(config)
        return config.model_copy(update={"env": padding_to(self.agent.spec, config.env)})

    @cached_property
    def opponent(self) -> Agent | str | None:
        if (against := self.config.eval.against) is None:
            return None
        if not self.agent.spec.agents:
            raise UsageError("--against is for games of several agents, and this run's env has one.")
        if against == RANDOM:
            return against
        other = load(against)
        if not same_spaces(other.spec, self.agent.spec, points=other.config.policy.points_at is not None):
            raise UsageError(
                f"{against} was trained on {other.spec}, which is another game. Choose a run of this one."
            )
        return other.for_spec(sized_like(other.spec, self.agent.spec))

    @property
    def given(self) -> list[str]:
        """The names of the user's in-memory objects that a child process needs."""
        return given_names(self.config.model_dump())

    def seeds(self, episode: int) -> list[int]:
        """The env's seed, and the seed of the policy's action noise."""
        seeds: list[int] = stream(self.seed, Purpose.EVALUATION, episode).integers(2**31, size=2).tolist()
        return seeds

    def play(self, env: Env, episode: int, *observers: Observer) -> Played:
        """Play one episode to its end. The `observers` see its reset, and then each of its steps."""
        cap = time_limit(env) or self.config.eval.max_steps
        best_by = self.config.eval.best_by.removeprefix("-")
        costs = {f"{key}:sum": 0.0 for key in self.config.limits}  # an env may report only those it has
        tracker = InfoTracker(list({*self.config.env.info_keys, *costs, best_by}))
        env_seed, noise_seed = self.seeds(episode)
        step, length = Step(*env.reset(seed=env_seed)), 0
        self.agent.seed(noise_seed)
        player: SoloEpisode | GameEpisode
        if isinstance(env.unwrapped, Game):
            player = GameEpisode(env, self.agent, self.opponent, episode, self.sample, noise_seed)
        else:
            player = SoloEpisode(env, self.agent, self.sample)
        while True:
            for observe in observers:
                observe(step)
            if step.over:
                break
            step, length = player.step(step), length + 1
            step.over |= length >= cap
            tracker.add(step.info)
        tracked = tracker.finish()
        info = success_of(step.info) | dict(sorted((costs | tracked).items())) | player.info
        reported = [key for key in self.config.limits if f"{key}:sum" in tracked]
        return Played(player.score, length, info, seed=env_seed, reported=reported)

    def keep(self, played: Played) -> None:
        """Called in the caller's process with each episode's result, in order."""


def _loaded_match(kind: type[Match], path: Path, *rest: Any) -> Match:
    return kind(load(path), *rest)


def play_guarded(match: Match, episodes: int, most_faults: float = math.inf) -> Scores:
    """Play in child processes: in one, or in several at once if the env mostly waits.

    An episode in which the env raises, hangs or crashes is dropped and counted, up to `most_faults`.
    """
    match.opponent  # noqa: B018  (raise a usage error here, so that it is not taken for an env fault)
    env, scores = match.config.env, Scores()
    most = 1 if env.exclusive else min(MOST_PLAYERS, env.concurrency or env.count)
    results: Any = iter(GuardedEpisodes(partial(_play, match), episodes, most, env.step_timeout, match.given))
    with contextlib.closing(results):
        for result in results:
            _collect(result, match, scores)
            if len(scores.faults) >= most_faults:
                break
    return scores


def play_here(match: Match, episodes: int) -> Scores:
    """Roll out in this process, where a debugger can follow."""
    scores = Scores()
    while scores.count < episodes:  # after a fault, the env is made anew
        for result in episodes_here(replace(match, video=None), iter(range(scores.count, episodes))):
            _collect(result, match, scores)
    return scores


def _collect(result: Played | str, match: Match, scores: Scores) -> None:
    scores.add(result)
    if not isinstance(result, str):
        match.keep(result)


def episodes_here(
    match: Match, episodes: Iterator[int], beat: Callable[[], None] = lambda: None
) -> Iterator[Played | str]:
    """Each episode's result, up to the first fault. One that exceeds a guessed item bound is repeated."""
    first = next(episodes)
    with _made_env(match, records=first == 0) as (env, recorders):
        match = replace(match, agent=match.agent.for_env(env, match.config))
        for episode in itertools.chain([first], episodes):
            beat()
            observers = recorders if episode == 0 else []
            try:
                result: Played | str = match.play(env, episode, lambda _: beat(), *observers)
            except TooManyItems as overflow:
                spec = grown(match.agent.spec, match.config.env, overflow)
                break
            except ForbiddenAction:
                raise
            except (Exception, SystemExit):
                result = traceback.format_exc()
            yield result
            if isinstance(result, str):
                return
        else:
            return
    larger = replace(match, agent=match.agent.for_spec(spec))
    yield from episodes_here(larger, itertools.chain([episode], episodes), beat)


def _play(match: Match, episodes: Iterator[int], beat: Callable[[], None]) -> Iterator[Played | str]:
    """The work of a guarded child."""
    torch.set_num_threads(1)
    played = False
    try:
        for result in episodes_here(match, episodes, beat):
            played = True
            yield result
    except RollcastError:
        raise
    except (Exception, SystemExit):
        if not played:  # once the episodes are in, a failure to close changes nothing
            raise RollcastError(f"the env failed as it was made:\n{traceback.format_exc()}") from None


@contextlib.contextmanager
def _made_env(match: Match, records: bool) -> Iterator[tuple[Env, list[Observer]]]:
    """The env, and the observer that records a video, if one is wanted."""
    streams = OwnStreams(match.config.env.generators, match.seed)
    if match.video is None or not records:
        with contextlib.closing(env_for(match.config, None, streams)) as env:
            yield env, []
    else:
        with recording(match.config, streams, match.video) as (env, add_frame):
            yield env, [lambda step: None if step.over else add_frame()]


def settings_for(env: str | Callable[..., Any] | None, config: Mapping[str, Any] | None) -> Settings:
    """The `Match.settings` for the user's arguments. Any code that they name is marked as trusted."""
    given = merge(refuse_facts(dict(config or {})), {} if env is None else {"env": {"id": env}})
    settings = check_settings(with_names(given))
    remember(settings)
    return settings


def play_episodes(match: Match, episodes: int) -> Scores:
    """Like `play_guarded`, but warns of faults, and raises if every episode failed."""
    scores = play_guarded(match, episodes)
    if not scores.returns:
        raise RollcastError(f"the env failed in every episode:\n{scores.faults[-1]}")
    if scores.faults:
        log.warning(
            "the env failed, so episodes were dropped", dropped=len(scores.faults), traceback=scores.faults[0]
        )
    return scores
