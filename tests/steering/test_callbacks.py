"""Callbacks, and the changes that they log."""

import json
import os
import shutil
import signal

import numpy as np
import pytest

import rollcast
from benchmarks import runs
from benchmarks.chaos import ROLES, train_in_chaos
from rollcast.results.verification import verify_run
from rollcast_config.reading import read_settings
from rollcast_learner.data.horizon import Horizon
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import RunFolder
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.inprocess import LocalRun
from tests.support.tasks import SMALL, TASKS, arguments
from tests.support.vector_envs import vector_env

DIAL = (env("Dial"), *SMALL, "steps=1280")
CARTPOLE = {"env": {"count": 8}, "rollout": {"horizon": 16}, "ppo": {"epochs": 2}}


def changes(out):
    lines = map(json.loads, (out / "changes.jsonl").read_text().splitlines())
    return [(line["step"], line["key"], line["value"]) for line in lines]


def steer(update):
    update.state["calls"] = update.state.get("calls", 0) + 1
    update.set_env(level=np.int64(update.state["calls"] // 2))
    update.set("ppo.entropy_coef", 0.01 * (update.number % 3))
    update.set("ppo.clip", 0.2)
    update.log("calls", update.state["calls"])
    if update.number == 8:
        update.stop()


@pytest.mark.parametrize("lag", [0, 1])
def test_a_change_reaches_each_env_at_its_first_reset_in_its_horizon(local, lag):
    run = local(*DIAL, f"rollout.lag={lag}", callback=lambda update: update.set_env(level=5))
    horizons = []
    for _ in range(4):
        horizons.append(Horizon(run.config, run.spec, fragments := run.collect()))
        run.update(fragments)
    assert changes(run.out) == [((1 + lag) * 128, "env.attributes.level", 5)]
    seen, ends = (
        np.concatenate(pieces)
        for pieces in zip(*((h.observations[0], h.ends) for h in horizons), strict=True)
    )
    first = (1 + lag) * 16
    for column in range(8):
        end = first + np.flatnonzero(ends[first:, column])[0]
        assert not seen[: end + 1, column].any() and (seen[end + 1 :, column] == 5).all()


@pytest.mark.parametrize(
    "task",
    [
        DIAL,
        pytest.param((*DIAL, "rollout.lag=1"), marks=pytest.mark.long),
        pytest.param((vector_env("dials"), *DIAL[1:], "env.vector=true"), marks=pytest.mark.long),
    ],
)
@pytest.mark.exact
def test_a_steered_run_repeats_through_crashes_and_from_its_config(local, tmp_path, task):
    whole = local(*task, callback=steer)
    summary = whole.finish()
    rows = runs.rows(whole.out / "progress.csv")
    assert (summary["status"], summary["updates"], rows[-1]["calls"]) == ("finished", 8, "8")
    assert float(rows[0]["is_success"]) == 0 < float(rows[-1]["is_success"])
    assert "ppo.clip" not in {key for _, key, _ in changes(whole.out)}

    for _ in range(7):
        LocalRun(tmp_path, *task, callback=steer).finish(1)
        LocalRun(tmp_path, *task, callback=steer).update()  # which is lost, as in a crash
    assert LocalRun(tmp_path, *task, callback=steer).finish()["exact"]
    assert (runs.outcome(tmp_path), changes(tmp_path)) == (runs.outcome(whole.out), changes(whole.out))
    assert verify_run(RunFolder(whole.out), "cpu").agree

    moved = shutil.move(whole.out, whole.out.with_name(f"{whole.out.name}-moved"))
    again = local(task[0], **read_settings(moved / "config.toml"))
    again.finish()
    assert runs.outcome(again.out) == runs.outcome(tmp_path)


def test_a_stop_holds_until_the_run_is_extended(tmp_path):
    settings = (*TASKS["discrete"], "stop_at=5")
    stopped = LocalRun(tmp_path, *settings, "steps=1280").finish()
    assert stopped["episodes"] >= 10 and stopped["updates"] < 10
    assert LocalRun(tmp_path, *settings).state.done
    assert LocalRun(tmp_path, *settings, "steps=1536", "stop_at=400").finish()["updates"] == 12


def test_a_changed_setting_reaches_the_replicas(local):
    def greedy_from_now(update):
        update.set("dqn.epsilon", 0)
        assert update.config.dqn.epsilon == 0

    settings = (
        "algo=dqn",
        "dqn.lr=0",
        "dqn.warmup_steps=0",
        "dqn.epsilon=1",
        "steps=384",
        "policy.hidden=[4]",
    )
    run = local(env("Endless"), *settings, callback=greedy_from_now)
    run.finish()
    actions = run.algorithm.buffer.batch(np.arange(384), gamma=1).actions
    assert actions[:128].std() > 0.4 and actions[128:].std() == 0


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda update: update.set("ppo.minibatch", 8), "ppo.minibatch cannot change.*These can: ppo.lr"),
        (lambda update: update.set("ppo.entropy_coeff", 0), "Did you mean ppo.entropy_coef"),
        (lambda update: update.set("ppo.lr", -1), "ppo.lr is -1"),
        (lambda update: update.set_env(levle=1), "attribute 'levle'"),
        (lambda update: update.set_env(level=object()), "env.attributes.level is"),
        (lambda update: update.state.update(seen={1, 2}), "JSON can: it has a set"),
        (lambda update: update.log("steps", 1), "'steps' cannot be logged"),
        (lambda update: update.evaluation(), "Set eval.every_steps"),
    ],
)
def test_a_mistake_is_refused_by_name(local, mistake, words):
    with pytest.raises(rollcast.UsageError, match=words):
        local(*DIAL, callback=mistake).finish()


@pytest.mark.long
@pytest.mark.exact
def test_change_on_resume_is_logged_once_and_repeats(local, tmp_path):
    LocalRun(tmp_path, *TASKS["discrete"], "steps=768", "ppo.anneal_lr=false").finish(2)
    done = command(
        "train", "CartPole-v1", "--out", tmp_path, "--change", "ppo.lr=1e-5", "--change", "ppo.target_kl=1"
    )
    assert done.returncode == 0, done.stderr
    assert changes(tmp_path) == [(256, "ppo.lr", 1e-5), (256, "ppo.target_kl", 1)]
    assert [float(row["lr"]) for row in runs.rows(tmp_path / "progress.csv")] == [1.5e-3] * 2 + [1e-5] * 4
    again = local("CartPole-v1", **read_settings(tmp_path / "config.toml"))
    again.finish()
    assert runs.outcome(again.out) == runs.outcome(tmp_path)


@pytest.mark.long
@pytest.mark.exact
def test_closures_run_in_the_caller_through_a_killed_learner_and_an_exception(tmp_path):
    calls, evaluated = [], {}

    def callback(update):
        calls.append(update.number)
        evaluated[update.number] = (update.evaluation() or {}).get("steps")
        update.set("ppo.lr", 1e-3 / update.number)
        if calls == [1, 2, 3]:
            os.kill(runs.services(update.path, "learner")[0]["pid"], signal.SIGKILL)
        if update.number == 5 and calls.count(5) == 1:
            raise ZeroDivisionError("my callback")

    config = CARTPOLE | {"eval": {"every_steps": 256, "episodes": 1}}
    options = {"steps": 768, "config": config, "callbacks": [callback], "progress": False}
    with pytest.raises(
        rollcast.RollcastError, match=r"(?s)in callback.*my callback.*at 640 steps, is kept"
    ) as caught:
        rollcast.train("CartPole-v1", out=tmp_path / "rough", **options)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert read_json(tmp_path / "rough/summary.json")["status"] == "failed"
    rough = rollcast.train("CartPole-v1", out=tmp_path / "rough", **options)
    assert calls == [1, 2, 3, 1, 2, 3, 4, 5, 5, 6]
    assert evaluated == {1: None, 2: 256, 3: 256, 4: 512, 5: 512, 6: 768}

    calm = rollcast.train("CartPole-v1", out=tmp_path / "calm", debug=True, **options)
    assert runs.outcome(rough.path) == runs.outcome(calm.path)
    assert runs.rows(rough.path / "eval.csv") == runs.rows(calm.path / "eval.csv")
    assert runs.updates(rough.path) == 6


@pytest.mark.long
def test_a_configs_callback_that_raises_ends_the_run_once(tmp_path):
    (file := tmp_path / "mine.py").write_text("def watch(update):\n    1 / (3 - update.number)\n")
    done = command("train", *arguments("discrete", f"callbacks={file}:watch"), "--out", tmp_path / "run")
    assert done.returncode == 1 and done.stderr.count("Traceback") == 1
    assert "1 / (3 - update.number)" in done.stderr and "at 384 steps, is kept" in done.stderr


@pytest.fixture
def curriculum(monkeypatch):
    monkeypatch.chdir(runs.ROOT)
    return read_settings(runs.ROOT / "examples/curriculum.toml")


@pytest.mark.long
def test_the_curriculum_opens_a_lock_that_plain_training_does_not(local, curriculum):
    name, no_bonus = curriculum["env"]["id"], "ppo.novelty=0"  # the novelty bonus opens the lock by itself
    steered, plain = (
        local(name, no_bonus, **curriculum),
        local(name, no_bonus, "callbacks=[]", "env.kwargs.difficulty=12", **curriculum),
    )
    assert plain.finish()["mean_return"] == 0 and steered.finish()["mean_return"] > 0.8
    assert [rollcast.evaluate(run.out, episodes=1).info for run in (steered, plain)] == [
        {"is_success": 1},
        {"is_success": 0},
    ]


@pytest.mark.long
@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.exact
def test_the_curriculum_repeats_on_any_servers_through_kills_and_without_its_callback(
    tmp_path, curriculum, lag
):
    line = ["--config", "examples/curriculum.toml", *runs.sets(f"rollout.lag={lag}", "rollout.horizon=32")]
    runs.train(calm := tmp_path / "calm", *line, "--env-servers", 1)
    hits = train_in_chaos(
        rough := tmp_path / "rough", line, updates=40, faults=6, seed=lag, own_inference=bool(lag)
    )
    assert {role for role, kind in hits if "kill" in kind} == set(ROLES)
    shutil.copy(calm / "config.toml", tmp_path / "copy.toml")
    runs.train(bare := tmp_path / "bare", "--config", tmp_path / "copy.toml", "--set", "callbacks=[]")
    assert runs.outcome(calm) == runs.outcome(rough) == runs.outcome(bare)
    assert read_json(rough / "summary.json")["exact"] and len(changes(calm)) > 5
