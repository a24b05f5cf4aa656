"""The pure function at the heart of a replica, (version, request) → reply, and what goes into one pass."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch

from rollcast_config.settings import validate
from rollcast_inference.lanes import CudaLane, Lane
from rollcast_policy.build import build_policy
from rollcast_policy.compiler.comparison import first_trained_horizon
from rollcast_policy.compiler.program import LiveSettings
from rollcast_policy.contract import draws_for_itself, made_up_inputs
from rollcast_policy.policy import Policy
from rollcast_policy.weights import FlatWeights
from rollcast_proto.checks import expect
from rollcast_proto.messages import EnvChange, Reply, Request, Start, Weights
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array


class Waiting(NamedTuple):
    peer: bytes
    request: Request
    arrived: float


Answers = list[tuple[Waiting, Reply]]


class Batcher:
    """Holds one request per group, so the queue is bounded. Group g always takes slot g mod slots."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._queues: dict[int, dict[int, Waiting]] = {}  # by version, then by group, oldest first
        self._versions: dict[int, int] = {}  # by group

    def __len__(self) -> int:
        return len(self._versions)

    def add(self, waiting: Waiting) -> bool:
        """False if a later request of the same group is waiting. An earlier one is replaced."""
        request = waiting.request
        if (version := self._versions.get(request.group)) is not None:
            held = self._queues[version][request.group].request
            if (held.lease, held.step) > (request.lease, request.step):
                return False
            self._remove(version, request.group)
        self._versions[request.group] = request.version
        self._queues.setdefault(request.version, {})[request.group] = waiting
        return True

    def take(self, loaded: Collection[int]) -> list[Waiting]:
        """Whatever fits one pass of the oldest `loaded` version with work. It never waits to fill up."""
        versions = [version for version in self._queues if version in loaded]
        if not versions:
            return []
        version = min(versions)
        batch: dict[int, Waiting] = {}
        for group, waiting in self._queues[version].items():
            batch.setdefault(group % self._slots, waiting)
            if len(batch) == self._slots:
                break
        for waiting in batch.values():
            self._remove(version, waiting.request.group)
        return list(batch.values())

    def cancel(self, group: int) -> None:
        if group in self._versions:
            self._remove(self._versions[group], group)

    def discard_before(self, version: int) -> None:
        """Older versions will never come back; only a holder of a dead lease can ask for one."""
        for old in [old for old in self._queues if old < version]:
            for group in self._queues.pop(old):
                del self._versions[group]

    def _remove(self, version: int, group: int) -> None:
        del self._versions[group], self._queues[version][group]
        if not self._queues[version]:
            del self._queues[version]


class Engine:
    def __init__(self, start: Start, device: torch.device, lanes: int | None = None) -> None:
        """With two lanes, the default on CUDA, one batch is copied or sampled while another computes."""
        start.read_config()  # which says so if this release lacks a key
        self.config = config = validate(start.settings | start.tables)
        self._policies = [
            build_policy(config, start.spec, opponents=True).eval() for _ in range(config.rollout.lag + 1)
        ]
        self._draws = draws_for_itself(self._policies[0], "explore")
        self.slots = 1 if self._draws else config.inference.slots
        """Groups in one pass. A policy that draws its own random numbers is seeded for one at a time."""
        self._weights = [FlatWeights(policy.to(device).requires_grad_(False)) for policy in self._policies]
        self._settings = [LiveSettings(config, device) for _ in self._policies]
        self.versions: dict[int, Policy] = {}
        self._latest: Array = np.zeros(0, np.uint8)
        self._changes: list[EnvChange | None] = [None] * len(self._policies)
        cuda = device.type == "cuda"
        kind = CudaLane if cuda else Lane
        self._lanes = [kind(self._policies, start.outputs, self._draws) for _ in range(lanes or 1 + cuda)]

    def load(self, weights: Weights) -> None:
        """Keep this version, and as many before it as the lag needs."""
        place = weights.version % len(self._policies)
        policy, settings = self._policies[place], self._settings[place]
        values = weights.laid_over(self._latest)
        expect("weights", values, np.dtype(np.uint8), (self._weights[place].size,))
        self._weights[place].write(values)
        self._latest = values
        self._changes[place] = weights.change
        if settings.set(weights.settings):
            policy.config = settings.config
            for lane in self._lanes:
                lane.forget(policy)
        for lane in self._lanes:
            lane.refresh(policy, weights)
        oldest = weights.version - len(self._policies) + 1
        self.versions = {v: kept for v, kept in self.versions.items() if oldest <= v < weights.version}
        self.versions[weights.version] = policy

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
            answers = list(zip(batch, lane.finish(), strict=True))
            if change := self._changes[batch[0].request.version % len(self._changes)]:
                for _, reply in answers:
                    if reply.step % self.config.rollout.horizon == 0:
                        reply.change = change
            yield answers
            idle.append(lane)

    def probe(self) -> str:
        """A hash of the answer to a fixed request under fixed weights. Call it before `load`."""
        random = stream(0, Purpose.PROBE)
        tensors = dict(self._weights[0].tensors)
        # Parameters keep their signs and buffers their values, since one may be a standard deviation.
        for name, tensor in self._policies[0].named_parameters():
            if tensor.is_floating_point():
                noise = torch.tensor(random.random(tensor.shape, np.float32) / 16).to(tensor)
                tensors[name] = torch.where(tensor == 0, noise, tensor * (1 + noise))
        values = self._weights[0].join(tensors)
        for version in reversed(
            range(len(self._policies))
        ):  # each is compiled now, and not between two steps
            self.load(Weights(version=version, values=values, compiled=self.config.policy.compile))
        observations, masks, state = made_up_inputs(self._policies[0], len(self.config.group_envs(0)), random)
        step = (
            first_trained_horizon(self.config) + 3
        ) * self.config.rollout.horizon  # one that is not compared
        request = Request(
            group=0, lease=0, step=step, version=0, observations=observations, masks=masks, state=state
        )
        batcher = Batcher(1)
        batcher.add(Waiting(b"", request, 0.0))
        [[(_, reply)]] = self.drain(batcher)
        self.versions = {}
        return hashlib.sha256(b"".join(column.tobytes() for column in reply.columns.values())).hexdigest()
