"""`rollcast eval --data`: a policy's return with its interval, and a verdict against the logged episodes."""

import contextlib
import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast.agent import Agent
from rollcast.estimates.history import History, States
from rollcast.estimates.simulator import LEAST_HIDDEN_SHARE, MEMBERS, Replay, Simulator
from rollcast.intervals import Interval, limit_verdict, verdict_of
from rollcast_learner.datasets.holdout import share_trained_on
from rollcast_learner.datasets.loading import logged_steps
from rollcast_policy.acting import Acting, Inputs
from rollcast_proto.config import Config
from rollcast_proto.errors import printable
from rollcast_proto.packing import padding_frame
from rollcast_proto.spaces import Array

MEMBERS_QUANTILE, NORMAL_QUANTILE = 2.571, 1.96
"""The 97.5% quantiles of Student's t for six members, and of the normal distribution."""
MOST_OUTSIDE = 0.2
"""If a larger share of the policy's steps is out of distribution, the verdict is always `unclear`."""
NEIGHBOURS, FAR = 8000, 1.5
"""A step is out of distribution if its nearest logged step is `FAR` times further away than is usual."""
LEAST_PROBABILITY, LEAST_FAR_SCORE = 0.02, 3.0
SHARED_ERROR = 0.12
"""This share of the gain widens the interval, for errors that are common to all the members."""


@dataclass(frozen=True)
class Estimate:
    """A policy's estimated return. `evaluate` describes the fields."""

    estimate: float
    interval: Interval
    logged: float
    verdict: str
    gain: float
    gain_interval: Interval
    episodes: int
    outside: float  # the share of the policy's steps that are out of distribution
    trained_on: float  # the share of the episodes that the policy was trained on
    limits: dict[str, dict[str, Any]]  # by key, its `limit`, `estimate`, `interval`, `logged` and `verdict`
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        line = "{} {:.4g} (95% interval {:.4g} to {:.4g}), against {:.4g} in the data".format
        lines = [line(f"{self.verdict}: estimated return", self.estimate, *self.interval, self.logged)]
        lines[0] += f", over {self.episodes:,} episodes"
        for key, cost in self.limits.items():
            title = f"limit of {cost['limit']:g} {cost['verdict']}: {key}"
            lines.append(line(title, cost["estimate"], *cost["interval"], cost["logged"]))
        return printable("\n".join([*lines, *(textwrap.fill(note, 100) for note in self.notes)]))


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """The networks are small, and on a busy machine torch's threads would wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Estimator:
    """A model of one dataset, which estimates the return of any policy with the spaces of `agent`."""

    def __init__(self, agent: Agent, data: str, config: Config, seed: int) -> None:
        """`config` has the data's `columns`, and the `limits` whose costs are estimated too."""
        self._limits, self._seed, spec = config.limits, seed, agent.spec
        self._steps = logged_steps(data, config.columns, spec, list(config.limits))
        self.history = history = History(self._steps, spec, list(config.limits), np.random.default_rng(seed))
        with torch.no_grad(), _on_one_thread():
            self._simulator = simulator = Simulator(history, spec, seed)
            self._logged = history.sums(history.outcomes)[simulator.episodes]
            # The model's bias is measured on the behaviour policy, replayed with other episodes' noise.
            misses = simulator.replay(simulator.act_as_logged, shift=1).totals.mean(0) - self._logged
            self._bias = (misses.mean(0).square() - misses.var(0) / len(misses)).clamp(min=0).sqrt()

    @torch.no_grad()
    @_on_one_thread()
    def __call__(self, agent: Agent, sample: bool = False) -> Estimate:
        history, simulator = self.history, self._simulator
        trained_on = share_trained_on(self._steps, agent.spec, agent.saved.data_sketch)
        replay = simulator.replay(_Policy(agent, history, self._seed if sample else None))
        gains = replay.totals - self._logged
        # Importance weights would reward a policy for lucky actions that it has memorised from this data.
        if history.probabilities is not None and not (agent.spec.continuous or sample or trained_on):
            gains += self._doubly_robust(agent, history.probabilities)[simulator.episodes]
        outside = 1 - (1 - self._outside(replay)) * (1 - replay.overrun)
        widths = self._half_widths(gains, replay.steps, outside, trained_on)
        by_outcome = zip(history.logged.mean(0).tolist(), gains.mean((0, 1)).tolist(), *widths, strict=True)
        (logged, gain, gain_width, width), *costs = by_outcome

        is_known, limits = outside <= MOST_OUTSIDE, {}
        for (key, limit), (cost, change, _, cost_width) in zip(self._limits.items(), costs, strict=True):
            interval = _around(cost + change, cost_width)
            verdict = limit_verdict(interval if is_known else None, limit)
            limits[key] = {"limit": limit, "estimate": cost + change, "interval": interval}
            limits[key] |= {"logged": cost, "verdict": verdict}
        return Estimate(
            estimate=logged + gain,
            interval=_around(logged + gain, width),
            logged=logged,
            verdict=verdict_of(_around(gain, max(gain_width, width)) if is_known else None),
            gain=gain,
            gain_interval=_around(gain, gain_width),
            episodes=len(history.logged),
            outside=outside,
            trained_on=trained_on,
            limits=limits,
            notes=self._notes(outside, trained_on),
        )

    def _half_widths(
        self, gains: Tensor, steps: float, outside: float, trained_on: float
    ) -> list[list[float]]:
        """The intervals' half-widths, for the gains and for the returns. `gains` is [K, E, outcomes].

        The sampling error and the terms of `of_model` are added in quadrature.
        """
        history, by_episode, replayed = self.history, gains.mean(0), gains.shape[1]
        logged = torch.from_numpy(history.logged)
        share = replayed / len(logged)
        of_gain = by_episode.var(0) / replayed
        of_sum = (by_episode + share * self._logged).var(0) / replayed
        of_sum += (1 - share) * logged.var(0) / len(logged)

        # The scale of an episode's return, which bounds the error where the data says nothing.
        scale = steps * (history.outcomes.std(0) + history.outcomes.mean(0).abs() * history.terminated.any())
        relative_error = SHARED_ERROR * (1 + trained_on) + outside / 2 + max(self._simulator.hidden_share, 0)
        of_model = [
            MEMBERS_QUANTILE * gains.mean(1).std(0) * math.sqrt(1 + 1 / MEMBERS),
            self._bias,
            relative_error * by_episode.mean(0),
            3 * outside**3 * scale,
            scale / len(logged),  # for events too rare to be in the log
        ]
        squares = torch.stack(of_model).square().sum(0)
        return [
            (squares + (1 + trained_on) * NORMAL_QUANTILE**2 * own).sqrt().tolist()
            for own in (of_gain, of_sum)
        ]

    def decisions(self, agent: Agent) -> Iterator[tuple[Tensor, Inputs, Tensor]]:
        """For each time step of the complete episodes: the rows, the policy's inputs, and its actions."""
        history, policy = self.history, _Policy(agent, self.history, None)
        for step in range(history.longest):
            rows, goes_on = history.starts + (history.lengths - 1).clamp(max=step), step < history.lengths
            actions = policy(States(*(own[rows][None] for own in history.seen)), rows, rows)[0]
            shown = [None if own is None else own[goes_on.numpy()] for own in policy.shown]
            yield rows[goes_on], shown, actions[goes_on]

    def _doubly_robust(self, agent: Agent, probabilities: Tensor) -> Tensor:
        """The doubly robust correction [E, outcomes]: importance-weighted minus unweighted residuals."""
        history, weights = self.history, torch.zeros(len(probabilities))
        for rows, _, actions in self.decisions(agent):
            weights[rows] = (actions == history.actions[rows]).all(1) / probabilities[rows]
        return history.sums((weights - 1)[:, None] * self._simulator.unseen_residuals())

    def _outside(self, replay: Replay) -> float:
        """The share of the replay's steps whose state or action is out of the data's distribution."""
        history, simulator = self.history, self._simulator
        random = torch.Generator().manual_seed(self._seed)
        rows = torch.randperm(len(history.age), generator=random)[:NEIGHBOURS]
        taken = torch.randperm(len(replay.actions), generator=random)[: NEIGHBOURS // 4]
        logged_scores, _ = simulator.behaviour_scores(simulator.features[rows], history.actions[rows])
        scores, probabilities = simulator.behaviour_scores(replay.features[taken], replay.actions[taken])
        logged = torch.cat([simulator.features[rows], logged_scores.clamp(-9, 9) / 2], 1)
        played = torch.cat([replay.features[taken], scores.clamp(-9, 9) / 2], 1)
        some = slice(NEIGHBOURS // 4)
        same_episode = history.segment[rows][some, None] == history.segment[rows]
        usual = torch.cdist(logged[some], logged).masked_fill(same_episode, math.inf).amin(1).quantile(0.99)
        far = torch.cdist(played, logged).amin(1) > FAR * usual + 0.01
        if scores.numel():
            far |= (scores.abs() > logged_scores.abs().quantile(0.995, 0).clamp(min=LEAST_FAR_SCORE)).any(1)
        least = (5 * LEAST_PROBABILITY / torch.tensor(simulator.choices)).clamp(max=LEAST_PROBABILITY)
        return float((far | (probabilities < least).any(1)).float().mean())

    def _notes(self, outside: float, trained_on: float) -> list[str]:
        notes = []
        if outside > MOST_OUTSIDE / 4:
            notes.append(
                f"In {outside:.0%} of its steps the policy leaves the data: it widths states or takes "
                "actions that the log lacks, or outlasts its episodes. Log more varied actions, or train a "
                "policy that keeps to these."
            )
        if trained_on >= 0.005:
            notes.append(
                f"The policy was trained on {trained_on:.0%} of these episodes, so it may have overfitted "
                "them, and the interval is wider. Later data gives a fairer estimate."
            )
        if self._simulator.hidden_share > LEAST_HIDDEN_SHARE:
            notes.append(
                "Earlier actions have effects that the observations do not show, so the interval is wider. "
                "Add the missing state to the observations."
            )
        if self.history.partial_segments:
            notes.append("Episodes with missing steps were used to fit the model, but are in neither return.")
        return notes


def _around(centre: float, half_width: float) -> Interval:
    return centre - half_width, centre + half_width


class _Policy:
    """An agent as the `Actor` of one replay, which keeps its frame stacks and hidden states."""

    def __init__(self, agent: Agent, history: History, sample_seed: int | None) -> None:
        self._agent, self._coder, self._acting = agent, history.coder, Acting(agent.saved.policy)
        self._random = None if sample_seed is None else np.random.default_rng(sample_seed)
        self.shown: Inputs = []
        """The latest masks, hidden states, and parts of the observations."""
        self._stacks: list[Array] = []
        self._state: Array | None = None

    def __call__(self, states: States, features: Tensor, rows: Tensor) -> Tensor:
        spec, env = self._agent.spec, self._agent.config.env
        frames, masks = self._coder.observations(states)
        if not self._stacks:
            first = padding_frame(spec.observation, env) or frames
            self._stacks = [
                np.concatenate([np.broadcast_to(pad, own.shape)] * env.frame_stack, 1)
                for own, pad in zip(frames, first, strict=True)
            ]
            size = self._acting.policy.state_size
            self._state = np.zeros((len(frames[0]), size), np.float32) if size else None
        self._stacks = [
            np.concatenate([stack[:, own.shape[1] :], own], 1)
            for stack, own in zip(self._stacks, frames, strict=True)
        ]
        self.shown = [masks, self._state, *self._stacks]
        actions, self._state, *_ = self._acting.decide(self._stacks, masks, self._state, self._random)
        if spec.continuous:
            actions[:, : spec.continuous] = actions[:, : spec.continuous].clip(*spec.action_bounds())
        return torch.from_numpy(actions).view(*states.numbers.shape[:2], -1)
