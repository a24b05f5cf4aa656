"""A replica without its sockets: requests and weights go in, and replies come out.

The inference service wraps one in a loop. An env server with `--own-inference` calls one directly.
"""

import time
from collections.abc import Iterator

import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollcast_inference.engine import Answers, Batcher, Engine, Waiting
from rollcast_policy.devices import work_on
from rollcast_proto.messages import Reply, Request, Start, Weights
from rollcast_runtime.health import LATENCY_BUCKETS, TIMED_EVERY


class Replica:
    def __init__(self, registry: CollectorRegistry, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        self._batcher = Batcher(1)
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
        queue.set_function(lambda: len(self._batcher))

    def begin(self, start: Start) -> str:
        """Forget any earlier run, get ready for this one, and give the answer to the probe."""
        work_on(self.device)
        self._engine = Engine(start, self.device)
        self._batcher = Batcher(self._engine.slots)
        return self._engine.probe()

    def load(self, weights: Weights) -> None:
        torch.set_num_threads(1)  # a simulator in this process may have changed it
        self._engine.load(weights)
        self._batcher.discard_before(min(self._engine.versions))
        self._loaded_at = time.perf_counter()
        self._version.set(weights.version)

    def ask(self, request: Request) -> None:
        self.queue(b"", request)

    def queue(self, peer: bytes, request: Request) -> bool:
        """False if the request is stale."""
        return self._batcher.add(Waiting(peer, request, time.perf_counter()))

    def cancel(self, group: int) -> None:
        self._batcher.cancel(group)

    def replies(self) -> list[Reply]:
        return [reply for answers in self.answers() for _, reply in answers]

    def answers(self) -> Iterator[Answers]:
        """All that can be answered, a batch at a time."""
        for answers in self._engine.drain(self._batcher):
            yield answers
            rows = sum([len(reply.columns["values"]) for _, reply in answers])
            self._steps.inc(rows)
            if answers[0][1].step % TIMED_EVERY == 1:
                self._batch_size.observe(rows)
                self._seconds.observe(time.perf_counter() - max(answers[0][0].arrived, self._loaded_at))
