"""Checks of decoded messages against the run's spaces, made before anything uses their arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast_proto.config import Config
from rollcast_proto.errors import ProtocolError
from rollcast_proto.messages import ActionHistory, End, Fragment, Reply, Request, RestartPoint
from rollcast_proto.spaces import Array, EnvSpec

_F32, _F64, _I64, _U8, _BOOL = map(np.dtype, ("f4", "f8", "i8", "u1", "?"))


def expect(name: str, array: Array | None, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> None:
    """A `shape` of None means that the array must be absent."""
    if array is None or shape is None:
        if array is not None or shape is not None:
            raise ProtocolError(f"{name} must be {'absent' if shape is None else 'present'}")
    elif array.shape != shape or array.dtype != dtype:
        raise ProtocolError(f"{name} is {array.dtype}{list(array.shape)}, not {dtype}{list(shape)}")


class Checks:
    def __init__(self, config: Config, spec: EnvSpec, state_size: int) -> None:
        self._config = config
        self._spec = spec
        self._state_size = state_size
        self._sizes = [len(config.group_envs(group)) for group in range(config.groups)]
        self._stacked = [part.stacked_shape(config.env.frame_stack) for part in spec.observation]
        self._single = [part.wire_shape for part in spec.observation]

    def request(self, request: Request) -> None:
        n = self._envs(request.group)
        self._parts("observations", request.observations, (n,), self._stacked)
        expect("masks", request.masks, _BOOL, self._mask_shape(n))
        expect("state", request.state, _F32, self._state_shape(n))

    def reply(self, reply: Reply) -> None:
        n = self._envs(reply.group)
        expect("actions", reply.actions, _F32, (n, self._spec.action_width))
        expect("log_probs", reply.log_probs, _F32, (n, *self._spec.value_shape))
        expect("values", reply.values, _F32, (n, *self._spec.value_shape))
        expect("state", reply.state, _F32, self._state_shape(n))

    def fragment(self, fragment: Fragment) -> None:
        n, steps = self._envs(fragment.group), self._config.rollout.horizon
        self._log(fragment, steps, n)
        ends = fragment.ends
        finals = int(np.count_nonzero((ends == End.TERMINATED) | (ends == End.TRUNCATED)))
        self._parts("frames", fragment.frames, (self._config.env.frame_stack + steps, n), self._single)
        self._parts("finals", fragment.finals, (finals,), self._single)
        expect("active", fragment.active, _BOOL, (steps, n))
        if ends[~fragment.active].any() or fragment.rewards[~fragment.active].any():
            raise ProtocolError("an inactive step has an end or a reward")
        expect("masks", fragment.masks, _BOOL, self._mask_shape(steps, n))
        expect("next_masks", fragment.next_masks, _BOOL, self._mask_shape(steps, n))
        keys = len(self._config.env.step_keys)
        expect("step_infos", fragment.step_infos, _F64, (steps, n, keys) if keys else None)
        expect("log_probs", fragment.log_probs, _F32, (steps, n, *self._spec.value_shape))
        expect("values", fragment.values, _F32, (steps, n, *self._spec.value_shape))
        expect("first_state", fragment.first_state, _F32, self._state_shape(n))
        expect("last_state", fragment.last_state, _F32, self._state_shape(n))
        expect("final_states", fragment.final_states, _F32, self._state_shape(finals))
        episodes = np.count_nonzero(ends >= End.TERMINATED)
        if len(fragment.infos) not in (0, episodes):
            raise ProtocolError(f"there are {len(fragment.infos)} infos for {episodes} episodes")

    def restart_point(self, group: int, point: RestartPoint | None) -> None:
        n = self._envs(group)
        if point is not None:
            steps = point.ends.shape[0] if point.ends.ndim else 0
            self._log(point, steps, n)
            expect("state", point.state, _F32, self._state_shape(n))
            if point.ages.max() > steps:
                raise ProtocolError("an env is older than its log")

    def history(self, group: int, history: ActionHistory) -> None:
        rows, steps = history.rows.size, len(history.actions) if history.actions.ndim else 0
        for name in ("rows", "seeds", "seeded_at"):
            expect(name, getattr(history, name), _I64, (rows,))
        expect("actions", history.actions, _F32, (steps, rows, self._spec.action_width))
        if not rows or history.rows.min() < 0 or history.rows.max() >= self._envs(group):
            raise ProtocolError("a history's rows are out of range")

    def _log(self, log: Fragment | RestartPoint, steps: int, n: int) -> None:
        expect("actions", log.actions, _F32, (steps, n, self._spec.action_width))
        expect("rewards", log.rewards, _F64, (steps, n))
        expect("ends", log.ends, _U8, (steps, n))
        expect("seeds", log.seeds, _I64, (n,))
        expect("ages", log.ages, _I64, (n,))
        choices = log.actions[..., self._spec.continuous :]
        if (
            log.ends.max(initial=0) > End.FAULT
            or min(log.ages.min(), log.seeds.min()) < 0
            or not ((choices >= 0) & (choices < self._spec.choices)).all()
        ):
            raise ProtocolError("an end, a seed, an age or an action is out of range")

    def _envs(self, group: int) -> int:
        if group >= len(self._sizes):
            raise ProtocolError(f"there is no group {group}")
        return self._sizes[group]

    def _parts(
        self, name: str, arrays: Sequence[Array], lead: tuple[int, ...], shapes: Sequence[tuple[int, ...]]
    ) -> None:
        if len(arrays) != len(shapes):
            raise ProtocolError(f"{name} has {len(arrays)} parts, not {len(shapes)}")
        for part, array, shape in zip(self._spec.observation, arrays, shapes, strict=True):
            expect(name, array, part.wire_dtype, lead + shape)
            if part.kind == "choice":
                indices = array.reshape(-1, part.size)
                if not ((indices >= 0) & (indices < part.sizes)).all():
                    raise ProtocolError(f"{name} has an index outside its space")

    def _mask_shape(self, *lead: int) -> tuple[int, ...] | None:
        return (*lead, sum(self._spec.choices)) if self._spec.masked else None

    def _state_shape(self, rows: int) -> tuple[int, ...] | None:
        return (rows, self._state_size) if self._state_size else None
