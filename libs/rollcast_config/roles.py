"""Which of a game's agents share a policy."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.games import Seat, team_of, two_sides
from rollcast_proto.spaces import EnvSpec


class Role(NamedTuple):
    name: str
    spec: EnvSpec
    seats: list[Seat]  # none for an env with one agent


def roles(config: Config, spec: EnvSpec) -> list[Role]:
    """An env with one agent has one role, with no name."""
    if not spec.agents:
        return [Role("", spec, [])]
    teams = [team_of(kind.agents[0]) for kind in spec.kinds]
    usual = {
        agent: team if teams.count(team) == 1 else kind.agents[0]
        for kind, team in zip(spec.kinds, teams, strict=True)
        for agent in kind.agents
    }
    found: dict[str, Role] = {}
    for agent in spec.agents:
        matching = (name for pattern, name in config.agents.policies.items() if fnmatchcase(agent, pattern))
        seat, name = Seat(spec, agent), next(matching, usual[agent])
        role = found.setdefault(name, Role(name, seat.spec, []))
        if role.spec != seat.spec:
            raise UsageError(
                f"agents.policies gives {role.seats[0].name} and {agent} the policy {name!r}, but one has "
                f"{role.spec}, and the other {seat.spec}. Give them a policy each."
            )
        role.seats.append(seat)
    return list(found.values())


def check_agents(config: Config, spec: EnvSpec) -> None:
    if not spec.agents:
        asked = {
            "agents.policies": config.agents.policies,
            "policy.central_critic": config.policy.central_critic,
            "selfplay.pool": config.selfplay.pool,
        }
        if keys := [key for key, value in asked.items() if value]:
            raise UsageError(
                f"{keys[0]} is for PettingZoo's games, but {config.env.id} has one agent. Unset it."
            )
        return
    if config.data and config.policy.central_critic:
        raise UsageError(
            "a data set holds what each agent saw, and not the state that policy.central_critic needs. "
            "Unset that, or leave out --data."
        )
    for pattern in config.agents.policies:
        if not any(fnmatchcase(agent, pattern) for agent in spec.agents):
            raise UsageError(f"agents.policies has {pattern!r}, but the agents are {', '.join(spec.agents)}.")
    roles(config, spec)
    if config.selfplay.pool and two_sides(spec) is None:
        raise UsageError(
            f"self-play needs two players, or two teams with names such as red_0 and blue_0, "
            f"but the agents are {', '.join(spec.agents)}. Set selfplay.pool=0."
        )
