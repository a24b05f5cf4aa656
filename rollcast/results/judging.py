"""`rollcast eval`: a policy's scores, alone, beside a baseline on the same seeds, or estimated from data."""

import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.agent import Agent
from rollcast.estimates.estimate import Estimate, Estimator
from rollcast.frames import is_frame, saved_frame
from rollcast.intervals import Interval, limit_verdict, mean_interval, verdict_of
from rollcast.loading import load
from rollcast.results.baselines import random_agent
from rollcast.results.evaluation import Match, Played, Scores, play_episodes, settings_for
from rollcast.results.players import RANDOM, Observer
from rollcast_config.settings import merge, validate
from rollcast_env_server.factory.build import Env
from rollcast_policy.acting import Choice
from rollcast_proto.bounds import padding_to
from rollcast_proto.config import Config
from rollcast_proto.errors import ForbiddenAction, RollcastError, UsageError, printable
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.packing import pack_action
from rollcast_proto.spaces import Array
from rollcast_runtime.trust import trusting
from rollcast_runtime.usercode import load_object, name_object

PAIRED_EPISODES = 100
"""The default with a baseline, since fewer episodes would seldom tell two policies apart."""
WORST_EPISODES = 5
_OBSERVATION_KEYS = {"frame_stack", "frame_padding", "add_timestep", "item_bounds"}


@dataclass(frozen=True)
class ComparedScores(Scores):
    """Scores, compared with the `limits` and with any baseline."""

    limits: dict[str, float] = field(default_factory=dict)
    baseline: Scores | None = None

    @cached_property
    def pairs(self) -> list[dict[str, Any]]:
        """The episodes that both the policy and the baseline finished, in order of increasing gain."""
        others = dict(zip(self.baseline.seeds, self.baseline.returns, strict=True)) if self.baseline else {}
        pairs = [
            {"seed": seed, "return": own, "baseline": others[seed], "gain": own - others[seed]}
            for seed, own in zip(self.seeds, self.returns, strict=True)
            if seed in others
        ]
        return sorted(pairs, key=lambda pair: pair["gain"])

    @property
    def gain(self) -> float | None:
        return float(np.mean([pair["gain"] for pair in self.pairs])) if self.pairs else None

    @property
    def gain_interval(self) -> Interval | None:
        return mean_interval([pair["gain"] for pair in self.pairs])

    @property
    def verdict(self) -> str:
        """An episode in which the env failed may have been the worst, so it rules out `better`."""
        verdict = verdict_of(self.gain_interval)
        return "unclear" if verdict == "better" and self.faults else verdict

    @property
    def costs(self) -> dict[str, dict[str, Any]]:
        """For each limit: the `limit`, the `estimate` and `interval` of the mean cost, and a `verdict`."""
        found: dict[str, dict[str, Any]] = {}
        for key, limit in self.limits.items():
            sums = [info[f"{key}:sum"] for info in self.infos]
            interval = mean_interval(sums)
            found[key] = {"limit": limit, "estimate": float(np.mean(sums)), "interval": interval}
            reported = any(key in own.reported for own in (self, self.baseline) if own)
            found[key] |= {
                "reported": reported,
                "verdict": limit_verdict(interval if reported else None, limit),
                "over": float(np.mean(np.array(sums) > limit)),
            }
            found[key] |= {"baseline": self.baseline.info[f"{key}:sum"]} if self.baseline else {}
        return found

    def as_dict(self) -> dict[str, Any]:
        found = super().as_dict() | ({"limits": self.costs} if self.limits else {})
        if self.baseline is None:
            return found
        found |= {"baseline": self.baseline.as_dict(), "gain": self.gain, "gain_interval": self.gain_interval}
        return found | {"verdict": self.verdict, "worst": self.pairs[:WORST_EPISODES]}

    def __str__(self) -> str:
        lines = [super().__str__()]
        for key, own in self.costs.items():
            lines.append(
                f"limit of {own['limit']:g} {own['verdict']}: {key} {own['estimate']:.4g}"
                f"{_shown(own['interval'])}, and over the limit in {own['over']:.0%} of the episodes"
            )
            if not own["reported"]:
                lines[-1] += ". No step's info had this key: check its spelling, or have the env report 0"
        if self.baseline is not None:
            lines.append(f"baseline: {str(self.baseline).splitlines()[0]}")
            lines.append(
                f"{self.verdict}: gain {self.gain:.4g}{_shown(self.gain_interval)}, on the same seeds"
            )
            lines.append("the worst episodes, which env.reset(seed=SEED) reproduces:")
            lines += [
                "  seed {seed}: {return:.4g} against {baseline:.4g}".format_map(pair)
                for pair in self.pairs[:WORST_EPISODES]
            ]
        return printable("\n".join(lines))


def _shown(interval: Interval | None) -> str:
    return " (95% interval {:.4g} to {:.4g})".format(*interval) if interval else ""


class _FunctionAgent(Agent):
    """A user's function from an observation to an action, as an agent. It sees unstacked observations."""

    def __init__(self, agent: Agent, name: str) -> None:
        super().__init__(agent.saved)
        self._name, self._function = name, load_object(name, "--baseline")

    def choose(self, obs: Any, state: Array | None, mask: Any, sample: bool) -> tuple[Any, Choice]:
        masks = self._masks(None if mask is None else [mask], 1)
        try:
            actions = pack_action(self.spec, self._function(obs), is_executed=False)[None]
            return self._gate(actions, masks)[0], Choice(actions, None, {})
        except Exception as error:  # not the env's fault, so it must not just drop the episode
            raise ForbiddenAction(
                f"the baseline {self._name} failed: {type(error).__name__}: {error}"
            ) from None


@dataclass(frozen=True)
class _BaselineMatch(Match):
    """A baseline's rollouts. `settings` is a whole config: the policy's env, as the baseline sees it."""

    rule: str | None = None  # `random` or a function, which plays in place of the agent

    @cached_property
    def config(self) -> Config:
        return validate(self.settings)

    @property
    def given(self) -> list[str]:
        return [*super().given, *([self.rule.partition(":")[2]] if self.rule else [])]

    def play(self, env: Env, episode: int, *observers: Observer) -> Played:
        if self.rule is None:
            return super().play(env, episode, *observers)
        return self._scripted(env).play(env, episode, *observers)

    def _scripted(self, env: Env) -> Match:
        """The rule's match. It uses the env's action bounds, since an offline policy's may be narrower."""
        if "scripted" not in vars(self):
            agent = self.agent.for_spec(self.agent.spec.changed(action=parts_of(env.action_space, "action")))
            player = random_agent(agent) if self.rule == RANDOM else _FunctionAgent(agent, str(self.rule))
            vars(self)["scripted"] = replace(self, agent=player, rule=None)
        return vars(self)["scripted"]  # type: ignore[no-any-return]


def _baseline_match(match: Match, baseline: str | os.PathLike[str] | Callable[[Any], Any]) -> Match:
    name = name_object(baseline, "baseline") if callable(baseline) else os.fspath(baseline)
    settings = match.config.model_dump()
    if name != RANDOM and (Path(name).exists() or ":" not in name):
        other = load(name)
        if other.config.env.id and other.config.env.wrappers != match.agent.config.env.wrappers:
            raise UsageError(
                f"{name} was trained with other wrappers, so its observations or rewards may differ. "
                "Evaluate each run by itself, with the same --seed."
            )
        settings["env"] |= padding_to(other.spec, other.config.env).model_dump(include=_OBSERVATION_KEYS)
        settings["policy"] = other.config.policy.model_dump()
        return _BaselineMatch(other, match.seed, match.sample, settings)
    if match.agent.spec.agents:
        raise UsageError(
            "in a game, the baseline must be a run or a policy file. For an opponent, use --against."
        )
    if name == RANDOM and match.config.env.exclusive:
        raise UsageError("an exclusive env gets no random actions. Give another baseline.")
    if name != RANDOM:
        if not callable(load_object(name, "--baseline")):
            raise UsageError(f"{name} must be a function from an observation to an action.")
        settings["env"]["frame_stack"] = 1
    return _BaselineMatch(match.agent, match.seed, False, settings, rule=name)


def compared_scores(match: Match, episodes: int, baseline: Any = None) -> ComparedScores:
    other = None if baseline is None else _baseline_match(replace(match, video=None), baseline)
    scores, theirs = play_episodes(match, episodes), play_episodes(other, episodes) if other else None
    compared = ComparedScores(**vars(scores), limits=match.config.limits, baseline=theirs)
    if theirs and not compared.pairs:
        raise RollcastError("in every episode the env failed for the policy or for the baseline.")
    return compared


def estimator_for(agent: Agent, data: Any, settings: dict[str, Any], seed: int) -> Estimator:
    """An estimator for this data. `settings` override the run's `columns` and `limits`."""
    if other := sorted(settings.keys() - {"columns", "limits"}):
        raise UsageError(
            f"--data uses no env, so it takes only keys of columns and limits, not of {other[0]}."
        )
    config = validate(merge(agent.config.model_dump(), settings))
    config.columns.require_order_of(agent.config.columns)
    with tempfile.TemporaryDirectory() as scratch:
        path = saved_frame(data, Path(scratch)) if is_frame(data) else data
        return Estimator(agent, os.fspath(path), config, seed)


def evaluate(
    run: str | Path,
    *,
    at: str | int = "last",
    env: str | Callable[..., Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    sample: bool = False,
    against: str | Path | None = None,
    baseline: str | Path | Callable[[Any], Any] | None = None,
    data: Any = None,
    config: Mapping[str, Any] | None = None,
    video: str | Path | None = None,
    trust: bool = False,
) -> ComparedScores | Estimate:
    """Evaluate a policy in an env or, with `data`, estimate its return offline, as `rollcast eval` does.

    Args:
        run: A run's folder or a policy file.
        at: Which of the run's policies to use: `"last"`, `"best"` or a number of steps.
        env: An env to use instead of the run's: an id, `file.py:factory`, or a callable.
        episodes: The number of episodes. The default is `eval.episodes`, or at least 100 with a baseline.
        seed: The seed from which the episodes' seeds are derived. The default is the run's.
        sample: Sample actions instead of acting greedily.
        against: In a multi-agent env, the opponent: a run, a policy file or `"random"`.
        baseline: A controller to compare with on the same seeds: a run, a policy file, `"random"`, or a
            function from one observation to an action. A function's Box actions are clipped to their bounds.
        data: A dataset or a DataFrame of logged episodes, from which to estimate the return with no env.
        config: Settings that override the run's, as a nested dictionary. It may set keys of `env`, `eval`,
            `atari` and `limits` or, with `data`, of `columns` and `limits`.
        video: An `.mp4` or `.gif` file in which to record the first episode.
        trust: Allow the run to load code that you have not named yourself.

    Returns:
        A printable result, whose `as_dict()` is the output of `--json`. With an env, it has each episode's
            `returns`, `lengths` and `seeds`, the returns' `mean` and `std`, the `info` keys' means, the
            `outcomes` against an opponent, and the `costs` of any limits. A baseline adds `gain`,
            `gain_interval`, `verdict` and the per-seed `pairs`. With `data`, it has `estimate`, `interval`,
            `logged`, `gain`, `gain_interval`, `verdict`, `episodes`, `outside`, `trained_on` and `limits`.
    """
    settings = settings_for(env, config)
    if against is not None:
        settings = merge(settings, {"eval": {"against": os.fspath(against)}})
    with trusting(trust):
        agent = load(run, at)
        seed = agent.config.seed if seed is None else seed
        if data is not None:
            if baseline is not None or episodes or video:
                raise UsageError("--data uses no env, so leave out --baseline, --episodes and --video.")
            return estimator_for(agent, data, settings, seed)(agent, sample)
        match = Match(agent, seed, sample, settings, None if video is None else Path(video).absolute())
        usual = max(match.config.eval.episodes, PAIRED_EPISODES * (baseline is not None))
        return compared_scores(match, episodes or usual, baseline)
