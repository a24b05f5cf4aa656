"""The settings that every run has. Each algorithm adds a table of its own."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from rollcast_proto.columns import ColumnsConfig
from rollcast_proto.config_types import (
    Arguments,
    Count,
    Dotted,
    Fraction,
    Listed,
    NonNegative,
    Positive,
    Real,
    Table,
    Whole,
    Wrappers,
    key,
)
from rollcast_proto.spaces import EnvSpec, Part

Settings = dict[str, Any]
"""The keys that a user set, nested like `Config`. Presets fill in the rest."""

MOST_ITEMS = 1 << 20


class EnvConfig(Table):
    id: str = key("", "A Gymnasium id, `module:Id`, `module:factory` or `path/to/file.py:factory`.")
    kwargs: Arguments = key({}, "Keyword arguments for the env or its factory.")
    wrappers: Wrappers = key(
        [],
        'Innermost first, each `{ name = "module:Class", ... }`. Lists reach it as tuples, '
        "or as arrays where it is annotated so.",
    )
    vector: bool = key(
        False, "Each group is one simulator: a Gymnasium `VectorEnv`, or an rsl_rl, gymnax or Brax env."
    )
    exclusive: bool = key(
        False, "A process makes the env once, and gives it the policy's actions alone. Not exact."
    )
    count: Count = key(16, "The number of envs. Unset, fewer if a horizon's observations would pass 1 GiB.")
    # In groups of four, a quick env pays little for the calls, and a slow one spreads over the cores.
    group_size: Count = key(4, "Envs stepped together. Unset, it follows `env.count`.")
    max_episode_steps: Count | None = key(None, "A time limit in agent steps, in place of the env's own.")
    frame_stack: Annotated[Count, Field(le=4096)] = key(
        1, "How many of the latest observations the policy sees."
    )
    frame_padding: Literal["first", "zeros"] | list[Real] = key(
        "first",
        "What fills a stack at an episode's start: copies of the `first` frame, `zeros`, or a list of one "
        "frame's numbers. The list leaves out images and discrete parts, which are padded with zeros.",
    )
    max_items: Annotated[Count, Field(le=MOST_ITEMS)] | None = key(
        None,
        "The most items, nodes or edges of an observation, and the most bytes of a text whose space sets no "
        "small limit. Unset, Rollcast guesses a bound and doubles it whenever that is too low.",
    )
    add_timestep: bool = key(False, "Append the elapsed steps to a 1-D observation.")
    info_keys: Annotated[list[str], Listed] = key(
        [], "Logged per episode: `key` (its last value), `key:max`, `:min`, `:sum`, `:mean` or `:trace`."
    )
    step_keys: Annotated[list[str], Listed] = key(
        [], "Info keys whose number at every step reaches horizons and batches, as `infos[key]`; 0 if absent."
    )
    generators: Annotated[list[Literal["numpy", "python", "torch"]], Listed] = key(
        [], "Global random generators of which each env gets its own stream. Unset, those that it uses."
    )
    concurrency: Count | None = key(
        None,
        "The most envs of a server that are in a step at once. Unset, all if they mostly wait, and else one.",
    )
    same_seed: Count = key(
        1, "With `rollout.whole_episodes`, so many neighbouring envs start each episode from the same seed."
    )
    step_timeout: Positive = key(60.0, "Seconds that one `step` or `reset` may take.")
    max_faults: Whole = key(5, "Faults in a row, of one env or group, that the run survives.")
    replay: bool = key(True, "Rebuild a lost group by replaying it. If false, it starts fresh episodes.")
    accept_new_code: bool = key(False, "Resume although your env's or network's code has changed. Not exact.")
    # Resolved facts; see `FACTS`.
    item_bounds: dict[str, Count] = Field(default={})  # without `max_items`, the first guesses
    points_at: str | None = None  # `policy.points_at`, so that the env masks the options with no item
    gives_state: bool = False  # `policy.central_critic`, so that a game sends its state with each step

    @field_validator("info_keys")
    @classmethod
    def _reductions(cls, keys: list[str]) -> list[str]:
        for name in keys:
            if name.partition(":")[2] not in ("", "max", "min", "sum", "mean", "trace"):
                raise ValueError(f"{name!r} must end in :max, :min, :sum, :mean or :trace, or have no colon")
            if name in ("r", "l", "t"):
                raise ValueError("r, l and t are monitor.csv's own columns; rename the key in the env")
        return list(dict.fromkeys(keys))

    @field_validator("step_keys")
    @classmethod
    def _once_each(cls, keys: list[str]) -> list[str]:
        return list(dict.fromkeys(keys))


def _stickiness(value: Any) -> Any:
    return 0.25 * value if isinstance(value, bool) else value


class AtariConfig(Table):
    size: Annotated[Count, Field(ge=16)] = key(84, "The side of the square grey frame.")
    frame_skip: Count = key(4, "Emulator frames per step.")
    sticky_actions: Annotated[Fraction | None, BeforeValidator(_stickiness)] = key(
        None, "The chance that a frame repeats the last action; true is 0.25. Unset, the id's own."
    )
    life_loss: bool = key(True, "A lost life ends the episode for GAE and memory, not for scores.")
    clip_rewards: bool = key(True, "Train on the sign of the reward. Scores stay raw.")


class RolloutConfig(Table):
    horizon: Count = key(64, "Steps of every env per update. Unset, fewer for hundreds of envs.")
    lag: Annotated[Whole, Field(le=8)] = key(
        0, "How many updates old the weights that act may be. Above 0, envs go on while the learner trains."
    )
    whole_episodes: bool = key(
        False,
        "Each env plays one episode in a horizon. Unless set, the horizon is then the env's time limit.",
    )
    sticky_steps: Whole = key(
        0,
        "For this many steps, a fading share of the envs hold the noise of their Box actions. "
        "Unset, a little longer than `ppo.novelty_steps`.",
    )
    greedy_from: Whole = key(
        0,
        "The step from which envs get no noise, which fades over the preceding third; 0 is never. "
        "It is for off-policy algorithms. Unset, with `limits`, 75% of the run.",
    )


MOST_ONE_HOT = 1024
LEAST_EMBEDDED_OPTIONS = 32
EMBEDDING_WIDTH = 32

NETWORK_CODE = ("factory", "recurrent", "head")
"""The keys of `policy` that may name a user's code."""

Activation = Literal["tanh", "relu", "leaky_relu", "elu", "silu", "gelu"]


def _core(name: str) -> str:
    if name not in ("none", "lstm", "gru", "long") and ":" not in name:
        raise ValueError("it must be none, lstm, gru, long, or your own RecurrentCore as file.py:Class")
    return name


class PolicyConfig(Table):
    hidden: Annotated[list[Count], Listed] = key([64, 64], "Widths of the hidden layers.")
    critic_hidden: Annotated[list[Count], Listed] = key(
        [],
        "Other widths for a critic that shares no layer with the actor. An off-policy one then has ReLU.",
    )
    activation: Activation | None = key(
        None,
        "Of the hidden layers: `tanh`, `relu`, `leaky_relu`, `elu`, `silu` or `gelu`. "
        "Unset, `relu`, but for PPO without pictures `tanh`, or with `robust_scaling` `elu` in the actor.",
    )
    layer_norm: bool = key(False, "Normalise each hidden layer before its activation.")
    critic_only: Annotated[list[str], Listed] = key(
        [],
        "Keys of the observation that only the critic sees. Acting and the export do not need them. "
        "Unset, a vector env's `critic` and the keys that begin with `privileged`.",
    )
    recurrent: Annotated[str, AfterValidator(_core)] = key(
        "none",
        "The recurrent core: `none`, `lstm`, `gru`, `long` for long delays, "
        "or your own `RecurrentCore` as `file.py:Class`.",
    )
    recurrent_size: Count = key(64, "The width of the recurrent core.")
    recurrent_place: Literal["before", "after"] | None = key(
        None,
        "The core comes `before` the hidden layers, beside the observation, or `after` them. Unset, after "
        "for PPO's policy and before for the off-policy ones.",
    )
    head: str | None = key(None, "Your own `ActionHead`, as `file.py:Class` or `module:Class`.")
    initial_std: Positive = key(1.0, "The deviation that PPO's Gaussian actions start with.")
    squash: bool | None = key(
        None, "Box actions pass through tanh, and are not clipped. Unset, true for SAC and false for PPO."
    )
    full_gain_inputs: Whole = key(
        0,
        "With more inputs than this, PPO's first layer starts smaller, by the root of the ratio, "
        "so that their noise does not drown it; 0 is never.",
    )
    noise_hold: Count = key(
        1, "While training, parts of a Box action's noise last for up to so many steps, to explore further."
    )
    normalize_obs: bool = key(True, "Standardise Box observations by running statistics, bar pictures.")
    clip_obs: Positive = key(10.0, "Without `robust_scaling`, the largest size of a standardised number.")
    normalize_pixels: bool = key(False, "With `normalize_obs`, standardise pictures too, pixel by pixel.")
    robust_scaling: bool = key(
        False,
        "Scale observations, and the built-in algorithms' values, in a way that no change of units, "
        "runaway state or rare large reward upsets.",
    )
    scale_actions: bool = key(True, "PPO's Gaussian spans a Box's finite bounds, as if they were ±1.")
    convolve_floats: bool = key(
        True, "Convolve Boxes of any range that have a picture's shape, such as depth."
    )
    convolve_tables: bool = key(
        False, "Convolve every Box from 0 to 1 with sides of 16 or more. If false, it is as any other Box."
    )
    picture_features: Whole = key(
        0,
        "If set, a picture of 36 pixels or more has the Nature CNN and a ReLU layer so wide, as in "
        "Stable-Baselines3.",
    )
    embed_choices: bool = key(
        True,
        "Embed a discrete observation whose elements have many options each, in place of a wide one-hot.",
    )
    points_at: str | None = key(
        None, "The key of a Sequence or a Graph whose items or nodes are the options of the Discrete action."
    )
    item_width: Annotated[Count, Field(le=8192)] = key(
        32, "The features of each item, node and edge, and of a text."
    )
    item_layers: Annotated[Whole, Field(le=64)] = key(
        1, "Rounds in which items hear of each other. Unset, one for sets, and three for graphs."
    )
    attention_heads: Whole = key(0, "With so many heads, a set's items attend to each other; 0 is pooling.")
    central_critic: bool = key(
        False, "In a game, the critic also sees `env.state()`, or else every agent's observation."
    )
    factory: str | None = key(None, "`module:function` or `file.py:function` that builds your encoder.")
    raw_inputs: bool | Annotated[list[str], Listed] = key(
        False, "Keys that reach `policy.factory` as the env gave them, with integers as int64; true is all."
    )
    compile: bool = key(True, "Replay recorded steps. If false, plain torch acts and trains, more slowly.")

    @property
    def own_code(self) -> dict[str, str]:
        """By key, the parts of the network that are the user's."""
        return {key: name for key in NETWORK_CODE if ":" in (name := getattr(self, key) or "")}

    @property
    def standard_pixels(self) -> bool:
        return self.normalize_obs and self.normalize_pixels

    def convolves(self, part: Part) -> bool:
        """Whether the built-in encoder takes this part for an image."""
        if part.kind == "image" and (part.high[0] != 1 or self.convolve_tables):
            return True
        return self.convolve_floats and part.image_shape is not None

    def embeds(self, part: Part) -> bool:
        many = sum(part.sizes) > max(MOST_ONE_HOT, LEAST_EMBEDDED_OPTIONS * part.size)
        return part.kind == "choice" and many and self.embed_choices and not self.factory

    def leaves_raw(self, part: Part) -> bool:
        keys = self.raw_inputs
        return keys if isinstance(keys, bool) else any(part.is_under(key) for key in keys)

    def input_width(self, part: Part) -> int:
        """About how many features one frame of it is to the first layer, or as much work."""
        if part.padded:
            return part.shape[0] * (1 if part.kind == "text" else self.item_width)
        if self.embeds(part) or self.leaves_raw(part):
            return part.size * (EMBEDDING_WIDTH if self.embeds(part) else 1)
        return sum(part.sizes) or part.size

    def hides(self, part: Part) -> bool:
        """Whether this part of the observation is kept from the actor."""
        return part.central or any(part.is_under(key) for key in self.critic_only)


class AgentsConfig(Table):
    policies: dict[str, str] = key(
        {},
        'A policy\'s name for each agent, as in `{ "adversary_*" = "hunter" }`. '
        "Unset, those with the same spaces share one.",
    )
    acting: Count = 1  # a resolved fact: the agent steps that one step of an env counts as


class SelfPlayConfig(Table):
    pool: Whole = key(0, "The most past versions that are kept as opponents; 0 is no self-play.")
    every_steps: Count = key(20_000, "Steps between two versions that join the pool.")
    latest_share: Fraction = key(0.5, "The share of games in which the latest version plays both sides.")


class EvalConfig(Table):
    every_steps: Whole = key(0, "Save and play a policy at each multiple of this; 0 is never.")
    episodes: Count = key(10, "Episodes per evaluation.")
    sample: bool = key(False, "In those evaluations, sample actions instead of taking the likeliest.")
    video: bool = key(
        False, "Each evaluation also records an episode. Without `every_steps`, a run then has ten."
    )
    max_steps: Count = key(27_000, "The step cap that ends a stuck game, if the env has no time limit.")
    kwargs: Arguments = key({}, "Laid over `env.kwargs` in evaluations.")
    wrappers: Wrappers | None = key(None, "In place of `env.wrappers` in evaluations; `[]` is none.")
    against: str | None = key(
        None, "In a game, who takes the other seats: `random`, or a run or a policy file."
    )
    best_by: str = key(
        "mean_return", "What chooses the `best` policy: this, or an info key. With a leading `-`, the lowest."
    )


class CheckpointConfig(Table):
    every_seconds: NonNegative = key(60.0, "The least time between checkpoints; 0 is every update.")
    keep: Count = key(3, "Checkpoints kept.")
    accept_damage: bool = key(False, "Resume without the replay chunks that are damaged. Not exact.")


class LearnerConfig(Table):
    threads: Annotated[Count, Field(le=1024)] = key(
        1,
        "Slices of a shard, each for one thread of a CPU. Unset, more for large networks and minibatches.",
    )
    shards: Annotated[Count, Field(le=1024)] = key(
        1, "Parts of a minibatch. Any number of learners that divides it gives the same weights."
    )
    precision: Literal["float32", "bfloat16"] = key(
        "float32", "Of the hidden layers in a gradient step: `float32` or `bfloat16`."
    )
    tf32: bool = key(
        False, "On a GPU, let the learner's float32 products round to ten bits, which is quicker."
    )


class InferenceConfig(Table):
    slots: Count = key(1, "Groups per forward pass. Unset, as many as suit the network and the device.")


class Extension(Table):
    at: Whole
    planned: Count


class Config(Table):
    algo: str = key(
        "ppo",
        "`ppo`, `sac`, `crossq`, `oac`, `dqn`, `bc`, `iql`, `distil`, "
        "or your own as `file.py:Class` or `module:Class`.",
    )
    steps: Count = key(
        300_000, "Steps to train for, rounded up to whole horizons. Unset, more for hundreds of envs."
    )
    seed: Whole = key(0, "The seed of every random number in the run.")
    init_from: str | None = key(
        None, "A run or a policy file that gives the first weights, and the network's settings."
    )
    data: str | None = key(
        None, "A table, an `.npz`, an HDF5 file or a Minari data set: for `bc` and `iql`, or demonstrations."
    )
    held_out: Annotated[Fraction, Field(le=0.5)] = key(
        0.0, "The share of `data` that is kept out of training, to choose `best`. Unset, 0.1 with no env."
    )
    limits: Annotated[dict[str, Real], Dotted] = key(
        {}, "By info key, the most that it may sum to in an episode, on average, as in `{ cost = 25 }`."
    )
    callbacks: Annotated[list[str], Listed] = key([], "`file.py:function`s, called after every update.")
    stop_at: Real | None = key(None, "Stop once `mean_return` reaches this, over ten episodes or more.")
    track: Annotated[list[Literal["mlflow", "wandb"]], Listed] = key(
        [], "Trackers that get the run's curves."
    )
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
    # Resolved facts; see `FACTS`.
    extensions: list[Extension] = Field(default=[])  # until step `at`, schedules aimed at `planned` steps
    live: bool = False  # it learns from the log of `serve`
    changes: str | None = None  # the log of a steered run's changes, which a new run makes again
    repeats: str | None = (
        None  # the digests of the run whose config.toml was given, which a new run must match
    )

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
        """For messages, what builds the network."""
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
        """How much of the run lay ahead at `horizon`, by the plan of that time."""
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
    "data",  # it may move, since the run holds it to its hash
    "changes",
    "repeats",
    "callbacks",
    "stop_at",
    "track",
)
"""Keys and tables that may differ when a run resumes. They change the weights only through logged changes."""


def is_under(key: str, *names: str) -> bool:
    """Whether a dotted key is one of these names, or lies in one of these tables."""
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def is_operational(key: str) -> bool:
    return is_under(key, *OPERATIONAL)
