"""One horizon of every env, joined from its fragments in group order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast_proto.config import Config
from rollcast_proto.messages import End, Fragment
from rollcast_proto.spaces import Array, EnvSpec


def stack_frames(frames: Any, index: Any) -> Any:
    """Observations [B, ...] from `frames` [F, ...] and `index` [B, K], for arrays and tensors alike."""
    flat = index.reshape(-1)
    chosen = frames.take(flat, 0) if isinstance(frames, np.ndarray) else frames.index_select(0, flat)
    return chosen.reshape(len(index), index.shape[1] * frames.shape[1], *frames.shape[2:])


class Horizon:
    """Arrays are [T, N, ...] and follow the timestep contract of `End`.

    Each frame is held once, in `frames`. `seen[t, n]` lists the frames of the observation that step t
    acted on, and `reached[t, n]` those of the one it led to, which at an episode's end is the true last.
    """

    def __init__(self, config: Config, spec: EnvSpec, fragments: Sequence[Fragment]) -> None:
        def joined(name: str, axis: int) -> Any:
            pieces = [getattr(fragment, name) for fragment in fragments]
            return None if pieces[0] is None else np.concatenate(pieces, axis)

        self.number = fragments[0].horizon
        self.masks: Array | None = joined("masks", 1)
        self.actions: Array = joined("actions", 1)
        self.log_probs: Array = joined("log_probs", 1)
        self.values: Array = joined("values", 1)
        self.raw_rewards: Array = joined("rewards", 1)
        self.ends: Array = joined("ends", 1)
        self.first_state: Array | None = joined("first_state", 0)
        clip = spec.family == "atari" and config.atari.clip_rewards
        self.rewards = np.sign(self.raw_rewards) if clip else self.raw_rewards
        self.terminated = (self.ends == End.TERMINATED) | (self.ends == End.LIFE_LOST)
        self.active: Array = joined("active", 1)
        self.valid = self.active & (self.ends != End.FAULT)
        self.cleared = ~self.active | (self.ends != End.NONE)
        """Where the memory is zero after the step."""
        sizes = [fragment.ends.shape[1] for fragment in fragments]
        self.fresh = np.repeat([fragment.fresh for fragment in fragments], sizes)

        steps, count = self.ends.shape
        group_of = np.repeat(np.arange(len(sizes)), sizes)

        def rank(flags: Array) -> Array:
            """For each true flag in (step, env) order, its place in (group, step, env) order."""
            return np.argsort(np.argsort(group_of[np.nonzero(flags)[1]], kind="stable"))

        infos = [info for fragment in fragments for info in fragment.infos]
        self.infos = [infos[place] for place in rank(self.ends >= End.TERMINATED)] if infos else []

        depth = config.env.frame_stack
        has_final = (self.ends == End.TERMINATED) | (self.ends == End.TRUNCATED)
        final_places, regular = rank(has_final), (depth + steps) * count
        self.frames = [_pool(fragments, part, regular) for part in range(len(spec.observation))]
        # A new episode's stack is filled with its first frame, so no index goes back before that one.
        earliest = np.zeros((steps + 1, count), np.int64)
        restarts = ~self.active | (self.ends >= End.TERMINATED)
        earliest[1:] = np.where(restarts, np.arange(depth, depth + steps)[:, None], 0)
        np.maximum.accumulate(earliest, 0, out=earliest)
        times = np.maximum(np.arange(steps + 1)[:, None, None] + np.arange(depth), earliest[..., None])
        index = times * count + np.arange(count)[:, None]
        self.seen, self.reached = index[:-1], index[1:].copy()
        self.reached[has_final] = np.column_stack([self.seen[has_final][:, 1:], regular + final_places])

        self.bootstrapped = self.ends == End.TRUNCATED
        """Where the next value is not that of the next step: truncations, and the horizon's end."""
        self.bootstrapped[-1] |= ~self.cleared[-1]
        self.bootstrap_states: Array | None = None
        if self.first_state is not None:
            places = np.broadcast_to(np.arange(count), self.ends.shape).copy()
            places[has_final] = count + final_places
            states = np.concatenate([joined("last_state", 0), joined("final_states", 0)])
            self.bootstrap_states = states[places[self.bootstrapped]]

    def observations(self, index: Array) -> list[Array]:
        """`index` is [B, K], from `seen` or `reached`."""
        return [stack_frames(frames, index) for frames in self.frames]


def _pool(fragments: Sequence[Fragment], part: int, regular: int) -> Array:
    pieces = [fragment.frames[part] for fragment in fragments]
    finals = [fragment.finals[part] for fragment in fragments]
    shape = pieces[0].shape[2:]
    pool = np.empty((regular + sum(map(len, finals)), *shape), pieces[0].dtype)
    np.concatenate(pieces, 1, out=pool[:regular].reshape(len(pieces[0]), -1, *shape))
    np.concatenate(finals, out=pool[regular:])
    return pool
