"""The replay buffer: adding horizons to it, drawing batches from it, and saving it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import structlog
import torch

from rollcast_learner.data.batch import Batch, require_columns
from rollcast_learner.data.frames import Frames
from rollcast_learner.data.hindsight import Goals, Hindsight
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.rows import Rows
from rollcast_learner.data.samplers import Sampler
from rollcast_policy.networks.sequences import History, Observed
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.schema import INFOS, grouped
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.machine import size_text, usable_memory

log = structlog.get_logger()

CHUNK_BYTES = 1 << 24
"""Writing a chunk takes a few times its size in memory, which the allocator then keeps."""
_MEMORY_SHARE = 0.8
_USUAL_EPISODE = 64
"""Each episode has one more frame than steps. With shorter episodes than this, the ring of frames grows."""
_UNKNOWN = -1
STATES = "memory.states"
_BOOKKEEPING = {"seen", "reached", "place", "age", "terminated", STATES}
"""The columns that no batch shows."""


class ReplayBuffer(Rows):
    """Keep it as an algorithm's `self.buffer`, and each checkpoint writes the rows that are new."""

    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        capacity: int,
        key: str = "the replay buffer's capacity",
        device: torch.device | None = None,
    ) -> None:
        """`key` is the setting that holds `capacity`. If `device` is a GPU, observations are drawn there."""
        envs, depth = config.env.count, config.env.frame_stack
        # With a horizon to spare, an update that fails has overwritten nothing that the buffer held.
        super().__init__(capacity, config.horizon_steps, envs)
        self.sampler = Sampler()
        self.hindsight: Hindsight | None = None
        self.sequence = 0
        """For a recurrent policy, the steps that are drawn together."""
        self.prices: Mapping[str, float] = {}
        """By info key, what each unit of it takes off a batch's rewards, under `limits`."""
        self._key = key
        self._horizon_steps = config.horizon_steps
        self._time = 0
        self._ages = np.zeros(1, np.int64)  # [N], from the first horizon on
        # A user's core may count steps in its state, for which half precision is too coarse.
        self._state_dtype: Any = np.float32 if "recurrent" in config.policy.own_code else np.float16
        frame_bytes = sum(part.size * part.wire_dtype.itemsize for part in spec.observation)
        self.row_bytes = frame_bytes + frame_bytes // _USUAL_EPISODE
        stack = np.zeros(depth, np.int64)
        own: dict[str, Array] = {
            "seen": stack,
            "reached": stack,
            "place": np.zeros((), np.int64),
            "age": np.zeros((), np.int32),
            "actions": np.zeros(spec.action_width, np.float32),
            "rewards": np.zeros((), np.float32),
            "terminated": np.zeros((), bool),
        }
        self._add_columns(own)
        if capacity:
            log.info("replay buffer", transitions=capacity, memory=size_text(capacity * self.row_bytes))
        room = self._size + self._size // _USUAL_EPISODE + 2 * (depth * envs + config.horizon_steps)
        self._frames = Frames(spec, room, device)
        self._next_seen = np.full((envs, depth), _UNKNOWN)

    @classmethod
    def holding(
        cls,
        config: Config,
        spec: EnvSpec,
        frames: list[Array],
        columns: dict[str, Array],
        device: torch.device,
    ) -> "ReplayBuffer":
        """A full one that takes these very arrays as its own. They are one env's steps, one after another."""
        buffer = cls(config, spec, capacity=0)
        buffer.capacity = buffer.written = buffer._size = len(columns["place"])
        buffer._envs = 1
        buffer._longest = int(columns["age"].max())
        buffer._columns = columns
        buffer._frames.hold(frames, device)
        return buffer

    def add(self, horizon: Horizon, states: Array | None = None, /, **columns: Array) -> None:
        """Keep the valid steps, with their `rewards`, their `executed_actions` and `columns` [T, N, ...].

        `states` are a recurrent policy's, before each step.
        """
        valid = horizon.valid
        seen, reached = horizon.seen[valid], horizon.reached[valid]
        numbers = np.full(len(horizon.frames[0]), _UNKNOWN)
        if horizon.next_seen is not None:  # its first frames are the last of the one before, and are here
            numbers[: self._next_seen.size] = np.where(horizon.fresh, _UNKNOWN, self._next_seen.T).ravel()
        used = np.zeros(len(numbers), bool)
        used[seen] = used[reached] = True
        new = np.flatnonzero(used & (numbers == _UNKNOWN))
        numbers[new] = self._frames.written + np.arange(len(new))
        if horizon.next_seen is not None:
            self._next_seen = numbers[horizon.next_seen]

        self._envs = valid.shape[1]  # in a game, one for each of the policy's agents in each env
        ages = horizon.ages(self._ages, horizon.cleared | ~valid)
        arrays = require_columns(columns, valid.shape, {*_BOOKKEEPING, *self._frames.names})
        arrays |= horizon.columns("masks", "next_masks", "rewards", "terminated")
        arrays |= {
            "actions": horizon.executed_actions,
            "age": ages[:-1],
            "place": self._time * self._envs + np.arange(valid.size).reshape(valid.shape),
        }
        if states is not None:
            largest = np.finfo(self._state_dtype).max
            arrays[STATES] = states.clip(-largest, largest).astype(self._state_dtype)
        self._ages = ages[-1]
        self._time += len(valid)
        rows = {name: array[valid] for name, array in arrays.items()}
        rows |= {"seen": numbers[seen], "reached": numbers[reached]}
        frames = [numbers[new], *(part[new] for part in horizon.frames)]
        self.load(rows | dict(zip(self._frames.names, frames, strict=True)))

    def sample(self, random: np.random.Generator, count: int, gamma: float, n_step: int = 1) -> Batch:
        """`count` rows from the `sampler`, or for a recurrent policy about so many, in sequences."""
        rows, weights = self.sampler.draw(self, random, -(-count // (self.sequence or 1)))
        goals = self.hindsight.choose(self, random, rows) if self.hindsight and self.hindsight.share else None
        if self.sequence:
            return self._sequences(rows, weights, gamma, n_step, goals)
        return self._batch(rows, weights, gamma, n_step, goals)[0]

    def batch(self, rows: Array, gamma: float, n_step: int = 1) -> Batch:
        """The rows with these numbers. A target is `rewards + discounts × the next value`.

        `rewards` is the discounted sum over `n_step` steps, or fewer at an episode's or the buffer's end.
        `discounts` is γ to the power of their number, or 0 if the episode terminated. A time limit is no
        termination.
        """
        return self._batch(rows, np.ones(len(rows), np.float32), gamma, n_step, None)[0]

    def export(self, first: int, end: int) -> dict[str, Array]:
        """A stretch of rows with every frame that they need, as `load` takes it."""
        rows = {name: self.column(name, np.arange(first, end)) for name in self._columns}
        return rows | self._frames.export(np.union1d(rows["seen"], rows["reached"]))

    def stretches(self, first: int) -> Iterator[tuple[int, dict[str, Array]]]:
        """The rows from `first` on, in exports of a bounded size, each with the number of its first row."""
        rows = max(1, CHUNK_BYTES // self.row_bytes)
        for start in range(first, self.written, rows):
            yield start, self.export(start, min(start + rows, self.written))

    def empty(self, first_row: int, keeps_last_frames: bool) -> None:
        """Get ready to `load` saved rows, from the one numbered `first_row` on."""
        self.written = self._first_row = first_row
        self._frames.written = 0
        if not keeps_last_frames:
            self._next_seen[:] = _UNKNOWN

    def load(self, stretch: Mapping[str, Array]) -> None:
        if not (count := len(stretch["seen"])):
            return
        new = stretch.keys() - self._columns.keys() - {*self._frames.names}
        self._add_columns({name: stretch[name][0, ...] for name in new})
        self._frames.load(stretch, min(self._oldest_frame(count), int(stretch["seen"].min())))
        slots = np.arange(self.written, self.written + count) % self._size
        for name, column in self._columns.items():
            column[slots] = stretch.get(name, 0)
        self.written += count
        self._time = max(self._time, int(stretch["place"][-1]) // self._envs + 1)
        self._longest = max(self._longest, int(stretch["age"].max()))

    def state_dict(self) -> dict[str, Any]:
        """All but the rows and frames, which checkpoints save in chunks."""
        state = {
            "written": self.written,
            "next_seen": self._next_seen,
            "time": self._time,
            "ages": self._ages,
        }
        goals = {"goal_rewards": self.hindsight.best_rewards} if self.hindsight else {}
        return state | goals | {"sampler": self.sampler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Before format 3, it has only the first two."""
        state = self.state_dict() | dict(state)
        self.written = state["written"]
        self._next_seen = state["next_seen"]
        self._time = state["time"]
        self._ages = state["ages"]
        self._envs = max(self._envs, len(self._ages))
        self.sampler = state["sampler"]
        if self.hindsight:
            self.hindsight.best_rewards = state["goal_rewards"]

    def _batch(
        self, rows: Array, weights: Array, gamma: float, n_step: int, goals: Goals | None
    ) -> tuple[Batch, Array]:
        """Also gives how many steps each row's `rewards` cover."""
        steps = rows[:, None] if n_step == 1 else self.along(rows[:, None], np.arange(n_step))
        rewards, terminated = self.column("rewards", steps), self.column("terminated", steps)
        if self.hindsight and goals:
            self.hindsight.relabel(self, goals, steps, rewards, terminated)
        for key, price in self.prices.items():
            rewards -= price * self.column(f"{INFOS}.{key}", steps)
        powers = (gamma ** np.arange(n_step + 1)).astype(np.float32)
        total, last, ended, counts = rewards[:, 0], rows, terminated[:, 0], np.ones(len(rows), np.int64)
        for step in range(1, n_step):
            goes_on = (counts == step) & ~ended & (steps[:, step] >= 0)
            if not goes_on.any():
                break
            total = total + goes_on * powers[step] * rewards[:, step]
            last = np.where(goes_on, steps[:, step], last)
            ended = ended | (goes_on & terminated[:, step])
            counts += goes_on

        seen, reached = self._frames.observations(self.column("seen", rows), self.column("reached", last))
        if self.hindsight and goals:
            self.hindsight.show(goals, seen)
            self.hindsight.show(goals, reached)
        shown = {name: self.column(name, rows) for name in self._columns.keys() - _BOOKKEEPING - {"rewards"}}
        if "next_masks" in shown:
            shown["next_masks"] = self.column("next_masks", last)
        batch = Batch(
            observations=seen,
            rewards=total,
            discounts=powers[counts] * ~ended,
            next_observations=reached,
            rows=rows,
            weights=weights,
            **{"masks": None, "next_masks": None} | grouped(shown),
        )
        return batch, counts

    def _sequences(
        self, drawn: Array, weights: Array, gamma: float, n_step: int, goals: Goals | None
    ) -> Batch:
        """An episode is cut into blocks, and each row that was drawn brings its whole block.

        A core runs up to it through the block before, from the state that it had there when it acted. In
        hindsight both blocks have the new goal, and the state starts at zeros, as it would hold the old one.
        """
        length = self.sequence
        offsets = np.arange(-length, length + n_step - 1) - self.column("age", drawn)[:, None] % length
        grid = self.along(drawn[:, None], offsets)  # [S, W]
        # The steps of a short block are repeated, so that shapes never change. It is also drawn less often.
        sizes = np.count_nonzero(grid[:, length : 2 * length] >= 0, 1)
        sequences, places = np.divmod(np.arange(len(drawn) * length), length)
        size, first = sizes[sequences], (grid[:, length:] >= 0).argmax(1)[sequences]
        within = first + places % size
        weights = weights[sequences] / (size * (length // size + (places % size < length % size)))
        rows = grid[sequences, length + within]
        weights = (weights / weights.mean()).astype(np.float32)
        batch, counts = self._batch(rows, weights, gamma, n_step, goals and goals.spread(sequences))

        lead = (grid >= 0).argmax(1)
        steps = length + within - lead[sequences]
        columns = np.minimum(lead[:, None] + np.arange(grid.shape[1]), grid.shape[1] - 1)
        grid = np.take_along_axis(grid, columns, 1)
        grid = np.where(grid >= 0, grid, drawn[:, None])  # what comes after the end is never read
        stacks = np.concatenate([self.column("seen", grid[:, :1]), self.column("reached", grid)], 1)
        [flat] = self._frames.observations(stacks.reshape(-1, stacks.shape[2]))
        states = self.column(STATES, grid[:, 0]).astype(np.float32) if STATES in self._columns else None
        if self.hindsight and goals and states is not None:
            self.hindsight.show(goals.spread(np.arange(len(stacks)).repeat(stacks.shape[1])), flat)
            states[goals.chosen] = 0
        parts = [part.reshape(*stacks.shape[:2], *part.shape[1:]) for part in flat]
        batch.observations = Observed(batch.observations, History(parts, states, sequences, steps))
        later = History(parts, states, sequences, steps + counts)
        batch.next_observations = Observed(batch.next_observations, later)
        return batch

    def _add_columns(self, rows: Mapping[str, Array]) -> None:
        """`rows` has an example of one row of each."""
        if not rows:
            return
        self.row_bytes += sum(row.nbytes for row in rows.values())
        if self.capacity * self.row_bytes > (room := int(usable_memory() * _MEMORY_SHARE)):
            raise UsageError(
                f"{self._key} is {self.capacity:,} transitions, which need "
                f"{size_text(self.capacity * self.row_bytes)} of memory, but this machine can spare "
                f"{size_text(room)}. Lower it to {room // self.row_bytes:,} or less."
            )
        self._columns |= {name: np.zeros((self._size, *row.shape), row.dtype) for name, row in rows.items()}

    def _oldest_frame(self, coming: int) -> int:
        """Among those of the rows that stay when so many more come."""
        first = max(self._first_row, self.written + coming - self._size)
        rows = np.arange(first, min(self.written, first + 2 * self._horizon_steps))
        return int(self.column("seen", rows).min(initial=np.iinfo(np.int64).max))
