"""A learned dynamics model that replays logged episodes with other actions and the same noise.

Each step adds the residual that the logged episode had at that step, as in Buesing et al. 2019 and Fröhlich
et al. 2022. So the logged actions give the logged episode, and weather or prices need not be predicted.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from rollcast.estimates.ensemble import Ensemble, Targets, apply_noise
from rollcast.estimates.history import History, States
from rollcast_proto.spaces import EnvSpec

MEMBERS = 6
FIT_STEPS, CLONE_STEPS = 2400, 800
PAST_STEPS = 4
"""If the env is partially observable, the model also sees this many earlier steps."""
LATE_STEPS, LEAST_HIDDEN_SHARE = 16, 0.03
"""If that is not enough, its linear part also sees this many earlier actions, and the sum of them all."""
MOST_REPLAYED_STEPS = 60_000
MOST_NOISE_GROWTH = 3.0
MARGIN = 1.0
"""A simulated number may pass the data's range by this share of that range."""

Actor = Callable[[States, Tensor, Tensor], Tensor]
"""Maps states, their features with history, and the logged rows [B] to actions [K, B, width]."""


class Replay(NamedTuple):
    totals: Tensor  # [K, episodes, outcomes]
    features: Tensor  # [M, ...]: a sample of the steps that were taken, each with its past
    actions: Tensor  # [M, width]
    steps: float  # the mean episode length
    overrun: float  # the share of the steps that come later than the longest logged episode's end


class Simulator:
    def __init__(self, history: History, spec: EnvSpec, seed: int) -> None:
        self.history, self._spec, self._seed = history, spec, seed
        self.choices = spec.choices
        self._random = torch.Generator().manual_seed(seed)
        boxes = history.actions[:, : spec.continuous].double()
        self._action_mean, self._action_std = boxes.mean(0), _std(boxes)
        self._outcome_mean, self._outcome_std = history.outcomes.mean(0), _std(history.outcomes)
        low, high = (extreme(history.seen.numbers, 0).values for extreme in (torch.min, torch.max))
        self._bounds = low - MARGIN * (high - low), high + MARGIN * (high - low)
        segments = int(history.segment[-1]) + 1
        drawn = torch.randint(segments, (MEMBERS, segments), generator=self._random)
        counts = torch.stack([own.bincount(minlength=segments) for own in drawn]).float()
        self._counts = counts[:, history.segment]
        enough = int(history.horizons.clamp(max=history.longest).cumsum(0).le(MOST_REPLAYED_STEPS).sum())
        self.episodes = torch.randperm(len(history.starts), generator=self._random)[: max(enough, 60)]
        """The indices of the episodes that are replayed."""

        before, after = (own.options[history.knows_next].T for own in (history.seen, history.reached))
        self._last_options = torch.tensor(history.coder.sizes, dtype=torch.int64) - 1
        moved = [len((b - a).unique()) < len(b.unique()) for a, b in zip(before, after, strict=True)]
        self._predicts_change = torch.tensor(moved, dtype=torch.bool)
        """For each categorical variable, whether its change is predicted, because that has fewer values."""
        self._depth, self._sees_late = 0, False
        self._lags = min(LATE_STEPS, history.longest // 2)
        self._fit()
        if self._hidden_share() > LEAST_HIDDEN_SHARE:
            self._depth = PAST_STEPS
            self._fit()
        self.hidden_share = self._hidden_share()
        """The share of the model's error that earlier actions still explain."""
        if self.hidden_share > LEAST_HIDDEN_SHARE:
            self._sees_late = True
            self._fit()
        seen = torch.ones(1, segments)
        seen[0, torch.randperm(segments, generator=self._random)[: max(2, segments // 8)]] = 0
        chosen = Targets(self._boxes(history.actions), history.actions[:, spec.continuous :].long())
        self.clone = Ensemble(
            self.features, chosen, spec.choices, seen[:, history.segment], CLONE_STEPS, seed
        )
        """A behavioural clone of the policy that chose the logged actions."""
        self.clone_noise = self.clone.noise(self.features, chosen)

    def replay(self, act: Actor, shift: int = 0) -> Replay:
        """Roll out `act` in the model. With a `shift`, episode i gets the noise of episode i + shift."""
        history, numbers = self.history, self.history.seen.numbers.shape[1]
        starts, horizons = history.starts[self.episodes], history.horizons[self.episodes]
        noise_starts = history.starts[(self.episodes + shift) % len(history.starts)]
        states = States(*(own[starts].expand(MEMBERS, -1, -1) for own in history.seen))
        now, past = self.features[starts].expand(MEMBERS, -1, -1).tensor_split([self._width], 2)
        totals = torch.zeros(MEMBERS, len(starts), history.outcomes.shape[1]).double()
        alive, steps, sample = torch.ones(MEMBERS, len(starts), dtype=torch.bool), [], []
        earlier = torch.zeros(*alive.shape, 1 + self._lags, self._taken.shape[1])
        kept_share = 20_000 / MEMBERS / horizons.clamp(max=history.longest).sum()
        growth = torch.tensor([MOST_NOISE_GROWTH] * numbers + [1.0] * 2 * totals.shape[2])
        for step in range(int(horizons.max())):
            features = torch.cat([now, past], 2)
            actions = act(states, features, (starts + step) % len(history.age))
            inputs = self._inputs(features, actions, (horizons == step + 1).expand(MEMBERS, -1), earlier)
            noise = self._noise.at((noise_starts + step) % len(history.age))
            drawn, options = apply_noise(self._model(inputs), noise, growth)
            ends = options[..., -1] > 0
            totals += self._outcomes(drawn, ends) * alive[..., None]
            kept = alive & (torch.rand(alive.shape, generator=self._random) < kept_share)
            sample.append((features[kept], actions[kept]))
            steps.append(int(alive.sum()))
            alive = alive & ~ends & (step + 1 < horizons)
            if not alive.any():
                break
            options = options[..., :-1] - self._predicts_change * (self._last_options - states.options)
            states = States(
                (states.numbers + drawn[..., :numbers]).clamp(*self._bounds),
                options.clamp(min=0).minimum(self._last_options),
            )
            before, now = now, history.coder.features(states)
            taken = self._action_features(actions)
            past = torch.cat([now - before, taken, past], 2)[..., : past.shape[2]]
            if self._sees_late:
                newest = torch.stack([earlier[:, :, 0] + taken, taken], 2)
                earlier = torch.cat([newest, earlier[:, :, 1:-1]], 2)
        features, actions = map(torch.cat, zip(*sample, strict=True))
        overrun = sum(steps[history.longest :]) / sum(steps)
        return Replay(totals, features, actions, sum(steps) / alive.numel(), overrun)

    def act_as_logged(self, states: States, features: Tensor, rows: Tensor) -> Tensor:
        """An `Actor`: the clone, with the noise that the logged actions had."""
        noise = self.clone_noise.at(rows.repeat(MEMBERS))
        boxes, options = apply_noise(self.clone(features.flatten(0, 1)), noise, MOST_NOISE_GROWTH)
        logged = self.history.actions[:, : self._spec.continuous]
        boxes = (self._action_mean + self._action_std * boxes).clamp(logged.amin(0), logged.amax(0))
        return torch.cat([boxes.float(), options], 2).view(*features.shape[:2], -1)

    def unseen_residuals(self) -> Tensor:
        """Each step's residuals [N, outcomes], averaged over the members that did not train on it."""
        weights = (self._counts[..., None] == 0) + 1e-6
        residuals = (weights * self._noise.residuals).sum(0) / weights.sum(0)
        return self._outcomes(residuals, self.history.terminated) - self._outcome_mean

    def behaviour_scores(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Under the behaviour policy, the z-scores of Box actions and the probabilities of discrete ones."""
        predicted = self.clone(features)
        scores = (self._boxes(actions) - predicted.means[0]) / predicted.stds[0]
        options = actions[:, self._spec.continuous :].long()
        probabilities = [
            own[0].gather(1, options[:, [n]]).exp() for n, own in enumerate(predicted.log_probabilities)
        ]
        return scores, torch.cat([scores[:, :0], *probabilities], 1)

    def _fit(self) -> None:
        history = self.history
        now = history.coder.features(history.seen)
        self._width, moves = now.shape[1], torch.cat([now.roll(-1, 0) - now, self._taken], 1)
        past = (moves.roll(lag, 0) * (history.age >= lag)[:, None] for lag in range(1, self._depth + 1))
        self.features = torch.cat([now, *past], 1)
        inputs = self._inputs(self.features, history.actions, history.is_last, self._earlier)
        known, ended = history.knows_next[:, None], history.terminated[:, None]
        outcomes = ((history.outcomes - self._outcome_mean) / self._outcome_std).float()
        numbers = [(history.reached.numbers - history.seen.numbers).where(known, torch.nan)]
        # Terminal steps have outputs of their own, since a failure may cost far more than other steps.
        numbers += [outcomes.where(own, torch.nan) for own in (~ended, ended)]
        options = history.reached.options + self._predicts_change * (
            self._last_options - history.seen.options
        )
        targets = Targets(torch.cat(numbers, 1), torch.cat([options.where(known, -1), ended.long()], 1))
        sizes = [*(1 + self._last_options * (1 + self._predicts_change)).tolist(), 2]
        used = history.usable
        steps = min(FIT_STEPS, 300 + len(inputs) // 2)
        known_targets = Targets(*(own[used] for own in targets))
        seen = self.features.shape[1] + self._taken.shape[1] + 1
        self._model = Ensemble(
            inputs[used], known_targets, sizes, self._counts[:, used], steps, self._seed, seen
        )
        self._noise = self._model.noise(inputs, targets)
        if not ended.any():
            self._noise.quantiles[..., -1] = 0

    def _hidden_share(self) -> float:
        """The largest share of any output's error that a linear fit on earlier actions explains."""
        history, taken = self.history, self._taken
        if not self._lags:
            return 0.0
        x = self._late_features(self._earlier, history.is_last | history.terminated)
        x = torch.cat([x, self.features[:, : self._width], taken], 1).double()
        errors, x = self._noise.residuals.mean(0).double(), x - x.mean(0)
        errors -= errors.mean(0)
        fitted = x @ torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ errors)
        changes = (history.reached.numbers - history.seen.numbers)[history.knows_next].var(0).nan_to_num(1.0)
        sizes = torch.cat([changes, torch.ones(errors.shape[1] - len(changes))])
        shares = fitted.var(0) / (errors.var(0) + 0.01 * sizes + 1e-12)
        return float(shares.max()) - 2 * x.shape[1] / len(x)

    @property
    def _taken(self) -> Tensor:
        return self._action_features(self.history.actions)

    @cached_property
    def _earlier(self) -> Tensor:
        """[N, 1 + lags, features]: the sum of each step's earlier actions, and then the latest of them."""
        taken, age = self._taken, self.history.age
        sums = taken.double().cumsum(0) - taken
        lagged = (taken.roll(lag, 0) * (age >= lag)[:, None] for lag in range(1, self._lags + 1))
        return torch.stack([(sums - sums[torch.arange(len(age)) - age]).float(), *lagged], 1)

    def _late_features(self, earlier: Tensor, is_last: Tensor) -> Tensor:
        """The earlier actions as features. Their sum is repeated at the last step, for a final reward."""
        total = earlier[..., 0, :] / math.sqrt(self.history.longest)
        return torch.cat([earlier[..., 1:, :].flatten(-2), total, total * is_last[..., None]], -1)

    def _inputs(self, features: Tensor, actions: Tensor, is_last: Tensor, earlier: Tensor) -> Tensor:
        late = [self._late_features(earlier, is_last)] if self._sees_late else []
        return torch.cat([features, self._action_features(actions), is_last[..., None].float(), *late], -1)

    def _boxes(self, actions: Tensor) -> Tensor:
        return ((actions[..., : self._spec.continuous] - self._action_mean) / self._action_std).float()

    def _action_features(self, actions: Tensor) -> Tensor:
        options = actions[..., self._spec.continuous :].long().unbind(-1)
        hot = (2 * torch.eye(size)[own] for size, own in zip(self._spec.choices, options, strict=True))
        return torch.cat([self._boxes(actions), *hot], -1)

    def _outcomes(self, numbers: Tensor, ends: Tensor) -> Tensor:
        """The reward and the costs in their own units, from the model's continuous outputs."""
        going_on, ending = numbers[..., self.history.seen.numbers.shape[1] :].chunk(2, -1)
        return self._outcome_mean + self._outcome_std * ending.where(ends[..., None], going_on)


def _std(values: Tensor) -> Tensor:
    """Each column's standard deviation. A constant column gets a tiny one, so that it stays constant."""
    return (values - values.mean(0)).square().mean(0).sqrt().clamp(min=1e-6 * values.abs().amax(0) + 1e-12)
