"""One leased group: brought to its restart point, then stepped into fragments. No sockets."""

import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from rollcast_env_server.envs import Envs, Outcome
from rollcast_proto.config import Config
from rollcast_proto.messages import End, Fragment, Grant, Reply, Request, RestartPoint
from rollcast_proto.restart import checksum
from rollcast_proto.spaces import Array, EnvSpec


class Group:
    def __init__(self, config: Config, spec: EnvSpec, state_size: int, grant: Grant, heartbeat: Any) -> None:
        self._config, self._grant = config, grant
        self.number, self.lease, self.horizon = grant.group, grant.lease, grant.horizon
        self.envs = envs = Envs(config, spec, grant.group, heartbeat)
        self._length, self._depth, count = config.rollout.horizon, config.env.frame_stack, envs.count
        self.step = self.horizon * self._length
        self._state = np.zeros((count, state_size), np.float32) if state_size else None
        self._stacked = [stack.reshape(count, -1, *stack.shape[3:]) for stack in envs.stacks]
        self.built = self._fresh = False
        self._frames = [np.zeros((self._depth + self._length, *f.shape), f.dtype) for f in envs.frames]
        self._masks = None if envs.masks is None else np.zeros((self._length, *envs.masks.shape), bool)
        self._actions = np.zeros((self._length, count, spec.action_width), np.float32)
        self._log_probs, self._values = np.zeros((2, self._length, count), np.float32)
        self._rewards = np.zeros((self._length, count))
        self._ends = np.zeros((self._length, count), np.uint8)

    @property
    def at_boundary(self) -> bool:
        return self.step % self._length == 0

    @property
    def done(self) -> bool:
        return self.horizon >= self._config.horizons

    def prepare(self) -> Iterator[None]:
        """Make the envs and bring them to the horizon's start, yielding after each small piece of work."""
        for row in range(self.envs.count):
            self.envs.build(row)
            self.built = row + 1 == self.envs.count
            yield
        grant, note = self._grant, self._grant.note
        if grant.point is not None:
            difference = yield from self._replay(grant.point)
            if difference is None:
                self._state = grant.point.state
                return
            note = f"a group could not be replayed, so it started fresh episodes: {difference}"
        for row in range(self.envs.count):
            self.envs.start(row, self.step, grant.attempt)
            yield
        self._fresh = True
        if note is not None:
            self.envs.notes.append(note)

    def request(self) -> Request:
        return Request(
            incarnation=self._grant.incarnation,
            group=self.number,
            lease=self.lease,
            step=self.step,
            version=self._config.acting_version(self.horizon),
            observations=self._stacked,
            masks=self.envs.masks,
            state=self._state,
        )

    def act(self, reply: Reply) -> Fragment | None:
        """Take one step. A fragment shares this group's buffers: send it before the next step."""
        envs, t, began = self.envs, self.step % self._length, time.perf_counter()
        if t == 0:
            self._begin()
        if self._masks is not None:
            self._masks[t] = envs.masks
        self._actions[t], self._log_probs[t], self._values[t] = reply.actions, reply.log_probs, reply.values
        outcome = envs.step(reply.actions, self.step)
        self._rewards[t] = outcome.rewards
        for frames, frame in zip(self._frames, envs.frames, strict=True):
            frames[self._depth + t] = frame
        self._state = reply.state
        if outcome.ends:
            self._note_ends(t, outcome)
        self.step += 1
        self._seconds += time.perf_counter() - began
        return self._finish() if t + 1 == self._length else None

    def _begin(self) -> None:
        for frames, stack in zip(self._frames, self.envs.stacks, strict=True):
            frames[: self._depth] = stack.swapaxes(0, 1)
        self._ends[:] = End.NONE
        self._first_state = self._state
        self._finals: list[list[Array]] = []
        self._final_states: list[Array] = []
        self._infos: list[dict[str, Any]] = []
        self._seconds = 0.0

    def _note_ends(self, t: int, outcome: Outcome) -> None:
        state = self._state = None if self._state is None else self._state.copy()
        for row, end in sorted(outcome.ends.items()):
            self._ends[t, row] = end
            if row in outcome.finals:
                self._finals.append(outcome.finals[row])
                if state is not None:
                    self._final_states.append(state[row].copy())
            if row in outcome.infos and self._config.env.info_keys:
                self._infos.append(outcome.infos[row])
            if state is not None:
                state[row] = 0

    def _finish(self) -> Fragment:
        envs, state = self.envs, self._state
        fragment = Fragment(
            incarnation=self._grant.incarnation,
            group=self.number,
            lease=self.lease,
            horizon=self.horizon,
            frames=self._frames,
            finals=[_rows([final[i] for final in self._finals], like) for i, like in enumerate(envs.frames)],
            masks=self._masks,
            actions=self._actions,
            log_probs=self._log_probs,
            values=self._values,
            rewards=self._rewards,
            ends=self._ends,
            first_state=self._first_state,
            last_state=state,
            final_states=None if state is None else _rows(self._final_states, state),
            seeds=envs.seeds,
            ages=self.step - np.array(envs.seeded_at, np.int64),
            infos=self._infos,
            fresh=self._fresh,
            notes=envs.notes,
            step_seconds=self._seconds,
        )
        self.horizon += 1
        self._fresh, envs.notes = False, []
        return fragment

    def _replay(self, point: RestartPoint) -> Generator[None, None, str | None]:
        """Returns what differed from the log, if anything did."""
        envs, length = self.envs, len(point.ends)
        for left in range(length, -1, -1):
            for row in np.flatnonzero(point.ages == left).tolist():
                envs.start(row, self.step - left, seed=int(point.seeds[row]))
                yield
            if left:
                rows = np.flatnonzero(point.ages >= left).tolist()
                outcome = envs.step(point.actions[-left], self.step - left, rows)
                rewards, ends = point.rewards[-left].tolist(), point.ends[-left].tolist()
                if any((outcome.rewards[r], outcome.ends.get(r, 0)) != (rewards[r], ends[r]) for r in rows):
                    return "the same seeds and actions gave other rewards or ends"
                yield
        if checksum(envs.frames) != point.checksum:
            return "the same seeds and actions gave other observations"
        return None


def _rows(rows: list[Array], like: Array) -> Array:
    return np.array(rows, like.dtype).reshape(len(rows), *like.shape[1:])
