"""`rollcast status`: what a run is doing, from its folder or from its learner's HTTP address."""

import json
import math
import time
import urllib.request
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from rollcast_proto.errors import RollcastError, UsageError, printable
from rollcast_runtime.files import read_json

_STALE_SECONDS = 15.0
_POLL_SECONDS = 0.5
_BARS = "▁▂▃▄▅▆▇█"
_ADVICE = {
    "inference": "raise env.group_size or use a GPU; with the inference service, add replicas",
    "learner": "try rollout.lag = 1, more learner.threads, a GPU, more learners, or fewer epochs",
}


def is_live(status: Any) -> bool:
    """Whether the content of a status.json comes from a learner that is still running."""
    return (
        isinstance(status, dict)
        and status["status"] == "running"
        and time.time() - status["time"] <= _STALE_SECONDS
    )


def fetch_status(target: str) -> dict[str, Any]:
    if Path(target).is_dir() or Path(target).drive or ":" not in target:
        status = read_json(Path(target, "status.json"))
        if not (isinstance(status, dict) and "env_servers" in status):
            raise UsageError(
                f"{target} holds no run with a status. Give a run's --out folder, or its learner's --http "
                "address. A run with --debug has only its summary.json."
            )
        if status["status"] == "running" and not is_live(status):
            status |= {"status": "stopped", "waiting_for": "its learner, which has gone silent"}
        return status
    url = (target if "://" in target else f"http://{target}").rstrip("/").removesuffix("/status")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{url}/status", timeout=5) as reply:
            return dict(json.load(reply))
    except (OSError, ValueError) as error:
        raise RollcastError(
            f"no learner answers at {url}: {error}. Give the learner's --http address."
        ) from None


def await_end(target: str) -> dict[str, Any]:
    while (status := fetch_status(target))["status"] == "running":
        time.sleep(_POLL_SECONDS)
    return status


def advice(status: Mapping[str, Any]) -> str:
    """What would make the run quicker."""
    if (name := status["bottleneck"]) != "envs":
        return f"more env servers cannot help; {_ADVICE[name]}"
    if waits := status.get("waits"):
        return f"they wait, so more servers cannot help; in a new run, {waits['advice']}"
    if status.get("envs_wait"):
        return "they wait, but take turns; `rollcast check` says why, and more env servers help"
    groups, servers = status.get("groups"), len(status["env_servers"])
    if not groups or servers < groups:
        return f"add env servers, up to {groups or 'one per group'}"
    setting = "a higher env.count"
    if (size := status.get("group_size") or 1) > 1:
        setting += f" or an env.group_size under {size}"
    return f"more env servers cannot help: each of the {groups} groups has one; a new run needs {setting}"


def progress_lines(status: Mapping[str, Any]) -> list[str]:
    """Three lines: the run's progress, its scores, and the algorithm's metrics. Any may be empty."""
    pace = [f"{status['steps']:,}/{status['total_steps']:,} steps"] if status["total_steps"] else []
    if status["waiting_for"]:
        pace.append(f"waiting for {status['waiting_for']}")
    elif status["steps_per_second"]:
        pace.append(f"{status['steps_per_second']:,.0f} steps/s")
        pace.append(f"{timedelta(seconds=round(status['seconds_left']))} left")

    scores = []
    if status["mean_return"] is not None:
        scores.append(f"return {_short(status['mean_return'])}")
    elif isinstance(reward := status.get("reward_per_step"), float):
        scores.append(f"reward {_short(reward)} a step")
    if len(trend := status.get("trend", ())) > 1:
        scores.append(f"{_sparkline(trend)} from {_short(trend[0])}")
    if status.get("success_rate") is not None:
        scores.append(f"success {status['success_rate']:.0%}")

    numbers = [f"{name} {value:.3g}" for name, value in status.get("headline", {}).items()]
    return [printable("  ".join(pieces)) for pieces in (pace, scores, numbers)]


def progress_text(status: Mapping[str, Any], between: str = "  ") -> str:
    return between.join(filter(None, progress_lines(status)))


def _short(score: float) -> str:
    return f"{score:,.1f}" if 1 <= abs(score) < 1e7 else f"{score:.3g}"


def _sparkline(values: Sequence[float]) -> str:
    low, span = min(values), max(values) - min(values)
    shares = [(value - low) / span if 0 < span < math.inf else 0.0 for value in values]
    return "".join(_BARS[round(share * (len(_BARS) - 1))] for share in shares)


def _waits_lines(waits: Mapping[str, Any]) -> list[str]:
    def named(own: Mapping[str, Any]) -> str:
        return f"env {own['env']} ({own['times_median']:.1f} times the median)"

    stragglers = f"always slow, which no lag can hide: {', '.join(map(named, waits['stragglers']))}"
    by_chance = f"none that stay slow; the last horizon waited for {named(waits['slowest'])}"
    return [
        f"envs wait: {waits['step_seconds'] * 1000:,.1f} ms a step, and {waits['busy']:.0%} of them are busy",
        f"stragglers: {stragglers if waits['stragglers'] else by_chance}",
    ]


def status_text(status: Mapping[str, Any]) -> str:
    exact = "exact" if status["exact"] else "not exact"
    lines = [f"{status['env'] or 'the run'}: {status['status']}, {exact}, {status['recoveries']} recoveries"]
    lines.append(progress_text(status, "\n"))
    lines += [f"warning: {text}" for text in status.get("health", {}).values()]
    if name := status["bottleneck"]:
        phases = ", ".join(
            f"{phase} {seconds * 1000:,.0f} ms" for phase, seconds in status["update_seconds"].items()
        )
        lines += [f"an update: {phases}", f"bottleneck: {name} ({advice(status)})"]
    if waits := status.get("waits"):
        lines += _waits_lines(waits)
    if status["status"] == "running":
        lines += ["", f"{'env server':<32}{'steps/s':>10}{'last contact':>14}  groups"]
        for server in status["env_servers"]:
            groups = " ".join(map(str, server["groups"])) or "spare"
            speed, contact = server["steps_per_second"] or 0, server["last_contact_seconds"]
            lines.append(f"{server['name']:<32}{speed:>10,.0f}{contact:>12.1f} s  {groups}")
        lines += ["", f"{'replica':<32}{'version':>10}{'last contact':>14}"]
        lines += [
            f"{r['name']:<32}{r['version']:>10}{r['last_contact_seconds']:>12.1f} s"
            for r in status["replicas"]
        ]
    return printable("\n".join(lines))
