"""Forward passes of one fixed shape. A row's result depends on its slot, and on no other row."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rollcast_config.algorithms import algorithm_class
from rollcast_inference.noise import ActionNoise
from rollcast_policy.compiler.program import Program, run_in_torch
from rollcast_policy.graphs import captured
from rollcast_policy.policy import Policy
from rollcast_policy.randomness import borrowed_globals
from rollcast_policy.transfers import to_tensor
from rollcast_proto.messages import Reply, Request
from rollcast_proto.packing import uniform_actions
from rollcast_proto.seeding import Purpose, Streams, stream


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


class Lane:
    """The buffers for one pass at a time, on the CPU."""

    def __init__(self, policies: Sequence[Policy], draws: bool) -> None:
        """`draws` says that the policies use the global random generators."""
        config, spec, state_size = policies[0].config, policies[0].spec, policies[0].state_size
        self._config = config
        self._spec = spec
        self._draws = draws
        self._warmup = math.ceil(algorithm_class(config.algo).warmup_steps(config) / config.env.count)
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
        self._landing = self._stage(torch.empty(rows, self._width + 2 * agents + state_size))
        self._noise, *self._views = (tensor.numpy() for tensor in self._staged if tensor is not None)
        self._results = self._landing.numpy()
        self._passes: dict[Policy, Callable[[], None]] = {}
        self._programs: dict[Policy, Program] = {}
        for policy in policies:
            self.compile(policy)

    def compile(self, policy: Policy) -> None:
        """Record the policy's pass, with the Python numbers that it reads now."""
        with borrowed_globals(self._streams.at(0, 0)):
            frozen = self._config.convolves(self._spec)
            self._programs[policy] = Program(partial(_act, policy), self._staged, frozen)

    def refresh(self, policy: Policy) -> None:
        """Call this whenever the policy's weights have changed."""
        program = self._programs[policy]
        program.refresh()
        self._passes[policy] = program.bind(self._staged, [self._landing])

    def start(self, policy: Policy, requests: Sequence[Request]) -> None:
        self._requests = requests
        for request in requests:
            rows = self._rows(request)
            self._action_noise.draw(policy, request.group, request.step, self._noise[rows])
            arrays = [array for array in (request.masks, request.state) if array is not None]
            for view, array in zip(self._views, arrays + request.observations, strict=True):
                view[rows] = array
        if self._draws:
            [request] = requests
            with borrowed_globals(
                stream(self._config.seed, Purpose.GLOBALS, request.group + 1, request.step)
            ):
                self._passes[policy]()
        else:
            self._passes[policy]()

    def finish(self) -> list[Reply]:
        """The replies to the requests of `start`, in their order."""
        results, width = self._results.copy(), self._width
        replies = []
        for request in self._requests:
            own = results[self._rows(request)]
            if request.step < self._warmup:
                random = self._streams.at(request.group, request.step)
                own[:, :width] = uniform_actions(self._spec, random, len(own), request.masks)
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
            replies.append(reply)
        return replies

    def _rows(self, request: Request) -> slice:
        first = request.group % self._slots * self._group_size
        return slice(first, first + len(request.observations[0]))

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor


class CudaLane(Lane):
    """A pass on its own stream: pinned buffers in, a CUDA graph, pinned buffers out, and no waiting."""

    def __init__(self, policies: Sequence[Policy], draws: bool) -> None:
        self._stream = torch.cuda.Stream()
        super().__init__(policies, draws)

    def refresh(self, policy: Policy) -> None:
        torch.cuda.synchronize()

    def finish(self) -> list[Reply]:
        self._stream.synchronize()
        return super().finish()

    def _stage(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def compile(self, policy: Policy) -> None:
        # Pictures stay bytes until they are on the device.
        inputs = [None if tensor is None else tensor.cuda() for tensor in self._staged]
        output = self._landing.cuda()
        compute: Callable[[], None] = partial(run_in_torch, partial(_act, policy), inputs, [output])
        if not self._draws:
            compute = captured(compute)

        def run() -> None:
            with torch.cuda.stream(self._stream):
                for target, staged in zip(inputs, self._staged, strict=True):
                    if target is not None and staged is not None:
                        target.copy_(staged, non_blocking=True)
                compute()
                self._landing.copy_(output, non_blocking=True)

        self._passes[policy] = run
