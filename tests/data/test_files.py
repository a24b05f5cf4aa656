"""Datasets in and out: Minari's own, recordings, and `.npz` files as people save them."""

import json
import subprocess
import sys
import tracemalloc
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch

import rollcast
from benchmarks.data_envs import log_of, swing_up
from rollcast_learner.datasets.loading import load_data
from rollcast_proto.errors import UsageError
from tests.support import envs
from tests.support.envs import env
from tests.support.inprocess import resolved, settings_for

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def minari_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def log():
    return log_of(gym.make("Pendulum-v1"), swing_up, 3)


def loaded(name, data, *assignments, algo="iql"):
    return load_data(*resolved(settings_for(name, *assignments, algo=algo, data=str(data))), 0, CPU)


def saved(arrays, save=np.savez, **changes):
    save("data.npz", **{name: array for name, array in (arrays | changes).items() if array is not None})
    return "data.npz"


def everything(buffer):
    return buffer.batch(np.arange(len(buffer)), gamma=1.0)


def with_row(array, row, value):
    changed = array.astype(float)
    changed[row] = value
    return changed


def test_a_file_as_people_save_it_is_the_clean_one(log):
    untidy = {
        "observations": np.asfortranarray(log["observations"].astype(">f8")),
        "actions": log["actions"][:, 0].astype(float).tolist(),
        "rewards": log["rewards"][:, None],
        "terminals": log["terminations"].astype(float),
        "timeouts": log["truncations"].astype(int),
        "infos.operator": np.array([{"name": "unread"}]),
    }
    clean = loaded("Pendulum-v1", saved(log)).sha256
    assert loaded("Pendulum-v1", saved(untidy, np.savez_compressed)).sha256 == clean
    assert loaded("Pendulum-v1", saved(log, rewards=with_row(log["rewards"], 7, 0))).sha256 != clean


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("observations", lambda x: x[:, :2], r"observations has rows of the shape \[2\].*space has \[3\]"),
        ("observations", lambda x: with_row(x, 17, np.nan), "observations has nan in row 17"),
        ("observations", lambda x: x[1:], "observations has 599 rows.*600"),
        ("observations", lambda x: None, "no array observations"),
        ("rewards", lambda x: with_row(x, 3, 1e300), "rewards has inf in row 3"),
        ("rewards", lambda x: None, "no rewards, which iql needs"),
        ("actions", lambda x: with_row(x, 5, 2.5), "actions has 2.5 in row 5.*bounds, -2 to 2"),
        ("actions", lambda x: x.astype(str), "actions holds <U.* not numbers"),
        ("actions", lambda x: x.astype(object), "actions holds Python objects"),
        ("truncations", lambda x: x & False, "no episode ends"),
        ("truncations", lambda x: 2 * x, "truncations has 2 in row 199"),
    ],
)
def test_data_that_does_not_fit_is_named(log, name, spoil, words):
    with pytest.raises(UsageError, match=f"--data data.npz: .*{words}"):
        loaded("Pendulum-v1", saved(log, **{name: spoil(log[name])}))


def test_what_is_no_data_set(tmp_path):
    (tmp_path / "text.npz").write_text("a,b")
    (tmp_path / "empty").mkdir()
    (tmp_path / "code").mkdir()
    (tmp_path / "code/metadata.json").write_text(json.dumps({"env_spec": '{"entry_point": "os:abort"}'}))
    cases = {"text.npz": "not a whole", "x.npz": "no such file", "x/y-v0": "minari download"}
    for name, words in (cases | {"empty": "cannot open", "code": "would run code"}).items():
        with pytest.raises(UsageError, match=words):
            loaded("Pendulum-v1", name)


def test_data_that_would_not_fit_in_memory_is_refused_unread(log, monkeypatch):
    monkeypatch.setattr("rollcast_learner.datasets.steps.usable_memory", lambda: 1000)
    with pytest.raises(UsageError, match="Use fewer episodes"):
        loaded("Pendulum-v1", saved(log))


def test_stacks_and_targets_stop_at_the_ends_of_episodes():
    steps = np.arange(5.0)
    arrays = {"observations": steps, "actions": [0] * 5, "rewards": steps}
    arrays["next_observations"] = [1, 1.5, 3, 4, 4.5]
    ends = {"terminations": [0, 1, 0, 0, 0], "truncations": [0] * 5}
    buffer = loaded(env("Base"), saved(arrays | ends), "env.frame_stack=2").buffer
    batch = buffer.batch(np.arange(5), gamma=0.5, n_step=2)
    assert batch.observations[0].tolist() == [[0, 0], [0, 1], [2, 2], [2, 3], [3, 4]]
    assert batch.next_observations[0].tolist() == [[1, 1.5], [1, 1.5], [3, 4], [4, 4.5], [4, 4.5]]
    assert batch.rewards.tolist() == [0.5, 1, 3.5, 5, 4]
    assert batch.discounts.tolist() == [0, 0, 0.25, 0.25, 0.5]


def test_a_million_steps_take_under_twice_their_size():
    count, random = 1_000_000, np.random.default_rng(0)
    arrays = {
        "observations": random.random((count, 11)),
        "actions": random.random((count, 3), np.float32),
        "rewards": random.random(count, np.float32),
        "terminations": random.random(count) < 0.002,
    }
    config, spec = resolved(settings_for("Hopper-v5", algo="iql", data=saved(arrays)))
    tracemalloc.start()
    buffer = load_data(config, spec, 0, CPU).buffer
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(buffer) == count and peak < 2 * sum(array.nbytes for array in arrays.values())


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minaris_own_collector(storage):
    collector = minari.DataCollector(envs.Cue("nested", "mixed"), data_format=storage)
    collector.action_space.seed(0)
    cues, turns = [], []
    for episode in range(2):
        observation, over = collector.reset(seed=episode)[0], False
        while not over:
            action = collector.action_space.sample()
            cues.append(observation["b"][0])
            turns.append(action["turn"][0])
            observation, _, over, _, _ = collector.step(action)
    with warnings.catch_warnings(action="ignore"):
        collector.create_dataset("mine/cue-v0")
    form = "env.kwargs.observation=nested", "env.kwargs.action=mixed"
    batch = everything(loaded(env("Cue"), "mine/cue-v0", *form).buffer)
    assert batch.observations[1][:, 0].tolist() == cues and batch.actions[:, 0].tolist() == turns
    assert np.flatnonzero(batch.discounts == 0).tolist() == [7, 15]
    with pytest.raises(UsageError, match=r"its observations have the space .* the env's have"):
        loaded("CartPole-v1", "mine/cue-v0")


@pytest.mark.parametrize(
    ("name", "form"), [("Recall", {}), ("Dot", {"frame_stack": 2, "kwargs": {"height": 32, "width": 40}})]
)
def test_a_recording_is_what_was_played(tmp_path, name, form):
    agent = rollcast.Agent.new(env(name), {"env": form, "policy": {"hidden": [8]}})
    agent.save("agent.safetensors")
    recorded = rollcast.record("agent.safetensors", "mine/played-v0", episodes=3)
    episodes = list(minari.load_dataset("mine/played-v0"))
    assert [episode.rewards.sum() for episode in episodes] == recorded.scores.returns
    config = agent.config.model_copy(update={"data": str(recorded.path)})
    batch = everything(load_data(config, agent.spec, 0, CPU).buffer).to(CPU)
    assert torch.equal(agent.module.greedy(batch.observations, batch.masks, None).actions, batch.actions)
    assert (batch.masks is not None and not batch.masks.all()) == (name == "Recall")
    with pytest.raises(UsageError, match="replaces nothing"):
        rollcast.record("agent.safetensors", "mine/played-v0", episodes=1)
    assert [path.name for path in (tmp_path / "minari/mine").iterdir()] == ["played-v0"]


def test_pictures_and_masks_in_an_npz():
    pictures = np.random.default_rng(0).integers(256, size=(4, 20, 24, 3))
    batch = everything(
        loaded(env("Dot"), saved({"observations": pictures, "actions": [0] * 4}), algo="bc").buffer
    )
    assert np.array_equal(batch.observations[0], pictures.transpose(0, 3, 1, 2))
    arrays = {"observations.cue": [0, 3], "observations.clock": [0, 0.2], "action_masks": [[0, 0, 0, 1]] * 2}
    assert everything(loaded(env("Recall"), saved(arrays, actions=[3, 3]), algo="bc").buffer).masks.sum() == 2
    with pytest.raises(UsageError, match="actions has 1 in row 1, which action_masks does not allow"):
        loaded(env("Recall"), saved(arrays, actions=[3, 1]), algo="bc")


def test_without_the_extra_an_npz_works_and_minari_is_named(log):
    program = f"""
import sys
sys.modules["minari"] = None
from rollcast_learner.datasets.loading import spec_of
print(spec_of({saved(log)!r}).continuous)
spec_of("x/y-v0")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "1\n" and "pip install 'rollcast[minari]'" in done.stderr
