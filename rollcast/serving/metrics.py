"""What a server shows at `/metrics`."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollcast_runtime.health import LATENCY_BUCKETS


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"rollcast_serve_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"rollcast_serve_{name}", text, registry=registry)

        self._decisions = counter("decisions", "Actions chosen.")
        self._batches = counter("batches", "Forward passes of the policy.")
        self.refusals = counter("refusals", "Requests that were refused.", "status")
        self.rewards = counter("rewards", "Rewards that callers have given.")
        self.default_rewards = counter("default_rewards", "Decisions whose reward never came.")
        self.failed_writes = counter("failed_writes", "Batches that could not be written to the log.")
        self.version = gauge("version", "The version of the policy that is served.")
        self.sessions = gauge("sessions", "Sessions whose hidden state or frame stack is held.")
        self.stale = gauge("stale", "1 if the latest policy file was refused, or the learner has failed.")
        self.seconds = Histogram(
            "rollcast_serve_seconds",
            "Request latency.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        for status in (400, 410, 429, 500, 507):  # so that the first of each shows as an increase
            self.refusals.labels(status)

    def note_batch(self, rows: int) -> None:
        self._decisions.inc(rows)
        self._batches.inc()
