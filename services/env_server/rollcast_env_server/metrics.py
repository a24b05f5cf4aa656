"""An env server's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollcast_runtime.health import LATENCY_BUCKETS


class ServerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.steps = Counter("rollcast_env_steps", "Env steps taken, replays aside.", registry=registry)
        self.groups = Gauge("rollcast_groups", "Groups held.", registry=registry)
        self.open_requests = Gauge("rollcast_open_requests", "Groups waiting for actions.", registry=registry)
        self.replay_seconds = Counter(
            "rollcast_replay_seconds", "Time spent building and replaying groups.", registry=registry
        )
        self.step_seconds = Histogram(
            "rollcast_group_step_seconds", "Time to step a group.", buckets=LATENCY_BUCKETS, registry=registry
        )
        self.request_seconds = Histogram(
            "rollcast_request_seconds",
            "Time from a request to the use of its reply, waits for a version aside.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
