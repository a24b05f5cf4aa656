"""The replay buffer: adding horizons, sampling batches, and saving it."""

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
"""The internal columns, which batches do not include."""


class ReplayBuffer(Rows):
    """A ring buffer of transitions for off-policy learning, with n-step returns and sequences.

    `OffPolicy` creates one as `self.buffer`. Any other algorithm can do so in `setup`, and then call `add`
    and `sample`. It must have that attribute name to be checkpointed.

    Each transition is a row, and rows are numbered from the start of the run. The buffer holds the rows from
    `oldest` up to `written`. A checkpoint writes only new rows, so a stored row cannot be changed.
    """

    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        capacity: int,
        key: str = "the replay buffer's capacity",
        device: torch.device | None = None,
    ) -> None:
        """Create an empty buffer for `capacity` transitions.

        `key` names the setting to lower if that needs too much memory. If `device` is a GPU, the observations
        are also kept there, if they fit.
        """
        envs, depth = config.env.count, config.env.frame_stack
        # With a horizon of spare rows, an update that fails has overwritten nothing.
        super().__init__(capacity, config.horizon_steps, envs)
        self.sampler = Sampler()
        """The `Sampler` that chooses the rows for `sample`. The default is uniform."""
        self.hindsight: Hindsight | None = None
        """What relabels goals in `sample`, or None. `OffPolicy` sets it for a goal env."""
        self.sequence = 0
        """The sequence length for a recurrent policy, or 0 to sample single transitions."""
        self.prices: Mapping[str, float] = {}
        """The Lagrange multipliers of `limits`, by info key. A batch's rewards have these costs deducted."""
        self._key = key
        self._horizon_steps = config.horizon_steps
        self._time = 0
        self._ages = np.zeros(1, np.int64)  # [N], from the first horizon on
        # A user's core may count steps in its state, for which half precision is too coarse.
        self._state_dtype: Any = np.float32 if "recurrent" in config.policy.own_code else np.float16
        frame_bytes = sum(part.size * part.wire_dtype.itemsize for part in spec.observation)
        self.row_bytes = frame_bytes + frame_bytes // _USUAL_EPISODE
        """The approximate memory that one transition takes."""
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
        """Create a full buffer from a dataset's arrays, without copying them. The steps are in order."""
        buffer = cls(config, spec, capacity=0)
        buffer.capacity = buffer.written = buffer._size = len(columns["place"])
        buffer._envs = 1
        buffer._longest = int(columns["age"].max())
        buffer._columns = columns
        buffer._frames.hold(frames, device)
        return buffer

    def add(self, horizon: Horizon, states: Array | None = None, /, **columns: Array) -> None:
        """Store a horizon's valid steps, with its `rewards` and `executed_actions`.

        `states` [T, N, state_size] holds a recurrent policy's hidden state before each step. Each keyword
        argument is an extra array [T, N, ...], which becomes a field of the batches.
        """
        valid = horizon.valid
        seen, reached = horizon.seen[valid], horizon.reached[valid]
        numbers = np.full(len(horizon.frames[0]), _UNKNOWN)
        if horizon.next_seen is not None:  # its first frames were stored with the previous horizon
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
        """Sample `count` transitions with `sampler`, and return them as `batch` describes.

        Hindsight relabelling applies, if it is on. If `sequence` is set, the batch consists of whole
        sequences, so `count` is rounded up.
        """
        rows, weights = self.sampler.draw(self, random, -(-count // (self.sequence or 1)))
        goals = self.hindsight.choose(self, random, rows) if self.hindsight and self.hindsight.share else None
        if self.sequence:
            return self._sequences(rows, weights, gamma, n_step, goals)
        return self._batch(rows, weights, gamma, n_step, goals)[0]

    def batch(self, rows: Array, gamma: float, n_step: int = 1) -> Batch:
        """Return the transitions with the numbers in `rows`, without hindsight relabelling.

        The batch has `observations`, `actions`, `rewards`, `discounts`, `next_observations`, `masks`,
        `next_masks`, `rows`, `weights` and any extra columns. A TD target is `rewards + discounts × the next
        value`.

        `rewards` is the discounted sum over `n_step` steps, or over fewer at the end of an episode or of the
        buffer. `discounts` is γ to the power of that number, or 0 if the episode terminated. A time limit
        does not count as a termination.
        """
        return self._batch(rows, np.ones(len(rows), np.float32), gamma, n_step, None)[0]

    def export(self, first: int, end: int) -> dict[str, Array]:
        """Return the rows from `first` up to `end` with all their frames, as a chunk for `load`."""
        rows = {name: self.column(name, np.arange(first, end)) for name in self._columns}
        return rows | self._frames.export(np.union1d(rows["seen"], rows["reached"]))

    def stretches(self, first: int) -> Iterator[tuple[int, dict[str, Array]]]:
        """Export the rows from `first` on in chunks of bounded size, each with its first row's number."""
        rows = max(1, CHUNK_BYTES // self.row_bytes)
        for start in range(first, self.written, rows):
            yield start, self.export(start, min(start + rows, self.written))

    def empty(self, first_row: int, keeps_last_frames: bool) -> None:
        """Clear the buffer, so that `load` can add saved rows from the number `first_row` on."""
        self.written = self._first_row = first_row
        self._frames.written = 0
        if not keeps_last_frames:
            self._next_seen[:] = _UNKNOWN

    def load(self, chunk: Mapping[str, Array]) -> None:
        """Append a chunk of rows and frames, in the form that `export` returns."""
        if not (count := len(chunk["seen"])):
            return
        new = chunk.keys() - self._columns.keys() - {*self._frames.names}
        self._add_columns({name: chunk[name][0, ...] for name in new})
        self._frames.load(chunk, min(self._oldest_frame(count), int(chunk["seen"].min())))
        slots = np.arange(self.written, self.written + count) % self._size
        for name, column in self._columns.items():
            column[slots] = chunk.get(name, 0)
        self.written += count
        self._time = max(self._time, int(chunk["place"][-1]) // self._envs + 1)
        self._longest = max(self._longest, int(chunk["age"].max()))

    def state_dict(self) -> dict[str, Any]:
        """Return the state except for the rows and frames, which checkpoints save in chunks."""
        state = {
            "written": self.written,
            "next_seen": self._next_seen,
            "time": self._time,
            "ages": self._ages,
        }
        goals = {"goal_rewards": self.hindsight.best_rewards} if self.hindsight else {}
        return state | goals | {"sampler": self.sampler}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict`. One from before format 3 has only `written` and `next_seen`."""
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
        """Return the batch, and the number of steps that each row's `rewards` covers."""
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
            self.hindsight.insert_goals(goals, seen)
            self.hindsight.insert_goals(goals, reached)
        fields = {name: self.column(name, rows) for name in self._columns.keys() - _BOOKKEEPING - {"rewards"}}
        if "next_masks" in fields:
            fields["next_masks"] = self.column("next_masks", last)
        batch = Batch(
            observations=seen,
            rewards=total,
            discounts=powers[counts] * ~ended,
            next_observations=reached,
            rows=rows,
            weights=weights,
            **{"masks": None, "next_masks": None} | grouped(fields),
        )
        return batch, counts

    def _sequences(
        self, drawn: Array, weights: Array, gamma: float, n_step: int, goals: Goals | None
    ) -> Batch:
        """Episodes are cut into blocks of `sequence` steps, and each sampled row brings its whole block.

        The previous block is the burn-in, which starts from the stored hidden state. With hindsight, both
        blocks get the new goal, and the state starts at zero, since the stored one reflects the old goal.
        """
        length = self.sequence
        offsets = np.arange(-length, length + n_step - 1) - self.column("age", drawn)[:, None] % length
        grid = self.along(drawn[:, None], offsets)  # [S, W]
        # A short block's steps are repeated to keep shapes fixed. The weights correct for that.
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
            self.hindsight.insert_goals(goals.spread(np.arange(len(stacks)).repeat(stacks.shape[1])), flat)
            states[goals.chosen] = 0
        parts = [part.reshape(*stacks.shape[:2], *part.shape[1:]) for part in flat]
        batch.observations = Observed(batch.observations, History(parts, states, sequences, steps))
        later = History(parts, states, sequences, steps + counts)
        batch.next_observations = Observed(batch.next_observations, later)
        return batch

    def _add_columns(self, rows: Mapping[str, Array]) -> None:
        """Allocate new columns. `rows` has one example row for each."""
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
        """The oldest frame that is still needed once `coming` more rows have been added."""
        first = max(self._first_row, self.written + coming - self._size)
        rows = np.arange(first, min(self.written, first + 2 * self._horizon_steps))
        return int(self.column("seen", rows).min(initial=np.iinfo(np.int64).max))
