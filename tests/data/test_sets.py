"""Sets, graphs, text and extras, from a recording or an `.npz` into training."""

import warnings
from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch

import rollcast
from rollcast.results.evaluation import Match, play_here, settings_for
from rollcast_learner.datasets.loading import spec_of
from rollcast_proto.errors import UsageError
from rollcast_proto.packing import pack_part
from tests.data.test_files import everything, loaded, minari_home, saved  # noqa: F401
from tests.data.test_rows import FOUR, read
from tests.support import items
from tests.support.inprocess import LocalRun
from tests.support.items import env
from tests.support.tasks import SMALL, like_sac, mostly_long

TINY = "policy.item_width=8", "policy.item_layers=1", "policy.hidden=[16]", "policy.compile=false"
OFFLINE = *TINY, "eval.every_steps=0", "rollout.horizon=2", "steps=4"
POINTS = "policy.points_at=observation"
FAST_HEAP = {"env": {"kwargs": {"pace": 1}}}


@pytest.fixture(autouse=True)
def short_inspection(monkeypatch):
    monkeypatch.setattr("rollcast_env_server.inspection.sizes.STEPS", 10)


def recorded(name, out="played", episodes=2, policy=None, **options):
    rollcast.Agent.new(name, {"policy": {"item_width": 8, **(policy or {})}}).save("agent.safetensors")
    return rollcast.record("agent.safetensors", out, episodes=episodes, sample=True, **options).path


def require_what_the_env_gave(run, path, made):
    """Replays the recorded seeds and actions, and compares each observation with the loaded one."""
    seen, reached = [], []
    for number, episode in enumerate(data := minari.MinariDataset(path / "data")):
        [about] = data.storage.get_episode_metadata([number])
        shown = [made.reset(seed=about["seed"])[0], *(made.step(action)[0] for action in episode.actions)]
        seen, reached = seen + shown[:-1], reached + shown[1:]
    batch = everything(run.algorithm.dataset)
    for arrays, observations in ((batch.observations, seen), (batch.next_observations, reached)):
        for part, array in zip(run.spec.observation, arrays, strict=True):
            assert np.array_equal(array, [pack_part(part, observation) for observation in observations])


def played(run, name, episodes=1, **tables):
    return play_here(Match(rollcast.load(run.out), 0, settings=settings_for(name, tables)), episodes)


@pytest.mark.parametrize("name", mostly_long(["Everything", "Member", "Cheapest", "Order"], "Everything"))
def test_the_loaded_steps_are_what_the_env_gave(local, name):
    path = recorded(env(name), episodes=4)
    runs = [local(given, "algo=iql", f"data={path}", *OFFLINE) for given in (env(name), "")]
    assert [part.form for part in runs[0].spec.observation] == [
        part.form for part in runs[1].spec.observation
    ]
    for run in runs:
        require_what_the_env_gave(run, path, getattr(items, name)())
    assert runs[0].state.data_sha256 == runs[1].state.data_sha256
    assert runs[1].finish()["status"] == "finished" and not played(runs[1], env(name)).faults


def test_minigrid_keeps_its_mission_and_its_codes(local):
    name = "minigrid:BabyAI-GoToLocal-v0"
    path = recorded(name, episodes=1)
    run = local("", "algo=bc", f"data={path}", *OFFLINE)
    require_what_the_env_gave(run, path, gym.make(name))
    run.finish()
    assert not played(run, name).faults


@pytest.mark.parametrize(
    "task",
    [
        ("", "algo=bc", *OFFLINE),
        (env("Heap"), "algo=iql", *OFFLINE),
        (env("Heap"), *SMALL, *TINY, "steps=256"),
        (env("Heap"), *SMALL, *like_sac("dqn"), *TINY, "steps=256"),
    ],
    ids=["no_env", "offline", "ppo", "dqn"],
)
def test_bounds_grow_in_recording_and_to_hold_the_data(local, task):
    path = recorded(env("Heap"), config=FAST_HEAP)
    run = local(*task, f"data={path}")
    assert run.spec.item_bounds == {"few": 32, "heap": 128}
    require_what_the_env_gave(run, path, items.Heap(pace=1))
    assert run.finish()["exact"]
    with pytest.raises(
        UsageError, match=r"needs room for \d+ in heap, and the run has 40.*raise env.max_items"
    ):
        local(*task, f"data={path}", "env.max_items=40")


def test_a_run_with_demonstrations_resumes_after_its_bound_has_grown(tmp_path):
    task = tmp_path / "run", env("Heap"), *SMALL, *TINY, "steps=768", f"data={recorded(env('Heap'))}"
    first = LocalRun(*task, change={"env.attributes.pace": 1})
    first.finish(5)
    assert first.spec.item_bounds["heap"] < first.state.spec.item_bounds["heap"]
    assert LocalRun(*task).finish()["exact"]


@pytest.mark.long
def test_recordings_with_other_bounds_combine():
    recorded(env("Heap"), "few-v0"), recorded(env("Heap"), "many-v0", config=FAST_HEAP)
    with warnings.catch_warnings(action="ignore"):
        minari.combine_datasets([minari.load_dataset(name) for name in ("few-v0", "many-v0")], "both-v0")
    assert spec_of("both-v0") == spec_of("few-v0")
    tables = everything(loaded(env("Heap"), "both-v0", "env.max_items=128").buffer).observations[1]
    assert tables[:80, :, 0].sum() == 80 and tables[80:, :, 0].sum(1).max() > 64


@pytest.mark.parametrize(("algo", "name"), [("bc", ""), ("iql", env("Largest"))])
def test_a_clone_learns_to_point(local, algo, name):
    quick = "policy.item_width=16", "env.count=16", "rollout.horizon=16", "ppo.minibatch=64", "ppo.lr=5e-3"
    teacher = local(env("Largest"), POINTS, *quick, "ppo.gamma=0", "steps=3000")
    teacher.finish()
    path = rollcast.record(teacher.out, "played", episodes=50, sample=algo == "iql").path
    own = f"{algo}.lr=5e-3", f"{algo}.batch=64", "rollout.horizon=50", "steps=150"
    clone = local(name, f"algo={algo}", f"data={path}", POINTS, *OFFLINE, *own)
    clone.finish()
    assert played(clone, env("Largest"), 30).mean > 3.4  # chance gets 1.6
    assert played(clone, env("Largest"), env={"kwargs": {"most": 70}}).lengths == [4]
    assert local(env("Largest"), "env.kwargs.most=9", f"init_from={clone.out}").spec.choices == (9,)


def test_iql_finds_the_best_item_in_random_choices(local):
    untrained = local(env("Largest"), POINTS, *SMALL, "ppo.lr=0", "steps=1")
    untrained.finish()
    path = rollcast.record(untrained.out, "random", episodes=100, sample=True).path
    own = "iql.lr=5e-3", "iql.batch=64", "iql.gamma=0", "iql.tau=0.1", "rollout.horizon=50", "steps=300"
    run = local(env("Largest"), "algo=iql", f"data={path}", POINTS, *OFFLINE, *own)
    run.finish()
    assert played(run, env("Largest"), 30).mean > 3.2  # chance gets 1.6


GRAPHS = {
    "observations.map.nodes.length": [2, 1],
    "observations.map.nodes.items": [[1, 0, 9], [1, 9, 9]],
    "observations.map.edges.length": [1, 0],
    "observations.map.edges.links": [[[0, 1]], [[9, 9]]],
    "observations.map.edges.items": [[0.5], [np.nan]],
    "actions": [1, 0],
}


def test_graphs_in_an_npz_may_be_padded_with_anything():
    buffer = loaded(env("Cheapest"), saved(GRAPHS), "policy.points_at=map", algo="bc").buffer
    batch = everything(buffer)
    assert batch.observations[0][:, :2].tolist() == [[[1, 1], [1, 0]], [[1, 1], [0, 0]]]
    assert batch.observations[1][:, 0].tolist() == [[1, 0, 1, 0.5], [0, 0, 0, 0]]
    assert batch.masks.sum(1).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("observations.map.nodes.length", [2, -1], "has -1 in row 1, which is not a count"),
        ("observations.map.nodes.length", [4, 1], "Pad each row to 4 items"),
        ("observations.map.nodes.length", [2, 3], "items has 9 in row 1, which is out of the bounds"),
        ("observations.map.edges.links", [[[0, 2]], [[0, 0]]], "has 2 in row 0, which is not a node"),
        ("observations.map.edges.items", [[np.nan], [0]], "has nan in row 0"),
        ("actions", [1, 1], "point past the last item of map"),
    ],
)
def test_graphs_that_do_not_fit_are_named(name, values, words):
    with pytest.raises(UsageError, match=words):
        loaded(env("Cheapest"), saved(GRAPHS | {name: values}), "policy.points_at=map", algo="bc")


def test_text_in_an_npz_needs_no_env(local):
    texts = ["go", "é" * 200]
    run = local("", "algo=bc", f"data={saved({}, observations=texts, actions=[0, 1])}", *OFFLINE)
    frames = everything(run.algorithm.dataset).observations[0]
    assert frames.shape == (2, 512) and [row.tobytes().rstrip(b"\0").decode() for row in frames] == texts


def test_extras_in_an_npz_keep_their_dtypes_and_follow_their_rows():
    extras = {"extras.logits": np.float16([[0, -np.inf]] * 4), "extras.id": 2**60 + np.arange(4)}
    shuffled = {name: np.array(array)[[1, 2, 0, 3]] for name, array in (FOUR | extras).items()}
    buffer = read(saved(shuffled, terminals=[1, 0, 0, 1]), frame_stack=2).buffer
    rows = np.arange(4)
    ids, logits = buffer.column("extras.id", rows), buffer.column("extras.logits", rows)
    assert np.array_equal(np.take(FOUR["observations"], ids - 2**60), buffer.frames_of("seen", 0, rows)[:, 0])
    assert logits.dtype == np.float16 and np.array_equal(logits, extras["extras.logits"])


def test_a_recording_keeps_the_extras_of_its_decisions(monkeypatch):
    def greedy(policy, observations, masks, state):
        extras = {"seen/twice": 2 * observations[0].double(), "left": observations[0][:, 0] < 0}
        return SimpleNamespace(
            actions=torch.zeros(len(observations[0]), 1), log_probs=None, state=None, extras=extras
        )

    agent = rollcast.Agent.new("CartPole-v1")
    agent.save("agent.safetensors")
    rollcast.record("agent.safetensors", "plain-v0", episodes=1)
    monkeypatch.setattr(type(agent.module), "greedy", greedy)
    monkeypatch.setattr("rollcast.results.evaluation.play_guarded", play_here)
    rollcast.record("agent.safetensors", "extras-v0", episodes=2)
    buffer = loaded("CartPole-v1", "extras-v0").buffer
    seen = buffer.frames_of("seen", 0, rows := np.arange(len(buffer)))
    twice, left = buffer.column("extras.seen/twice", rows), buffer.column("extras.left", rows)
    assert (twice.dtype, left.dtype) == (np.float64, bool)
    assert np.array_equal(twice, 2 * seen) and np.array_equal(left, seen[:, 0] < 0)

    with warnings.catch_warnings(action="ignore"):
        minari.combine_datasets([minari.load_dataset(name) for name in ("extras-v0", "plain-v0")], "both-v0")
    with pytest.raises(KeyError):
        loaded("CartPole-v1", "both-v0").buffer.column("extras.left", rows)
