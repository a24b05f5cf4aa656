"""Forward passes of one fixed shape. A row's result depends on its slot, and on no other row."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast_config.algorithms import algorithm_class
from rollcast_inference.noise import ActionNoise
from rollcast_policy.compiler.comparison import TRIES, first_trained_horizon, is_compared, squared_errors
from rollcast_policy.compiler.program import Program, run_in_torch
from rollcast_policy.cuda import to_tensor
from rollcast_policy.cuda_graphs import captured, own_stream
from rollcast_policy.policy import Policy
from rollcast_policy.randomness import borrowed_globals
from rollcast_proto.exchange import Exchange, OutputTables
from rollcast_proto.games import Seat
from rollcast_proto.messages import Weights
from rollcast_proto.packing import uniform_actions
from rollcast_proto.schema import STATE
from rollcast_proto.seeding import Purpose, Streams, stream
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.usercode import users_code


class Slot(NamedTuple):
    """One exchange's rows of a lane's buffers."""

    rows: slice
    noise: Array
    inputs: list[Array]
    outputs: list[Array]


@torch.no_grad()
def explore(
    tables: OutputTables,
    policy: Policy,
    noise: Tensor,
    masks: Tensor | None,
    state: Tensor | None,
    *observations: Tensor,
) -> list[Tensor]:
    """One forward pass, with its decision laid out in the `tables`."""
    decision = policy.explore(observations, masks, state, noise)
    columns = decision.columns() | ({} if decision.state is None else {STATE: decision.state})
    pieces: list[list[Tensor]] = [[] for _ in tables.widths]
    for name, (table, _) in tables.places.items():
        pieces[table].append(columns[name].reshape(len(noise), -1))
    return [torch.cat(table, 1) for table in pieces]


class Lane:
    """The buffers for one pass at a time, on the CPU."""

    def __init__(self, policy: Policy, tables: OutputTables, noise: ActionNoise, draws: bool) -> None:
        """`policy` is any version. `draws` says that it uses the global random generators."""
        config, spec, state_size = policy.config, policy.spec, policy.state_size
        self._config = config
        self._spec = spec
        self._draws = draws
        uniform_steps = 0 if config.env.exclusive else algorithm_class(config.algo).warmup_steps(config)
        self._warmup = math.ceil(uniform_steps / config.env.count)
        self._seats = [Seat(spec, agent) for agent in spec.agents]
        self._tables = tables
        self._streams = Streams(config.seed, Purpose.ACTIONS)
        self._noise = noise
        self._batch: list[Exchange] = []
        self._filled: list[Slot] = []  # by that batch
        rows, frames = config.inference.slots * config.env.group_size, config.env.frame_stack
        blanks = [
            np.zeros((rows, policy.noise_width), np.float32),
            np.ones((rows, sum(spec.choices)), bool) if spec.masked else None,
            np.zeros((rows, state_size), np.float32) if state_size else None,
            *(np.zeros((rows, *part.stacked_shape(frames)), part.wire_dtype) for part in spec.observation),
        ]
        self._staged = [None if blank is None else self._stage(to_tensor(blank)) for blank in blanks]
        self._landing = [self._stage(to_tensor(table)) for table in tables.zeros(rows)]
        self._floats = self._landing[0].numpy()
        self._slots: dict[tuple[int, int], Slot] = {}  # by group and bits of rows
        self._horizon, self._lag = config.rollout.horizon, config.rollout.lag
        self._first_trained = first_trained_horizon(config)
        self._replays: dict[Policy, Callable[[], None] | None] = {}  # None where torch acts
        self._programs: dict[Policy, Program] = {}
        self._has_due_steps: dict[Policy, bool] = {}  # in the horizons that its version may act in

    def forget(self, policy: Policy) -> None:
        """Call this when Python numbers that the policy reads have changed."""
        self._programs.pop(policy, None)

    def refresh(self, policy: Policy, weights: Weights) -> None:
        """Call this whenever the policy has taken new `weights`."""
        self._replays[policy] = self._compile(policy) if weights.compiled and not self._draws else None
        rollout = self._config.rollout
        horizons = range(weights.version, weights.version + rollout.lag + 1)
        self._has_due_steps[policy] = any(self._is_due(horizon * rollout.horizon) for horizon in horizons)

    def start(self, policy: Policy, batch: list[Exchange]) -> None:
        self._policy = policy
        self._batch = batch
        self._filled = filled = []
        for exchange in batch:
            filled.append(
                slot := self._slots.get((exchange.group, exchange.row_bits)) or self._slot(exchange)
            )
            slot.noise[...] = self._noise.at(policy, exchange)
            self._place(slot, exchange.inputs)
        if (replay := self._replays[policy]) is not None:
            try:
                self._launch(replay)
            except Exception:  # the NaN has the pass compared, and torch raises too if the policy is at fault
                self._floats.fill(math.nan)
        elif self._draws:
            [exchange] = batch
            with borrowed_globals(
                stream(self._config.seed, Purpose.GLOBALS, exchange.group + 1, exchange.step)
            ):
                self._launch(self._in_torch)
        else:
            self._launch(self._in_torch)

    def finish(self) -> list[Exchange]:
        """Fill the outputs of the batch of `start`, and return it."""
        for exchange, slot in zip(self._batch, self._filled, strict=False):
            exchange.errors = None
            for table, rows in zip(exchange.outputs, slot.outputs, strict=False):
                table[...] = rows
        # `tobytes` is quicker than `all`.
        if self._has_due_steps[self._policy] or 0 in np.isfinite(self._floats).tobytes():
            self._check()
        for exchange in self._batch if self._warmup else ():
            if exchange.step < self._warmup:
                self._act_uniformly(exchange)
        return self._batch

    def _act_uniformly(self, exchange: Exchange) -> None:
        columns, seen, rows = self._tables.read(exchange.outputs), exchange.first, exchange.rows
        random, actions = self._streams.at(exchange.group, exchange.step), columns["actions"]
        count = len(self._config.group_envs(exchange.group))

        def draw(spec: EnvSpec, masks: Array | None) -> Array:
            """Draw for the whole group, so that a row's action is the same in any batch."""
            allowed = np.ones((count, sum(spec.choices)), bool)
            allowed[rows] = True if masks is None else masks
            return uniform_actions(spec, random, count, None if masks is None else allowed)[rows]

        columns["log_probs"][:] = 0  # they were those of other actions
        if not self._seats:
            actions[:] = draw(self._spec, seen.masks)
        for seat in self._seats:
            masks = None if seat.mask_array is None else seen.observations[seat.mask_array][:, seat.row]
            actions[:, seat.columns] = draw(seat.spec, masks)

    def _check(self) -> None:
        """Put torch's outputs in place of a replay's rows that are due or not finite, and note the errors."""
        finite = bool(np.isfinite(self._floats).all())
        due = [self._is_due(exchange.step) for exchange in self._batch]
        if (finite and not any(due)) or self._replays[self._policy] is None:
            return
        self._launch(self._in_torch)
        self._wait()
        finite &= bool(np.isfinite(self._floats).all())
        for exchange, slot, is_due in zip(self._batch, self._filled, due, strict=True):
            rows: Any = ... if is_due else slice(0)
            # Only a horizon's first steps count small errors, so that accidents do not add up.
            counts_all = exchange.step % self._horizon < TRIES
            if not finite or (is_due and counts_all):
                rows = ~np.isfinite(exchange.outputs[0]).all(1) | is_due
                compiled, plain = (
                    [*self._tables.read(own).values()] for own in (exchange.outputs, slot.outputs)
                )
                errors = squared_errors(compiled, plain, len(rows))
                errors[~rows] = 0
                exchange.errors = errors if counts_all else np.where(np.isinf(errors), errors, 0)
            for table, right in zip(exchange.outputs, slot.outputs, strict=True):
                table[rows] = right[rows]

    def _is_due(self, step: int) -> bool:
        """Torch acts until the learner has had the chance to find a fault in its own first steps."""
        horizon, within = divmod(step, self._horizon)
        trained = horizon - self._first_trained
        return 0 <= trained <= self._lag or (within < TRIES and is_compared(trained))

    def _compile(self, policy: Policy) -> Callable[[], None] | None:
        if (program := self._programs.get(policy)) is None:
            with borrowed_globals(self._streams.at(0, 0)):
                self._policy = policy
                self._in_torch()
                program = Program(
                    partial(explore, self._tables, policy), self._staged, self._config.convolves(self._spec)
                )
            self._programs[policy] = program
        else:
            program.refresh()
        return program.bind(self._staged, self._landing) if program.compiled else None

    def _in_torch(self) -> None:
        self._act_or_report(self._staged, self._landing)

    def _act_or_report(self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
        """An error that repeats would end every replica in turn, so it ends the run instead."""
        act = partial(run_in_torch, partial(explore, self._tables, self._policy), inputs, outputs)
        try:
            return act()
        except (MemoryError, torch.OutOfMemoryError):
            raise  # another replica may have room
        except Exception:
            pass
        code = self._config.network_code if self._config.policy.own_code else type(self._policy).__name__
        with users_code(f"as it acted, {code}"):
            act()

    def _slot(self, exchange: Exchange) -> Slot:
        first = exchange.group % self._config.inference.slots * self._config.env.group_size
        rows = slice(first + exchange.rows.start, first + exchange.rows.stop)
        noise, *inputs = (tensor.numpy()[rows] for tensor in self._staged if tensor is not None)
        slot = Slot(rows, noise, inputs, [table.numpy()[rows] for table in self._landing])
        return self._slots.setdefault((exchange.group, exchange.row_bits), slot)

    def _place(self, slot: Slot, inputs: list[Any]) -> None:
        for rows, array in zip(slot.inputs, inputs, strict=False):
            rows[...] = array

    def _launch(self, compute: Callable[[], None]) -> None:
        compute()

    def _wait(self) -> None:
        pass

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor


class CudaLane(Lane):
    """A pass on its own stream: pinned buffers in, a CUDA graph, pinned buffers out, and no waiting.

    Observations that come as tensors stay on the GPU, and so do their actions.
    """

    def __init__(self, policy: Policy, tables: OutputTables, noise: ActionNoise, draws: bool) -> None:
        self._stream = own_stream(self) or torch.cuda.current_stream()
        super().__init__(policy, tables, noise, draws)
        # Images stay bytes until they are on the device.
        self._inputs = [None if tensor is None else tensor.cuda() for tensor in self._staged]
        self._outputs = [table.cuda() for table in self._landing]
        self._graphs: dict[Policy, Callable[[], None]] = {}
        self._resident = 0  # how many of the inputs, from the last, were placed on the GPU itself

    def forget(self, policy: Policy) -> None:
        self._graphs.pop(policy, None)

    def refresh(self, policy: Policy, weights: Weights) -> None:
        super().refresh(policy, weights)
        torch.cuda.synchronize()

    def _compile(self, policy: Policy) -> Callable[[], None]:
        if policy not in self._graphs:
            self._graphs[policy] = captured(
                partial(run_in_torch, partial(explore, self._tables, policy), self._inputs, self._outputs)
            )
        return self._graphs[policy]

    def _in_torch(self) -> None:
        self._act_or_report(self._inputs, self._outputs)

    def finish(self) -> list[Exchange]:
        self._wait()
        batch, width = super().finish(), self._spec.action_width
        for exchange, slot in zip(batch, self._filled, strict=True) if self._resident else ():
            chosen = self._outputs[0][slot.rows, :width]
            uniform = exchange.step < self._warmup
            exchange.actions_on_gpu = (
                to_tensor(exchange.outputs[0][:, :width], chosen.device) if uniform else chosen.clone()
            )
        return batch

    def _place(self, slot: Slot, inputs: list[Any]) -> None:
        tensors = [array for array in inputs if isinstance(array, Tensor)]
        self._resident = len(tensors)
        super()._place(slot, inputs[: len(inputs) - len(tensors)])
        for target, tensor in zip(reversed(self._inputs), reversed(tensors), strict=False):
            assert target is not None
            target[slot.rows] = tensor
        if tensors:
            torch.cuda.synchronize()  # the simulator has a stream of its own

    def _launch(self, compute: Callable[[], None]) -> None:
        uploaded = self._staged[: len(self._staged) - self._resident]
        first = self._spec.action_width if self._resident else 0
        with torch.cuda.stream(self._stream):
            for target, staged in zip(self._inputs, uploaded, strict=False):
                if target is not None and staged is not None:
                    target.copy_(staged, non_blocking=True)
            compute()
            for landing, output in zip(self._landing, self._outputs, strict=True):
                landing[:, first:].copy_(output[:, first:], non_blocking=not self._resident)
                first = 0

    def _wait(self) -> None:
        self._stream.synchronize()

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()
