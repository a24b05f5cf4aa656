"""Forward passes of one fixed shape. A row's result depends on its slot, and on no other row."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_config.algorithms import algorithm_class
from rollcast_inference.noise import ActionNoise
from rollcast_policy.compiler.comparison import (
    TRIES,
    Difference,
    difference,
    first_trained_horizon,
    is_compared,
)
from rollcast_policy.compiler.program import Program, run_in_torch
from rollcast_policy.cuda import to_tensor
from rollcast_policy.cuda_graphs import captured, own_stream
from rollcast_policy.policy import Policy
from rollcast_policy.randomness import borrowed_globals
from rollcast_proto.games import Seat
from rollcast_proto.messages import Reply, Request, Weights
from rollcast_proto.packing import uniform_actions
from rollcast_proto.schema import Column, PolicyOutputs
from rollcast_proto.seeding import Purpose, Streams, stream
from rollcast_proto.spaces import Array
from rollcast_runtime.usercode import users_code

_STATE = "state"


class OutputTables:
    """A pass writes one table [rows, width] for each dtype, since every further tensor costs time.

    The first table is the float32 one, and the actions are its first columns.
    """

    def __init__(self, outputs: PolicyOutputs) -> None:
        columns = {"actions": outputs.columns["actions"]} | outputs.columns
        if outputs.state_size:
            columns[_STATE] = Column(dtype="float32", shape=(outputs.state_size,))
        self.widths = dict.fromkeys([column.dtype for column in columns.values()], 0)
        self._places: dict[str, tuple[int, int | slice]] = {}  # the table, and the columns in it
        self._shapes = {name: column.shape for name, column in columns.items() if len(column.shape) > 1}
        for name, column in columns.items():
            first = self.widths[column.dtype]
            self.widths[column.dtype] = end = first + math.prod(column.shape)
            table = list(self.widths).index(column.dtype)
            self._places[name] = table, slice(first, end) if column.shape else first

    @torch.no_grad()
    def act(
        self, policy: Policy, noise: Tensor, masks: Tensor | None, state: Tensor | None, *observations: Tensor
    ) -> list[Tensor]:
        decision = policy.explore(observations, masks, state, noise)
        columns = decision.columns() | ({} if decision.state is None else {_STATE: decision.state})
        tables: list[list[Tensor]] = [[] for _ in self.widths]
        for name, (table, _) in self._places.items():
            tables[table].append(columns[name].reshape(len(noise), -1))
        return [torch.cat(table, 1) for table in tables]

    def read(self, tables: Sequence[Array], rows: slice) -> dict[str, Array]:
        """Views of these rows, by column."""
        columns = {name: tables[table][rows, index] for name, (table, index) in self._places.items()}
        for name, shape in self._shapes.items():
            columns[name] = columns[name].reshape(-1, *shape)
        return columns


class Lane:
    """The buffers for one pass at a time, on the CPU."""

    def __init__(self, policies: Sequence[Policy], outputs: PolicyOutputs, draws: bool) -> None:
        """`draws` says that the policies use the global random generators."""
        config, spec, state_size = policies[0].config, policies[0].spec, policies[0].state_size
        self._config = config
        self._spec = spec
        self._draws = draws
        uniform_steps = 0 if config.env.exclusive else algorithm_class(config.algo).warmup_steps(config)
        self._warmup = math.ceil(uniform_steps / config.env.count)
        self._slots = config.inference.slots
        self._group_size = config.env.group_size
        self._seats = [Seat(spec, agent) for agent in spec.agents]
        self._tables = OutputTables(outputs)
        self._streams = Streams(config.seed, Purpose.ACTIONS)
        self._action_noise = ActionNoise(policies[0])
        self._requests: Sequence[Request] = ()
        rows, frames = self._slots * self._group_size, config.env.frame_stack
        blanks = [
            np.zeros((rows, policies[0].noise_width), np.float32),
            np.ones((rows, sum(spec.choices)), bool) if spec.masked else None,
            np.zeros((rows, state_size), np.float32) if state_size else None,
            *(np.zeros((rows, *part.stacked_shape(frames)), part.wire_dtype) for part in spec.observation),
        ]
        self._staged = [None if blank is None else self._stage(to_tensor(blank)) for blank in blanks]
        self._landing = [
            self._stage(torch.zeros(rows, width, dtype=getattr(torch, dtype)))
            for dtype, width in self._tables.widths.items()
        ]
        self._noise, *self._views = (tensor.numpy() for tensor in self._staged if tensor is not None)
        self._results = [table.numpy() for table in self._landing]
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

    def start(self, policy: Policy, requests: Sequence[Request]) -> None:
        self._policy = policy
        self._requests = requests
        for request in requests:
            rows = self._rows(request)
            self._action_noise.draw(policy, request.group, request.step, self._noise[rows])
            arrays = [array for array in (request.masks, request.state) if array is not None]
            self._place(rows, arrays + request.observations)
        replay = self._replays[policy]
        self._replayed = replay is not None
        self._may_be_due = self._has_due_steps[policy]
        if self._draws:
            [request] = requests
            with borrowed_globals(
                stream(self._config.seed, Purpose.GLOBALS, request.group + 1, request.step)
            ):
                self._launch(self._in_torch)
        elif replay is None:
            self._launch(self._in_torch)
        else:
            try:
                self._launch(replay)
            except Exception:  # the NaN has the pass compared, and torch raises too if the policy is at fault
                self._results[0].fill(math.nan)

    def finish(self) -> list[Reply]:
        """The replies to the requests of `start`, in their order."""
        results = self._fetch()
        differences = self._check(results) if self._replayed else {}
        replies = []
        for request in self._requests:
            columns = self._tables.read(results, self._rows(request))
            if request.step < self._warmup:
                self._act_uniformly(request, columns)
            reply = Reply(
                incarnation=request.incarnation,
                group=request.group,
                lease=request.lease,
                step=request.step,
                state=columns.pop(_STATE, None),
                columns=columns,
            )
            if differences:
                reply.difference = differences.get(request.group, 0)
            replies.append(reply)
        return replies

    def _act_uniformly(self, request: Request, columns: dict[str, Array]) -> None:
        random, actions = self._streams.at(request.group, request.step), columns["actions"]
        columns["log_probs"][:] = 0  # they were those of other actions
        if not self._seats:
            actions[:] = uniform_actions(self._spec, random, len(actions), request.masks)
        for seat in self._seats:
            masks = None if seat.mask_array is None else request.observations[seat.mask_array][:, seat.row]
            actions[:, seat.columns] = uniform_actions(seat.spec, random, len(actions), masks)

    def _check(self, results: list[Array]) -> dict[int, int]:
        """Put torch's rows in place of those that are due or not finite. Gives the differences, by group."""
        if not self._may_be_due and 0 not in np.isfinite(results[0]).tobytes():  # quicker than `all`
            return {}
        checked = [
            request
            for request in self._requests
            if self._is_due(request.step) or not np.isfinite(results[0][self._rows(request)]).all()
        ]
        if not checked:
            return {}
        self._launch(self._in_torch)
        plain, differences = self._fetch(), {}
        for request in checked:
            rows = self._rows(request)
            both = (self._tables.read(tables, rows) for tables in (results, plain))
            differences[request.group] = int(self._difference(request.step, *both))
            for table, right in zip(results, plain, strict=True):
                table[rows] = right[rows]
        return differences

    def _is_due(self, step: int) -> bool:
        """Torch acts until the learner has had the chance to find a fault in its own first steps."""
        horizon, within = divmod(step, self._config.rollout.horizon)
        trained = horizon - self._first_trained
        return 0 <= trained <= self._config.rollout.lag or (within < TRIES and is_compared(trained))

    def _difference(self, step: int, compiled: dict[str, Array], plain: dict[str, Array]) -> Difference:
        """Only a horizon's first `TRIES` steps count small ones, so that accidents do not add up."""
        found = max(difference([compiled[name]], [plain[name]]) for name in plain)
        counts = found is Difference.CERTAIN or step % self._config.rollout.horizon < TRIES
        return found if counts else Difference.NONE

    def _compile(self, policy: Policy) -> Callable[[], None] | None:
        if (program := self._programs.get(policy)) is None:
            with borrowed_globals(self._streams.at(0, 0)):
                self._policy = policy
                self._in_torch()
                program = Program(
                    partial(self._tables.act, policy), self._staged, self._config.convolves(self._spec)
                )
            self._programs[policy] = program
        else:
            program.refresh()
        return program.bind(self._staged, self._landing) if program.compiled else None

    def _in_torch(self) -> None:
        self._act_or_report(self._staged, self._landing)

    def _act_or_report(self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
        """An error that repeats would end every replica in turn, so it ends the run instead."""
        act = partial(run_in_torch, partial(self._tables.act, self._policy), inputs, outputs)
        try:
            return act()
        except (MemoryError, torch.OutOfMemoryError):
            raise  # another replica may have room
        except Exception:
            pass
        code = self._config.network_code if self._config.policy.own_code else type(self._policy).__name__
        with users_code(f"as it acted, {code}"):
            act()

    def _place(self, rows: slice, arrays: list[Any]) -> None:
        for view, array in zip(self._views, arrays, strict=False):
            view[rows] = array

    def _launch(self, compute: Callable[[], None]) -> None:
        compute()

    def _fetch(self) -> list[Array]:
        return [table.copy() for table in self._results]

    def _rows(self, request: Request) -> slice:
        first = request.group % self._slots * self._group_size
        return slice(first, first + len(request.observations[0]))

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor


class CudaLane(Lane):
    """A pass on its own stream: pinned buffers in, a CUDA graph, pinned buffers out, and no waiting.

    Observations that come as tensors stay on the GPU, and so do their actions.
    """

    def __init__(self, policies: Sequence[Policy], outputs: PolicyOutputs, draws: bool) -> None:
        self._stream = own_stream(self) or torch.cuda.current_stream()
        super().__init__(policies, outputs, draws)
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
                partial(run_in_torch, partial(self._tables.act, policy), self._inputs, self._outputs)
            )
        return self._graphs[policy]

    def _in_torch(self) -> None:
        self._act_or_report(self._inputs, self._outputs)

    def finish(self) -> list[Reply]:
        replies = super().finish()
        for request, reply in zip(self._requests, replies, strict=True) if self._resident else ():
            chosen = self._outputs[0][self._rows(request), : self._spec.action_width]
            uniform = request.step < self._warmup
            actions: Any = to_tensor(reply.columns["actions"], chosen.device) if uniform else chosen.clone()
            reply.columns["actions"] = actions
        return replies

    def _place(self, rows: slice, arrays: list[Any]) -> None:
        tensors = [array for array in arrays if isinstance(array, Tensor)]
        self._resident = len(tensors)
        super()._place(rows, arrays[: len(arrays) - len(tensors)])
        for target, tensor in zip(reversed(self._inputs), reversed(tensors), strict=False):
            assert target is not None
            target[rows] = tensor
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

    def _fetch(self) -> list[Array]:
        self._stream.synchronize()
        return super()._fetch()

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()
