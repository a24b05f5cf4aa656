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
from rollcast_proto.messages import Reply, Request, Weights
from rollcast_proto.packing import uniform_actions
from rollcast_proto.seeding import Purpose, Streams, stream
from rollcast_proto.spaces import Array
from rollcast_runtime.usercode import users_code


@torch.no_grad()
def _act(
    policy: Policy, noise: Tensor, masks: Tensor | None, state: Tensor | None, *observations: Tensor
) -> list[Tensor]:
    """One row for each env: its action, the log-probability, the value, and then the next state."""
    decision = policy.explore(observations, masks, state, noise)
    actions = decision.actions.float()
    zeros = actions.new_zeros(len(actions), 1)
    columns = [
        actions,
        *(zeros if x is None else x.reshape(len(x), -1) for x in (decision.log_probs, decision.values)),
    ]
    return [torch.cat(columns if decision.state is None else [*columns, decision.state], 1)]


def _act_or_report(policy: Policy, inputs: Sequence[Tensor | None], output: Tensor) -> None:
    """An error that repeats would end every replica in turn, so it ends the run instead, with one message."""
    try:
        return run_in_torch(partial(_act, policy), inputs, [output])
    except (MemoryError, torch.OutOfMemoryError):
        raise  # another replica may have room
    except Exception:
        pass
    own = policy.config.policy.own_code
    with users_code(f"as it acted, {policy.config.network_code if own else type(policy).__name__}"):
        run_in_torch(partial(_act, policy), inputs, [output])


class Lane:
    """The buffers for one pass at a time, on the CPU."""

    def __init__(self, policies: Sequence[Policy], draws: bool) -> None:
        """`draws` says that the policies use the global random generators."""
        config, spec, state_size = policies[0].config, policies[0].spec, policies[0].state_size
        self._config = config
        self._spec = spec
        self._draws = draws
        uniform_steps = 0 if config.env.exclusive else algorithm_class(config.algo).warmup_steps(config)
        self._warmup = math.ceil(uniform_steps / config.env.count)
        self._slots = config.inference.slots
        self._group_size = config.env.group_size
        self._width = spec.action_width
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
        agents = max(1, len(spec.agents))
        self._log_probs = slice(self._width, self._width + agents) if spec.agents else self._width
        self._values = (
            slice(self._width + agents, self._width + 2 * agents) if spec.agents else self._width + 1
        )
        self._state = slice(self._width + 2 * agents, None)
        self._landing = self._stage(torch.zeros(rows, self._width + 2 * agents + state_size))
        self._noise, *self._views = (tensor.numpy() for tensor in self._staged if tensor is not None)
        self._results = self._landing.numpy()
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
                self._results.fill(math.nan)

    def finish(self) -> list[Reply]:
        """The replies to the requests of `start`, in their order."""
        results, width = self._fetch(), self._width
        differences = self._check(results) if self._replayed else {}
        replies = []
        for request in self._requests:
            own = results[self._rows(request)]
            if request.step < self._warmup:
                random = self._streams.at(request.group, request.step)
                own[:, :width] = uniform_actions(self._spec, random, len(own), request.masks)
                own[:, self._log_probs] = 0  # they were those of other actions
            reply = Reply(
                incarnation=request.incarnation,
                group=request.group,
                lease=request.lease,
                step=request.step,
                actions=own[:, :width],
                log_probs=own[:, self._log_probs],
                values=own[:, self._values],
                state=None if request.state is None else own[:, self._state],
            )
            if differences:
                reply.difference = differences.get(request.group, 0)
            replies.append(reply)
        return replies

    def _check(self, results: Array) -> dict[int, int]:
        """Put torch's rows in place of those that are due or not finite. Gives the differences, by group."""
        if not self._may_be_due and 0 not in np.isfinite(results).tobytes():  # quicker than `all`
            return {}
        checked = [
            request
            for request in self._requests
            if self._is_due(request.step) or not np.isfinite(results[self._rows(request)]).all()
        ]
        if not checked:
            return {}
        self._launch(self._in_torch)
        plain, differences = self._fetch(), {}
        for request in checked:
            rows = self._rows(request)
            differences[request.group] = int(self._difference(request.step, results[rows], plain[rows]))
            results[rows] = plain[rows]
        return differences

    def _is_due(self, step: int) -> bool:
        """Torch acts until the learner has had the chance to find a fault in its own first steps."""
        horizon, within = divmod(step, self._config.rollout.horizon)
        trained = horizon - self._first_trained
        return 0 <= trained <= self._config.rollout.lag or (within < TRIES and is_compared(trained))

    def _difference(self, step: int, compiled: Array, plain: Array) -> Difference:
        """Only a horizon's first `TRIES` steps count small ones, so that accidents do not add up."""
        columns = slice(self._width), self._log_probs, self._values, self._state
        found = max(difference([compiled[:, part]], [plain[:, part]]) for part in columns)
        counts = found is Difference.CERTAIN or step % self._config.rollout.horizon < TRIES
        return found if counts else Difference.NONE

    def _compile(self, policy: Policy) -> Callable[[], None] | None:
        if (program := self._programs.get(policy)) is None:
            with borrowed_globals(self._streams.at(0, 0)):
                self._policy = policy
                self._in_torch()
                program = Program(partial(_act, policy), self._staged, self._config.convolves(self._spec))
            self._programs[policy] = program
        else:
            program.refresh()
        return program.bind(self._staged, [self._landing]) if program.compiled else None

    def _in_torch(self) -> None:
        _act_or_report(self._policy, self._staged, self._landing)

    def _place(self, rows: slice, arrays: list[Any]) -> None:
        for view, array in zip(self._views, arrays, strict=False):
            view[rows] = array

    def _launch(self, compute: Callable[[], None]) -> None:
        compute()

    def _fetch(self) -> Array:
        return self._results.copy()

    def _rows(self, request: Request) -> slice:
        first = request.group % self._slots * self._group_size
        return slice(first, first + len(request.observations[0]))

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor


class CudaLane(Lane):
    """A pass on its own stream: pinned buffers in, a CUDA graph, pinned buffers out, and no waiting.

    Observations that come as tensors stay on the GPU, and so do their actions.
    """

    def __init__(self, policies: Sequence[Policy], draws: bool) -> None:
        self._stream = own_stream(self) or torch.cuda.current_stream()
        super().__init__(policies, draws)
        # Images stay bytes until they are on the device.
        self._inputs = [None if tensor is None else tensor.cuda() for tensor in self._staged]
        self._output = self._landing.cuda()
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
                partial(run_in_torch, partial(_act, policy), self._inputs, [self._output])
            )
        return self._graphs[policy]

    def _in_torch(self) -> None:
        _act_or_report(self._policy, self._inputs, self._output)

    def finish(self) -> list[Reply]:
        replies = super().finish()
        for request, reply in zip(self._requests, replies, strict=True) if self._resident else ():
            chosen = self._output[self._rows(request), : self._width]
            uniform = request.step < self._warmup
            reply.actions = to_tensor(reply.actions, chosen.device) if uniform else chosen.clone()  # type: ignore[assignment]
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
        fetched = slice(self._width if self._resident else 0, None)
        with torch.cuda.stream(self._stream):
            for target, staged in zip(self._inputs, uploaded, strict=False):
                if target is not None and staged is not None:
                    target.copy_(staged, non_blocking=True)
            compute()
            self._landing[:, fetched].copy_(self._output[:, fetched], non_blocking=not self._resident)

    def _fetch(self) -> Array:
        self._stream.synchronize()
        return super()._fetch()

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()
