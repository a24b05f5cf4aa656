"""Extracting one policy's horizon from a horizon of games, with one agent's trajectory in each column.

An agent's step runs from its action to its next turn or its end, and earns every reward in between. A step
that is still open when the horizon ends is carried over, and trained on once it has closed.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from rollcast_config.roles import Role
from rollcast_learner.data.horizon import Horizon
from rollcast_policy.cuda import on_device
from rollcast_policy.policy import Policy
from rollcast_proto.games import ACTS, FIRST, SIDE, two_sides
from rollcast_proto.messages import End
from rollcast_proto.schema import EXTRAS, INFOS, ungrouped
from rollcast_proto.spaces import Array, EnvSpec

_NONE = -1
_TURNS = "turns"
_AT_DEATH = "at_death."


class _Spans(NamedTuple):
    """[L, C]: each column's closed steps in order, then its open one if it has one, and then padding."""

    opened: Array  # the game's step in which the agent acted, or T if that was in an earlier horizon
    closed: Array  # the game's step that led to its next turn or its end, or _NONE
    rewards: Array
    counts: Array  # [C]: the number of closed steps
    has_open: Array  # [C]


class AgentHorizon(Horizon):
    padded = True


class AgentSteps:
    def __init__(self, game: EnvSpec, role: Role, policy: Policy, first_hidden_column: int) -> None:
        self._role = role
        self._policy = policy
        self._numbers = [seat.number for seat in role.seats]
        self._sides = np.array(two_sides(game) or [0] * len(game.agents))[self._numbers]
        self._hidden_columns = slice(
            first_hidden_column, first_hidden_column + len(role.seats) * policy.state_size
        )
        self._carried: dict[str, Array] = {}  # [C, ...]: the open steps

    def split(self, games: Horizon) -> Horizon:
        agents = len(self._numbers)
        now, after = self._observed(games.observations), self._observed(games.next_observations)
        valid, fresh = games.valid.repeat(agents, 1), games.fresh.repeat(agents)
        ours = self._by_column(games.extras[SIDE][..., None] != self._sides)
        rewards, after["ends"] = (self._own(own) * valid for own in (games.agent_rewards, games.agent_ends))
        after |= ungrouped({INFOS: {key: self._own(numbers) for key, numbers in games.infos.items()}})
        acts_next = after[_TURNS][..., ACTS] > 0
        returns = acts_next | (games.ends >= End.TERMINATED).repeat(agents, 1)
        deaths = self._delay_terminations(rewards, after, returns, fresh)
        opens, closes = (now[_TURNS][..., ACTS] > 0) & ours, acts_next | (after["ends"] > 0)
        spans = self._spans(opens & valid, closes & valid, rewards, valid, fresh)

        columns = np.arange(len(fresh))
        steps = {
            name: np.concatenate([field, self._carried.get(name, field[0])[None]])[spans.opened, columns]
            for name, field in (now | self._decisions(games)).items()
        }
        reached = {name: field[spans.closed, columns] for name, field in after.items()}
        horizon = self._horizon(games.number, spans, steps, reached)
        horizon.fresh = fresh
        if games.first_state is not None and self._policy.state_size:
            began = games.first_state[:, self._hidden_columns].reshape(len(fresh), -1)
            carried = (spans.opened[0] == len(valid))[:, None]
            steps["memory"] = self._unroll(
                horizon, steps, np.where(carried, self._carried.get("memory", 0), began)
            )
        steps["rewards"] = spans.rewards
        self._carried = {name: field[spans.counts, columns] for name, field in steps.items()}
        self._carried |= {"open": spans.has_open, **deaths}
        return horizon

    def state(self) -> dict[str, Array]:
        return dict(self._carried)

    def restore(self, state: Mapping[str, Array]) -> None:
        self._carried = dict(state)
        for place, part in enumerate(self._role.spec.observation):  # its padded length may have grown
            for name in (f"part{place}", f"{_AT_DEATH}part{place}"):
                if part.padded and (held := state.get(name)) is not None:
                    self._carried[name] = np.zeros((len(held), *part.wire_shape), held.dtype)
                    self._carried[name][:, : held.shape[1]] = held

    def _decisions(self, games: Horizon) -> dict[str, Array]:
        """[T, C, ...]: the actions, log-probabilities, values and extras of the role's agents."""
        actions = np.stack([games.actions[..., seat.columns] for seat in self._role.seats], 2)
        prefix = f"{self._role.name}/"
        extras = {
            name.removeprefix(prefix): self._by_column(column)
            for name, column in games.extras.items()
            if name.startswith(prefix)
        }
        own = {"log_probs": self._own(games.log_probs), "values": self._own(games.values)}
        return ungrouped({"actions": self._by_column(actions), **own, EXTRAS: extras})

    def _observed(self, joint: list[Array]) -> dict[str, Array]:
        """[T, C, ...]: what the role's agents observe."""
        seats = self._role.seats
        rows = [seat.row for seat in seats]
        parts = [self._by_column(joint[array][:, :, rows]) for array in seats[0].arrays]
        parts += [joint[array].repeat(len(seats), 1) for array in seats[0].state_arrays]
        fields = {f"part{place}": part for place, part in enumerate(parts)}
        if seats[0].mask_array is not None:
            fields["masks"] = self._by_column(joint[seats[0].mask_array][:, :, rows])
        return fields | {_TURNS: self._own(joint[-1])}

    def _own(self, by_agent: Array) -> Array:
        return self._by_column(by_agent[:, :, self._numbers])

    def _by_column(self, array: Array) -> Array:
        return array.reshape(len(array), -1, *array.shape[3:])

    def _delay_terminations(
        self, rewards: Array, after: dict[str, Array], returns: Array, fresh: Array
    ) -> dict[str, Array]:
        """Keep a terminated agent's last step open, once the game is known to reward agents after their end.

        The agent's final observation, in `after` [T, C, ...], then moves to the step where it `returns`: its
        respawn, or the game's end. Returns the state to carry into the next horizon.
        """
        ends = after["ends"]
        dies = (ends == End.TERMINATED) & ~returns
        dead = np.empty((len(ends) + 1, len(fresh)), bool)  # before each step
        dead[0] = self._carried.get("dead", False) & ~fresh
        for t in range(len(ends)):
            dead[t + 1] = (dead[t] & ~returns[t]) | dies[t]
        pays_late = self._carried.get("pays_late", False) | (dead[:-1] & (rewards != 0)).any()
        carried = {"dead": dead[-1], "pays_late": np.array(pays_late)}
        if pays_late:
            ends[dies] = End.NONE
            ends[dead[:-1] & returns] = End.TERMINATED
            for name in sorted(after.keys() - {"ends", _TURNS}):
                after[name] = field = after[name].copy()
                held = self._carried.get(_AT_DEATH + name, field[0])
                for row, was_dead in zip(field, dead, strict=False):
                    row[was_dead] = held[was_dead]
                    held = row
                carried[_AT_DEATH + name] = held.copy()
        return carried

    def _spans(self, opens: Array, closes: Array, rewards: Array, valid: Array, fresh: Array) -> _Spans:
        """Find where each agent's steps open and close. A fault or a fresh start drops the open ones."""
        length, count = opens.shape
        since = np.where(self._carried.get("open", False) & ~fresh, length, _NONE)
        earned = np.zeros(count) + self._carried.get("rewards", 0)
        opened_at, totals = np.empty((length, count), np.int64), np.empty((length, count))
        for t in range(length):
            since = np.where(opens[t], t, since)
            earned = np.where(opens[t], 0, earned) + rewards[t]
            opened_at[t] = np.where(closes[t], since, _NONE)
            totals[t] = earned
            since[closes[t] | ~valid[t]] = _NONE

        done = opened_at != _NONE
        counts = done.sum(0)
        shape = (counts.max() + 1, count)
        spans = _Spans(
            np.zeros(shape, np.int64), np.full(shape, _NONE), np.zeros(shape), counts, since != _NONE
        )
        times, columns = np.nonzero(done)
        places = done.cumsum(0)[done] - 1, columns
        spans.opened[places] = opened_at[done]
        spans.closed[places] = times
        spans.rewards[places] = totals[done]
        spans.opened[counts, np.arange(count)] = np.maximum(since, 0)
        spans.rewards[counts, np.arange(count)] = earned
        return spans

    def _horizon(
        self, number: int, spans: _Spans, steps: dict[str, Array], reached: dict[str, Array]
    ) -> Horizon:
        valid = spans.closed != _NONE
        parts = [f"part{place}" for place in range(len(self._role.spec.observation))]
        columns = {name: column for name, column in steps.items() if name not in (*parts, _TURNS)}
        columns |= {"rewards": spans.rewards * valid, "ends": reached["ends"] * valid, "active": valid}
        columns |= {"next_masks": reached["masks"]} if "masks" in reached else {}
        columns |= {name: np.where(valid, own, 0) for name, own in reached.items() if name.startswith(INFOS)}
        frames = [np.concatenate([*steps[part], *reached[part]]) for part in parts]
        horizon = AgentHorizon.of_columns(number, columns, frames)
        # Wherever the next row is not the same agent's next step, the value is bootstrapped.
        goes_on, has_next = horizon.ends == End.NONE, np.roll(valid, -1, 0)
        followed = has_next & (np.roll(spans.opened, -1, 0) == spans.closed + 1) & goes_on
        horizon.truncated = horizon.bootstrapped = valid & ~horizon.terminated & ~followed
        horizon.cleared = ~goes_on | (has_next & valid & ~followed)
        horizon.seen = np.arange(valid.size).reshape(*valid.shape, 1)
        horizon.reached = horizon.seen + np.where(followed & valid, valid.shape[1], valid.size)[..., None]
        return horizon

    @torch.no_grad()
    def _unroll(self, horizon: Horizon, steps: dict[str, Array], hidden: Array) -> Array:
        """Recompute the horizon's hidden states, and return the state [L, C, size] before each step.

        A fragment holds the hidden state only at its two ends, but an agent's steps may end anywhere between.
        """
        device = self._policy.action_centre.device
        before, after = [], []
        for row, turns in enumerate(steps[_TURNS]):
            before.append(np.where(turns[:, FIRST, None] > 0, 0, hidden).astype(np.float32))
            observations = on_device([part[row] for part in horizon.observations], device)
            masks = None if horizon.masks is None else on_device(horizon.masks[row], device)
            state = self._policy.greedy(observations, masks, on_device(before[-1], device)).state
            assert state is not None
            after.append(hidden := state.cpu().numpy())
        horizon.first_state = before[0]
        horizon.bootstrap_states = np.stack(after)[horizon.bootstrapped]
        return np.stack(before)
