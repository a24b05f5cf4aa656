"""Resuming, extending and starting from a run, and the folders that every release must open."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import rollcast
from benchmarks import runs
from rollcast_config.reading import read_settings
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.files import read_json
from tests.support.inprocess import LocalRun
from tests.support.tasks import TASKS

FORMATS = runs.ROOT / "tests/formats"
ATARI = (
    "BreakoutNoFrameskip-v4",
    "env.count=2",
    "rollout.horizon=64",
    "ppo.epochs=1",
    "atari.size=42",
    "atari.sticky_actions=true",
)


@pytest.mark.parametrize(
    "task",
    [
        TASKS["continuous"],
        TASKS["image"],
        pytest.param(TASKS["standard_image"], marks=pytest.mark.long),
        TASKS["recurrent"],
        TASKS["sac"],
        TASKS["dqn"],
        pytest.param(TASKS["crossq"], marks=pytest.mark.long),
        pytest.param(TASKS["goals"], marks=pytest.mark.long),
        pytest.param(TASKS["recurrent_sac"], marks=pytest.mark.long),
        pytest.param(ATARI, marks=pytest.mark.long),
    ],
)
@pytest.mark.exact
def test_resume_is_exact(local, tmp_path, task):
    """Schedules, optimisers, normalisers, memory and a buffer that has wrapped all go on where they were."""
    whole = local(*task, "steps=2560")
    whole.finish()
    for updates in (3, 11):
        LocalRun(tmp_path, *task, "steps=2560").finish(updates)
    assert LocalRun(tmp_path, *task, "steps=2560").finish()["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)


def test_an_extended_run_is_repeated_by_its_config(local, tmp_path):
    LocalRun(tmp_path, *TASKS["discrete"], "steps=512").finish()
    assert LocalRun(tmp_path, "CartPole-v1", "steps=1280", "checkpoint.keep=1").finish()["steps"] == 1280
    again = local("CartPole-v1", **read_settings(tmp_path / "config.toml"))
    again.finish()
    assert runs.outcome(again.out) == runs.outcome(tmp_path)


def test_other_changes_are_refused_by_name(tmp_path):
    LocalRun(tmp_path, *TASKS["discrete"], "steps=512").finish(1)
    with pytest.raises(UsageError, match=r"ppo\.lr \(was .*seed \(was 0, now 3\)"):
        LocalRun(tmp_path, "CartPole-v1", "ppo.lr=0.5", "seed=3")
    with pytest.raises(UsageError, match="can only grow"):
        LocalRun(tmp_path, "CartPole-v1", "steps=128")


@pytest.mark.parametrize("victim", ["step-*/arrays.safetensors", "step-*/state.json", "replay/*"])
def test_a_damaged_checkpoint_falls_back_and_says_so(tmp_path, capsys, victim):
    settings = (*TASKS["sac"], "steps=1024", "checkpoint.every_seconds=0")
    LocalRun(tmp_path, *settings).finish()
    expected, newest = runs.outcome(tmp_path), max(tmp_path.glob(f"checkpoints/{victim}"))
    data = newest.read_bytes()
    newest.write_bytes(
        data.replace(b'"version": 8', b'"version": 7') if "json" in victim else data[:-9] + bytes(range(9))
    )
    run = LocalRun(tmp_path, *settings)
    assert run.state.version == 7
    assert "a checkpoint is damaged" in capsys.readouterr().err
    run.finish()
    assert runs.outcome(tmp_path) == expected


def test_nothing_is_overwritten_when_every_checkpoint_is_damaged(tmp_path):
    LocalRun(tmp_path, *TASKS["discrete"], "steps=256").finish()
    for file in tmp_path.glob("checkpoints/*/state.json"):
        file.write_text("")
    with pytest.raises(RollcastError, match="every checkpoint"):
        LocalRun(tmp_path, *TASKS["discrete"])
    assert runs.updates(tmp_path) == 2


def test_a_checkpoint_writes_only_new_replay_rows_and_drops_dead_ones(local):
    run = local(*TASKS["sac"], "steps=1e6", "checkpoint.every_seconds=0", "checkpoint.keep=2")
    seen = {}
    for _ in range(30):
        run.update()
        files = {file.name: file.stat().st_mtime_ns for file in (run.out / "checkpoints/replay").iterdir()}
        assert len(files.items() - seen.items()) == 1
        seen = files
    assert len(seen) <= 1500 // 128 + 3


def test_init_from_takes_weights_and_statistics(local):
    source = local(*TASKS["continuous"], "steps=512")
    source.finish()
    heir = local(*TASKS["continuous"], "seed=5", init_from=str(source.out))
    assert np.array_equal(heir.state.versions[0], source.state.versions[4])
    with pytest.raises(UsageError, match="another network"):
        local(*TASKS["discrete"], init_from=str(source.out))


@pytest.mark.parametrize(
    "kept", sorted(FORMATS.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_released_formats_open_whole(tmp_path, kept):
    """These folders were written by a release. Never regenerate them: add a folder for each new format."""
    out = shutil.copytree(kept, tmp_path / "run")
    before, episodes = read_json(out / "summary.json"), runs.outcome(out)[1]
    expected = read_json(out / "expected.json")
    assert rollcast.load(out).value(expected["observation"]) == pytest.approx(expected["value"], abs=1e-4)
    env_id = read_settings(out / "config.toml")["env"]["id"]
    reopened = LocalRun(out, env_id)
    if "replay" in expected:  # the sum of each column
        sums = {name: x.sum(dtype=float) for name, x in reopened.algorithm.buffer.export(0, 96).items()}
        assert {name: sums[name] for name in expected["replay"]} == pytest.approx(expected["replay"])
    assert reopened.finish(0)["weights_sha256"] == before["weights_sha256"]
    assert LocalRun(out, env_id).finish(2)["updates"] == before["updates"] + 2
    assert runs.outcome(out)[1][: len(episodes)] == episodes
    for name in ("changes.jsonl", "eval.csv", "policies/best.safetensors"):
        assert not (kept / name).exists() or (out / name).read_bytes() == (kept / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("tuned_ppo", {"first_policy": "_anchors[0].start", "return_scaler": "reward_scaler"}),
        ("tuned_sac", {"first_actor": "_anchors[0].start", "error_size": "_anchors[0].error_size"}),
    ],
)
def test_a_fine_tuning_run_of_format_3_keeps_its_anchor_and_its_scaling(tmp_path, name, moved):
    out = shutil.copytree(FORMATS / "3" / name, tmp_path / "run")
    kept = safetensors.numpy.load_file(max(out.glob("checkpoints/*/arrays.safetensors")))
    run = LocalRun(out, read_settings(out / "config.toml")["env"]["id"])
    now = run.state.save().arrays
    for old, new in moved.items():
        names = [key for key in kept if key.startswith(f"algorithm/{old}")]
        assert names and all(np.array_equal(kept[key], now[key.replace(old, new)]) for key in names)
    assert len(run.state.run.provenance.inexact) == 1  # that its release computed other bits


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    LocalRun(tmp_path, *TASKS["discrete"], "steps=128").finish()
    state = max(tmp_path.glob("checkpoints/*/state.json"))
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 99}))
    with pytest.raises(UsageError, match=r"format 99.*Upgrade"):
        LocalRun(tmp_path, *TASKS["discrete"])
