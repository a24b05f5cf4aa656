"""Learning from datasets and teachers, and going on from another algorithm's actor."""

import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollcast
from benchmarks import runs
from benchmarks.data_envs import log_of, swing_up
from rollcast_proto.errors import UsageError
from tests.support import envs
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.inprocess import LocalRun
from tests.support.tasks import MEMORY, SMALL, TASKS, like_sac, mostly_long

TINY = ("policy.hidden=[32]", "eval.every_steps=0")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    np.savez(folder / "pendulum", **log_of(gym.make("Pendulum-v1"), swing_up, 3))
    np.savez(folder / "cartpole", **log_of(gym.make("CartPole-v1"), lambda x: int(x[2] > 0), 5))
    for action in ("box", "discrete"):
        np.savez(folder / action, **log_of(envs.Cue(action=action), None, 100, noise=1.0))
    cues = np.random.default_rng(0).integers(3, size=(100, 1))
    recall = {
        "observations.cue": np.hstack([cues, np.full((100, 4), 3)]).ravel(),
        "observations.clock": np.tile(np.arange(5) / 5, 100),
        "actions": np.hstack([np.full((100, 4), 3), cues]).ravel(),
        "rewards": np.tile([0, 0, 0, 0, 1], 100),
        "terminations": np.tile([0, 0, 0, 0, 1], 100),
    }
    np.savez(folder / "recall", **recall)
    return lambda name: f"data={folder / name}.npz"


@pytest.mark.parametrize("action", ["box", "discrete"])
def test_iql_finds_the_best_actions_in_random_play(local, files, action):
    task = env("Cue"), f"env.kwargs.action={action}", files(action), *TINY, "steps=600"
    run = local(*task, "algo=iql", "iql.sharpness=3", "iql.gamma=0.5", "iql.lr=5e-3", "iql.batch=64")
    run.finish()
    assert run.score() > 6  # chance gets 4
    [prepared] = run.state.learners[0]._losses._prepared.values()
    assert [program.compiled for program in prepared.step._recordings._programs.values()] == [True]


def test_iql_with_a_recurrent_core_recalls_what_random_play_was_paid_for(local, tmp_path):
    random = np.random.default_rng(0)
    cues, answers = random.integers(3, size=(2, 300, 1))
    np.savez(
        tmp_path / "guesses",
        **{"observations.cue": np.hstack([cues, np.full((300, 4), 3)]).ravel()},
        **{"observations.clock": np.tile(np.arange(5) / 5, 300)},
        actions=np.hstack([np.full((300, 4), 3), answers]).ravel(),
        rewards=np.hstack([np.zeros((300, 4)), cues == answers]).ravel(),
        terminations=np.tile([0, 0, 0, 0, 1], 300),
    )
    own = "algo=iql", "iql.lr=3e-3", "iql.batch=128", "iql.sequence=5", "iql.tau=0.1"
    run = local(
        env("Recall"), f"data={tmp_path}/guesses.npz", *TINY, "policy.recurrent=gru", *own, "steps=400"
    )
    run.finish()
    assert run.score(20) == 1


@pytest.mark.long
def test_a_clone_with_memory_recalls(local, files):
    run = local(
        env("Recall"),
        "algo=bc",
        files("recall"),
        *TINY,
        "policy.recurrent=gru",
        "steps=300",
        "bc.lr=0.01",
        "bc.batch=64",
    )
    run.finish()
    assert run.score(20) == 1


@pytest.mark.long
def test_a_student_recalls_what_only_its_teacher_is_shown(local):
    task = "tests.data.test_learning:Prompted", "policy.hidden=[32]"
    teacher = local(*task, "steps=4096", "ppo.lr=0.01")
    teacher.finish()
    student = local(
        *task, "algo=distil", f"distil.teacher={teacher.out}", "policy.critic_only=prompt", *MEMORY,
        "steps=12000", "distil.lr=0.01",
    )  # fmt: skip
    student.finish()
    assert teacher.score(20) == student.score(20) == 1
    assert rollcast.load(student.out).act({"cue": 0, "clock": [0]}, mask=[0, 0, 0, 1])[0] == 3
    with pytest.raises(UsageError, match="all that the teacher sees"):
        local(env("Recall"), "algo=distil", f"distil.teacher={teacher.out}")


class Prompted(envs.Recall):
    observation_space = gym.spaces.Dict({**envs.Recall.observation_space, "prompt": gym.spaces.Discrete(3)})

    def observe(self):
        return super().observe() | {"prompt": self.cue}


@pytest.mark.parametrize(
    "case", mostly_long(["bc", "iql", "ppo", "sac", "crossq", "dqn", "recurrent_dqn", "recurrent_ppo"], "ppo")
)
@pytest.mark.exact
def test_a_run_with_data_resumes_to_the_same_weights(tmp_path, files, case):
    algo = case.rpartition("_")[2]
    recalls = algo == "dqn" or "_" in case
    task = [env("Recall"), files("recall")] if recalls else ["Pendulum-v1", files("pendulum")]
    task += [*TINY, "steps=600", f"algo={algo}"] if algo in ("bc", "iql") else [*SMALL, "steps=768"]
    task += [*(like_sac(algo) if algo in ("sac", "crossq", "dqn") else ()), *(MEMORY if "_" in case else ())]
    whole = LocalRun(tmp_path / "whole", *task).finish()
    LocalRun(tmp_path / "parts", *task).stop(3)
    parts = LocalRun(tmp_path / "parts", *task).finish()
    assert parts["exact"] and parts["weights_sha256"] == whole["weights_sha256"]
    assert runs.rows(tmp_path / "parts/progress.csv")[-1]["imitation_loss"] or algo not in ("bc", "iql")


def test_a_student_resumes_to_the_same_weights_though_its_teacher_trains_on(tmp_path):
    teaching = tmp_path / "teacher", env("Recall"), *SMALL, *MEMORY
    LocalRun(*teaching, "steps=128").finish()
    task = env("Recall"), *SMALL, "algo=distil", f"distil.teacher={tmp_path / 'teacher'}", "steps=512"
    whole = LocalRun(tmp_path / "whole", *task).finish()
    LocalRun(tmp_path / "parts", *task).stop(2)
    LocalRun(*teaching, "steps=512").finish()
    parts = LocalRun(tmp_path / "parts", *task).finish()
    assert parts["exact"] and parts["weights_sha256"] == whole["weights_sha256"]


def test_a_run_is_held_to_its_data_wherever_that_lies(tmp_path):
    log = log_of(gym.make("Pendulum-v1"), swing_up, 1)
    np.savez(tmp_path / "a", **log)
    np.savez(tmp_path / "b", **log)
    np.savez(tmp_path / "c", **log | {"actions": -log["actions"]})
    task = tmp_path / "run", "Pendulum-v1", "algo=bc", *TINY, "steps=300"
    LocalRun(*task, f"data={tmp_path}/a.npz").stop(1)
    with pytest.raises(UsageError, match="this run began with data whose hash"):
        LocalRun(*task, f"data={tmp_path}/c.npz")
    assert LocalRun(*task, f"data={tmp_path}/b.npz").finish()["exact"]


@pytest.mark.long
@pytest.mark.exact
def test_offline_training_has_no_env_server_and_survives_a_kill(local, cluster, files):
    settings = (
        "algo=iql",
        files("pendulum"),
        "policy.hidden=[32]",
        "iql.lr=1e-3",
        "checkpoint.every_seconds=0",
    )
    launcher = cluster.train(*runs.sets(*settings, "steps=1e9"))
    cluster.wait_for_updates(3)
    [learner] = runs.wait_for(lambda: runs.services(cluster.out), "the list of services")
    os.kill(learner["pid"], signal.SIGKILL)
    runs.wait_for(lambda: runs.services(cluster.out)[0]["pid"] != learner["pid"], "a new learner")
    cluster.wait_for_updates(runs.updates(cluster.out) + 3)
    launcher.terminate()
    assert launcher.wait(60) == 143
    summary = cluster.summary
    reference = local("", *settings, f"steps={summary['steps']}").finish()
    assert summary["weights_sha256"] == reference["weights_sha256"]
    assert summary["exact"] and summary["recoveries"] == 1
    with pytest.raises(UsageError, match="Name one with --env"):
        rollcast.evaluate(cluster.out)
    assert rollcast.evaluate(cluster.out, env="Pendulum-v1", episodes=1).lengths == [200]


@pytest.mark.long
@pytest.mark.exact
def test_offline_runs_are_verified_forked_swept_and_shared_by_learners(tmp_path, files):
    task = [
        "Pendulum-v1",
        *runs.sets(
            "algo=iql",
            files("pendulum"),
            "steps=500",
            "policy.hidden=[32]",
            "learner.shards=2",
            "eval.episodes=1",
        ),
    ]
    one = runs.train(tmp_path / "one", *task)
    assert runs.train(tmp_path / "two", *task, "--learners", 2)["weights_sha256"] == one["weights_sha256"]
    assert len(runs.rows(tmp_path / "one/eval.csv")) == 5
    assert command("verify", tmp_path / "one").returncode == 0
    fork = rollcast.fork(tmp_path / "one", tmp_path / "fork", at=200)
    assert fork.summary["weights_sha256"] == one["weights_sha256"]
    swept = command("sweep", *task, "--vary", "iql.sharpness=[0,1]", "--out", tmp_path / "sweep")
    assert swept.returncode == 0 and "eval.mean_return" in swept.stdout, swept.stderr


BOX = [("bc", "ppo"), ("bc", "sac"), ("ppo", "crossq"), ("sac", "ppo"), ("sac", "sac"), ("iql", "oac")]
DISCRETE = [("bc", "dqn"), ("ppo", "dqn"), ("dqn", "ppo"), ("dqn", "dqn")]


@pytest.mark.parametrize("pair", mostly_long(BOX, BOX[1]) + mostly_long(DISCRETE, DISCRETE[0]), ids="-".join)
def test_an_actor_goes_on_unchanged_until_its_critic_is_warm(local, files, pair):
    first, then = pair
    name, data = ("CartPole-v1", "cartpole") if "dqn" in (first, then) else ("Pendulum-v1", "pendulum")

    def settings(algo):
        if algo in ("bc", "iql"):
            return f"algo={algo}", files(data), *TINY, "steps=100"
        own = like_sac(algo.replace("oac", "sac"))[2:] if algo != "ppo" else ()
        return *SMALL, *own, f"algo={algo}", "steps=512"

    source = local(name, *settings(first))
    source.finish()
    table = then.replace("oac", "sac")
    heir = local(
        name, *settings(then), f"init_from={source.out}", f"{table}.critic_warmup=384", "env.count=8"
    )
    seen = [torch.randn(200, *source.spec.observation[0].shape)]

    def actions(run):
        return run.policy.greedy(seen, None, None).actions.detach().float()

    torch.testing.assert_close(actions(heir), actions(source))
    for _ in range(2):
        heir.update()
    assert torch.isclose(actions(heir), actions(source), atol=0.02).float().mean() > 0.98
    assert heir.finish()["status"] == "finished" and not heir.state.compiling.record.unmarked


def test_the_temperature_is_carried_over(local):
    source = local(*TASKS["sac"], "steps=1024")
    source.finish()
    heir = local("Pendulum-v1", f"init_from={source.out}")
    assert heir.algorithm.alpha().item() == pytest.approx(source.algorithm.alpha().item())
    assert heir.config.sac.initial_alpha != source.config.sac.initial_alpha


def test_a_clone_of_an_unknown_env_keeps_its_actions_within_the_envs_bounds(local, tmp_path):
    log = log_of(gym.make("Pendulum-v1"), lambda x: x[:1] / 2 + 0.3, 1)
    np.savez(tmp_path / "log", **log)
    clone = local("", "algo=bc", f"data={tmp_path}/log.npz", *TINY, "steps=100")
    clone.finish()
    heir = local("Pendulum-v1", f"init_from={clone.out}")
    seen = [torch.from_numpy(log["observations"])]
    torch.testing.assert_close(*(run.policy.greedy(seen, None, None).actions for run in (heir, clone)))
    assert heir.config.algo == "ppo"


def test_what_cannot_be_done_is_refused(local, files):
    for settings, words in [
        (["algo=bc"], "Give one with --data"),
        (["algo=distil"], "Give one with --teacher"),
    ]:
        with pytest.raises(UsageError, match=words):
            local("Pendulum-v1", *settings)
