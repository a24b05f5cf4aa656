"""`rollcast diagnose`: the common mistakes in an env or a run, each with its evidence and its likely fix."""

import statistics
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollcast.agent import Agent
from rollcast.loading import load
from rollcast.results.baselines import POLICY, RANDOM, SAMPLED, Outcome, Plays, play_all
from rollcast.results.comparison import read_log, read_summary
from rollcast_config.changes import LOG_NAME
from rollcast_learner.health_warnings import LEAST_ERRORS, is_better
from rollcast_proto.errors import printable
from rollcast_runtime.csv_files import number_in
from rollcast_runtime.files import read_json
from rollcast_runtime.trust import trusting

PLAYED_STEPS = 10_000
"""Roughly how many steps each player gets, within the limits on episodes below."""
LEAST_STARTS, USUAL_STARTS, MOST_STARTS = 12, 20, 5000
LEAST_EVIDENCE = 3
NOTABLE_LOSS = 0.25
"""The greedy policy needs its noise if it loses this share of the sampled policy's lead over random play."""


@dataclass(frozen=True)
class Diagnosis:
    findings: dict[str, str]  # by kind; empty if nothing is wrong
    players: dict[str, dict[str, float | None]]  # each player's number of episodes, and their means
    not_played: str | None = None  # why there were no rollouts

    def __str__(self) -> str:
        lines = [f"Only the logs were read, since {self.not_played}."] if self.not_played else []
        if self.players:
            lines.append(f"{'':<28}{'episodes':>9}{'return':>12}{'length':>9}{'success':>9}")
        for name, own in self.players.items():
            success = "" if own["success_rate"] is None else f"{own['success_rate']:.0%}"
            means = f"{own['mean_return']:>12.4g}{own['mean_length']:>9.0f}"
            lines.append(f"{name:<28}{own['episodes']:>9}{means}{success:>9}")
        found = [
            textwrap.fill(f"{kind}: {text}", 100, subsequent_indent="  ")
            for kind, text in self.findings.items()
        ]
        return printable("\n\n".join(["\n".join(lines), *(found or ["nothing found"])]).lstrip("\n"))


def diagnose(run: str | Path, *, at: str | int = "last", trust: bool = False) -> Diagnosis:
    """Look for common mistakes in an env or a run, as `rollcast diagnose` does.

    It reads the run's logs, and compares the policy's rollouts with those of random and constant actions.

    Args:
        run: A run's folder or a policy file.
        at: Which of the run's policies to use: `"last"`, `"best"` or a number of steps.
        trust: Allow the run to load code that you have not named yourself.

    Returns:
        A printable result. `findings` maps each kind of problem to its evidence and likely fix, and `players`
            has each policy's mean return, episode length and success rate.
    """
    with trusting(trust):
        return diagnose_agent(Path(run), load(run, at))


def diagnose_agent(folder: Path, agent: Agent) -> Diagnosis:
    rows = read_log(folder)
    logged = _from_logs(folder, rows)
    if not agent.config.env.id:
        return Diagnosis(logged, {}, "the run has no env")
    if agent.config.env.exclusive:
        return Diagnosis(logged, {}, "an exclusive env gets no random actions")
    if agent.spec.agents:
        return Diagnosis(logged, {}, "this is a game. `rollcast eval --against random` plays it")
    length = number_in(rows[-1]["mean_length"]) if rows else None
    starts = int(np.clip(PLAYED_STEPS / length, LEAST_STARTS, MOST_STARTS)) if length else USUAL_STARTS
    plays = play_all(agent, starts)

    found = {"env_fails": _env_fails(plays)}
    if not plays.cut_short and min(map(len, plays.outcomes.values())) >= LEAST_EVIDENCE:
        found |= {check.__name__.lstrip("_"): check(plays) for check in _CHECKS}
        # These rollouts are better evidence than the run's own checks.
        logged = {kind: text for kind, text in logged.items() if kind not in found}
    findings = {kind: text for kind, text in found.items() if text}
    players = {name: _means(list(own.values())) for name, own in plays.outcomes.items() if own}
    findings |= {kind: text for kind, text in logged.items() if kind not in findings}
    return Diagnosis(findings, players)


def _means(outcomes: list[Outcome]) -> dict[str, float | None]:
    judged = [outcome.success for outcome in outcomes if outcome.success is not None]
    return {
        "episodes": len(outcomes),
        "mean_return": statistics.fmean(outcome.score for outcome in outcomes),
        "mean_length": statistics.fmean(outcome.length for outcome in outcomes),
        "success_rate": statistics.fmean(judged) if judged else None,
    }


def _from_logs(folder: Path, rows: list[dict[str, str]]) -> dict[str, str]:
    status = read_summary(folder) or read_json(folder / "status.json") or {}
    findings = {kind: f"{text[0].upper()}{text[1:]}." for kind, text in status.get("health", {}).items()}
    curve = [
        (int(row["steps"]), score) for row in rows if (score := number_in(row["mean_return"])) is not None
    ]
    if len(curve) < 20 or (folder / LOG_NAME).exists():  # a curriculum lowers the return too
        return findings
    tenths = np.array_split(np.array(curve), 10)
    means, noise = np.array([t[:, 1].mean() for t in tenths]), np.median([t[:, 1].std() for t in tenths])
    peak, start = means.argmax(), curve[0][1]
    if means[peak] - means[-1] > max((means[peak] - start) / 2, 5 * noise) and means[peak] > start:
        findings["return_fell"] = (
            f"The training return rose from {start:.4g} to {means[peak]:.4g} by {int(tenths[peak][-1, 0]):,} "
            f"steps, and then fell to {means[-1]:.4g}. Unless the env grows harder, lower the learning rate, "
            "or set eval.every_steps and use the `best` policy."
        )
    return findings


def _env_fails(plays: Plays) -> str | None:
    if not plays.faults:
        return None
    stopped = " Play was stopped there, so fix this, and then diagnose again." if plays.cut_short else ""
    return (
        f"The env failed in {len(plays.faults)} episodes, first with: "
        f"{plays.faults[0].strip().splitlines()[-1]}. "
        f"It should accept every action in its action space.{stopped}"
    )


def beats(plays: Plays, player: str, other: str) -> bool:
    """Whether chance cannot explain the player's lead, by a paired test or an unpaired one."""
    gains = plays.gains(player, other)
    if len(gains) >= LEAST_EVIDENCE and gains.mean() > LEAST_ERRORS * gains.std(ddof=1) / len(gains) ** 0.5:
        return True
    return is_better(plays.scores(player), plays.scores(other))


def _all_outcomes(plays: Plays) -> list[Outcome]:
    return [outcome for own in plays.outcomes.values() for outcome in own.values()]


def _alike_from_each_start(plays: Plays, checksum: Callable[[Outcome], int]) -> bool:
    return all(len({checksum(outcome) for outcome in start.values()}) == 1 for start in plays.by_start())


def _actions_do_not_matter(plays: Plays) -> str | None:
    if not _alike_from_each_start(plays, lambda outcome: hash((outcome.rewards, outcome.observations))):
        return None
    return (
        f"From each of {len(plays.by_start())} starts, all {len(plays.outcomes)} players got the very same "
        "observations and rewards. Check that `step` uses its action, and that it is not rounded or scaled "
        "to nothing."
    )


def _unused_actions(plays: Plays) -> str | None:
    random = plays.outcomes[RANDOM]
    unused = [
        name
        for name, own in plays.elements.items()
        if len(own) >= LEAST_EVIDENCE and all(outcome == random.get(start) for start, outcome in own.items())
    ]
    if not unused or len(unused) == len(plays.elements):
        return None
    return (
        f"Changing {' or '.join(unused)} at every step of random play changed no observation and no reward, "
        "while other elements did. Check how `step` reads its action."
    )


def _observations_do_not_change(plays: Plays) -> str | None:
    longer = [outcome for outcome in _all_outcomes(plays) if outcome.length > 1]
    if len(longer) < LEAST_EVIDENCE or any(outcome.observation_changed for outcome in longer):
        return None
    if _actions_do_not_matter(plays):  # then the state itself may stand still
        return None
    return (
        f"In {len(longer)} episodes of up to {max(outcome.length for outcome in longer)} steps, the "
        "observation never differed from the one that `reset` gave. Unless it is meant to be fixed for an "
        "episode, check that `step` recomputes it from the current state."
    )


def _no_reward(plays: Plays) -> str | None:
    outcomes = _all_outcomes(plays)
    rewards = {reward for outcome in outcomes for reward in (outcome.least_reward, outcome.most_reward)}
    if len(rewards) > 1 or len({outcome.score for outcome in outcomes}) > 1:
        return None
    return (
        f"Every step of {len(outcomes)} episodes had the reward {rewards.pop():g}, so there is no signal. "
        "If the reward is sparse, add reward shaping, or start nearer the goal with a curriculum."
    )


def _reward_ignores_actions(plays: Plays) -> str | None:
    if _actions_do_not_matter(plays) or _no_reward(plays):
        return None
    if not _alike_from_each_start(plays, lambda outcome: outcome.rewards):
        return None
    return (
        f"From each of {len(plays.by_start())} starts, the players saw different observations but got the "
        "very same rewards. Check that the reward is computed from the state after the step."
    )


def _failing_early_pays(plays: Plays) -> str | None:
    """Without `is_success`, a failure is an episode that a constant action brought to an end."""
    told = any(outcome.success is not None for outcome in _all_outcomes(plays))
    pairs = []
    for start in plays.by_start():
        ended = [own for name, own in start.items() if own.terminated and (told or name in plays.constants)]
        failed = [own for own in ended if not own.success and own.score < 0]
        others = [own for own in start.values() if own.success or not own.terminated]
        if failed and others:
            failure, other = (max(own, key=lambda outcome: outcome.score) for own in (failed, others))
            best = max(outcome.score for outcome in start.values())
            pays_to_stop = failure.score > other.score and failure.length < other.length
            if pays_to_stop and (told or failure.score >= best):
                pairs.append((failure, other))
    if len(pairs) < max(LEAST_EVIDENCE, len(plays.by_start()) / (5 if told else 2)):
        return None
    how, otherwise = ("failing", "did not fail") if told else ("a constant action that ends it", "lasted")
    early, others_means = (_means(list(side)) for side in zip(*pairs, strict=True))
    return (
        f"From {len(pairs)} of {len(plays.by_start())} starts, {how} "
        f"paid {early['mean_return']:.4g} in {early['mean_length']:.0f} steps, and the best episode that "
        f"{otherwise} paid {others_means['mean_return']:.4g}. Ending early avoids the cost per step. "
        "Make a failure cost more than the steps that it saves, or add a constant to every reward."
    )


def _success_does_not_pay(plays: Plays) -> str | None:
    pairs = [
        (max(outcome.score for outcome in start.values() if outcome.success), start[POLICY])
        for start in plays.by_start()
        if POLICY in start and any(outcome.success for outcome in start.values())
    ]
    lingered = [
        (won, own.score) for won, own in pairs if not (own.success or own.terminated) and own.score > won
    ]
    if len(lingered) < max(LEAST_EVIDENCE, len(pairs) / 2):
        return None
    won, stayed = np.mean(lingered, 0)
    return (
        f"From {len(lingered)} starts, another player succeeded and got {won:.4g}, while the policy ran out "
        f"of time and got {stayed:.4g}. Reward success more than the remaining steps could earn, or do not "
        "end the episode on success."
    )


def _no_better_than_random(plays: Plays) -> str | None:
    policy, random = plays.scores(POLICY), plays.scores(RANDOM)
    if beats(plays, POLICY, RANDOM) or beats(plays, SAMPLED, RANDOM):
        return None
    return (
        f"Over {len(policy)} episodes the policy's return is {policy.mean():.4g} ± {policy.std():.2g}, and "
        f"random play's is {random.mean():.4g} ± {random.std():.2g}. Fix any other finding first. Then "
        "check that the observation holds what the reward depends on, and train for longer."
    )


def _needs_its_noise(plays: Plays) -> str | None:
    if not all(beats(plays, SAMPLED, other) for other in (RANDOM, POLICY)):
        return None
    lost, learned = (plays.gains(SAMPLED, other).mean() for other in (POLICY, RANDOM))
    if beats(plays, POLICY, RANDOM) and lost < NOTABLE_LOSS * learned:
        return None
    greedy, sampled = map(plays.scores, (POLICY, SAMPLED))
    return (
        f"The policy gets {sampled.mean():.4g} when sampling, but {greedy.mean():.4g} greedily, as it is "
        "evaluated and exported. It may be stuck in states that look alike: add to the observation, or set "
        "policy.recurrent. Otherwise train for longer, or evaluate with --sample."
    )


def _constant_does_as_well(plays: Plays) -> str | None:
    ahead = [name for name in plays.constants if len(own := plays.gains(name, POLICY)) and own.sum() >= 0]
    if not (rivals := [name for name in ahead if beats(plays, name, RANDOM)]):
        return None
    best = plays.surest(rivals)
    constant, policy = map(plays.scores, (best, POLICY))
    return (
        f"Taking {best} gets {constant.mean():.4g}, and the policy gets {policy.mean():.4g}. Either the "
        "reward favours one constant action, or the policy has not learnt to use its observations."
    )


_CHECKS = (
    _actions_do_not_matter,
    _unused_actions,
    _observations_do_not_change,
    _no_reward,
    _reward_ignores_actions,
    _failing_early_pays,
    _success_does_not_pay,
    _no_better_than_random,
    _needs_its_noise,
    _constant_does_as_well,
)
"""Each function's name is its finding's kind in `--json`. Causes come before symptoms."""
