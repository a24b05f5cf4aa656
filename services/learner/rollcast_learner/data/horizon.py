"""One horizon of every env, joined from its fragments in group order."""

import itertools
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rollcast_proto.config import Config
from rollcast_proto.messages import End, Fragment
from rollcast_proto.packing import padding_frame
from rollcast_proto.spaces import Array, EnvSpec


def stack_frames(frames: Any, index: Any) -> Any:
    """Observations [B, ...] from `frames` [F, ...] and `index` [B, K], for arrays and tensors alike."""
    flat = index.reshape(-1)
    chosen = frames.take(flat, 0) if isinstance(frames, np.ndarray) else frames.index_select(0, flat)
    return chosen.reshape(len(index), index.shape[1] * frames.shape[1], *frames.shape[2:])


class Horizon:
    """T steps of N envs. Arrays are NumPy's, [T, N, ...], and follow the timestep contract of `End`.

    Each frame is held once, in `frames`. `seen[t, n]` lists the frames of the observation that step t
    acted on, and `reached[t, n]` those of the one it led to, which at an episode's end is the true last.
    """

    padded = False
    """Whether many of its steps may be invalid, as in a game."""
    env_attributes: dict[str, Any]
    """Those that have been set by this horizon, for the episodes that begin in it. `TrainState` adds them."""

    def __init__(self, config: Config, spec: EnvSpec, fragments: Sequence[Fragment]) -> None:
        self.number = fragments[0].horizon
        self.acting_difference = max(fragment.acting_difference for fragment in fragments)
        self.masks: Array | None = _joined(fragments, "masks", 1)
        self.next_masks: Array | None = _joined(fragments, "next_masks", 1)
        self.actions: Array = _joined(fragments, "actions", 1)
        self.log_probs: Array = _joined(fragments, "log_probs", 1)
        self.values: Array = _joined(fragments, "values", 1)
        self.ends: Array = _joined(fragments, "ends", 1)
        self.active: Array = _joined(fragments, "active", 1)
        self.first_state: Array | None = _joined(fragments, "first_state", 0)
        self.last_state: Array | None = _joined(fragments, "last_state", 0)

        self._step_keys = config.env.step_keys
        self._step_infos: Array | None = _joined(fragments, "step_infos", 1)

        self.raw_rewards: Array = _joined(fragments, "rewards", 1)
        """The env's own, which make the scores."""
        clips = spec.family == "atari" and config.atari.clip_rewards
        self.env_rewards: Array = np.sign(self.raw_rewards) if clips else self.raw_rewards
        self.rewards = self.env_rewards.copy()
        """Those to train on. The learner puts what `Algorithm.rewards` gives here."""

        self.terminated = (self.ends == End.TERMINATED) | (self.ends == End.LIFE_LOST)
        self.truncated = self.ends == End.TRUNCATED
        self.valid = self.active & (self.ends != End.FAULT)
        """The steps that may be trained on."""
        self.cleared = ~self.active | (self.ends != End.NONE)
        """Where the memory is zero after the step."""
        sizes = [fragment.ends.shape[1] for fragment in fragments]
        self.fresh = np.repeat([fragment.fresh for fragment in fragments], sizes)
        """[N]: the envs whose episodes were abandoned before this horizon."""

        over = self.ends >= End.TERMINATED
        self.episode_infos: list[dict[str, Any]] = []
        """One for each episode that ended, in (step, env) order, or none if all would be empty."""
        if any(fragment.infos for fragment in fragments):
            infos = [
                i for f in fragments for i in f.infos or [{}] * np.count_nonzero(f.ends >= End.TERMINATED)
            ]
            self.episode_infos = [infos[place] for place in _places_by_group(over, sizes)]

        logged = [fragment.logged for fragment in fragments]
        self.logged = {
            name: statistics.fmean(own[name] for own in logged if name in own)
            for name in dict.fromkeys(itertools.chain(*logged))
        }
        """What the simulator logged about all its envs, as means over the horizon."""

        depth, (steps, count) = config.env.frame_stack, self.ends.shape
        has_final = (self.ends == End.TERMINATED) | self.truncated
        final_places = _places_by_group(has_final, sizes)
        regular_frames = (depth + steps) * count  # the true last frames and any padding come after these
        padding = padding_frame(spec.observation, config.env)
        self.frames = [
            _pool(fragments, part, regular_frames, padding) for part in range(len(spec.observation))
        ]
        stacks = _stack_index(over | ~self.active, depth, len(self.frames[0]) - 1 if padding else None)
        self.seen = stacks[:-1]
        self.reached = stacks[1:].copy()
        self.reached[has_final] = np.column_stack(
            [self.seen[has_final][:, 1:], regular_frames + final_places]
        )
        self.next_seen = stacks[-1]
        """[N, K]: the frames of the observation that the next horizon starts with."""

        self.bootstrapped = self.truncated.copy()
        """Where the next value is not that of the next step: truncations, and the horizon's end."""
        self.bootstrapped[-1] |= ~self.cleared[-1]
        self.bootstrap_states: Array | None = None
        if self.first_state is not None:
            places = np.broadcast_to(np.arange(count), self.ends.shape).copy()
            places[has_final] = count + final_places
            states = np.concatenate([_joined(fragments, name, 0) for name in ("last_state", "final_states")])
            self.bootstrap_states = states[places[self.bootstrapped]]

    @classmethod
    def idle(cls, config: Config, spec: EnvSpec, number: int) -> "Horizon":
        """One in which no env has acted, as when a run trains on a data set alone."""
        count, depth = config.env.count, config.env.frame_stack
        zeros = np.zeros((1, count), np.float32)
        fragment = Fragment(
            group=0,
            lease=0,
            horizon=number,
            frames=[np.zeros((depth + 1, count, *p.wire_shape), p.wire_dtype) for p in spec.observation],
            finals=[np.zeros((0, *part.wire_shape), part.wire_dtype) for part in spec.observation],
            actions=np.zeros((1, count, spec.action_width), np.float32),
            log_probs=zeros,
            values=zeros,
            rewards=zeros.astype(np.float64),
            ends=zeros.astype(np.uint8),
            active=zeros.astype(bool),
            seeds=np.zeros(count, np.int64),
            ages=np.zeros(count, np.int64),
            masks=None,
            next_masks=None,
            first_state=None,
            last_state=None,
            final_states=None,
        )
        return cls(config, spec, [fragment])

    @property
    def infos(self) -> dict[str, Array]:
        """For each of `env.step_keys`, what the env's info had at each step."""
        columns = () if self._step_infos is None else np.moveaxis(self._step_infos, 2, 0)
        return dict(zip(self._step_keys, columns, strict=True))

    def ages(self, before: Array) -> Array:
        """[T + 1, N]: the steps that came before each one in its episode, given the last horizon's last."""
        steps = np.arange(len(self.ends) + 1)[:, None]
        first = -before * ~self.fresh
        ages: Array = steps - np.maximum.accumulate(
            np.vstack([first, np.where(self.cleared, steps[1:], first)])
        )
        return ages

    def parts(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """Its arrays by name, and the rest as JSON."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        others = {name: value for name, value in vars(self).items() if name not in arrays}
        arrays |= {f"frames{place}": frames for place, frames in enumerate(self.frames)}
        return arrays, others | {"frames": len(self.frames)}

    @classmethod
    def from_parts(cls, arrays: dict[str, Array], others: dict[str, Any]) -> "Horizon":
        horizon = cls.__new__(cls)
        frames = [arrays.pop(f"frames{place}") for place in range(others["frames"])]
        vars(horizon).update(arrays | others, frames=frames)
        return horizon

    @cached_property
    def observations(self) -> list[Array]:
        """For each part of the observation, what each step acted on: [T, N, ...]."""
        return self._by_step(self.seen)

    @cached_property
    def next_observations(self) -> list[Array]:
        """What each step led to. At an episode's end that is its true last observation."""
        return self._by_step(self.reached)

    def _by_step(self, index: Array) -> list[Array]:
        parts = (stack_frames(frames, index.reshape(-1, index.shape[2])) for frames in self.frames)
        return [part.reshape(*self.ends.shape, *part.shape[1:]) for part in parts]


def _joined(fragments: Sequence[Fragment], name: str, env_axis: int) -> Any:
    pieces = [getattr(fragment, name) for fragment in fragments]
    return None if pieces[0] is None else np.concatenate(pieces, env_axis)


def _places_by_group(flags: Array, group_sizes: Sequence[int]) -> Array:
    """For each true one of `flags` [T, N] in (step, env) order, its place in (group, step, env) order."""
    group_of_env = np.repeat(np.arange(len(group_sizes)), group_sizes)
    groups = group_of_env[np.nonzero(flags)[1]]
    return np.argsort(np.argsort(groups, kind="stable"))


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


def _pool(fragments: Sequence[Fragment], part: int, regular: int, padding: list[Array] | None) -> Array:
    pieces = [fragment.frames[part] for fragment in fragments]
    finals = [fragment.finals[part] for fragment in fragments]
    finals += [padding[part][None]] if padding else []
    shape = pieces[0].shape[2:]
    pool = np.empty((regular + sum(map(len, finals)), *shape), pieces[0].dtype)
    np.concatenate(pieces, 1, out=pool[:regular].reshape(len(pieces[0]), -1, *shape))
    np.concatenate(finals, out=pool[regular:])
    return pool
