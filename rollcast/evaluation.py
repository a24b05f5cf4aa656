"""Playing a policy for whole episodes."""

import contextlib
import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rollcast.agent import Agent, env_for, load
from rollcast_env_server.atari import LIFE_LOST
from rollcast_env_server.build import Env, time_limit
from rollcast_env_server.describe import describe, mask_reader
from rollcast_env_server.inspection import first_reset
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.packing import pack_reward
from rollcast_proto.seeding import Purpose, stream


@dataclass(frozen=True)
class Scores:
    returns: list[float]
    lengths: list[int]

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
        }

    def __str__(self) -> str:
        length = statistics.fmean(self.lengths)
        episodes = f"{len(self.returns)} episodes of {length:.0f} steps"
        return f"mean return {self.mean:.2f} ± {self.std:.2f} over {episodes}"


def play(
    agent: Agent,
    env: Env,
    episodes: int,
    seed: int,
    sample: bool,
    watch_first: Callable[[], None] | None = None,
) -> Scores:
    """Play each episode to its end, so that short ones are not favoured. Episode i has its own seed."""
    cap = time_limit(env) or agent.config.eval.max_steps
    read_mask, scores = mask_reader(env), Scores([], [])
    for episode in range(episodes):
        env_seed, noise_seed = stream(seed, Purpose.EVALUATION, episode).integers(2**31, size=2).tolist()
        observation, info = env.reset(seed=env_seed)
        agent.seed(noise_seed)
        state, score, length, over = None, 0.0, 0, False
        while not over and length < cap:
            if watch_first and not episode:
                watch_first()
            mask = read_mask(info) if agent.spec.masked else None
            action, state = agent.act(observation, state, mask, sample=sample)
            observation, reward, terminated, truncated, info = env.step(action)
            if agent.spec.family == "atari" and info.get(LIFE_LOST):
                state = None  # as in training
            score, length, over = score + pack_reward(reward), length + 1, terminated or truncated
        scores.returns.append(score)
        scores.lengths.append(length)
    return scores


@contextlib.contextmanager
def env_errors() -> Iterator[None]:
    """An error in the user's env ends the command with that env's traceback."""
    try:
        yield
    except RollcastError:
        raise
    except Exception:
        raise RollcastError(f"the env failed:\n{traceback.format_exc()}") from None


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
    config = agent.config
    with env_errors(), contextlib.ExitStack() as stack:
        if env_id is not None:
            _require_same_spaces(agent, env_id)
        if video is None:
            env, record = stack.enter_context(contextlib.closing(env_for(config, env_id))), None
        else:
            from rollcast.video import recording

            env, record = stack.enter_context(recording(config, env_id, video))
        return play(
            agent,
            env,
            episodes or config.eval.episodes,
            config.seed if seed is None else seed,
            sample,
            record,
        )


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
