"""The schema of a step: the name, dtype and shape of each of its columns.

Allocating, checking, sending, joining and storing steps are loops over these columns, so a new one is one
line here. A dot in a name groups columns: `infos.cost` reaches a horizon and a batch as `infos["cost"]`.
Observations are stored separately from the columns, since consecutive frame stacks share their frames.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from rollcast_proto.config import Config
from rollcast_proto.spaces import DTYPE_NAMES, EnvSpec, Size

INFOS, EXTRAS = "infos", "extras"
"""The groups: the env's numbers under `env.step_keys`, and a `Decision`'s extras."""
STATE = "state"
"""The name of a recurrent policy's hidden state among its outputs. A step does not store it."""


class Column(BaseModel):
    """The dtype and shape of one env's value at one step."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dtype: str = Field(pattern=DTYPE_NAMES)
    shape: tuple[Size, ...] = ()


Columns = dict[str, Column]


class PolicyOutputs(BaseModel):
    """What a policy gives for one env at one step."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    columns: Columns  # `actions`, `log_probs`, `values` and any extras
    state_size: int = Field(0, ge=0)
    draws: bool = False  # it draws its own random numbers, so a group's rows can only be answered together


def env_columns(config: Config, spec: EnvSpec) -> Columns:
    """The columns that an env fills at each step, besides its reward and its end."""
    by_agent = (len(spec.agents),) if spec.agents else ()
    columns = {f"{INFOS}.{key}": Column(dtype="float64", shape=by_agent) for key in config.env.step_keys}
    if spec.masked:  # of the observation that the step led to, which at an episode's end is the true last
        columns["next_masks"] = Column(dtype="bool", shape=(sum(spec.choices),))
    if spec.agents:
        columns["agent_rewards"] = Column(dtype="float32", shape=by_agent)
        columns["agent_ends"] = Column(dtype="uint8", shape=by_agent)
    return columns


class Schema:
    def __init__(self, config: Config, spec: EnvSpec, outputs: PolicyOutputs) -> None:
        self.config = config
        self.spec = spec
        self.outputs = outputs
        self.state_size = outputs.state_size
        self.columns = {
            **outputs.columns,
            "rewards": Column(dtype="float64"),  # the env's own; in a game, the mean over agents
            "ends": Column(dtype="uint8"),  # an `End`
            "active": Column(dtype="bool"),  # false where the env took no action, as in a vector env's reset
            **env_columns(config, spec),
        }
        if spec.masked:
            self.columns["masks"] = self.columns["next_masks"]


def grouped(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Gather dotted columns such as `infos.cost` into a dictionary for each group."""
    fields: dict[str, Any] = {INFOS: {}, EXTRAS: {}}
    for name, column in sorted(columns.items()):  # so that every learner has one order
        group, _, key = name.partition(".")
        if group in (INFOS, EXTRAS):
            fields[group][key] = column
        else:
            fields[name] = column
    return fields


def ungrouped(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `grouped`."""
    columns = {name: field for name, field in fields.items() if name not in (INFOS, EXTRAS)}
    for group in (INFOS, EXTRAS):
        columns |= {f"{group}.{key}": column for key, column in (fields.get(group) or {}).items()}
    return columns
