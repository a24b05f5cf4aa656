"""Things beside the training that must neither end a run nor leave it stuck."""

import sys
import types
from pathlib import Path

import pytest

import rollcast
from benchmarks import runs
from rollcast.results.comparison import last_value
from rollcast.run_settings import gather_settings, new_folder
from rollcast.steering.tracking import _safe
from rollcast.sweeps.search import Search
from rollcast.sweeps.trials import Grid
from rollcast_config.settings import validate
from rollcast_env_server.factory import generators
from rollcast_runtime import machine, source_files
from rollcast_runtime.csv_files import Evaluation, read_evaluations, write_evaluations
from rollcast_runtime.runfolder import RunFolder
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun
from tests.support.tasks import SMALL

TASK = ("CartPole-v1", *SMALL, "steps=1024")


@pytest.mark.parametrize("debug", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_misspelt_attribute_is_withdrawn(local, tmp_path, debug):
    whole, out = local(*TASK, "checkpoint.every_seconds=0"), tmp_path / "run"
    whole.finish()
    LocalRun(out, *TASK, "checkpoint.every_seconds=0").finish(2)
    for _ in range(2):
        with pytest.raises(rollcast.UsageError, match="'gravitty'"):
            rollcast.train(
                "CartPole-v1", out=out, change={"env.attributes.gravitty": 1}, debug=debug, progress=False
            )
    assert LocalRun(out, "CartPole-v1").finish()["exact"] and not (out / "changes.jsonl").exists()
    child = rollcast.fork(out, tmp_path / "fork", at=128, debug=True, progress=False)
    assert runs.outcome(out) == runs.outcome(child.path) == runs.outcome(whole.out)


def test_a_relative_config_finds_its_log_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LocalRun("run", *TASK, change={"ppo.lr": 0.01}).finish(1)
    assert gather_settings(None, "run/config.toml")["changes"] == str(tmp_path / "run/changes.jsonl")


def test_long_text_and_odd_names_stay_text_and_are_found(tmp_path):
    names = ["=cmd|x", "two\nlines"]

    def log(update):
        update.log("essay", "x" * 140_000)
        for name in names:
            update.log(name, update.number)

    for updates in (1, 1):
        LocalRun(tmp_path, *TASK, callback=log).finish(updates)
    folder = RunFolder(tmp_path)
    for steps in (1, 2):
        row = Evaluation(1.0, 0.0, 1, 0, dict.fromkeys(names, steps))
        write_evaluations(
            folder, read_evaluations(folder) | {steps: row}, validate({"eval": {"best_by": names[0]}})
        )
    for file, prefix in (("progress.csv", ""), ("eval.csv", "eval.")):
        header = (tmp_path / file).read_text().partition("\n")[0].split(",")
        assert [name for name in header if "cmd" in name or "two" in name] == ["'=cmd|x", "two\\nlines"]
        assert [last_value(tmp_path, prefix + name) for name in names] == [2, 2]


@pytest.mark.long
def test_a_folder_whose_name_begins_with_a_dash_is_evaluated(tmp_path):
    flags = runs.sets(*SMALL, "steps=128", "eval.every_steps=128")
    assert command("train", "CartPole-v1", *flags, "--out", "./-x", cwd=tmp_path).returncode == 0
    assert runs.rows(tmp_path / "-x/eval.csv")


def test_two_runs_never_choose_one_folder_and_a_refused_one_leaves_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rollcast.UsageError):
        rollcast.train("Nothing-v0", debug=True)
    assert [new_folder({"env": {"id": "A"}}).name for _ in range(2)] == ["A-1", "A-2"]
    assert sorted(path.name for path in Path("runs").iterdir()) == ["A-1", "A-2"]


def test_a_search_draws_the_same_trials_through_any_restart(tmp_path):
    def drawn(folder, restarts):
        folder.mkdir()
        varied = {"ppo.lr": {"low": 1e-4, "high": 1e-2}, "ppo.epochs": [1, 2, 3]}
        trials = iter(search := Search(folder, varied, [0], 8))
        for _ in range(8):
            trial = next(trials)
            if restarts:
                trials = iter(search := Search(folder, varied, [0], 8))
                assert next(trials) == trial
            search.finish(trial, [trial.values["ppo.lr"]], pruned=False)
        return search.so_far()

    assert drawn(tmp_path / "whole", False) == drawn(tmp_path / "killed", True)


def test_counts_that_could_never_end_are_refused(tmp_path):
    assert command("sweep", "CartPole-v1", "--out", tmp_path, "--seeds", 10**9).returncode == 2
    with pytest.raises(rollcast.UsageError, match="Vary less"):
        Grid({key: list(range(10)) for key in "abcdefghi"}, [0])
    for key in ("sac.n_step", "dqn.updates_per_step"):
        with pytest.raises(rollcast.UsageError, match=key):
            gather_settings("CartPole-v1", None, [f"{key}=1e9"])


def test_a_library_with_many_submodules_is_read_once(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(
        source_files, "_read", lambda path: reads.append(path.name) or b"np.random" * (path.suffix == ".so")
    )
    for number in range(5):
        monkeypatch.setitem(sys.modules, f"native.part{number}", module := types.ModuleType("native"))
        module.__file__ = str(tmp_path / "native.so")
    monkeypatch.setattr(generators, "source_files", source_files.SourceFiles())
    generators.source_files.hashes()
    assert reads.count("native.so") == 1 and not generators.mentioned()


@pytest.mark.parametrize("name", ["reward/", "/a", "a//b", "../a", ".", "a/./b", "=cmd|x", "x" * 999])
def test_mlflow_takes_any_name(name):
    from mlflow.utils.validation import _validate_length_limit, _validate_metric_name

    _validate_metric_name(_safe(name))
    assert _validate_length_limit("name", 250, _safe(name)) == _safe(name)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("5:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_a_limit_on_any_cgroup_above_this_process_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    (tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert machine.usable_memory() == 1_000_000


def test_help_is_not_taken_for_a_secret():
    assert "--token FILE" in command("serve", "--help").stdout


def test_help_cuts_no_summary_short():
    listed = command("--help").stdout.partition("Commands:")[2]
    assert "train" in listed and "..." not in listed
