"""Every message on the wire. proto/README.md says who sends which, and when."""

from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollcast_proto.config import AtariConfig, Config, EnvConfig, Settings
from rollcast_proto.errors import ProtocolError, UsageError
from rollcast_proto.schema import PolicyOutputs, Schema
from rollcast_proto.secrets import learn_secrets
from rollcast_proto.spaces import EnvSpec

if TYPE_CHECKING:
    from rollcast_proto.spaces import Array
else:
    Array = np.ndarray

PROTOCOL_VERSION = 4

SUCCESS = "is_success"
"""The info key that every episode reports, if its env gives it."""

COMPARED_STEPS = 3
"""How many of a horizon's first steps a replica uses when it compares its compiled pass with torch's."""

Index = Annotated[int, Field(strict=True, ge=0, lt=2**62)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Name = Annotated[str, Field(max_length=255)]


class End(IntEnum):
    """How step t ended.

    The timestep contract: at index t the policy saw observation t under mask t, and gave action t,
    log-probability t and value t. The env answered with reward t and end t. Observation t+1 is what
    the policy sees next, so from TERMINATED on it is the first of a new episode, unless step t+1 is
    inactive. An inactive step has no reward and no end, and the episode starts after it.
    """

    NONE = 0
    LIFE_LOST = 1  # terminal for returns and the hidden state, but the game and its frame stack go on
    TERMINATED = 2
    TRUNCATED = 3
    FAULT = 4  # step t is void, and the episode was cut short before it


class Record(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid", defer_build=True)


class Message(Record):
    incarnation: Index = 0
    """A random id that changes whenever the learner restarts; 0 until a worker has heard from it."""


FOR_ENV_SERVERS = {"seed", "steps", "env", "atari", "rollout", "agents"}
_FOR_REPLICAS = FOR_ENV_SERVERS | {"algo", "policy", "inference", "selfplay"}


def worker_settings(config: Config, replica: bool = False) -> Settings:
    """What a worker needs of `config`, besides the algorithm's tables.

    Defaults are left out, so a key that an older worker does not know matters only if it is set.
    """
    return config.model_dump(include=_FOR_REPLICAS if replica else FOR_ENV_SERVERS, exclude_defaults=True)


def _read_config(settings: Settings) -> Config:
    learn_secrets(settings)
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        keys = ", ".join(".".join(map(str, problem["loc"])) for problem in error.errors())
        raise UsageError(
            f"the run sets {keys}, which this worker's Rollcast does not support. "
            "Install the learner's version of Rollcast on its host."
        ) from None


class RestartPoint(Record):
    """What rebuilds a group of n envs at a horizon's start.

    Env i was seeded with `seeds[i]`, and has since taken the last `ages[i]` of the L logged steps.
    """

    seeds: Array  # [n] int64
    ages: Array  # [n] int64
    actions: Array  # [L, n, width] float32
    rewards: Array  # [L, n] float64
    ends: Array  # [L, n] uint8
    checksum: Index  # of the observations that the horizon starts with; 0 once their padding has grown
    state: Array | None  # [n, state size] float32


class EnvChange(Record):
    """Every attribute that has been set on the envs, as of a horizon.

    The attributes reach an env just before its next seeded reset, which is at its next episode end.
    """

    horizon: Index
    values: dict[Name, Any]


class Waiting(Record):
    """What is known about an env that spends its steps waiting. The trained weights do not depend on it."""

    is_async: bool = False
    share: float | None = None  # the share of a step that is spent waiting, if it has been measured
    hazard: str | None = "it has not been tried"  # why its instances must not overlap within a process
    could_share: bool = False  # a trial found no hazard, but the env's code could share state
    process_bytes: Index = 0  # the memory that importing and building the env took


# Joining and leaving


class ServerHello(Message):
    name: Name
    own_inference: bool = False  # it is also a replica, for its own groups alone
    cuda: bool = False  # that replica is on a GPU


class ReplicaHello(Message):
    name: Name
    address: Name
    cuda: bool


class Inspect(Message):
    settings: Settings
    probe: bool

    def read_config(self) -> Config:
        return _read_config(self.settings)


class Report(Message):
    spec: EnvSpec
    files: dict[str, Name] = {}  # a hash of each of the user's source files, as it was loaded
    versions: dict[Name, Name]
    fingerprints: list[Index] = []  # a checksum of each of the probe's first steps
    generators: list[Name] = []  # the global random generators that the env uses
    time_limit: Index | None = None
    lasting: list[str] = []  # its attributes that outlive a seeded reset
    on_gpu: bool = False  # it gives tensors on a GPU
    goals: bool = False  # it has goals in its observation, and a `compute_reward` for them
    rivals: bool = False  # it is a turn-based, two-player, zero-sum game with action masks
    shared: list[str] = []  # the class and module variables that stepping it changes
    waiting: Waiting | None = None
    unrepeatable: str | None = None
    fault: str | None = None


class Start(Message):
    settings: Settings
    spec: EnvSpec
    outputs: PolicyOutputs
    tables: Settings = {}  # for a replica: the algorithm's, which its policy may read
    waiting: Waiting | None = None  # as the first `Report` had it
    replays: bool = False  # an env that is rebuilt and replayed comes to the very same state

    def read_config(self) -> Config:
        """The run's config as far as this worker needs it. The other keys have their defaults."""
        return _read_config(self.settings)

    def read_schema(self) -> Schema:
        return Schema(self.read_config(), self.spec, self.outputs)


class Replicas(Message):
    addresses: list[Name]


class Ready(Message):
    probe: Name = ""  # a replica's hash of its answer to a fixed request
    files: dict[str, Name] = {}  # as in `Report`


class Leave(Message):
    pass


class Refused(Message):
    reason: str


class Failure(Message):
    reason: str
    usage: bool
    attributes: list[Name] = []  # the env attributes that a change names, but that cannot be set
    unfit: bool = False  # the run is sound, but this worker cannot serve it


class JoinAgain(Message):
    """The run's spaces have changed, so the worker drops all that it holds and joins anew."""


class Finish(Message):
    failure: str | None = None


# Leases


class Grant(Message):
    group: Index
    lease: Index
    horizon: Index
    point: RestartPoint | None  # None starts fresh episodes
    changes: list[EnvChange] = []  # those before this horizon that its envs still depend on, in order
    attempt: Index = 0  # varies the seeds of fresh episodes
    note: str | None = None  # why this grant makes the run inexact


class Revoke(Message):
    group: Index
    lease: Index


class Heartbeat(Message):
    work: Index  # rises whenever the server builds, replays or steps


class ActionHistory(Record):
    """The seeds and actions that reproduce the state of m envs of a group, over at most L steps."""

    rows: Array  # [m] int64, in the group
    seeds: Array  # [m] int64
    seeded_at: Array  # [m] int64: the number of each env's first step after its seed
    actions: Array  # [L, m, width] float32, for the steps up to `end`
    end: Index


class Fault(Message):
    """An env raised, or gave a bad value, in the last step of its history or in the reset after it."""

    group: Index
    traceback: str
    history: ActionHistory


class Overflow(Message):
    """An observation exceeded its bound in the group's current horizon, so the server drops the group."""

    group: Index
    lease: Index
    reason: str
    parts: list[str]


class CrashReport(Message):
    group: Index | None  # None if the env died while it was being inspected
    horizon: Index
    traceback: str  # empty if the server died silently, as when it is killed from outside
    place: tuple[int, int] | None = None  # the step and the group's row, if an env was being stepped
    history: ActionHistory | None = None


class Fragment(Message):
    """T steps of n envs, with a stack of K frames and E episode ends, counted in (step, env) order."""

    group: Index
    lease: Index
    horizon: Index
    frames: list[Array]  # per part [K + T, n, ...]: observation t is frames t to t + K - 1
    finals: list[Array]  # per part [E, ...]: the true last frame at each TERMINATED or TRUNCATED
    columns: dict[str, Array]  # [T, n, ...], as the `Schema` lists them
    first_state: Array | None  # [n, state size], before step 0
    last_state: Array | None  # [n, state size], after step T - 1
    final_states: Array | None  # [E, state size], before each reset
    seeds: Array  # [n] int64, the latest
    ages: Array  # [n] int64, steps since then
    executed_actions: Array | None = None  # like the column `actions`, if an env has replaced any of those
    infos: list[dict[str, Any]] = []  # one per end from TERMINATED on, or none if all would be empty
    logged: dict[Name, float] = {}  # the means of what the simulator logged about all its envs
    fresh: list[Index] = []  # the rows whose running episodes were abandoned before this horizon
    acting_errors: Array | None = None  # [COMPARED_STEPS, n, outputs, 2]: row t mod 3 sums step t's `errors`
    notes: list[str] = []  # why this fragment makes the run inexact
    warnings: list[str] = []  # for the user
    files: dict[str, Name] = {}  # as in `Report`, whenever an env has imported more
    seconds: Seconds = 0.0  # from its first actions to its last step
    server_seconds: Seconds = 0.0  # of those, what the server spent stepping any group
    step_seconds: Seconds = 0.0  # of those, what it spent stepping this group
    env_seconds: Array | None = None  # [n] float64, if envs overlap: how long each was in its steps


# Inference


class Weights(Message):
    version: Index
    values: Array  # [size] uint8: the bytes of the policy's tensors
    settings: dict[Name, float] = {}  # the current values of scheduled and changed settings
    change: EnvChange | None = None  # for the horizon that this version acts in
    compiled: bool = True  # if false, this version acts in plain torch
    frozen: list[tuple[Index, Index]] = []  # ranges of `values` that are the same in every version
    partial: bool = False  # `values` leaves those out, since the replica already has them

    def without_frozen(self) -> "Weights":
        if not self.frozen:
            return self
        rest = [self.values[piece] for piece in _between(self.frozen, len(self.values))]
        return self.model_copy(update={"values": np.concatenate(rest), "partial": True})

    def laid_over(self, earlier: Array) -> Array:
        """All of this version's bytes, given those of an earlier one."""
        if not self.partial:
            return self.values
        whole = earlier.copy()
        pieces = [whole[piece] for piece in _between(self.frozen, len(whole))]
        ends = np.cumsum([len(piece) for piece in pieces])
        if self.values.shape != (ends[-1],):
            raise ProtocolError("some weights are left out, but the rest does not fit")
        for piece, values in zip(pieces, np.split(self.values, ends[:-1]), strict=True):
            piece[:] = values
        return whole


def _between(ranges: list[tuple[int, int]], size: int) -> list[slice]:
    edges = [0, *(edge for pair in ranges for edge in pair), size]
    return [slice(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


class Loaded(Message):
    version: Index


class Request(Message):
    """For n neighbouring envs of a group, from its `row` on."""

    group: Index
    row: Index = 0
    lease: Index
    step: Index  # counted from the start of the run
    version: Index
    observations: list[Array]  # per part [n, ...], stacked
    masks: Array | None = None
    state: Array | None = None


class Reply(Message):
    group: Index
    row: Index = 0
    lease: Index
    step: Index
    outputs: list[Array]  # [n, width] each, as the `OutputTables` lay them out
    change: EnvChange | None = None  # the version's env attributes, at a horizon's first step
    errors: Array | None = None  # [n, outputs, 2] float64: a compiled pass's `squared_errors`, if compared


# Env servers driven by a user's own loop


class Host(Message):
    env: EnvConfig
    kwargs: Any  # more of env.kwargs, as a tagged value
    atari: AtariConfig | None  # None leaves an Atari game as Gymnasium makes it
    count: Index
    autoreset: Literal["NextStep", "SameStep", "Disabled"]
    separate_infos: bool = False  # a tuple of each env's own info, in place of Gymnasium's arrays


class Call(Message):
    number: Index
    method: Literal["reset", "step", "call", "get_attr", "set_attr", "has_attr", "wrappers"]
    arguments: Any


class Result(Message):
    number: Index
    value: Any = None
    error: str | None = None  # a traceback, or a usage message
    kind: Name = ""  # the exception's class


MESSAGES: dict[str, type[Message]] = {kind.__name__: kind for kind in Message.__subclasses__()}
