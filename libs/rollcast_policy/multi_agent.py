"""A game's policies combined into one, which maps the joint observation to the joint action.

At every step, each policy and each active past version runs for all of its agents, so a forward pass always
has the same shapes. The outputs for agents who do not act are ignored.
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
"""The columns that self-play appends to the hidden state: 1 + the side that a past version plays (3 for
neither), and that version's slot. They are 0 in a new game, whose opponent is then sampled."""


class PastVersions(nn.Module):
    """The opponents in self-play. New games use the `offered` slot, and the learner refills idle ones."""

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
        """Fill in each role's noise. The last column samples the opponent of a new game."""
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
        raise NotImplementedError("outside training, call each policy in `members` separately")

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
            hidden = _role_columns(state, self.hidden_widths, number) if self.hidden_widths[number] else None
            own = self._act(
                number, observations, hidden, _role_columns(noise, self._noise_widths, number), side, slot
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

    def _match(self, state: Tensor | None, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """For each game, the side [B, 1] that a past version plays, and that version's slot [B, 1]."""
        if self.past is None or state is None:
            return torch.full_like(uniform, NOBODY), torch.zeros_like(uniform)
        latest = self.config.selfplay.latest_share
        drawn = torch.where(uniform < latest, NOBODY, (uniform > (1 + latest) / 2).float())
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
        """Run the policy of role `number`, on B × (the role's agents) rows."""
        role, policy = self.roles[number], self.members[number]
        first, rows = role.seats[0], len(noise) * len(role.seats)
        places = [seat.row for seat in role.seats]
        observations = [_rows_of(joint[array], places) for array in first.arrays]
        observations += [_repeat_per_agent(joint[array], len(places)) for array in first.state_arrays]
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
            vars(opponent)["config"] = self.config  # otherwise a DQN opponent would keep its initial ε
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
    """The policies that are trained: those of a game, or else `policy` itself."""
    return policy.members if isinstance(policy, MultiAgentPolicy) else [policy]


def own_tensors(policy: Policy) -> dict[str, Tensor]:
    """The policy's `state_dict`, without self-play's past versions."""
    is_team = isinstance(policy, MultiAgentPolicy)
    return {name: t for name, t in policy.state_dict().items() if not (is_team and name.startswith("past."))}


def _role_columns(columns: Tensor | None, widths: Sequence[int], number: int) -> Tensor:
    assert columns is not None
    first = sum(widths[:number])
    return columns[:, first : first + widths[number]]


def _rows_of(by_agent: Tensor, places: list[int]) -> Tensor:
    """Select the agents at `places`: from [B, agents, ...] to [B × len(places), ...]."""
    if places != list(range(by_agent.shape[1])):
        by_agent = torch.stack([by_agent[:, place] for place in places], 1)
    return by_agent.flatten(0, 1)


def _repeat_per_agent(state: Tensor, agents: int) -> Tensor:
    return state.unsqueeze(1).expand(-1, agents, *state.shape[1:]).flatten(0, 1)
