"""A bound that Rollcast has guessed grows by itself, and the run keeps its weights through that."""

import numpy as np
import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast.results.verification import verify_run
from rollcast_proto.errors import UsageError
from rollcast_runtime.files import read_json
from tests.support.inprocess import LocalRun
from tests.support.items import env
from tests.support.tasks import SMALL, like_sac, mostly_long

SETTINGS = (*SMALL, "policy.item_width=8", "steps=768")
CASES = {
    "ppo": (env("Heap"), *SETTINGS, "rollout.lag=1", "learner.shards=2"),
    "dqn": (env("Heap"), *SETTINGS, *like_sac("dqn"), "dqn.buffer=400", "learner.shards=2"),
    "game": (env("Heaps"), *SETTINGS, "steps=1536", "selfplay.pool=2", "selfplay.every_steps=200"),
}
CURRICULUM = {"env.attributes.pace": 1}
GROWN = {"few": 32, "heap": 128}


@pytest.fixture(autouse=True)
def short_inspection(monkeypatch):
    monkeypatch.setattr("rollcast_env_server.inspection.sizes.STEPS", 10)


def test_a_policy_learns_past_all_that_random_play_has_shown(local):
    quick = "policy.item_width=8", "env.count=16", "rollout.horizon=16", "ppo.minibatch=64", "ppo.lr=1e-2"
    run = local(env("Tower"), *quick, "ppo.epochs=2", "ppo.entropy_coef=0", "steps=4096")
    summary = run.finish()
    assert run.config.env.item_bounds == {"": 32} and rollcast.load(run.out).spec.item_bounds == {"": 64}
    assert summary["exact"] and rollcast.evaluate(run.out, episodes=1).returns == [59]


@pytest.mark.parametrize("name", mostly_long(CASES, "ppo"))
def test_it_resumes_before_between_and_after_the_growths(local, tmp_path, name):
    whole = local(*CASES[name], change=CURRICULUM)
    assert whole.finish()["exact"] and whole.state.spec.item_bounds == GROWN
    seen = []
    for updates in (3, 1, 1, None):
        run = LocalRun(tmp_path, *CASES[name], change=CURRICULUM)
        summary = run.finish(updates)
        seen.append(run.state.spec.item_bounds["heap"])
    assert seen[0] == 32 and seen[-2] == 128
    assert summary["exact"] and runs.outcome(tmp_path) == runs.outcome(whole.out)
    assert verify_run(whole.folder, "cpu").agree


def test_the_replay_buffer_keeps_its_rows(local):
    run = local(*CASES["dqn"], change=CURRICULUM)
    for _ in range(3):
        run.update()
    rows = np.arange(200, run.algorithm.buffer.written)
    before = run.algorithm.buffer.batch(rows, 0.9).observations[1]
    run.update()
    after = run.algorithm.buffer.batch(rows, 0.9).observations[1]
    assert after.shape[1] > 32 and np.array_equal(after[:, :32], before) and not after[:, 32:].any()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("ppo", ["--env-servers", 2, "--inference-servers", 1]),
        pytest.param("dqn", ["--env-servers", 1, "--learners", 2], marks=pytest.mark.long),
        pytest.param("game", ["--env-servers", 2], marks=pytest.mark.long),
    ],
)
@pytest.mark.exact
def test_the_services_end_in_the_same_weights(local, tmp_path, name, layout):
    alone = local(*CASES[name], change=CURRICULUM)
    alone.finish()
    env_id, *settings = CASES[name]
    summary = runs.train(
        tmp_path, env_id, *runs.sets(*settings), "--change", "env.attributes.pace=1", *layout
    )
    assert summary["exact"] and not summary["recoveries"]
    assert runs.outcome(tmp_path) == runs.outcome(alone.out)


@pytest.mark.parametrize("name", ["ppo", "game"])
def test_an_evaluation_makes_room_too(local, name):
    run = local(*CASES[name], "steps=1")
    run.finish()
    against = run.out if name == "game" else None
    scores = rollcast.evaluate(run.out, config={"env": {"kwargs": {"pace": 1}}}, episodes=2, against=against)
    assert scores.lengths == [40, 40] and not scores.faults


class Flat(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = torch.nn.Linear(int(np.prod(space["heap"].shape)), 4)

    def forward(self, x):
        return self.layer(x["heap"].flatten(1))


def test_a_network_that_depends_on_the_bound_is_refused_and_kept(tmp_path):
    run = LocalRun(tmp_path, *CASES["ppo"], f"policy.factory={__name__}:Flat", change=CURRICULUM)
    with pytest.raises(UsageError, match=r"past its bound.*Set env.max_items"):
        run.stop(None)
    assert read_json(tmp_path / "summary.json")["updates"] == 3
    assert rollcast.load(tmp_path).spec.item_bounds["heap"] == 32
