"""The check at the end of a run: whether a constant action does as well as the trained policy."""

import contextlib
import itertools
import time
from typing import Any

import structlog

from rollcast.agent import Agent
from rollcast.loading import load
from rollcast.results.baselines import POLICY, AgainstConstants, Plays
from rollcast.results.diagnosis import LEAST_EVIDENCE, LEAST_STARTS, MOST_STARTS, beats
from rollcast.results.evaluation import episodes_here
from rollcast_config.algorithms import is_offline
from rollcast_runtime.files import read_json, write_json
from rollcast_runtime.runfolder import RunFolder

log = structlog.get_logger()

KIND = "constant_does_as_well"
MOST_STEPS = 50_000
STEP_SHARE = 0.25
"""After the first few seeds, the rollouts stop at this share of the run's steps."""


class _OutOfBudget(BaseException):
    """Not an `Exception`, so that a rollout does not take it for an env fault."""


def check_against_constants(folder: RunFolder, seconds: float) -> None:
    """Warn, in the log and under `health`, if a constant action does as well as a finished run's policy."""
    deadline = time.monotonic() + seconds
    agent, summary = load(folder.last_policy), read_json(folder / "summary.json")
    if not _applies(agent, summary):
        return
    try:
        plays = _play(agent, int(STEP_SHARE * summary["steps"]), deadline)
    except Exception as error:  # the run has finished, whatever its env does now
        log.info("the policy was not compared with constant actions", cause=str(error))
        return
    if len(plays.outcomes[plays.constants[-1]]) < LEAST_EVIDENCE:
        cause = plays.faults[0] if plays.faults else "the episodes take too long, so run `rollcast diagnose`"
        log.info("the policy was not compared with constant actions", cause=cause)
    elif rivals := [name for name in plays.constants if _does_as_well(plays, name)]:
        best = plays.surest(rivals)
        constant, policy = map(plays.scores, (best, POLICY))
        text = (
            f"the policy is no better than a constant action: over the same {len(constant)} episodes, its "
            f"return is {policy[: len(constant)].mean():.4g}, and taking {best} gets {constant.mean():.4g}. "
            "Unless that action is best, train for longer, or run `rollcast diagnose` on the run's folder"
        )
        log.warning(text, kind=KIND)
        for name in ("summary.json", "status.json"):
            if content := read_json(folder / name):
                write_json(folder / name, content | {"health": content.get("health", {}) | {KIND: text}})


def _applies(agent: Agent, summary: dict[str, Any]) -> bool:
    """A game's return depends on the opponent, and a run with limits gives up return on purpose."""
    config = agent.config
    stopped_early = config.stop_at is not None and summary["steps"] < config.steps
    special = agent.spec.agents or config.limits or config.env.exclusive or is_offline(config.algo)
    return bool(config.eval.constants and config.env.id and not special and not stopped_early)


def _play(agent: Agent, steps: int, deadline: float) -> Plays:
    """Roll out every player from one seed after another, until the policy is clearly best."""
    match = AgainstConstants(agent, agent.config.seed, agent.config.eval.sample)
    plays = Plays({name: {} for name in match.players}, match.constants, {}, [])
    taken = itertools.count()

    def spend() -> None:
        has_evidence = len(plays.outcomes[plays.constants[-1]]) >= LEAST_EVIDENCE
        limit = min(steps, MOST_STEPS) if has_evidence else MOST_STEPS
        if next(taken) > limit or time.monotonic() > deadline:
            raise _OutOfBudget

    results: Any = episodes_here(match, iter(range(match.episodes_for(MOST_STARTS))), spend)
    with contextlib.suppress(_OutOfBudget), contextlib.closing(results):
        for result in results:
            if isinstance(result, str):
                plays.faults.append(result)
                break
            player, starts = result.info["player"], result.info["start"] + 1
            plays.outcomes[player][starts - 1] = result.info["outcome"]
            # Testing at ever longer intervals saves time, and gives chance fewer tries.
            is_due = player == plays.constants[-1] and starts % LEAST_EVIDENCE == 0
            if is_due and (starts // LEAST_EVIDENCE).bit_count() == 1 and _is_clearly_best(plays):
                break
    return plays


def _is_clearly_best(plays: Plays) -> bool:
    return all(beats(plays, POLICY, name) for name in plays.constants)


def _does_as_well(plays: Plays, constant: str) -> bool:
    """Over only a few episodes, a mean may be chance, so the constant must then match the policy in each."""
    gains = plays.gains(constant, POLICY)
    if len(gains) >= LEAST_STARTS:
        return bool(gains.mean() >= 0)
    return bool(gains.min() >= 0)
