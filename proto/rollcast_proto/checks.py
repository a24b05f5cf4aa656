"""Checks of decoded messages against the run's schema, made before anything uses their arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast_proto.errors import ProtocolError
from rollcast_proto.exchange import OutputTables
from rollcast_proto.messages import COMPARED_STEPS, ActionHistory, End, Fragment, Reply, Request, RestartPoint
from rollcast_proto.schema import Schema
from rollcast_proto.spaces import Array

_F32, _F64, _I64, _BOOL = map(np.dtype, ("f4", "f8", "i8", "?"))


def expect(name: str, array: Array | None, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> None:
    """Check an array's dtype and shape. A `shape` of None means that the array must be absent."""
    if array is None or shape is None:
        if array is not None or shape is not None:
            raise ProtocolError(f"{name} must be {'absent' if shape is None else 'present'}")
    elif array.shape != shape or array.dtype != dtype:
        raise ProtocolError(f"{name} is {array.dtype}{list(array.shape)}, not {dtype}{list(shape)}")


class Checks:
    def __init__(self, schema: Schema) -> None:
        self._config = config = schema.config
        self._spec = spec = schema.spec
        self._state_size = schema.state_size
        self._tables = OutputTables(schema.outputs)
        self._draws = schema.outputs.draws
        self._stepped = {name: (np.dtype(own.dtype), own.shape) for name, own in schema.columns.items()}
        self._sizes = [len(config.group_envs(group)) for group in range(config.groups)]
        self._stacked = [part.stacked_shape(config.env.frame_stack) for part in spec.observation]
        self._single = [part.wire_shape for part in spec.observation]

    def request(self, request: Request) -> None:
        n = len(request.observations[0]) if request.observations and request.observations[0].ndim else 0
        if not 0 < n <= self._envs(request.group) - request.row or (
            self._draws and n < self._envs(request.group)
        ):
            raise ProtocolError(f"group {request.group} cannot ask for {n} rows from row {request.row} on")
        self._parts("observations", request.observations, (n,), self._stacked)
        expect("masks", request.masks, _BOOL, (n, sum(self._spec.choices)) if self._spec.masked else None)
        expect("state", request.state, _F32, self._state_shape(n))

    def reply(self, reply: Reply, n: int) -> None:
        """Check the reply to a request for `n` rows."""
        if reply.errors is not None:
            expect("errors", reply.errors, _F64, (n, len(self._tables.places), 2))
        if len(reply.outputs) != len(self._tables.widths):
            raise ProtocolError(f"there are {len(reply.outputs)} outputs, not {len(self._tables.widths)}")
        for table, (dtype, width) in zip(reply.outputs, self._tables.widths.items(), strict=True):
            expect("an output", table, np.dtype(dtype), (n, width))

    def fragment(self, fragment: Fragment) -> None:
        n, steps, columns = self._envs(fragment.group), self._config.rollout.horizon, fragment.columns
        if columns.keys() != self._stepped.keys():
            raise ProtocolError(f"the columns are {list(columns)[:20]}, not {list(self._stepped)}")
        for name, (dtype, shape) in self._stepped.items():
            expect(name, columns[name], dtype, (steps, n, *shape))
        ends, inactive = columns["ends"], ~columns["active"]
        self._log(fragment, columns["actions"], ends, n)
        if (executed := fragment.executed_actions) is not None:
            expect("executed_actions", executed, _F32, columns["actions"].shape)
            self._log(fragment, executed, ends, n)
        if ends[inactive].any() or columns["rewards"][inactive].any():
            raise ProtocolError("an inactive step has an end or a reward")
        finals = int(np.count_nonzero((ends == End.TERMINATED) | (ends == End.TRUNCATED)))
        self._parts("frames", fragment.frames, (self._config.env.frame_stack + steps, n), self._single)
        self._parts("finals", fragment.finals, (finals,), self._single)
        expect("first_state", fragment.first_state, _F32, self._state_shape(n))
        expect("last_state", fragment.last_state, _F32, self._state_shape(n))
        expect("final_states", fragment.final_states, _F32, self._state_shape(finals))
        if fragment.acting_errors is not None:
            shape = COMPARED_STEPS, n, len(self._tables.places), 2
            expect("acting_errors", fragment.acting_errors, _F64, shape)
        if fragment.env_seconds is not None:
            expect("env_seconds", fragment.env_seconds, _F64, (n,))
        if max(fragment.fresh, default=0) >= n:
            raise ProtocolError("a fresh row is out of range")
        episodes = np.count_nonzero(ends >= End.TERMINATED)
        if len(fragment.infos) not in (0, episodes):
            raise ProtocolError(f"there are {len(fragment.infos)} infos for {episodes} episodes")

    def restart_point(self, group: int, point: RestartPoint | None) -> None:
        n = self._envs(group)
        if point is not None:
            steps = point.ends.shape[0] if point.ends.ndim else 0
            for name in ("actions", "rewards", "ends"):
                dtype, shape = self._stepped[name]
                expect(name, getattr(point, name), dtype, (steps, n, *shape))
            self._log(point, point.actions, point.ends, n)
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

    def _log(self, log: Fragment | RestartPoint, actions: Array, ends: Array, n: int) -> None:
        expect("seeds", log.seeds, _I64, (n,))
        expect("ages", log.ages, _I64, (n,))
        choices = actions[..., self._spec.continuous :]
        if (
            ends.max(initial=0) > End.FAULT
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

    def _state_shape(self, rows: int) -> tuple[int, ...] | None:
        return (rows, self._state_size) if self._state_size else None
