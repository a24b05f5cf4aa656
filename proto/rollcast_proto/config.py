"""The settings that every run has. Each algorithm adds a table of its own."""

import math
import re
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from rollcast_proto.arguments import untagged
from rollcast_proto.secrets import without_secrets
from rollcast_proto.spaces import EnvSpec, Part

Settings = dict[str, Any]
"""The keys that a user set, nested like `Config`. Presets fill in the rest."""

_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([kmgb]?)", re.IGNORECASE)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9}


def read_count(value: Any) -> Any:
    if isinstance(value, str):
        grouped = re.fullmatch(r"\d{1,3}(,\d{3}){2,}", value)  # one comma could be a decimal one
        match = _COUNT.fullmatch(value.replace(",", "") if grouped else value.strip())
        number = Decimal(match[1]) * _UNITS[match[2].lower()] if match else None
        if number is None or number % 1:
            raise ValueError("it must be a whole number, such as 5000, 1e6 or 1M")
        return int(number)
    return read_number(value)


def read_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _stickiness(value: Any) -> Any:
    return 0.25 * value if isinstance(value, bool) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | dict) else value


Whole = Annotated[int, BeforeValidator(read_count), Field(ge=0, lt=2**63)]
Count = Annotated[int, BeforeValidator(read_count), Field(ge=1, lt=2**63)]
Real = Annotated[float, BeforeValidator(read_number), Field(allow_inf_nan=False)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Listed = BeforeValidator(_listed)


def _key(default: Any, description: str) -> Any:
    return Field(default, description=description)


def _named(value: Any) -> Any:
    if not isinstance(value := _listed(value), list | tuple):
        return value
    entries = [{"name": entry} if isinstance(entry, str) else entry for entry in value]
    if any(isinstance(entry, dict) and not isinstance(entry.get("name"), str) for entry in entries):
        raise ValueError('each wrapper needs a name, as in { name = "gymnasium.wrappers:ClipAction" }')
    return entries


def _meaningful(value: Any) -> Any:
    untagged(value)
    return value


Arguments = Annotated[dict[str, Any], AfterValidator(_meaningful)]
Wrappers = Annotated[list[dict[str, Any]], BeforeValidator(_named), AfterValidator(_meaningful)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="constants")

    def __repr_args__(self) -> Any:
        return without_secrets(dict(super().__repr_args__())).items()


MOST_ITEMS = 1 << 20


class EnvConfig(Table):
    id: str = _key("", "A Gymnasium id, `module:Id`, `module:factory` or `path/to/file.py:factory`.")
    kwargs: Arguments = _key({}, "Keyword arguments for the env or its factory.")
    wrappers: Wrappers = _key(
        [],
        'Innermost first, each `{ name = "module:Class", ... }`. Lists reach it as tuples, '
        "or as arrays where it is annotated so.",
    )
    vector: bool = _key(
        False, "Each group is one simulator: a Gymnasium `VectorEnv`, or an rsl_rl, gymnax or Brax env."
    )
    exclusive: bool = _key(
        False, "A process makes the env once, and gives it the policy's actions alone. Not exact."
    )
    count: Count = _key(16, "The number of envs. Unset, fewer if a horizon's observations would pass 1 GiB.")
    # In groups of four, a quick env pays little for the calls, and a slow one spreads over the cores.
    group_size: Count = _key(4, "Envs stepped together. Unset, it follows `env.count`.")
    max_episode_steps: Count | None = _key(None, "A time limit in agent steps, in place of the env's own.")
    frame_stack: Annotated[Count, Field(le=4096)] = _key(
        1, "How many of the latest observations the policy sees."
    )
    frame_padding: Literal["first", "zeros"] | list[Real] = _key(
        "first",
        "What fills a stack at an episode's start: copies of the `first` frame, `zeros`, or a list of one "
        "frame's numbers. The list leaves out images and discrete parts, which are padded with zeros.",
    )
    max_items: Annotated[Count, Field(le=MOST_ITEMS)] | None = _key(
        None,
        "The most items, nodes or edges of an observation, and the most bytes of a text whose space sets no "
        "small limit. Unset, Rollcast guesses a bound and doubles it whenever that is too low.",
    )
    add_timestep: bool = _key(False, "Append the elapsed steps to a 1-D observation.")
    info_keys: Annotated[list[str], Listed] = _key(
        [], "Logged per episode: `key` (its last value), `key:max`, `:min`, `:sum`, `:mean` or `:trace`."
    )
    step_keys: Annotated[list[str], Listed] = _key(
        [], "Info keys whose number at every step reaches horizons and batches, as `infos[key]`; 0 if absent."
    )
    generators: Annotated[list[Literal["numpy", "python", "torch"]], Listed] = _key(
        [], "Global random generators of which each env gets its own stream. Unset, those that it uses."
    )
    concurrency: Count | None = _key(
        None,
        "The most envs of a server that are in a step at once. Unset, all if they mostly wait, and else one.",
    )
    same_seed: Count = _key(
        1, "With `rollout.whole_episodes`, so many neighbouring envs start each episode from the same seed."
    )
    step_timeout: Positive = _key(60.0, "Seconds that one `step` or `reset` may take.")
    max_faults: Whole = _key(5, "Faults in a row, of one env or group, that the run survives.")
    replay: bool = _key(True, "Rebuild a lost group by replaying it. If false, it starts fresh episodes.")
    accept_new_code: bool = _key(
        False, "Resume although your env's or network's code has changed. Not exact."
    )
    # Resolved facts; see `FACTS`.
    item_bounds: dict[str, Count] = {}  # without `max_items`, the first guesses, by observation key
    points_at: str | None = None  # `policy.points_at`, so that the env masks the options with no item
    gives_state: bool = False  # `policy.central_critic`, so that a game sends its state with each step

    @field_validator("info_keys")
    @classmethod
    def _reductions(cls, keys: list[str]) -> list[str]:
        for key in keys:
            if key.partition(":")[2] not in ("", "max", "min", "sum", "mean", "trace"):
                raise ValueError(f"{key!r} must end in :max, :min, :sum, :mean or :trace, or have no colon")
            if key in ("r", "l", "t"):
                raise ValueError("r, l and t are monitor.csv's own columns; rename the key in the env")
        return list(dict.fromkeys(keys))

    @field_validator("step_keys")
    @classmethod
    def _once_each(cls, keys: list[str]) -> list[str]:
        return list(dict.fromkeys(keys))


class AtariConfig(Table):
    size: Annotated[Count, Field(ge=16)] = _key(84, "The side of the square grey frame.")
    frame_skip: Count = _key(4, "Emulator frames per step.")
    sticky_actions: Annotated[Fraction | None, BeforeValidator(_stickiness)] = _key(
        None, "The chance that a frame repeats the last action; true is 0.25. Unset, the id's own."
    )
    life_loss: bool = _key(True, "A lost life ends the episode for GAE and memory, not for scores.")
    clip_rewards: bool = _key(True, "Train on the sign of the reward. Scores stay raw.")


class RolloutConfig(Table):
    horizon: Count = _key(64, "Steps of every env per update. Unset, fewer for hundreds of envs.")
    lag: Annotated[Whole, Field(le=8)] = _key(
        0, "How many updates old the weights that act may be. Above 0, envs go on while the learner trains."
    )
    whole_episodes: bool = _key(
        False,
        "Each env plays one episode in a horizon. Unless set, the horizon is then the env's time limit.",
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
    hidden: Annotated[list[Count], Listed] = _key([64, 64], "Widths of the hidden layers.")
    critic_hidden: Annotated[list[Count], Listed] = _key(
        [],
        "Other widths for a critic that shares no layer with the actor. An off-policy one then has ReLU.",
    )
    activation: Activation | None = _key(
        None,
        "Of the hidden layers: `tanh`, `relu`, `leaky_relu`, `elu`, `silu` or `gelu`. "
        "Unset, `relu`, but for PPO without pictures `tanh`, or with `robust_scaling` `elu` in the actor.",
    )
    layer_norm: bool = _key(False, "Normalise each hidden layer before its activation.")
    critic_only: Annotated[list[str], Listed] = _key(
        [],
        "Keys of the observation that only the critic sees. Acting and the export do not need them. "
        "Unset, a vector env's `critic` and the keys that begin with `privileged`.",
    )
    recurrent: Annotated[str, AfterValidator(_core)] = _key(
        "none",
        "The recurrent core: `none`, `lstm`, `gru`, `long` for long delays, "
        "or your own `RecurrentCore` as `file.py:Class`.",
    )
    recurrent_size: Count = _key(64, "The width of the recurrent core.")
    recurrent_place: Literal["before", "after"] | None = _key(
        None,
        "The core comes `before` the hidden layers, beside the observation, or `after` them. Unset, after "
        "for PPO's policy and before for the off-policy ones.",
    )
    head: str | None = _key(None, "Your own `ActionHead`, as `file.py:Class` or `module:Class`.")
    initial_std: Positive = _key(1.0, "The deviation that PPO's Gaussian actions start with.")
    squash: bool | None = _key(
        None, "Box actions pass through tanh, and are not clipped. Unset, true for SAC and false for PPO."
    )
    full_gain_inputs: Whole = _key(
        0,
        "With more inputs than this, PPO's first layer starts smaller, by the root of the ratio, "
        "so that their noise does not drown it; 0 is never.",
    )
    noise_hold: Count = _key(
        1, "While training, parts of a Box action's noise last for up to so many steps, to explore further."
    )
    normalize_obs: bool = _key(True, "Standardise Box observations by running statistics, bar pictures.")
    clip_obs: Positive = _key(10.0, "Without `robust_scaling`, the largest size of a standardised number.")
    normalize_pixels: bool = _key(False, "With `normalize_obs`, standardise pictures too, pixel by pixel.")
    robust_scaling: bool = _key(
        False,
        "Scale observations, and the built-in algorithms' values, in a way that no change of units, "
        "runaway state or rare large reward upsets.",
    )
    scale_actions: bool = _key(True, "PPO's Gaussian spans a Box's finite bounds, as if they were ±1.")
    convolve_floats: bool = _key(
        True, "Convolve Boxes of any range that have a picture's shape, such as depth."
    )
    convolve_tables: bool = _key(
        False, "Convolve every Box from 0 to 1 with sides of 16 or more. If false, it is as any other Box."
    )
    picture_features: Whole = _key(
        0,
        "If set, a picture of 36 pixels or more has the Nature CNN and a ReLU layer so wide, as in "
        "Stable-Baselines3.",
    )
    embed_choices: bool = _key(
        True,
        "Embed a discrete observation whose elements have many options each, in place of a wide one-hot.",
    )
    points_at: str | None = _key(
        None, "The key of a Sequence or a Graph whose items or nodes are the options of the Discrete action."
    )
    item_width: Annotated[Count, Field(le=8192)] = _key(
        32, "The features of each item, node and edge, and of a text."
    )
    item_layers: Annotated[Whole, Field(le=64)] = _key(
        1, "Rounds in which items hear of each other. Unset, one for sets, and three for graphs."
    )
    attention_heads: Whole = _key(0, "With so many heads, a set's items attend to each other; 0 is pooling.")
    central_critic: bool = _key(
        False, "In a game, the critic also sees `env.state()`, or else every agent's observation."
    )
    factory: str | None = _key(None, "`module:function` or `file.py:function` that builds your encoder.")
    raw_inputs: bool | Annotated[list[str], Listed] = _key(
        False, "Keys that reach `policy.factory` as the env gave them, with integers as int64; true is all."
    )
    compile: bool = _key(True, "Replay recorded steps. If false, plain torch acts and trains, more slowly.")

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
    policies: dict[str, str] = _key(
        {},
        'A policy\'s name for each agent, as in `{ "adversary_*" = "hunter" }`. '
        "Unset, those with the same spaces share one.",
    )
    acting: Count = 1  # a resolved fact: the agent steps that one step of an env counts as


class SelfPlayConfig(Table):
    pool: Whole = _key(0, "The most past versions that are kept as opponents; 0 is no self-play.")
    every_steps: Count = _key(20_000, "Steps between two versions that join the pool.")
    latest_share: Fraction = _key(0.5, "The share of games in which the latest version plays both sides.")


def _by_dotted_name(value: Any) -> Any:
    """TOML and `--set` read the name `actions.arm` as a table in a table."""
    if not isinstance(value, dict):
        return value
    flat: dict[str, Any] = {}
    for name, entry in value.items():
        inner = _by_dotted_name(entry).items() if isinstance(entry, dict) else None
        flat |= {name: entry} if inner is None else {f"{name}.{key}": own for key, own in inner}
    return flat


class ColumnsConfig(Table):
    bounds: Annotated[dict[str, list[Any]], BeforeValidator(_by_dotted_name)] = _key(
        {},
        "For data with no env, the range of a Box action by its array's name, as in "
        "`{ actions = [25, 60] }`. Either side may be a list, with a bound for each element.",
    )
    choices: Annotated[dict[str, list[Any]], BeforeValidator(_by_dotted_name)] = _key(
        {},
        "For data with no env, every option of a discrete action or observation, as in "
        "`{ actions = [0, 1, 2] }`, or such a list for each element.",
    )

    @property
    def names(self) -> list[str]:
        return [*self.bounds, *self.choices]

    @field_validator("bounds")
    @classmethod
    def _ranges(cls, bounds: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for name, sides in bounds.items():
            if name.partition(".")[0] != "actions" or len(sides) != 2:
                raise ValueError("it must give [low, high] for actions, or for actions.KEY")
        return bounds

    @field_validator("choices")
    @classmethod
    def _consecutive(cls, choices: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for entry in choices.values():
            for options in entry if entry and isinstance(entry[0], list) else [entry]:
                whole = isinstance(options, list) and options and all(type(own) is int for own in options)
                if not whole or options != list(range(options[0], options[0] + len(options))):
                    raise ValueError("it must list every option, as whole numbers that count up by 1")
        return choices


class EvalConfig(Table):
    every_steps: Whole = _key(0, "Save and play a policy at each multiple of this; 0 is never.")
    episodes: Count = _key(10, "Episodes per evaluation.")
    sample: bool = _key(False, "In those evaluations, sample actions instead of taking the likeliest.")
    video: bool = _key(
        False, "Each evaluation also records an episode. Without `every_steps`, a run then has ten."
    )
    max_steps: Count = _key(27_000, "The step cap that ends a stuck game, if the env has no time limit.")
    kwargs: Arguments = _key({}, "Laid over `env.kwargs` in evaluations.")
    wrappers: Wrappers | None = _key(None, "In place of `env.wrappers` in evaluations; `[]` is none.")
    against: str | None = _key(
        None, "In a game, who takes the other seats: `random`, or a run or a policy file."
    )
    best_by: str = _key(
        "mean_return", "What chooses the `best` policy: this, or an info key. With a leading `-`, the lowest."
    )


class CheckpointConfig(Table):
    every_seconds: NonNegative = _key(60.0, "The least time between checkpoints; 0 is every update.")
    keep: Count = _key(3, "Checkpoints kept.")
    accept_damage: bool = _key(False, "Resume without the replay chunks that are damaged. Not exact.")


class LearnerConfig(Table):
    threads: Annotated[Count, Field(le=1024)] = _key(
        1,
        "Slices of a shard, each for one thread of a CPU. Unset, more for large networks and minibatches.",
    )
    shards: Annotated[Count, Field(le=1024)] = _key(
        1, "Parts of a minibatch. Any number of learners that divides it gives the same weights."
    )
    precision: Literal["float32", "bfloat16"] = _key(
        "float32", "Of the hidden layers in a gradient step: `float32` or `bfloat16`."
    )
    tf32: bool = _key(
        False, "On a GPU, let the learner's float32 products round to ten bits, which is quicker."
    )


class InferenceConfig(Table):
    slots: Count = _key(1, "Groups per forward pass. Unset, as many as suit the network and the device.")


class Extension(Table):
    at: Whole
    planned: Count


class Config(Table):
    algo: str = _key(
        "ppo",
        "`ppo`, `sac`, `crossq`, `oac`, `dqn`, `bc`, `iql`, `distil`, "
        "or your own as `file.py:Class` or `module:Class`.",
    )
    steps: Count = _key(
        300_000, "Steps to train for, rounded up to whole horizons. Unset, more for hundreds of envs."
    )
    seed: Whole = _key(0, "The seed of every random number in the run.")
    init_from: str | None = _key(
        None, "A run or a policy file that gives the first weights, and the network's settings."
    )
    data: str | None = _key(
        None, "A Minari data set or an `.npz` file: all that `bc` and `iql` learn from, or demonstrations."
    )
    callbacks: Annotated[list[str], Listed] = _key([], "`file.py:function`s, called after every update.")
    stop_at: Real | None = _key(None, "Stop once `mean_return` reaches this, over ten episodes or more.")
    track: Annotated[list[Literal["mlflow", "wandb"]], Listed] = _key(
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
    extensions: list[Extension] = []  # until step `at`, schedules aimed at `planned` steps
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


FACTS = {
    "env.item_bounds": "To bound the items, set env.max_items.",
    "env.points_at": "Set policy.points_at instead.",
    "env.gives_state": "Set policy.central_critic instead.",
    "agents.acting": "It follows from the game.",
    "extensions": "To extend a run, resume it with a larger --steps.",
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
