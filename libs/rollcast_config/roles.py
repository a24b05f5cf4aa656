"""Which of a game's agents share a policy."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.games import Seat, team_of
from rollcast_proto.spaces import EnvSpec


class Role(NamedTuple):
    name: str
    spec: EnvSpec
    seats: list[Seat]  # none for an env with one agent


def roles(config: Config, spec: EnvSpec) -> list[Role]:
    """List the policies to train, each with its agents. A single-agent env has one, with an empty name."""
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
                f"{role.spec}, and the other {seat.spec}. Give them separate policies."
            )
        role.seats.append(seat)
    return list(found.values())
