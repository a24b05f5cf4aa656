"""When services end, and when they do not: --stay, --until, `supervise` and `status --wait`."""

import psutil
import pytest

from benchmarks import runs
from rollcast.results.status import advice
from tests.support.cluster import get, metric, rollcast
from tests.support.tasks import arguments


def task(steps, *more):
    return arguments("discrete", f"steps={steps}", "eval.every_steps=256", "eval.episodes=1", *more)


@pytest.mark.long
def test_workers_that_stay_serve_an_extension_and_leave_at_a_file(cluster, tmp_path):
    flags = ["--stay", "--until", tmp_path / "over"]
    server = cluster.worker("env-server", "--own-inference", *flags)
    evaluator = cluster.start("eval", cluster.out, "--watch", *flags)
    learner = cluster.learner(*task(256), "--linger", "inf")
    runs.wait_for(lambda: "another run" in get(server.http, "/readyz")[1], "the first run's end")
    assert rollcast("status", learner.http, "--wait").returncode == 0
    assert (
        metric(learner.http, "rollcast_running") == 0 and metric(learner.http, "rollcast_steps_total") == 256
    )
    learner.terminate()
    assert learner.wait(60) == 0

    assert cluster.learner(*task(512), "--linger", 0).wait(120) == 0
    assert server.poll() is None and evaluator.poll() is None
    (tmp_path / "over").touch()
    assert server.wait(60) == evaluator.wait(60) == 0
    assert [row["steps"] for row in runs.rows(cluster.out / "eval.csv")] == ["256", "512"]


@pytest.mark.long
@pytest.mark.exact
def test_a_supervised_learner_is_restarted_after_a_crash_and_saves_at_a_signal(cluster, tmp_path):
    cluster.worker("env-server", "--own-inference")
    learner = ["learner", *task("1e9"), "--out", cluster.out, "--bind", cluster.address]
    supervisor = cluster.start("supervise", "--mark", tmp_path / "ended", "--", *learner)
    cluster.wait_for_updates(1)
    processes = psutil.Process(supervisor.pid).children(recursive=True)
    next(p for p in processes if " ".join(p.cmdline()).startswith("rollcast lea")).kill()
    runs.wait_for(lambda: "restarting the learner" in supervisor.log(), "a restart")
    cluster.wait_for_updates(runs.updates(cluster.out) + 3)
    supervisor.terminate()
    assert supervisor.wait(60) == 143 and cluster.summary["status"] == "interrupted"
    assert not (tmp_path / "ended").exists()


def test_a_supervised_services_own_error_is_final(tmp_path):
    done = rollcast("supervise", "--mark", tmp_path / "ended", "--", "env-server", "--learner", "no port")
    assert done.returncode == 2 and done.stderr.count("error:") == 1 and (tmp_path / "ended").exists()


@pytest.mark.parametrize(
    ("bottleneck", "servers", "size", "words"),
    [
        ("envs", 2, 8, "add env servers, up to 4"),
        ("envs", 4, 8, "env.count or an env.group_size under 8"),
        ("envs", 5, 1, "cannot help: each of the 4 groups has one; a new run needs a higher env.count"),
        ("learner", 1, 8, "more env servers cannot help; try rollout.lag = 1"),
    ],
)
def test_status_says_whether_more_servers_can_help(bottleneck, servers, size, words):
    status = {"bottleneck": bottleneck, "groups": 4, "group_size": size, "env_servers": [{}] * servers}
    assert words in advice(status)
