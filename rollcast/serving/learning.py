"""The learner process of `serve --learn`. It shares only the log and the policy file with the server."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rollcast.launch.signals import caught_signals
from rollcast.run_settings import with_names
from rollcast_config.algorithms import is_offline
from rollcast_config.reading import read_settings
from rollcast_config.settings import check_settings, merge, refuse_facts
from rollcast_learner.algorithms.thread_pool import thread_pool
from rollcast_learner.log_source import LogSource
from rollcast_learner.loop import train
from rollcast_learner.run import open_run, running
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.processes import to_parent
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import ServiceOptions
from rollcast_runtime.trust import remember, trusting

PUBLISH_SECONDS = 0.25
"""While it catches up, the learner writes its policy this often. Otherwise it does so after every update."""
NICENESS = 10


def live_settings(algo: Any, config: Mapping[str, Any] | Path | None, more: Settings) -> Settings:
    given = read_settings(config, algo) if isinstance(config, Path) else refuse_facts(dict(config or {}))
    settings = check_settings(with_names(merge(given, more, {"algo": algo} if algo else {})))
    if is_offline(name := settings.get("algo", "ppo")):
        raise UsageError(f"{name} is an offline algorithm. Use --log, and then train with --data.")
    remember(settings)
    return merge(settings, {"live": True, "env": {"id": ""}})


def learn(settings: Settings, folder: RunFolder, service: ServiceOptions, trust: bool) -> int:
    """Train until a signal or the run's `steps`. The parent is notified once the first policy is written."""
    service.set_up("learner")
    thread_pool.most_helpers = min(thread_pool.most_helpers, max(0, (os.cpu_count() or 1) - 2))
    if hasattr(os, "nice"):  # so that callers come first where the two share a core
        os.nice(NICENESS)
    with trusting(trust), caught_signals() as caught, folder.lock("learner"):
        source = LogSource(folder, lambda: bool(caught))
        state, writer = open_run(settings, folder, source, torch.device("cpu"))
        with running(folder, state, source, writer):
            to_parent().send(None)
            published = 0.0
            for _ in train(state, source, writer):
                if not source.has_next() or time.monotonic() - published > PUBLISH_SECONDS:
                    writer.publish_policy()
                    published = time.monotonic()
    return 0
