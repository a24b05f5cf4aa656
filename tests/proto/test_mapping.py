"""Large arrays and logs, which lie outside the heap."""

import mmap

import pytest

from rollcast_proto import mapping
from rollcast_runtime import faults
from tests.support.inprocess import LocalRun
from tests.support.tasks import TASKS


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
