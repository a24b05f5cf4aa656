"""A replica's pure function, (version, inputs) → outputs, and the batching of requests for it."""

import hashlib
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch

from rollcast_config.settings import validate
from rollcast_inference.lanes import CudaLane, Lane
from rollcast_inference.noise import ActionNoise
from rollcast_policy.build import build_policy
from rollcast_policy.compiler.comparison import first_trained_horizon
from rollcast_policy.compiler.program import LiveSettings
from rollcast_policy.contract import made_up_inputs
from rollcast_policy.policy import Policy
from rollcast_policy.weights import FlatWeights
from rollcast_proto.checks import expect
from rollcast_proto.exchange import Exchange, Key, OutputTables
from rollcast_proto.messages import EnvChange, Request, Start, Weights
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array


class Batcher:
    """The queue of requests. It holds one exchange for each key, and so is bounded.

    An env always takes the same row of a pass: its own row in the slot of its group g, which is g mod slots.
    """

    def __init__(self, slots: int, group_size: int) -> None:
        self._slots = slots
        self._group_size = group_size
        self._all_rows = (1 << slots * group_size) - 1
        self._queues: dict[int, dict[Key, Exchange]] = {}  # by version, oldest first
        self.waiting: dict[Key, Exchange] = {}

    def add(self, exchange: Exchange) -> bool:
        """False if a later step of the same envs is waiting. An earlier one is replaced."""
        if (held := self.waiting.get(exchange.key)) is not None:
            if (held.lease, held.step) > (exchange.lease, exchange.step):
                return False
            self.cancel(held.key)
        self.waiting[exchange.key] = exchange
        self._queues.setdefault(exchange.version, {})[exchange.key] = exchange
        return True

    def take(self, loaded: Iterable[int]) -> list[Exchange]:
        """A batch for one forward pass, for the `loaded` version whose requests have waited longest.

        It never waits for a batch to fill up.
        """
        queues = [queue for version in loaded if (queue := self._queues.get(version))]
        if not queues:
            return []
        queue = min(queues, key=lambda own: next(iter(own.values())).asked) if queues[1:] else queues[0]
        batch, taken = [], 0  # a bit for each row of the pass
        for exchange in queue.values():
            rows = exchange.row_bits << exchange.group % self._slots * self._group_size
            if not taken & rows:
                batch.append(exchange)
                if (taken := taken | rows) == self._all_rows:
                    break
        for exchange in batch:
            del queue[exchange.key], self.waiting[exchange.key]
        return batch

    def cancel(self, key: Key) -> None:
        if held := self.waiting.pop(key, None):
            del self._queues[held.version][key]
            if not self._queues[held.version]:
                del self._queues[held.version]

    def discard_before(self, version: int) -> None:
        """Older versions will never come back; only a holder of a dead lease can ask for one."""
        for old in [old for old in self._queues if old < version or not self._queues[old]]:
            for key in self._queues.pop(old):
                del self.waiting[key]


class Engine:
    def __init__(self, start: Start, device: torch.device, lanes: int | None = None) -> None:
        """With two lanes, the default on CUDA, one batch is copied or sampled while another computes."""
        start.read_config()  # which says so if this release lacks a key
        self.config = config = validate(start.settings | start.tables)
        self._policies = [
            build_policy(config, start.spec, opponents=True).eval() for _ in range(config.rollout.lag + 1)
        ]
        self._draws = start.outputs.draws
        self._weights = [FlatWeights(policy.to(device).requires_grad_(False)) for policy in self._policies]
        self._settings = [LiveSettings(config, device) for _ in self._policies]
        self.versions: dict[int, Policy] = {}
        """The loaded policies by version, oldest first."""
        self._latest: Array = np.zeros(0, np.uint8)
        self._changes: list[EnvChange | None] = [None] * len(self._policies)
        cuda = device.type == "cuda"
        kind = CudaLane if cuda else Lane
        self.tables = OutputTables(start.outputs)
        self._noise = noise = ActionNoise(self._policies[0])
        self._lanes = [
            kind(self._policies[0], self.tables, noise, self._draws) for _ in range(lanes or 1 + cuda)
        ]
        self._idle = list(self._lanes)
        self._running: deque[Lane] = deque()

    def make_batcher(self) -> Batcher:
        """A policy that draws its own random numbers is seeded for one group at a time."""
        return Batcher(1 if self._draws else self.config.inference.slots, self.config.env.group_size)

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

    def answer(self, batcher: Batcher) -> list[Exchange]:
        """Fill the outputs of the next batch that can be answered, and return that batch.

        With two lanes, a second batch is left running, which the next call returns.
        """
        idle, running = self._idle, self._running
        while idle and batcher.waiting and (batch := batcher.take(self.versions)):
            running.append(lane := idle.pop())
            lane.start(self.versions[batch[0].version], batch)
        if not running:
            return []
        idle.append(lane := running.popleft())
        batch = lane.finish()
        if change := self._changes[batch[0].version % len(self._changes)]:
            for exchange in batch:
                exchange.change = None if exchange.step % self.config.rollout.horizon else change
        return batch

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
        batcher = self.make_batcher()
        batcher.add(Exchange(request, self.tables.zeros(len(observations[0]))))
        [answered] = self.answer(batcher)
        self.versions = {}
        self._noise.forget()
        return hashlib.sha256(b"".join(table.tobytes() for table in answered.outputs)).hexdigest()
