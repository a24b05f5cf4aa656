"""The pure function at the heart of a replica: (version, request) → reply."""

import hashlib
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from rollcast_inference.batching import Batcher, Waiting
from rollcast_inference.lanes import CudaLane, Lane
from rollcast_policy.build import build_policy
from rollcast_policy.policy import FlatWeights, Policy
from rollcast_proto.checks import expect
from rollcast_proto.messages import Reply, Request, Start, Weights
from rollcast_proto.seeding import Purpose, stream

Answers = list[tuple[Waiting, Reply]]


class Engine:
    def __init__(self, start: Start, device: torch.device, lanes: int | None = None) -> None:
        """With two lanes, the default on CUDA, one batch is copied or sampled while another computes."""
        self._start = start
        self._cuda = device.type == "cuda"
        self.config = start.read_config()
        count = self.config.rollout.lag + 1
        self._policies = [build_policy(self.config, start.spec).to(device) for _ in range(count)]
        self._weights = [FlatWeights(policy.requires_grad_(False)) for policy in self._policies]
        self.versions: dict[int, Policy] = {}
        kind = CudaLane if self._cuda else Lane
        self._lanes = [kind(start, self._policies) for _ in range(lanes or 1 + self._cuda)]

    def load(self, weights: Weights) -> None:
        """Keep this version, and as many before it as the lag needs."""
        place = weights.version % len(self._policies)
        expect("weights", weights.values, np.dtype(np.float32), (self._weights[place].size,))
        self._weights[place].write(weights.values)
        for lane in self._lanes:
            lane.refresh(self._policies[place])
        oldest = weights.version - len(self._policies) + 1
        self.versions = {v: policy for v, policy in self.versions.items() if oldest <= v < weights.version}
        self.versions[weights.version] = self._policies[place]

    def drain(self, batcher: Batcher) -> Iterator[Answers]:
        """Answer all that can be answered, a batch at a time."""
        running: deque[tuple[Lane, list[Waiting]]] = deque()
        idle = list(self._lanes)
        while True:
            while idle and (batch := batcher.take(self.versions)):
                lane, requests = idle.pop(), [waiting.request for waiting in batch]
                lane.start(self.versions[requests[0].version], requests)
                running.append((lane, batch))
            if not running:
                return
            lane, batch = running.popleft()
            yield list(zip(batch, lane.finish(), strict=True))
            idle.append(lane)

    def probe(self) -> str:
        """A hash of the answer to a fixed request under fixed weights. Call it before `load`."""
        start, random = self._start, stream(0, Purpose.PROBE)
        self.load(Weights(version=0, values=random.standard_normal(self._weights[0].size, np.float32) / 16))
        rows, frames = len(self.config.group_envs(0)), self.config.env.frame_stack
        observations = [
            (random.random((rows, *part.stacked_shape(frames))) * (1 if part.discrete else 9)).astype(
                part.wire_dtype
            )
            for part in start.spec.observation
        ]
        state = np.zeros((rows, start.state_size), np.float32) if start.state_size else None
        masks = np.ones((rows, sum(start.spec.choices)), bool) if start.spec.masked else None
        request = Request(
            group=0, lease=0, step=2**40, version=0, observations=observations, masks=masks, state=state
        )
        batcher = Batcher(1)
        batcher.add(Waiting(b"", request, 0.0))
        [[(_, reply)]] = self.drain(batcher)
        self.versions = {}
        return hashlib.sha256(
            b"".join(a.tobytes() for a in (reply.actions, reply.log_probs, reply.values))
        ).hexdigest()
