"""One horizon of every env, joined from its fragments in group order."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from rollcast_policy.compiler.comparison import acting_difference
from rollcast_proto import mapping
from rollcast_proto.config import Config
from rollcast_proto.fragments import executed_actions, joined_infos, places_by_fragment
from rollcast_proto.messages import End, Fragment
from rollcast_proto.packing import padding_frame
from rollcast_proto.schema import EXTRAS, INFOS, Schema, grouped, ungrouped
from rollcast_proto.spaces import Array, EnvSpec

Copied = Callable[[Fragment], None]


def stack_frames(frames: Any, index: Any) -> Any:
    """Observations [B, ...] from `frames` [F, ...] and `index` [B, K], for arrays and tensors alike."""
    flat = index.reshape(-1)
    chosen = frames.take(flat, 0) if isinstance(frames, np.ndarray) else frames.index_select(0, flat)
    return chosen.reshape(len(index), index.shape[1] * frames.shape[1], *frames.shape[2:])


class Horizon:
    """The rollout that one update trains on: T steps of N envs, as NumPy arrays [T, N, ...].

    Each frame is held once, in `frames`. `seen[t, n]` lists the frames of the observation that step t
    acted on, and `reached[t, n]` those of the next, which at an episode's end is the final observation.
    """

    padded = False
    """Whether many of its steps may be invalid, as in a game or with `rollout.whole_episodes`."""
    env_attributes: dict[str, Any]
    """The env attributes that are set for the episodes that begin in this horizon."""

    # The columns of the step's schema:
    actions: Array
    log_probs: Array
    values: Array
    ends: Array
    active: Array
    infos: dict[str, Array]
    extras: dict[str, Array]
    masks: Array | None = None
    next_masks: Array | None = None
    agent_rewards: Array  # in a horizon of games
    agent_ends: Array

    episode_infos: list[dict[str, Any]]
    logged: dict[str, float]
    first_state: Array | None = None
    last_state: Array | None = None
    bootstrap_states: Array | None = None
    next_seen: Array | None = None
    """[N, K]: the frames of the observation that the next horizon starts with, if it shares them."""
    acting_difference = 0
    episodes: list[tuple[float, int]] | None = None
    """The score and the length of each episode that ends, where a column holds pieces of many."""

    def __init__(
        self, config: Config, spec: EnvSpec, fragments: Sequence[Fragment], copied: Copied = lambda _: None
    ) -> None:
        """Each fragment is passed to `copied` once its frames are no longer needed."""
        names = fragments[0].columns
        columns = {name: np.concatenate([own.columns[name] for own in fragments], 1) for name in names}
        self._take(fragments[0].horizon, columns, spec.family == "atari" and config.atari.clip_rewards)
        self.padded = config.rollout.whole_episodes
        self.acting_difference = max(acting_difference(fragment.acting_errors) for fragment in fragments)
        sizes = [len(fragment.seeds) for fragment in fragments]
        for first, fragment in zip(itertools.accumulate(sizes, initial=0), fragments, strict=False):
            self.fresh[[first + row for row in fragment.fresh]] = True
        self.episode_infos = joined_infos(fragments, self.ends)

        if any(own.executed_actions is not None for own in fragments):
            self.executed_actions: Array = np.concatenate([executed_actions(own) for own in fragments], 1)

        logged = [fragment.logged for fragment in fragments]
        self.logged = {
            name: statistics.fmean(own[name] for own in logged if name in own)
            for name in dict.fromkeys(itertools.chain(*logged))
        }

        depth, (steps, count) = config.env.frame_stack, self.ends.shape
        has_final = (self.ends == End.TERMINATED) | self.truncated
        final_places = places_by_fragment(has_final, sizes)
        regular_frames = (depth + steps) * count  # the final frames and any padding come after these
        padding = padding_frame(spec.observation, config.env)
        self.frames = _pools(fragments, padding, copied)
        restarts = (self.ends >= End.TERMINATED) | ~self.active
        stacks = _stack_index(restarts, depth, len(self.frames[0]) - 1 if padding else None)
        self.seen = stacks[:-1]
        self.reached = stacks[1:].copy()
        self.reached[has_final] = np.column_stack(
            [self.seen[has_final][:, 1:], regular_frames + final_places]
        )
        self.next_seen = stacks[-1]

        self.bootstrapped = self.truncated.copy()
        """Where the next value is not that of the next step: truncations, and the horizon's end."""
        self.bootstrapped[-1] |= ~self.cleared[-1]
        if fragments[0].first_state is not None:
            self.first_state, self.last_state, final_states = (
                np.concatenate([getattr(fragment, name) for fragment in fragments])
                for name in ("first_state", "last_state", "final_states")
            )
            places = np.broadcast_to(np.arange(count), self.ends.shape).copy()
            places[has_final] = count + final_places
            self.bootstrap_states = np.concatenate([self.last_state, final_states])[places[self.bootstrapped]]

    @classmethod
    def of_columns(cls, number: int, columns: dict[str, Array], frames: list[Array]) -> Self:
        """Steps that come from no fragments. Their caller then says which frames they have seen."""
        horizon = cls.__new__(cls)
        horizon._take(number, columns, clips=False)
        horizon.frames = frames
        return horizon

    @classmethod
    def empty(cls, schema: Schema, number: int) -> Self:
        """A horizon with no steps, for a run that trains on a dataset alone."""
        steps = 0, schema.config.env.count
        columns = {name: np.zeros((*steps, *own.shape), own.dtype) for name, own in schema.columns.items()}
        frames = [np.zeros((0, *part.wire_shape), part.wire_dtype) for part in schema.spec.observation]
        horizon = cls.of_columns(number, columns, frames)
        horizon.seen = horizon.reached = np.zeros((*steps, schema.config.env.frame_stack), np.int64)
        return horizon

    def _take(self, number: int, columns: dict[str, Array], clips: bool) -> None:
        """Make each column an attribute, and add what follows from the columns alone."""
        vars(self).update(grouped(columns))
        self.number = number
        self.executed_actions = self.actions
        """The `actions`, but for those that the env has replaced and reported as `executed_action`."""
        self.raw_rewards = columns["rewards"]
        """The env's own rewards, from which the returns are reported."""
        self.env_rewards: Array = np.sign(self.raw_rewards) if clips else self.raw_rewards
        self.rewards = self.env_rewards.copy()
        """The rewards to train on, which are what `Algorithm.rewards` has returned."""
        self.terminated = (self.ends == End.TERMINATED) | (self.ends == End.LIFE_LOST)
        self.truncated = self.ends == End.TRUNCATED
        self.valid = self.active & (self.ends != End.FAULT)
        """The steps that may be trained on."""
        self.cleared = ~self.active | (self.ends != End.NONE)
        """Where the hidden state is zero after the step."""
        self.fresh = np.zeros(self.ends.shape[1], bool)
        """[N]: the envs whose episodes were abandoned before this horizon."""
        self.episode_infos = []
        """An info for each episode that ended, in (step, env) order, or none if all would be empty."""
        self.logged = {}
        """What the simulator logged about all its envs, as means over the horizon."""

    def columns(self, *names: str) -> dict[str, Array]:
        """The named columns that exist, and all infos and extras, by their names in the schema."""
        fields = {name: getattr(self, name) for name in (*names, INFOS, EXTRAS)}
        return {name: column for name, column in ungrouped(fields).items() if column is not None}

    def ages(self, before: Array, ends: Array | None = None) -> Array:
        """[T + 1, N]: the steps that came before each one in its episode, given the last horizon's last.

        The count starts again after the `ends` [T, N], which are by default where the state is `cleared`.
        """
        steps = np.arange(len(self.ends) + 1)[:, None]
        first = -before * ~self.fresh
        restarts = np.where(self.cleared if ends is None else ends, steps[1:], first)
        ages: Array = steps - np.maximum.accumulate(np.vstack([first, restarts]))
        return ages

    def parts(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Its arrays by name, and the rest as JSON."""
        fields = ungrouped(vars(self) | {f"frames{place}": own for place, own in enumerate(self.frames)})
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        others = {name: value for name, value in fields.items() if name not in arrays}
        return arrays, others | {"frames": len(self.frames)}

    @classmethod
    def from_parts(cls, arrays: dict[str, Array], others: dict[str, Any]) -> Self:
        horizon = cls.__new__(cls)
        frames = [arrays.pop(f"frames{place}") for place in range(others["frames"])]
        vars(horizon).update(grouped(arrays | others), frames=frames)
        return horizon

    @cached_property
    def observations(self) -> list[Array]:
        """For each part of the observation, what each step acted on: [T, N, ...]."""
        return self._by_step(self.seen)

    @cached_property
    def next_observations(self) -> list[Array]:
        """The observation that each step led to. At an episode's end, that is its final observation."""
        return self._by_step(self.reached)

    def _by_step(self, index: Array) -> list[Array]:
        parts = (stack_frames(frames, index.reshape(-1, index.shape[2])) for frames in self.frames)
        return [part.reshape(*self.ends.shape, *part.shape[1:]) for part in parts]


def _stack_index(restarts: Array, depth: int, padding: int | None) -> Array:
    """[T + 1, N, K]: the frames of each observation, among frames that are flat [(K + T) × N].

    `restarts` [T, N] is true where a new episode follows the step. No index goes back before its first
    frame: the stack is filled with the frame numbered `padding`, or else with that first one.
    """
    steps, count = restarts.shape
    episode_start = np.zeros((steps + 1, count), np.int64)
    episode_start[1:] = np.where(restarts, np.arange(depth, depth + steps)[:, None], 0)
    np.maximum.accumulate(episode_start, 0, out=episode_start)
    times, first = np.arange(steps + 1)[:, None, None] + np.arange(depth), episode_start[..., None]
    index: Array = np.maximum(times, first) * count + np.arange(count)[:, None]
    if padding is not None:
        index[times < first] = padding
    return index


def _pools(fragments: Sequence[Fragment], padding: list[Array] | None, copied: Copied) -> list[Array]:
    """For each part, the regular frames, flat [(K + T) × N], then the final frames and any padding."""
    pools, regular = [], []
    steps, count = len(fragments[0].frames[0]), sum(len(fragment.seeds) for fragment in fragments)
    for part, first in enumerate(fragments[0].frames):
        last = [fragment.finals[part] for fragment in fragments] + ([padding[part][None]] if padding else [])
        pools.append(
            pool := mapping.zeros((steps * count + sum(map(len, last)), *first.shape[2:]), first.dtype)
        )
        regular.append(pool[: steps * count].reshape(steps, count, *first.shape[2:]))
        np.concatenate(last, out=pool[steps * count :])
    end = 0
    for fragment in fragments:
        envs = slice(end, end := end + len(fragment.seeds))
        for part, frames in enumerate(regular):
            frames[:, envs] = fragment.frames[part]
        copied(fragment)
    return pools
