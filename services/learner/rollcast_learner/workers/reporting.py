"""What the learner shows of a live run: Prometheus metrics, and the status behind `rollcast status`."""

import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from rollcast_learner.algorithms.ranks import ALONE, Ranks
from rollcast_learner.progress_summary import ProgressSummary
from rollcast_learner.workers.coordinator import Coordinator
from rollcast_proto.config import Config
from rollcast_runtime.csv_files import TIME_COLUMNS
from rollcast_runtime.health import LATENCY_BUCKETS
from rollcast_runtime.leases import Holder

PHASES = tuple(column.removesuffix("_seconds") for column in TIME_COLUMNS)


def bottleneck(seconds: Mapping[str, float]) -> str:
    """The slowest part of the system. Transfer counts towards the learner, whose link it measures."""
    shares = {"envs": seconds["stepping"], "inference": seconds["inference"]}
    shares["learner"] = seconds["training"] + seconds["transfer"]
    return max(shares, key=shares.__getitem__)


class Reporter:
    def __init__(self, registry: CollectorRegistry, ranks: Ranks = ALONE) -> None:
        def gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(f"rollcast_{name}", description, labels, registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"rollcast_{name}", description, labels, registry=registry)

        self._steps = counter("steps", "Steps trained on in the run.")
        self._episodes = counter("episodes", "Episodes finished in the run.")
        self._phases = counter("phase_seconds", "Update time, by phase.", "phase")
        self._update_seconds = Histogram(
            "rollcast_update_seconds", "Training time per update.", buckets=LATENCY_BUCKETS, registry=registry
        )
        self._target = gauge("target_steps", "The steps at which the run ends.")
        self._version = gauge("version", "The newest version of the weights.")
        self._return = gauge("mean_return", "The mean return of the last 100 episodes.")
        self._speed = gauge("steps_per_second", "Speed over the last few updates.")
        self._queue = gauge("queue_depth", "Fragments waiting to be trained on.")
        self._workers = gauge("workers", "Workers that have joined, by role.", "role")
        self._waiting = gauge("waiting", "1 while the run cannot progress, by what it lacks.", "on")
        self._exact = gauge("exact", "1 while the run is reproducible bit for bit.")
        self._warned = gauge("health_warning", "1 while a health warning holds, by its kind.", "kind")
        self._recoveries = gauge("recoveries", "Lost workers and learner restarts survived.")
        self._running = gauge("running", "1 until the run has finished, failed or been stopped.")
        self._spare = gauge("spare_servers", "Env servers beyond the number of groups.")
        self._busy = gauge("envs_busy", "For envs that overlap, the share of them that is in a step.")
        self._usual = gauge("usual_update_seconds", "The time between updates, over the last few.")
        self._updated_at = time.monotonic()
        gauge("seconds_since_update", "Time since the last update, or since start-up.").set_function(
            lambda: time.monotonic() - self._updated_at
        )
        self._saving = gauge("checkpoint_running_seconds", "How long the checkpoint in progress has taken.")
        self.failed_writes = counter("failed_writes", "Checkpoints and logs that could not be written.")
        self._sent = counter("gradient_bytes", "Bytes of gradients that rank 0 sent to other learners.")
        self._ranks = ranks
        self._sent_before = 0
        self._return.set(float("nan"))
        for phase in PHASES:
            self._phases.labels(phase)
        self._config: Config | None = None
        self._trend: ProgressSummary | None = None
        self._row: dict[str, Any] = {"update": 0, "steps": 0, "episodes": 0, "mean_return": None}
        self._seconds: dict[str, float] = {}
        self._warnings: Mapping[str, str] = {}
        self.status: dict[str, Any] = {}

    def begin(self, config: Config, row: Mapping[str, Any], saving_seconds: Callable[[], float]) -> None:
        self._saving.set_function(saving_seconds)
        self._config = config
        self._trend = ProgressSummary(config)
        self._target.set(config.horizons * config.horizon_steps)
        self._advance(row)

    def update(self, row: Mapping[str, Any], warnings: Mapping[str, str]) -> None:
        self._advance(row)
        for kind in {*self._warnings, *warnings}:
            self._warned.labels(kind).set(kind in warnings)
        self._warnings = warnings
        self._sent.inc(self._ranks.sent_bytes - self._sent_before)
        self._sent_before = self._ranks.sent_bytes
        self._speed.set(row["steps_per_second"])
        assert self._config is not None and self._trend is not None
        self._trend.add(row)
        if row["steps_per_second"]:
            self._usual.set(self._config.horizon_steps / row["steps_per_second"])
        self._update_seconds.observe(row["training_seconds"])
        latest = {phase: row[f"{phase}_seconds"] for phase in PHASES}
        for phase, seconds in latest.items():
            self._phases.labels(phase).inc(seconds)
        before = self._seconds if self._seconds and row["update"] > 2 else latest
        self._seconds = {phase: 0.7 * before[phase] + 0.3 * latest[phase] for phase in PHASES}

    def refresh(self, coordinator: Coordinator, missing: Mapping[str, str], state: str, now: float) -> None:
        rollouts, provenance, config = coordinator.rollouts, coordinator.provenance, self._config
        self._queue.set(rollouts.queued if rollouts else 0)
        self._workers.labels("env-server").set(len(coordinator.servers))
        self._workers.labels("inference").set(len(coordinator.replicas))
        for kind in ("env_server", "inference", "progress"):
            self._waiting.labels(kind).set(kind in missing)
        self._running.set(state == "running")
        self._spare.set(max(0, len(coordinator.servers) - config.groups) if config else 0)
        self._exact.set(not provenance.inexact)
        self._recoveries.set(provenance.recoveries)
        holders = rollouts.leases.servers if rollouts else {}
        total, speed = config and config.horizons * config.horizon_steps, self._row.get("steps_per_second")
        waits = rollouts.env_times.fields(speed, self._seconds.get("training", 0.0)) if rollouts else None
        self._busy.set(waits["busy"] if waits else math.nan)

        def speed_of(holder: Holder) -> float | None:
            return holder.speed and holder.speed * (len(holder.groups) if waits else 1)

        self.status = {
            "status": state,
            "pid": os.getpid(),
            "time": time.time(),
            "env": config and config.env.id,
            "steps": self._row["steps"],
            "total_steps": total,
            "groups": config and config.groups,
            "group_size": config and config.env.group_size,
            "learners": self._ranks.size,
            "updates": self._row["update"],
            "mean_return": self._row["mean_return"],
            "reward_per_step": self._row.get("reward_per_step"),
            **(self._trend.fields() if self._trend else {}),
            "steps_per_second": speed,
            "seconds_left": (total - self._row["steps"]) / speed if speed else None,
            "evaluates": bool(config and config.eval.every_steps),
            "exact": not provenance.inexact,
            "recoveries": provenance.recoveries,
            "health": dict(self._warnings),
            "waiting_for": " and ".join(missing.values()) or None,
            "update_seconds": dict(self._seconds),
            "bottleneck": bottleneck(self._seconds) if self._seconds else None,
            "envs_wait": bool(provenance.waiting and provenance.waiting.share),
            "waits": waits,
            "env_servers": [
                {
                    "name": server.name,
                    "groups": sorted(holders[peer].groups) if peer in holders else [],
                    "steps_per_second": speed_of(holders[peer]) if peer in holders else None,
                    "last_contact_seconds": round(now - server.contact, 2),
                }
                for peer, server in coordinator.servers.items()
            ],
            "replicas": [
                {"name": r.name, "version": r.loaded, "last_contact_seconds": round(now - r.contact, 2)}
                for r in coordinator.replicas.values()
            ],
        }

    def _advance(self, row: Mapping[str, Any]) -> None:
        self._steps.inc(row["steps"] - self._row["steps"])
        self._episodes.inc(row["episodes"] - self._row["episodes"])
        self._version.set(row["update"])
        if row["mean_return"] is not None:
            self._return.set(row["mean_return"])
        self._row = dict(row)
        self._updated_at = time.monotonic()
