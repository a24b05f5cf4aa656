"""`rollcast sweep` and `rollcast compare`."""

import json
import time

import gymnasium
import psutil
import pytest

from benchmarks import runs
from rollcast.results.comparison import compare_runs, comparison_text
from rollcast.sweeps.search import PRUNER
from rollcast.sweeps.trials import parse_varied
from rollcast_config.resolve import resume
from rollcast_config.settings import to_toml, validate
from rollcast_proto.errors import UsageError
from tests.support.cluster import alive
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.simulators import calls
from tests.support.tasks import SMALL, TASKS, arguments, mostly_long


@pytest.mark.long
@pytest.mark.exact
def test_a_grid_trains_each_run_as_train_would_and_outlives_one_that_fails(local, tmp_path):
    line = ("sweep", *arguments("discrete", "steps=512"), "--seeds", 2, "--jobs", 2, "--out", tmp_path)
    done = command(*line, "--vary", "ppo.minibatch=[32,64,4096]")
    assert done.returncode == 0, done.stderr
    rows = runs.rows(tmp_path / "results.csv")
    assert [row["status"] for row in rows] == ["finished"] * 4 + ["failed"] * 2
    alone = local(*TASKS["discrete"], "steps=512", "ppo.minibatch=32", "seed=1").finish()
    assert rows[1]["weights_sha256"] == alone["weights_sha256"]
    assert done.stdout.split()[:3] == ["run", "ppo.minibatch", "seeds"]
    best, other = json.loads(command("compare", tmp_path, "--json").stdout)
    assert best["interval"][0] < best["mean"] < best["interval"][1] and best["mean"] >= other["mean"]
    assert "another sweep" in command(*line, "--vary", "ppo.minibatch=[16]").stderr


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.exact
def test_a_search_prunes_and_survives_a_kill_and_its_best_trial_repeats(cluster, tmp_path):
    line = ["sweep", env("Cue"), *runs.sets(*SMALL, "steps=2048"), "--trials", 12, "--out", cluster.out]
    line += [
        "--vary",
        "ppo.lr={low=1e-3,high=1e-1,log=true}",
        "--vary",
        "policy.hidden=[[8],[16,16]]",
        "--env-servers",
        1,
    ]
    first = cluster.start(*line)
    runs.wait_for(lambda: runs.updates(cluster.out / "trial-004-seed-0"), "the fifth trial", 300)
    family = psutil.Process(first.pid).children(recursive=True)
    first.kill()
    runs.wait_for(lambda: not any(alive(process.pid) for process in family), "its processes to end")
    before = runs.rows(cluster.out / "results.csv")
    assert cluster.start(*line).wait(400) == 0
    rows = runs.rows(cluster.out / "results.csv")
    assert len(rows) == 12 and rows[:4] == before[:4]
    assert {row["status"] for row in rows} == {"finished", "pruned"}
    assert all((int(row["steps"]) < 2048) == (row["status"] == "pruned") for row in rows)
    best = max(rows, key=lambda row: float(row["score"]))
    again = runs.train(tmp_path / "again", "--config", cluster.out / best["run"] / "config.toml")
    assert again["weights_sha256"] == best["weights_sha256"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ppo.lr=0.1", "needs a list"),
        ("ppo.lr={low=1,high=2}", "Add --trials"),
        ("seed=[1,2]", "--seeds"),
        ('env.kwargs.db=["db://me:madeup@a"]', "secret"),
    ],
)
def test_what_cannot_be_varied(text, words):
    with pytest.raises(UsageError, match=words):
        parse_varied([text], search=False)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.exact
def test_a_population_survives_a_kill_and_its_winner_repeats_in_one_run(cluster, tmp_path, lag):
    line = ["sweep", env("Cue"), *runs.sets(*SMALL, "steps=2048", f"rollout.lag={lag}"), "--env-servers", 1]
    line += ["--population", 3, "--generations", 4, "--jobs", 2, "--vary", "ppo.gamma=[0.9,0.99]"]
    line += ["--vary", "ppo.lr={low=1e-4,high=3e-4}", "--vary", "policy.hidden=[[8],[16]]"]
    first = cluster.start(*line, "--out", cluster.out)
    runs.wait_for(lambda: list(cluster.out.glob("trial-007-*/fork.json")), "the third generation", 300)
    family = psutil.Process(first.pid).children(recursive=True)
    first.kill()
    runs.wait_for(lambda: not any(alive(process.pid) for process in family), "its processes to end")
    resumed = command(*line, "--out", cluster.out)
    assert resumed.returncode == 0, resumed.stderr
    rows = runs.rows(cluster.out / "results.csv")
    assert (
        [row["trial"] for row in rows]
        == ["9", "10", "11"]
        == [p.name[6:9].lstrip("0") for p in sorted(cluster.out.glob("trial-*"))]
    )
    winner = max(rows, key=lambda row: float(row["score"]))
    assert winner["run"] in resumed.stdout.splitlines()[0]

    for row in (winner, rows[-1]):  # the last is sure to have been changed
        again = runs.train(
            tmp_path / f"again-{row['trial']}", "--config", cluster.out / row["run"] / "config.toml"
        )
        assert (again["weights_sha256"], again["exact"], again["steps"]) == (
            row["weights_sha256"],
            True,
            2048,
        )
    assert '"ppo.lr"' in (cluster.out / rows[-1]["run"] / "changes.jsonl").read_text()
    if not lag:
        assert command(*line, "--out", tmp_path / "calm").returncode == 0
        calm = runs.rows(tmp_path / "calm/results.csv")
        assert [row["weights_sha256"] for row in calm] == [row["weights_sha256"] for row in rows]


def test_a_population_needs_a_setting_that_can_change(tmp_path):
    done = command("sweep", env("Cue"), "--population", 2, "--vary", "ppo.epochs=[1,2]", "--out", tmp_path)
    assert done.returncode == 2 and "can change in mid-run: ppo.lr" in done.stderr
    assert not (tmp_path / "sweep.json").exists()


@pytest.mark.parametrize("count", mostly_long([1, 2], quick=1))
def test_a_sweep_may_vary_the_env_and_name_no_other(tmp_path, count):
    line = ["sweep", *runs.sets(*SMALL, "steps=128"), "--env-servers", 1, "--jobs", 2, "--out", tmp_path]
    done = command(*line, "--vary", f"env.id={json.dumps(names := ['CartPole-v1', env('Cue')][:count])}")
    assert done.returncode == 0, done.stderr
    rows = runs.rows(tmp_path / "results.csv")
    assert [(row["env.id"], row["status"]) for row in rows] == [(name, "finished") for name in names]


def machine(folder, *assignments):
    """An arm that cannot be opened while another process holds it."""
    own = f"env.kwargs={{folder='{folder}',rate=1e6}}", "env.exclusive=true", "rollout.horizon=32"
    return ["tests.support.simulators:Arm", *runs.sets(*own, "ppo.minibatch=32", *assignments)]


@pytest.mark.parametrize(
    ("flags", "times"),
    [
        ("--seeds 2", 2),
        pytest.param("--trials 2 --vary ppo.lr=[1e-3,1e-4]", 2, marks=pytest.mark.long),
        pytest.param("--population 2 --generations 2 --vary ppo.lr=[1e-3,1e-4]", 5, marks=pytest.mark.long),
    ],
)
def test_a_machine_is_held_by_one_process_at_a_time(tmp_path, flags, times):
    line = ["sweep", *machine(tmp_path, "steps=128"), *flags.split(), "--by", "reward_per_step"]
    done = command(*line, "--jobs", 2, "--env-servers", 2, "--out", tmp_path / "sweep")
    assert done.returncode == 0 and "FileExistsError" not in done.stderr, done.stderr
    assert [call for call in calls(tmp_path) if call in ("open", "close")] == ["open", "close"] * times


@pytest.mark.long
def test_a_stopped_run_releases_its_machine(cluster, tmp_path):
    line = machine(tmp_path, "steps=1M", "env.wrappers=tests.sweeps.test_sweeps:SlowToClose")
    launcher = cluster.train(*line)
    cluster.wait_for_updates(1)
    launcher.terminate()
    assert launcher.wait(60) == 143 and calls(tmp_path)[-1] == "close"


def test_a_machines_run_cannot_resume_with_evaluations():
    saved = validate({"env": {"id": "Arm-v0", "exclusive": True, "count": 1, "group_size": 1}})
    with pytest.raises(UsageError, match="a second time"):
        resume(saved, {"eval": {"every_steps": 64}}, 32)


def ended_run(folder, score, status="finished", **settings):
    folder.mkdir()
    (folder / "config.toml").write_text(to_toml(validate({"env": {"id": "Cue-v0"}} | settings)))
    (folder / "progress.csv").write_text(f"steps,mean_return\n64,{score}\n")
    (folder / "summary.json").write_text(json.dumps({"status": status}))
    return folder


def test_a_failed_run_has_no_score_and_its_row_ranks_last(tmp_path):
    folders = [
        ended_run(tmp_path / "a", 1, steps=64),
        ended_run(tmp_path / "b", 5, steps=128),
        ended_run(tmp_path / "c", 9, "failed", steps=128, seed=1),
    ]
    rows = compare_runs([*folders, folders[0]])
    assert [(row["scores"], row["failed"]) for row in rows] == [([1], 0), ([5], 1)]
    assert "2 (1 failed)" in comparison_text(rows)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"data": "a.npz"}, 2),
        ({"stop_at": 0}, 2),
        ({"eval": {"episodes": 3}}, 2),
        ({"callbacks": [PRUNER]}, 1),
    ],
)
def test_only_runs_that_differ_by_seed_share_a_row(tmp_path, settings, count):
    (tmp_path / "sweep.json").write_text(json.dumps({"vary": {"eval.episodes": []}}))
    ended_run(tmp_path / "a", 1)
    ended_run(tmp_path / "b", 2, seed=1, **settings)
    assert len(compare_runs([tmp_path])) == count


def fail_in_the_second_generation(update):
    assert update.number <= 3, "too far"


@pytest.mark.long
def test_a_population_whose_last_generation_fails_has_no_winner(tmp_path):
    own = runs.sets(*SMALL, "steps=512", f"callbacks={__name__}:fail_in_the_second_generation")
    flags = "--population", 2, "--generations", 2, "--vary", "ppo.lr=[1e-3,1e-4]", "--env-servers", 1
    done = command("sweep", env("Cue"), *own, *flags, "--out", tmp_path)
    assert done.returncode == 1 and "has no winner" in done.stderr and not done.stdout
    assert [row["status"] for row in runs.rows(tmp_path / "results.csv")] == ["finished"] * 2 + ["failed"] * 2


class SlowToClose(gymnasium.Wrapper):
    def close(self):
        time.sleep(0.5)
        super().close()
