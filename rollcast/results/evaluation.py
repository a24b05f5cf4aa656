"""Playing a policy for whole episodes."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import structlog
import torch

from rollcast.agent import Agent, env_for, load
from rollcast.launch.parentage import die_with
from rollcast_env_server.making.atari import LIFE_LOST
from rollcast_env_server.making.build import Env, time_limit
from rollcast_env_server.making.describe import describe, mask_reader
from rollcast_env_server.making.generators import OwnStreams
from rollcast_env_server.supervision.probing import first_reset
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.packing import pack_reward
from rollcast_proto.seeding import Purpose, stream
from rollcast_runtime.crashes import BUILD_SECONDS

log = structlog.get_logger()

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Scores:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why each dropped episode was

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
            "mean_return": self.mean,
            "std_return": self.std,
            "dropped": len(self.faults),
        }

    def __str__(self) -> str:
        length = statistics.fmean(self.lengths)
        episodes = f"{len(self.returns)} episodes of {length:.0f} steps"
        dropped = f"; {len(self.faults)} more dropped, since the env failed" if self.faults else ""
        return f"mean return {self.mean:.2f} ± {self.std:.2f} over {episodes}{dropped}"


@dataclass(frozen=True)
class Match:
    """An agent, and how its episodes are played."""

    agent: Agent
    seed: int
    sample: bool = False
    env_id: str | None = None
    video: Path | None = None

    def play(
        self, env: Env, episode: int, before_step: Callable[[], None] = lambda: None
    ) -> tuple[float, int]:
        """The score and the length. Each episode has its own seed, and is played to its end."""
        agent, read_mask = self.agent, mask_reader(env)
        cap = time_limit(env) or agent.config.eval.max_steps
        env_seed, noise_seed = stream(self.seed, Purpose.EVALUATION, episode).integers(2**31, size=2).tolist()
        observation, info = env.reset(seed=env_seed)
        agent.seed(noise_seed)
        state, score, length, over = None, 0.0, 0, False
        while not over and length < cap:
            before_step()
            mask = read_mask(info) if agent.spec.masked else None
            action, state = agent.act(observation, state, mask, sample=self.sample)
            observation, reward, terminated, truncated, info = env.step(action)
            if agent.spec.family == "atari" and info.get(LIFE_LOST):
                state = None  # as in training
            score, length, over = score + pack_reward(reward), length + 1, terminated or truncated
        return score, length


def play_guarded(match: Match, episodes: int) -> Scores:
    """Play in a child process.

    An episode in which the env raises, hangs or crashes is dropped and counted.
    """
    scores, context = Scores(), multiprocessing.get_context("fork")
    while (first := len(scores.returns) + len(scores.faults)) < episodes:
        results, sender = context.Pipe(duplex=False)
        beats = context.RawValue("q", 0)
        player = context.Process(
            target=_play, args=(match, range(first, episodes), sender, beats, os.getpid())
        )
        player.start()
        sender.close()
        try:
            for result in _results(results, beats, match.agent.config.env.step_timeout):
                if isinstance(result, RollcastError):
                    raise result
                if len(scores.returns) + len(scores.faults) == episodes:
                    break  # it hung or crashed as it closed
                if isinstance(result, str):
                    scores.faults.append(result)
                else:
                    scores.returns.append(result[0])
                    scores.lengths.append(result[1])
        finally:
            player.kill()
            player.join()
            results.close()
    return scores


def _results(results: Connection, beats: Any, timeout: float) -> Iterator[Any]:
    """What the player sends, until its None.

    Ticks are counted, not clock time, so that a pause is no hang.
    """
    seen, still = 0, 0.0
    while True:
        if results.poll(_TICK_SECONDS):
            try:
                result = results.recv()
            except EOFError:
                yield "the env ended its process"
                return
            if result is None:
                return
            yield result
        seen, still = beats.value, still + _TICK_SECONDS if beats.value == seen else 0.0
        if still > (timeout if seen else max(timeout, BUILD_SECONDS)):
            yield f"the env hung for more than {timeout:g} s: see env.step_timeout"
            return


def _play(match: Match, episodes: range, sender: Connection, beats: Any, parent: int) -> None:
    """In the child: send each episode's result, up to the first fault, and then None."""
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it

    def beat(episode: int) -> None:
        beats.value += 1
        if episode == 0:
            record()

    try:
        with _made_env(match, records=episodes[0] == 0) as (env, record):
            for episode in episodes:
                beats.value += 1
                try:
                    sender.send(match.play(env, episode, partial(beat, episode)))
                except (Exception, SystemExit):
                    sender.send(traceback.format_exc())
                    break
    except RollcastError as error:
        sender.send(error)
    except (Exception, SystemExit):
        if not beats.value:  # once the episodes are in, a failure to close changes nothing
            sender.send(RollcastError(f"the env failed as it was made:\n{traceback.format_exc()}"))
    sender.send(None)


@contextlib.contextmanager
def _made_env(match: Match, records: bool) -> Iterator[tuple[Env, Callable[[], None]]]:
    config = match.agent.config
    if match.env_id is not None:
        _require_same_spaces(match.agent, match.env_id)
    streams = OwnStreams(config.env.generators, match.seed)
    if match.video is None or not records:
        with contextlib.closing(env_for(config, match.env_id, streams)) as env:
            yield env, lambda: None
    else:
        from rollcast.results.video import recording

        with recording(config, match.env_id, streams, match.video) as made:
            yield made


def evaluate_run(
    run: Path,
    at: str,
    env_id: str | None,
    episodes: int | None,
    seed: int | None,
    sample: bool,
    video: Path | None,
) -> Scores:
    torch.set_num_threads(1)
    agent = load(run, at)
    match = Match(agent, agent.config.seed if seed is None else seed, sample, env_id, video)
    scores = play_guarded(match, episodes or agent.config.eval.episodes)
    if not scores.returns:
        raise RollcastError(f"the env failed in every episode:\n{scores.faults[-1]}")
    if scores.faults:
        log.warning(
            "the env failed, so episodes were dropped", dropped=len(scores.faults), traceback=scores.faults[0]
        )
    return scores


def _require_same_spaces(agent: Agent, env_id: str) -> None:
    unstacked = agent.config.model_copy(
        update={"env": agent.config.env.model_copy(update={"frame_stack": 1})}
    )
    with contextlib.closing(env_for(unstacked, env_id)) as env:
        spec = describe(env, first_reset(env)[1])
    if (spec.observation, spec.action) != (agent.spec.observation, agent.spec.action):
        raise UsageError(
            f"{env_id} has {spec}, but the policy was trained on {agent.spec}. Choose an env like it."
        )
