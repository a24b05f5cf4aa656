"""The `env` and `atari` tables of the config, which say how to build and step the envs."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from rollcast_proto.config_types import (
    Arguments,
    Count,
    Fraction,
    Listed,
    Positive,
    Real,
    Table,
    Whole,
    Wrappers,
)

MAX_ITEMS = 1 << 20


class EnvConfig(Table):
    id: str = ""
    """The env, as a Gymnasium id, `module:Id`, `module:factory` or `path/to/file.py:factory`."""
    kwargs: Arguments = {}
    """Keyword arguments for the env or its factory."""
    wrappers: Wrappers = []
    """Wrappers to apply, innermost first, each as `{ name = "module:Class", ... }`. A list argument arrives
    as a tuple, or as an array if the wrapper annotates it as one."""
    vector: bool = False
    """Whether each group is one simulator: a Gymnasium `VectorEnv`, or an rsl_rl, gymnax or Brax env."""
    exclusive: bool = False
    """Create the env only once per process, and send it only the policy's actions, as real hardware needs.
    The run is not exact."""
    count: Count = 16
    """The number of parallel envs. The default is lowered if a horizon's observations would exceed 1 GiB."""
    # Groups of four keep the overhead per call low for a fast env, and spread a slow one over the cores.
    group_size: Count = 4
    """The number of envs that are stepped together. The default depends on `env.count`."""
    max_episode_steps: Count | None = None
    """An episode's time limit in agent steps, which replaces the env's own."""
    frame_stack: Annotated[Count, Field(le=4096)] = 1
    """The number of recent observations that are stacked as the policy's input."""
    frame_padding: Literal["first", "zeros"] | list[Real] = "first"
    """What fills the frame stack at an episode's start: copies of the `first` frame, `zeros`, or a list of
    one frame's values. The list omits images and discrete parts, which get zeros."""
    max_items: Annotated[Count, Field(le=MAX_ITEMS)] | None = None
    """The maximum number of items, nodes or edges in an observation, and of bytes in a text with no small
    limit of its own. If unset, Rollcast guesses a bound, and doubles it when needed."""
    add_timestep: bool = False
    """Append the episode's step count to a 1-D observation."""
    info_keys: Annotated[list[str], Listed] = []
    """Info keys to log per episode, as `key` (its last value), `key:max`, `:min`, `:sum`, `:mean` or
    `:trace`."""
    step_keys: Annotated[list[str], Listed] = []
    """Info keys whose value at every step reaches horizons and batches, as `infos[key]`. A missing value is
    0."""
    generators: Annotated[list[Literal["numpy", "python", "torch"]], Listed] = []
    """The global random generators of which each env gets its own stream. The default is those it uses."""
    concurrency: Count | None = None
    """The maximum number of a server's envs that are inside `step` at once. If unset, it is all of them if
    they mostly wait, and otherwise one."""
    same_seed: Count = 1
    """With `rollout.whole_episodes`, the number of neighbouring envs that share each episode's seed."""
    step_timeout: Positive = 60.0
    """The time limit for one `step` or `reset`, in seconds."""
    max_faults: Whole = 5
    """The number of consecutive failures of one env or group that the run survives."""
    replay: bool = True
    """Rebuild a lost group by replaying its actions. If false, the group starts new episodes."""
    accept_new_code: bool = False
    """Resume even though the code of your env, network or algorithm has changed. The run is not exact."""
    # Set by Rollcast; see `config.FACTS`.
    item_bounds: dict[str, Count] = {}  # without `max_items`, the initial guesses
    points_at: str | None = None  # `policy.points_at`, so that the env masks actions with no item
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


def _sticky_probability(value: Any) -> Any:
    return 0.25 * value if isinstance(value, bool) else value


class AtariConfig(Table):
    size: Annotated[Count, Field(ge=16)] = 84
    """The side of the square greyscale frame, in pixels."""
    frame_skip: Count = 4
    """The number of emulator frames per agent step."""
    sticky_actions: Annotated[Fraction | None, BeforeValidator(_sticky_probability)] = None
    """The probability that a frame repeats the previous action. True means 0.25. If unset, the id decides."""
    life_loss: bool = True
    """Treat a lost life as terminal for value targets and the hidden state, but not for logged returns."""
    clip_rewards: bool = True
    """Train on the sign of the reward. Logged returns stay unclipped."""
