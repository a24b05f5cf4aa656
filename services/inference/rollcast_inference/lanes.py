"""Forward passes of one fixed shape. A row's result depends on its slot, and on no other row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollcast_policy.policy import Policy
from rollcast_proto.messages import Request, Start
from rollcast_proto.spaces import Array


class Lane:
    """The buffers for one pass at a time, on the CPU."""

    def __init__(self, start: Start, policies: Sequence[Policy], pinned: bool = False) -> None:
        config = start.config
        self._slots, self._group_size = config.inference.slots, config.env.group_size
        rows = self._slots * self._group_size
        layout = [
            (part.stacked_shape(config.env.frame_stack), part.wire_dtype) for part in start.spec.observation
        ]
        self._parts = len(layout)
        if start.state_size:
            layout.append(((start.state_size,), np.dtype(np.float32)))
        staged = [torch.from_numpy(np.zeros((rows, *shape), dtype)).clone() for shape, dtype in layout]
        self._staged = [tensor.pin_memory() for tensor in staged] if pinned else staged
        self._views = [tensor.numpy() for tensor in self._staged]
        self._quick = {policy: policy.quick_forward() for policy in policies}
        self._results: list[Array] = []

    def rows(self, request: Request) -> slice:
        first = request.group % self._slots * self._group_size
        return slice(first, first + len(request.observations[0]))

    def start(self, policy: Policy, requests: Sequence[Request]) -> None:
        for request in requests:
            rows = self.rows(request)
            for view, array in zip(self._views, [*request.observations, request.state], strict=False):
                view[rows] = array
        self._run(policy)

    def finish(self) -> list[Array]:
        """The policy's rows, then its next state if it has one. Valid until the next `start`."""
        return self._results

    def _run(self, policy: Policy) -> None:
        if forward := self._quick[policy]:
            self._results = [forward(self._staged[0])]
        else:
            self._results = [tensor.numpy() for tensor in self._forward(policy, self._staged)]

    def _forward(self, policy: Policy, inputs: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            rows, state = policy.explore(inputs[: self._parts], inputs[-1] if policy.state_size else None)
        return [rows] if state is None else [rows, state]


class CudaLane(Lane):
    """A pass on its own stream: pinned buffers in, a CUDA graph, pinned buffers out, and no waiting."""

    def __init__(self, start: Start, policies: Sequence[Policy]) -> None:
        super().__init__(start, [], pinned=True)
        self._stream = torch.cuda.Stream()
        self._inputs = [tensor.cuda() for tensor in self._staged]  # images stay uint8 until they are there
        self._graphs: dict[Policy, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for policy in list(policies) * 3:  # libraries set themselves up in their first calls
                outputs = self._forward(policy, self._inputs)
        self._stream.synchronize()
        self._landing = [torch.empty(t.shape, dtype=t.dtype, pin_memory=True) for t in outputs]
        self._results = [tensor.numpy() for tensor in self._landing]
        # A user's module may branch on its data or read it back, which a graph cannot record.
        for policy in policies if start.config.policy.factory is None else ():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream):
                self._graphs[policy] = graph, self._forward(policy, self._inputs)

    def finish(self) -> list[Array]:
        self._stream.synchronize()
        return super().finish()

    def _run(self, policy: Policy) -> None:
        with torch.cuda.stream(self._stream):
            for target, staged in zip(self._inputs, self._staged, strict=True):
                target.copy_(staged, non_blocking=True)
            if policy in self._graphs:
                graph, outputs = self._graphs[policy]
                graph.replay()
            else:
                outputs = self._forward(policy, self._inputs)
            for result, output in zip(self._landing, outputs, strict=True):
                result.copy_(output, non_blocking=True)
