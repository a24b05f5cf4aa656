"""A game's policies as one, which takes the game's observations and acts for every agent.

Each policy runs for all its agents at every step, and each past version in play for all too, so that a
pass always has the same shapes. The answers for agents who do not act are ignored.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_config.roles import Role
from rollcast_policy.policy import Decision, Observations, Policy
from rollcast_proto.config import Config
from rollcast_proto.games import ACTS, FIRST, NOBODY, SIDE, SLOT, two_sides
from rollcast_proto.spaces import Array, EnvSpec

MATCH_WIDTH = 2
"""In self-play the state ends with 1 more than the side that a past version plays, or 3 for neither, and
its slot. A new game's is 0, which is when they are drawn."""


class PastVersions(nn.Module):
    """Those that are in play. New games take the `offered` one, and the learner refills idle slots."""

    offered: Tensor

    def __init__(self, policies: nn.ModuleList, count: int) -> None:
        super().__init__()
        self.slots = nn.ModuleList(copy.deepcopy(policies).requires_grad_(False) for _ in range(count))
        self.register_buffer("offered", torch.zeros((), dtype=torch.int64))


class MultiAgentPolicy(Policy):
    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        roles: Sequence[Role],
        policies: Sequence[Policy],
        opponents: bool,
    ) -> None:
        super().__init__(config, spec)
        self.roles = roles
        self.members = list(policies)
        self.policies = nn.ModuleList(policies)
        # One slot is offered, one waits for its games to end, and one more is for each version in flight.
        self.past = PastVersions(self.policies, config.rollout.lag + 2) if opponents else None
        self._sides = two_sides(spec) or []
        self.hidden_widths = [len(r.seats) * p.state_size for r, p in zip(roles, policies, strict=True)]
        self._noise_widths = [len(r.seats) * p.noise_width for r, p in zip(roles, policies, strict=True)]
        self.state_size = sum(self.hidden_widths) + MATCH_WIDTH * opponents
        self.noise_width = sum(self._noise_widths) + 1

    def initialise(self) -> None:
        for policy in self.members:
            policy.initialise()

    def draw_noise(self, random: np.random.Generator, noise: Array) -> None:
        """The last column decides who plays a new game."""
        first = 0
        for role, policy, width in zip(self.roles, self.members, self._noise_widths, strict=True):
            own = np.empty((len(noise) * len(role.seats), policy.noise_width), np.float32)
            policy.draw_noise(random, own)
            noise[:, first : first + width] = own.reshape(len(noise), width)
            first += width
        noise[:, -1] = random.random(len(noise), np.float32)

    def normal_columns(self) -> list[int]:
        columns, first = [], 0
        for role, policy in zip(self.roles, self.members, strict=True):
            for _ in role.seats:
                columns += [first + column for column in policy.normal_columns()]
                first += policy.noise_width
        return columns

    def greedy(self, observations: Observations, masks: Tensor | None, state: Tensor | None) -> Decision:
        raise NotImplementedError("outside training, each of `members` acts by itself")

    def explore(
        self, observations: Observations, masks: Tensor | None, state: Tensor | None, noise: Tensor
    ) -> Decision:
        """Log-probabilities and values are [B, agents], and each role's extras are [B, its agents, ...]."""
        games = len(noise)
        side, slot = self._match(state, noise[:, -1:])
        by_agent: dict[str, dict[int, Tensor]] = {"actions": {}, "log_probs": {}, "values": {}}
        extras = {SIDE: side.squeeze(1), SLOT: slot.squeeze(1)}
        hidden_states = []
        for number, role in enumerate(self.roles):
            hidden = _piece(state, self.hidden_widths, number) if self.hidden_widths[number] else None
            own = self._act(
                number, observations, hidden, _piece(noise, self._noise_widths, number), side, slot
            )
            columns = own.columns()
            for name, found in by_agent.items():
                by_seat = columns[name].reshape(games, len(role.seats), -1)
                found.update({seat.number: by_seat[:, place] for place, seat in enumerate(role.seats)})
            for name, extra in (own.extras or {}).items():
                extras[f"{role.name}/{name}"] = extra.reshape(games, len(role.seats), *extra.shape[1:])
            hidden_states += [] if own.state is None else [own.state.reshape(games, -1)]
        if self.past is not None:
            hidden_states += [torch.where(side < 0, 3.0, side + 1), slot]
        actions, log_probs, values = (
            torch.cat([found[agent] for agent in sorted(found)], 1) for found in by_agent.values()
        )
        return Decision(
            actions, log_probs, values, torch.cat(hidden_states, 1) if hidden_states else None, extras
        )

    def _match(self, state: Tensor | None, chance: Tensor) -> tuple[Tensor, Tensor]:
        """For each game [B, 1]: the side that a past version plays, and its slot."""
        if self.past is None or state is None:
            return torch.full_like(chance, NOBODY), torch.zeros_like(chance)
        latest = self.config.selfplay.latest_share
        drawn = torch.where(chance < latest, NOBODY, (chance > (1 + latest) / 2).float())
        code, slot = state[:, -2:-1], state[:, -1:]
        kept = torch.where(code > 2, NOBODY, code - 1)
        return torch.where(code > 0, kept, drawn), torch.where(code > 0, slot, self.past.offered.float())

    def _act(
        self,
        number: int,
        joint: Observations,
        hidden: Tensor | None,
        noise: Tensor,
        side: Tensor,
        slot: Tensor,
    ) -> Decision:
        """One role's, in rows [B × its agents]."""
        role, policy = self.roles[number], self.members[number]
        first, rows = role.seats[0], len(noise) * len(role.seats)
        places = [seat.row for seat in role.seats]
        observations = [_rows_of(joint[array], places) for array in first.arrays]
        observations += [_for_each(joint[array], len(places)) for array in first.state_arrays]
        masks = None if first.mask_array is None else _rows_of(joint[first.mask_array], places)
        turns = _rows_of(joint[-1], [seat.number for seat in role.seats])
        if hidden is not None:
            hidden = torch.where(turns[:, FIRST, None] > 0, 0.0, hidden.reshape(rows, -1))
        inputs = observations, masks, hidden, noise.reshape(rows, -1)

        vars(policy)["config"] = self.config
        decision = policy.explore(*inputs)
        actions, after = decision.actions.float(), decision.state
        for place, version in enumerate(self.past.slots if self.past is not None else ()):
            opponent = version[number]  # type: ignore[index]
            vars(opponent)["config"] = self.config  # or DQN's would keep its first ε
            theirs = opponent.sample(*inputs)
            plays = torch.cat(
                [(side == self._sides[seat.number]) & (slot == place) for seat in role.seats], 1
            )
            actions = torch.where(plays.reshape(rows, 1), theirs.actions.float(), actions)
            after = None if after is None else torch.where(plays.reshape(rows, 1), theirs.state, after)
        if hidden is not None and after is not None:
            after = torch.where(turns[:, ACTS, None] > 0, after, hidden)
        return decision._replace(actions=actions, state=after)


def members_of(policy: Policy) -> list[Policy]:
    """The policies that are trained: a game's, or the one that is."""
    return policy.members if isinstance(policy, MultiAgentPolicy) else [policy]


def own_tensors(policy: Policy) -> dict[str, Tensor]:
    """Its `state_dict`, less the past versions."""
    is_team = isinstance(policy, MultiAgentPolicy)
    return {name: t for name, t in policy.state_dict().items() if not (is_team and name.startswith("past."))}


def _piece(columns: Tensor | None, widths: Sequence[int], number: int) -> Tensor:
    assert columns is not None
    first = sum(widths[:number])
    return columns[:, first : first + widths[number]]


def _rows_of(by_agent: Tensor, places: list[int]) -> Tensor:
    """From [B, agents, ...] to [B × those at `places`, ...]."""
    if places != list(range(by_agent.shape[1])):
        by_agent = torch.stack([by_agent[:, place] for place in places], 1)
    return by_agent.flatten(0, 1)


def _for_each(state: Tensor, agents: int) -> Tensor:
    return state.unsqueeze(1).expand(-1, agents, *state.shape[1:]).flatten(0, 1)
