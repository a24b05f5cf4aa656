"""A replica without its sockets: it takes weights, and fills the outputs of exchanges.

The inference service wraps one in a loop. An env server with `--own-inference` calls one directly.
"""

import time

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollcast_inference.engine import Batcher, Engine
from rollcast_policy.devices import work_on
from rollcast_proto.exchange import Exchange, Key
from rollcast_proto.messages import Request, Start, Weights
from rollcast_runtime.health import LATENCY_BUCKETS, TIMED_EVERY


class Replica:
    def __init__(self, registry: CollectorRegistry, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        self._batcher = Batcher(1, 1)
        self._loaded_at = 0.0
        self._steps = Counter("rollcast_inference_steps", "Actions returned.", registry=registry)
        self._version = Gauge("rollcast_version", "The newest version of the weights.", registry=registry)
        self._batch_size = Histogram(
            "rollcast_batch_size",
            "Envs per forward pass.",
            buckets=[4**n for n in range(8)],
            registry=registry,
        )
        self._seconds = Histogram(
            "rollcast_inference_seconds",
            "Time from a batch's oldest request, or from its version, to its replies.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        queue = Gauge("rollcast_queue_depth", "Requests waiting for a version.", registry=registry)
        queue.set_function(lambda: len(self._batcher.waiting))

    def begin(self, start: Start) -> str:
        """Forget any earlier run, get ready for this one, and return the answer to the probe."""
        work_on(self.device)
        self._engine = Engine(start, self.device)
        self._batcher = self._engine.make_batcher()
        return self._engine.probe()

    def load(self, weights: Weights) -> None:
        torch.set_num_threads(1)  # a simulator in this process may have changed it
        self._engine.load(weights)
        self._batcher.discard_before(min(self._engine.versions))
        self._loaded_at = time.perf_counter()
        self._version.set(weights.version)

    def ask(self, exchange: Exchange) -> bool:
        """Queue a request. Returns False if it is stale."""
        return self._batcher.add(exchange)

    def exchange_for(self, request: Request) -> Exchange:
        return Exchange(request, self._engine.tables.zeros(len(request.observations[0])))

    def cancel(self, key: Key) -> None:
        self._batcher.cancel(key)

    def answered(self) -> list[Exchange]:
        """The next batch. Call this until it returns none, since a second batch may be running."""
        if batch := self._engine.answer(self._batcher):
            rows = 0
            for exchange in batch:
                rows += len(exchange.outputs[0])
            self._steps.inc(rows)
            if batch[0].step % TIMED_EVERY == 1:
                self._batch_size.observe(rows)
                self._seconds.observe(time.perf_counter() - max(batch[0].asked, self._loaded_at))
        return batch
