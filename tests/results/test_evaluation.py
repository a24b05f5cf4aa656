"""Evaluation by a task's own measure."""

import json

import gymnasium as gym
import pytest

import rollcast
from benchmarks import runs
from rollcast.intervals import mean_interval
from rollcast_config.settings import validate
from rollcast_runtime.csv_files import Evaluation, write_evaluations
from rollcast_runtime.runfolder import RunFolder
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.tasks import SMALL


class Shaped(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 1000


def test_another_form_of_the_env_and_its_info_keys(local):
    evaluations = []
    run = local(
        env("Dial"),
        *SMALL,
        "steps=384",
        "env.info_keys=['level_seen:sum']",
        f"env.wrappers=['{__file__}:Shaped']",
        eval={
            "every_steps": 128,
            "episodes": 2,
            "kwargs": {"level": 3},
            "wrappers": [],
            "best_by": "level_seen",
        },
        callback=lambda update: evaluations.append(update.evaluation()),
    )
    assert run.finish()["mean_return"] > 1000 > evaluations[-1]["mean_return"]
    assert (evaluations[-1]["is_success"], evaluations[-1]["info"]["level_seen"]) == (1, 3)
    assert runs.rows(run.out / "progress.csv")[-1]["level_seen:sum"] == "0.0"
    assert runs.rows(run.out / "eval.csv")[-1]["is_success"] == "1.0"
    printed = command("eval", run.out, "--json", "--set", "env.kwargs.level=1").stdout
    assert json.loads(printed)["info"].items() >= {"is_success": 0, "level_seen": 1}.items()
    with pytest.raises(rollcast.UsageError, match="same spaces"):
        rollcast.evaluate(run.out, env=lambda level: gym.make("CartPole-v1"))


@pytest.mark.parametrize(("best_by", "steps"), [("mean_return", 128), ("cost", 256), ("-cost", 384)])
def test_the_best_policy_follows_its_key(local, best_by, steps):
    run = local(env("Dial"), *SMALL, "steps=384", "eval.every_steps=128")
    run.finish()
    rows = {
        at: Evaluation(-at, 0.0, 1, 0, {"cost": cost}) for at, cost in {128: 2.0, 256: 3.0, 384: 1.0}.items()
    }
    write_evaluations(RunFolder(run.out), rows, validate({"eval": {"best_by": best_by}}))
    assert rollcast.load(run.out, "best").steps == steps


def test_a_policy_that_lost_most_of_its_episodes_is_not_the_best(local):
    (run := local(env("Dial"), *SMALL, "steps=256", "eval.every_steps=128")).finish()
    rows = {128: Evaluation(5.0, 0.0, 9, 1, {}), 256: Evaluation(9.0, 0.0, 1, 9, {})}
    write_evaluations(RunFolder(run.out), rows, run.config)
    assert rollcast.load(run.out, "best").steps == 128


@pytest.mark.parametrize(("scores", "reach"), [([0, 2], 12.706), ([-1, 1, 3], 4.303 * 2 / 3**0.5)])
def test_intervals_follow_students_table(scores, reach):
    assert mean_interval(scores) == pytest.approx((1 - reach, 1 + reach), rel=1e-3)
