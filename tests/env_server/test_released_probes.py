"""A released run holds checksums of its probe, which today's probe must not contradict."""

import shutil

import pytest

from benchmarks import runs
from rollcast_config.reading import read_settings
from tests.support.inprocess import LocalRun


@pytest.mark.parametrize("name", ["ppo", "sac", "set", "game"])
def test_a_resume_does_not_take_its_env_for_another(tmp_path, name):
    out = shutil.copytree(runs.ROOT / "tests/formats/3" / name, tmp_path / "run")
    summary = LocalRun(out, read_settings(out / "config.toml")["env"]["id"]).finish(1)
    assert not any("plays differently" in reason for reason in summary["inexact_reasons"])
