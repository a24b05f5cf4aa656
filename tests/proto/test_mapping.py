"""Large arrays and logs, which lie outside the heap."""

import mmap

import numpy as np
import pytest

from rollcast_proto import mapping
from rollcast_runtime import faults
from tests.support.inprocess import LocalRun
from tests.support.tasks import TASKS


def test_a_log_grows_in_place_and_no_earlier_view_changes(monkeypatch):
    monkeypatch.setattr(mapping, "LARGE_LOG_BYTES", 0)
    random = np.random.default_rng(0)
    logs = [(first := random.random((40, 3)), first)]
    for _ in range(200):  # mostly the newest log, but also an older one, as after a rolled-back horizon
        log, expected = logs[-1 if random.random() < 0.9 else random.integers(len(logs))]
        dropped, new = random.integers(4), random.random((4, 3))
        logs.append((mapping.joined_log(log[dropped:], new), np.concatenate([expected[dropped:], new])))
    assert all(np.array_equal(log, expected) for log, expected in logs)
    assert len({id(log.base) for log, _ in logs}) < 50


@pytest.mark.exact
def test_logs_in_files_replay_to_the_same_weights(tmp_path, monkeypatch):
    task = *TASKS["continuous"], "steps=768"
    whole = LocalRun(tmp_path / "whole", *task).finish()
    for module, name in ((mapping, "LARGE_BYTES"), (mapping, "LARGE_LOG_BYTES"), (faults, "LARGE_LOG_BYTES")):
        monkeypatch.setattr(module, name, 0)
    first = LocalRun(tmp_path / "parts", *task)
    for _ in range(3):
        first.update()
    assert isinstance(first.points[0].actions.base, mmap.mmap)
    first.rebuild_groups()
    first.finish(1)
    parts = LocalRun(tmp_path / "parts", *task).finish()
    assert parts["exact"] and parts["weights_sha256"] == whole["weights_sha256"]
