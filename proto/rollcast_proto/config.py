"""The settings that every run has. Each algorithm adds a table of its own.

A key's docstring is its description in docs/configuration.md.
"""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import math
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.config_types import (
    Arguments,
    Count,
    Dotted,
    Fraction,
    Listed,
    NonNegative,
    Real,
    Table,
    Whole,
    Wrappers,
)
from rollcast_proto.env_config import AtariConfig as AtariConfig
from rollcast_proto.env_config import EnvConfig as EnvConfig
from rollcast_proto.policy_config import EMBEDDING_WIDTH as EMBEDDING_WIDTH
from rollcast_proto.policy_config import NETWORK_CODE as NETWORK_CODE
from rollcast_proto.policy_config import Activation as Activation
from rollcast_proto.policy_config import PolicyConfig as PolicyConfig
from rollcast_proto.spaces import EnvSpec

Settings = dict[str, Any]
"""The keys that a user set, nested like `Config`. Presets fill in the rest."""


class RolloutConfig(Table):
    horizon: Count = 64
    """The rollout length: steps per env per update. The default is shorter with hundreds of envs."""
    lag: Annotated[Whole, Field(le=8)] = 0
    """How many updates the acting policy trails the learner by. Above 0, rollouts overlap with training."""
    whole_episodes: bool = False
    """Each env runs exactly one episode per horizon. `rollout.horizon` then defaults to its time limit."""
    sticky_steps: Whole = 0
    """The number of initial env steps with [sticky noise](built-in.md#exploration) on Box actions. The
    default is 1.25 times the default `ppo.novelty_steps`."""
    greedy_from: Whole = 0
    """The env step from which an off-policy algorithm acts without exploration noise, which fades over the
    preceding third. 0 means never. With `limits`, the default is 75% of the run."""


class AgentsConfig(Table):
    policies: dict[str, str] = {}
    """Maps agents to policy names, as in `{ "adversary_*" = "hunter" }`. By default, agents with the same
    spaces share a policy."""
    acting: Count = 1  # how many agent steps one env step counts as; see `FACTS`


class SelfPlayConfig(Table):
    pool: Whole = 0
    """The maximum number of past policies that are kept as opponents. 0 turns self-play off."""
    every_steps: Count = 20_000
    """The interval at which the current policy joins the pool, in env steps."""
    latest_share: Fraction = 0.5
    """The share of games in which the current policy plays both sides."""


class EvalConfig(Table):
    every_steps: Whole = 0
    """The interval at which a policy is saved and evaluated, in steps. 0 means never."""
    episodes: Count = 10
    """The number of episodes per evaluation."""
    sample: bool = False
    """Evaluate with sampled actions instead of greedy ones."""
    video: bool = False
    """Record a video of one episode per evaluation. Without `every_steps`, a run has ten evaluations."""
    max_steps: Count = 27_000
    """An evaluation episode's time limit in steps, if the env has none."""
    kwargs: Arguments = {}
    """Overrides of `env.kwargs` for evaluation."""
    wrappers: Wrappers | None = None
    """Replaces `env.wrappers` for evaluation. `[]` means no wrappers."""
    against: str | None = None
    """The opponent in a game's evaluations: `random`, a run or a policy file."""
    best_by: str = "mean_return"
    """The metric that selects the `best` policy: `mean_return` or an info key. A leading `-` minimises it."""
    constants: bool = True
    """When a run finishes, compare its policy with constant actions, and warn if it is no better."""


class CheckpointConfig(Table):
    every_seconds: NonNegative = 60.0
    """The minimum time between checkpoints, in seconds. 0 saves after every update."""
    keep: Count = 3
    """The number of checkpoints to keep."""
    accept_damage: bool = False
    """Resume without the damaged chunks of the replay buffer. The run is not exact."""


class LearnerConfig(Table):
    threads: Annotated[Count, Field(le=1024)] = 1
    """The number of slices per shard, each computed by one CPU thread. The default grows with the network and
    the minibatch."""
    shards: Annotated[Count, Field(le=1024)] = 1
    """The number of shards per minibatch. Any number of learners that divides it gives the same weights."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The precision of the hidden layers in a gradient step: `float32` or `bfloat16`."""
    tf32: bool = False
    """On a GPU, let the learner use TF32 matrix products, which are faster and less precise."""


class InferenceConfig(Table):
    slots: Count = 1
    """The number of groups per forward pass. The default depends on the network and the device."""


class Extension(Table):
    at: Whole
    planned: Count


class Config(Table):
    """All of a run's settings. A key such as `ppo.lr` is the attribute `config.ppo.lr`."""

    algo: str = "ppo"
    """The algorithm: `ppo`, `sac`, `crossq`, `oac`, `dqn`, `bc`, `iql`, `distil`, or your own as
    `file.py:Class` or `module:Class`."""
    steps: Count = 300_000
    """The run's length in env steps, or in gradient steps for offline algorithms, rounded up to whole
    horizons. The default is larger with hundreds of envs."""
    seed: Whole = 0
    """The seed of every random number in the run."""
    init_from: str | None = None
    """A run or a policy file that provides the initial weights and the network's settings."""
    data: str | None = None
    """The dataset for `bc` and `iql`, or demonstrations: a table, an `.npz`, an HDF5 file or a Minari
    dataset."""
    held_out: Annotated[Fraction, Field(le=0.5)] = 0.0
    """The share of `data` that is kept as a validation set, to select `best`. With no env, the default is
    0.1."""
    limits: Annotated[dict[str, Real], Dotted] = {}
    """Constraints on costs: for each info key, its maximum mean sum per episode, as in `{ cost = 25 }`."""
    callbacks: Annotated[list[str], Listed] = []
    """Functions to call after every update, each as `file.py:function`."""
    stop_at: Real | None = None
    """Stop early once `mean_return` reaches this value, over ten episodes or more."""
    track: Annotated[list[Literal["mlflow", "wandb"]], Listed] = []
    """The experiment trackers that receive the run's metrics: `mlflow` or `wandb`."""
    env: EnvConfig = EnvConfig()
    atari: AtariConfig = AtariConfig()
    rollout: RolloutConfig = RolloutConfig()
    policy: PolicyConfig = PolicyConfig()
    agents: AgentsConfig = AgentsConfig()
    selfplay: SelfPlayConfig = SelfPlayConfig()
    columns: ColumnsConfig = ColumnsConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    learner: LearnerConfig = LearnerConfig()
    inference: InferenceConfig = InferenceConfig()
    # Set by Rollcast; see `FACTS`.
    extensions: list[Extension] = []  # until step `at`, schedules aimed at `planned` steps
    live: bool = False  # the run learns from the log of `serve`
    changes: str | None = None  # the path of a log of mid-run changes, which a new run applies again
    repeats: str | None = None  # the path of an earlier run's digests, which this run must match

    if TYPE_CHECKING:

        def __getattr__(self, table: str) -> Any:
            """An algorithm's table, which `rollcast_config` adds."""

    @cached_property
    def horizon_steps(self) -> int:
        return self.env.count * self.rollout.horizon * self.agents.acting

    @cached_property
    def horizons(self) -> int:
        return -(-self.steps // self.horizon_steps)

    @cached_property
    def groups(self) -> int:
        return math.ceil(self.env.count / self.env.group_size)

    @property
    def network_code(self) -> str:
        """The name of whatever builds the network, for error messages."""
        return " and ".join(self.policy.own_code.values()) or self.algo

    def convolves(self, spec: EnvSpec) -> bool:
        parts = [part for view in spec.views for part in view.observation]
        if self.policy.factory:
            return any(part.kind == "image" for part in parts)
        return any(map(self.policy.convolves, parts))

    def group_envs(self, group: int) -> range:
        """The envs of a group. The last group may be smaller than the others."""
        first = group * self.env.group_size
        return range(first, min(first + self.env.group_size, self.env.count))

    def acting_version(self, horizon: int) -> int:
        return max(0, horizon - self.rollout.lag)

    def remaining_share(self, horizon: int) -> float:
        """The share of the run that remained at `horizon`, ignoring any later extension."""
        return 1 - horizon / math.ceil(self.planned_steps(horizon) / self.horizon_steps)

    def planned_steps(self, horizon: int) -> int:
        """What `steps` was when the run trained on `horizon`."""
        done = horizon * self.horizon_steps
        return next((past.planned for past in self.extensions if done < past.at), self.steps)


LIMIT_TOLERANCE = 0.1
"""A run warns once a cost is past its limit by this share."""

FACTS = {
    "env.item_bounds": "To bound the items, set env.max_items.",
    "env.points_at": "Set policy.points_at instead.",
    "env.gives_state": "Set policy.central_critic instead.",
    "agents.acting": "It follows from the game.",
    "extensions": "To extend a run, resume it with a larger --steps.",
    "live": "Use rollcast serve --learn.",
    "changes": "Use --change, or repeat a steered run with --config RUN/config.toml.",
    "repeats": "To repeat a run, use --config RUN/config.toml.",
}
"""The keys that Rollcast resolves and stores with a run, each with the advice for a user who sets it."""

OPERATIONAL = (
    "env.concurrency",
    "env.step_timeout",
    "env.max_faults",
    "env.replay",
    "env.accept_new_code",
    "checkpoint",
    "eval",
    "data",  # the dataset may move, since the run checks its hash
    "changes",
    "repeats",
    "callbacks",
    "stop_at",
    "track",
)
"""Keys and tables that may differ when a run resumes. They change the weights only through logged changes."""


def is_under(key: str, *names: str) -> bool:
    """Whether a dotted key is one of these names, or is inside one of these tables."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def is_operational(key: str) -> bool:
    return is_under(key, *OPERATIONAL)
