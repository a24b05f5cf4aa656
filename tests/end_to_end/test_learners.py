"""Several learners end in the weights of one."""

import os
import platform
import signal
import statistics

import psutil
import pytest

from benchmarks import runs
from tests.support.algorithms import algorithm
from tests.support.cluster import alive, get, metric, rollcast
from tests.support.inprocess import LocalRun
from tests.support.tasks import ANY_LENGTH, TASKS

SHARDED = ("learner.shards=4", "steps=768")
CASES = {
    "ppo": (*TASKS["image"], *SHARDED, "rollout.lag=1", "ppo.lr={start=1e-3,end=1e-4}"),
    "recurrent": (*TASKS["recurrent"], *SHARDED, "ppo.minibatch=48"),  # three sequences, so a shard is empty
    "sac": (*TASKS["sac"], *SHARDED, "sac.buffer=300"),
    **{name: (*TASKS[name], *SHARDED) for name in ("crossq", "goals", "recurrent_sac")},
    "subclass": (*TASKS["discrete"], *SHARDED, algorithm("Noisy"), "ppo.target_kl=0.001"),
    "state in the loss": (*TASKS["discrete"], *SHARDED, algorithm("Careless")),
    "self-play": (
        "pettingzoo.classic.tictactoe_v3:env",
        *TASKS["discrete"][1:],
        *SHARDED,
        "selfplay.every_steps=200",
    ),
}
ENDLESS = (*TASKS["discrete"], "learner.shards=4", "steps=1e9", *ANY_LENGTH)


def line(case):
    return [case[0], *runs.sets(*case[1:]), "--env-servers", 1]


def learning(out):
    """progress.csv, less its times."""
    rows = runs.rows(out / "progress.csv")
    return [{key: value for key, value in row.items() if "second" not in key} for row in rows]


@pytest.mark.parametrize(
    ("name", "learners"),
    [
        ("subclass", 4),
        *(pytest.param(name, 4, marks=pytest.mark.long) for name in CASES if name != "subclass"),
        *(pytest.param(name, 2, marks=pytest.mark.long) for name in ("ppo", "recurrent", "sac", "subclass")),
    ],
)
@pytest.mark.exact
def test_any_number_of_ranks_gives_the_same_weights_and_logs(local, tmp_path, name, learners):
    alone = local(*CASES[name])
    alone.finish()
    assert runs.train(tmp_path, *line(CASES[name]), "--learners", learners)["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(alone.out) and learning(tmp_path) == learning(alone.out)


@pytest.mark.long
@pytest.mark.exact
def test_a_run_resumes_on_another_number_with_its_buffer(local, tmp_path):
    whole = local(*CASES["sac"])
    whole.finish()
    LocalRun(tmp_path, *CASES["sac"]).finish(4)
    assert runs.train(tmp_path, *line(CASES["sac"]), "--learners", 2)["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)


@pytest.mark.long
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_rank_0_reuses_the_memory_that_it_frees(tmp_path):
    runs.train(tmp_path, *line((*TASKS["discrete"], *SHARDED, algorithm("Hungry"))), "--learners", 2)
    pages = [float(row["new_pages"]) for row in runs.rows(tmp_path / "progress.csv")]
    assert statistics.median(pages) < pages[0] / 10


def learners_after(cluster, before):
    """Their ids once all have started again, and have trained."""

    def new():
        pids = [entry["pid"] for entry in runs.services(cluster.out, "learner")]
        return pids if pids and not {*pids} & {*before} else None

    pids = runs.wait_for(new, "new learners")
    cluster.wait_for_updates(runs.updates(cluster.out) + 3)
    assert not any(map(alive, before))
    return pids


@pytest.mark.long
@pytest.mark.parametrize(
    "faults",
    [
        [(1, signal.SIGKILL), (1, signal.SIGSTOP)],
        pytest.param([(0, signal.SIGKILL), (1, "hang"), (0, signal.SIGSTOP)], marks=pytest.mark.long),
    ],
)
@pytest.mark.exact
def test_a_dead_or_hung_rank_restarts_all_to_the_same_weights(cluster, local, tmp_path, faults):
    case = (*ENDLESS, algorithm("Trapped"), "checkpoint.every_seconds=0.5")
    launcher = cluster.train(*line(case), "--learners", 2, "--peer-timeout", 3, cwd=tmp_path)
    pids = learners_after(cluster, [])
    leader, follower = runs.services(cluster.out, "learner")
    assert (
        get(follower["http"], "/readyz")[0] == 200
        and metric(leader["http"], "rollcast_gradient_bytes_total") > 0
    )
    listening = [
        c.laddr.ip for pid in pids for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"
    ]
    assert set(listening) == {"127.0.0.1"}
    for rank, fault in faults:
        if fault == "hang":
            (tmp_path / f"hang-{pids[rank]}").touch()
        else:
            os.kill(pids[rank], fault)
        pids = learners_after(cluster, pids)
    launcher.terminate()
    assert launcher.wait(60) == 143 and not any(map(alive, pids))
    assert cluster.summary["exact"] and cluster.summary["recoveries"] >= len(faults)
    alone = local(*case)
    alone.finish(cluster.summary["updates"])
    assert runs.outcome(cluster.out) == runs.outcome(alone.out)


@pytest.mark.long
def test_an_exception_on_one_rank_ends_the_run_with_its_traceback(cluster, tmp_path):
    launcher = cluster.train(*line((*ENDLESS, algorithm("Trapped"))), "--learners", 2, cwd=tmp_path)
    (tmp_path / f"raise-{learners_after(cluster, [])[1]}").touch()
    assert launcher.wait(60) == 1 and launcher.log().count("KeyError: 'my key'") == 1
    assert "rank 1: Trapped.update raised" in cluster.summary["error"]
    assert f"checkpoint, at {cluster.summary['steps']} steps, is kept" in launcher.log()


@pytest.mark.long
@pytest.mark.exact
def test_state_that_differs_among_ranks_is_named_and_not_exact(tmp_path):
    done = rollcast(
        "train",
        *line((*TASKS["discrete"], *SHARDED, algorithm("Clocked"))),
        "--learners",
        2,
        "--out",
        tmp_path,
    )
    assert done.returncode == 0 and "the learners came to differ in self.process" in done.stdout
