"""Every array of a dataset is used or named, and whatever it says twice must agree."""

import subprocess
import sys
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
import structlog
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

import rollcast
from rollcast_config.settings import validate
from rollcast_learner.datasets.joins import successors
from rollcast_learner.datasets.loading import load_data
from rollcast_proto.errors import UsageError
from rollcast_proto.gym_spaces import parts_of
from rollcast_proto.spaces import EnvSpec
from tests.data.test_files import everything, minari_home, saved  # noqa: F401
from tests.support.inprocess import LocalRun

NUMBER, TWO = gym.spaces.Box(-1e6, 1e6, (1,)), gym.spaces.Discrete(2)
FOUR = {
    "observations": [0.0, 1, 10, 11],
    "next_observations": [1.0, 2, 11, 12],
    "actions": [0, 1, 0, 1],
    "rewards": [0.0, 1, 0, 1],
}
MISREAD = "9222272aac5e7c1250e1767b53cb03f1981370f9080758597a0ed6deb9430928"
"""The hash that format 3 recorded for these rows, with no end marked at their gap."""


def read(data, action=TWO, masked=False, algo="iql", state_size=0, began_with=None, **env):
    parts = {"observation": parts_of(NUMBER, "observation"), "action": parts_of(action, "action")}
    config = validate({"algo": algo, "data": str(data), "env": env})
    spec = EnvSpec(family="other", masked=masked, **parts)
    return load_data(config, spec, state_size, torch.device("cpu"), began_with)


def minari_set(*episodes, action=TWO):
    with warnings.catch_warnings(action="ignore"):
        buffers = [EpisodeBuffer(**episode) for episode in episodes]
        minari.create_dataset_from_buffers("mine-v0", buffers, observation_space=NUMBER, action_space=action)
    return "mine-v0"


def episode(**changes):
    flags = {"terminations": [False] * 4, "truncations": [False] * 3 + [True]}
    observations = np.arange(5, dtype=np.float32)[:, None]
    return (
        {"observations": observations, "actions": [0, 1, 0, 1], "rewards": [0.0, 1, 0, 0]} | flags | changes
    )


@settings(max_examples=60)
@given(
    st.data(), st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=4), st.booleans()
)
def test_transitions_in_any_order_are_read_as_they_were_written(data, episodes, stacks):
    """A step's observation is 100 × its episode + its age, and its reward is that too."""
    steps = [
        (100 * number + age, age == length - 1 and ends, age == length - 1 and not ends)
        for number, (length, ends) in enumerate(episodes)
        for age in range(length)
    ]
    rows = data.draw(st.permutations(steps) | st.just(steps))
    dropped = data.draw(st.sets(st.sampled_from(steps), max_size=len(steps) - 1))
    seen, terminated, truncated = np.array([row for row in rows if row not in dropped]).T
    arrays = {"observations": seen, "next_observations": seen + 1, "actions": seen % 2, "rewards": seen}
    file = saved(arrays, terminations=terminated, truncations=truncated)
    buffer = read(file, frame_stack=1 + stacks, state_size=int(stacks)).buffer

    numbers = np.arange(len(buffer))
    batch = buffer.batch(numbers, gamma=1.0, n_step=3)
    now, later = batch.observations[0][:, -1], batch.next_observations[0][:, -1]
    assert sorted(now) == sorted(seen) and np.array_equal(batch.actions[:, 0], now % 2)
    assert np.array_equal(everything(buffer).next_observations[0][:, -1], now + 1)
    for row in numbers:
        covered = np.arange(now[row], later[row])
        assert 1 <= len(covered) <= 3 and set(covered) <= set(seen) and batch.rewards[row] == covered.sum()
        assert batch.discounts[row] == (covered[-1] not in seen[terminated == 1])
        if stacks:
            has_past = now[row] - 1 in seen
            assert batch.observations[0][row, 0] == now[row] - has_past
            assert (buffer.column("age", row) > 0) == has_past and (
                not has_past or now[row - 1] == now[row] - 1
            )


def sites_by_time(steps):
    """Eight sites' rows alternate. A site's next observation is its action, and the reward names the site."""
    actions = np.random.default_rng(0).integers(2, size=(steps + 1, 8))
    arrays = {"observations": actions[:-1], "next_observations": actions[1:], "actions": actions[1:]}
    arrays |= {"rewards": np.tile(np.arange(8), (steps, 1)), "truncations": np.zeros((steps, 8))}
    return {name: array.astype(float) for name, array in arrays.items()}


def test_rows_that_meet_by_chance_are_not_joined():
    arrays = {name: array.ravel() for name, array in sites_by_time(50).items()}
    batch = read(saved(arrays)).buffer.batch(np.arange(400), gamma=1.0, n_step=3)
    assert np.array_equal(batch.rewards, arrays["rewards"])
    assert np.array_equal(batch.next_observations[0].ravel(), arrays["next_observations"])
    for history in ({"frame_stack": 2}, {"state_size": 4}):
        with pytest.raises(UsageError, match="Sort the rows by episode and then by time"):
            read(saved(arrays), **history)


def test_a_few_gaps_leave_the_other_rows_joined_though_observations_recur():
    arrays = {name: array.T.ravel() for name, array in sites_by_time(50).items()}
    gaps = np.flatnonzero(arrays["next_observations"][:-1] != arrays["observations"][1:])
    ages = read(saved(arrays), frame_stack=2).buffer.column("age", np.arange(400))
    assert len(gaps) and np.flatnonzero(ages == 0).tolist() == [0, *(gaps + 1)]


@pytest.mark.parametrize(
    "flags",
    [
        {"dones": [0, 1, 0, 1], "timeouts": [0, 0, 0, 1]},
        {"dones": [0, 1, 0, 0], "truncated": [0, 0, 0, 1]},
        {"done": [0, 1, 0, 1], "infos.TimeLimit.truncated": [0, 0, 0, 1]},
        {"episode_terminals": [0, 1, 0, 1], "terminals": [0, 1, 0, 0]},
        {"terminated": [0, 1, 0, 0], "terminals": [0, 1, 0, 0], "truncations": [0, 0, 0, 1]},
        {"terminals": [0, 1, 0, 0], "next_observations": None, "next_obs": [1, 2, 11, 12]},
    ],
)
def test_other_names_are_read(flags):
    clean = read(saved(FOUR, terminations=[0, 1, 0, 0], truncations=[0, 0, 0, 1]))
    assert everything(clean.buffer).discounts.tolist() == [1, 0, 1, 1]
    assert read(saved(FOUR, **flags)).sha256 == clean.sha256


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"terminated": [0, 0, 0, 1]}, "terminals and terminated .* differ in row 1"),
        ({"next_obs": [1, 2, 3, 12]}, "next_observations and next_obs .* differ in row 2"),
        ({"dones": [0, 0, 0, 1]}, "dones disagrees .* row 1"),
        ({"dones": [1, 1, 0, 0], "timeouts": [0] * 4}, "dones disagrees .* row 0"),
        ({"dones": [0, 1, 0, 1], "terminals": None}, "dones does not tell a termination from a time limit"),
        ({"terminals": None}, "no episode ends"),
        (
            {"episode_starts": [1, 0, 1, 0], "observations.x": [0] * 4},
            "no use for episode_starts, observations.x",
        ),
        ({"actions": [0, 1, 2**31 - 1, 0]}, "actions has 2147483647 in row 2"),
    ],
)
def test_what_disagrees_or_is_unknown_is_refused_by_name(arrays, words):
    with pytest.raises(UsageError, match=words):
        read(saved(FOUR | {"terminals": [0, 1, 0, 0]}, **arrays))


def test_short_episodes_that_are_cut_off_need_their_next_observations():
    arrays = {"observations": np.arange(400.0), "actions": [0] * 400, "rewards": [0] * 400}
    with pytest.raises(UsageError, match=r"200 of its 400 rows are time limits.*Save next_observations"):
        read(saved(arrays, truncations=[0, 1] * 200))
    read(saved(arrays, truncations=[0, 1] * 200, next_observations=np.arange(400.0) + 1))


def test_envs_that_alternate_with_no_next_observations_are_refused():
    arrays = {name: array.ravel() for name, array in sites_by_time(50).items()}
    arrays |= {"truncations": np.arange(400) >= 392, "next_observations": None}
    for needs in ({}, {"algo": "bc", "frame_stack": 2}):
        with pytest.raises(UsageError, match="rows of several envs alternate"):
            read(saved(arrays), **needs)
    assert len(read(saved(arrays), algo="bc").buffer) == 400
    assert len(read(saved(arrays, truncations=np.isin(np.arange(400), [99, 100, 199, 399]))).buffer) == 400


def test_unused_infos_are_named(monkeypatch):
    monkeypatch.setattr("rollcast_learner.datasets.loading.log", log := structlog.testing.CapturingLogger())
    read(
        saved(FOUR, terminals=[0, 1, 0, 0], **{"infos/qpos": ["a"] * 4, "infos.x": [0] * 4}), step_keys=["x"]
    )
    assert [call.kwargs for call in log.calls] == [{"unused": "infos/qpos"}]


def test_a_row_before_a_gap_has_the_mask_of_what_it_led_to():
    arrays = {name: np.array(values)[[0, 2, 1, 3]] for name, values in FOUR.items()}
    arrays |= {"terminals": [0] * 4, "action_masks": [[1, 0], [1, 1], [0, 1], [0, 1]]}
    assert everything(read(saved(arrays), masked=True).buffer).next_masks[:, 0].tolist() == [0, 0, 1, 1]
    told = saved(arrays, next_action_masks=[[0, 1]] * 4)
    assert not everything(read(told, masked=True).buffer).next_masks[:, 0].any()


def test_an_end_in_the_middle_of_a_minari_episode():
    name = minari_set(episode(terminations=[False, True, False, False]), episode())
    batch = read(name).buffer.batch(np.arange(5), gamma=1.0, n_step=2)
    assert batch.discounts.tolist() == [0, 0, 1, 1, 1]
    assert batch.next_observations[0].ravel().tolist() == [2, 2, 4, 4, 2]


def test_a_minari_episode_without_its_last_observation():
    with pytest.raises(UsageError, match=r"observations has 4 rows for 4 steps, but .* one more"):
        read(minari_set(episode(observations=np.zeros((4, 1), np.float32))))


def test_a_minari_set_whose_actions_have_other_bounds():
    name = minari_set(episode(actions=np.zeros((4, 1), np.float32)), action=gym.spaces.Box(-1, 1))
    with pytest.raises(UsageError, match="their units may differ"):
        read(name, gym.spaces.Box(-2, 2))


@pytest.mark.parametrize(
    ("data", "recorded", "reread"),
    [
        (
            lambda: saved(FOUR, terminals=[0, 1, 0, 1], operator=[7] * 4),
            "8deeae4b7dc688eb79e2184caaa49862c60dc3aff3c9123717abd30cb3541eeb",
            False,
        ),
        (lambda: saved(FOUR, terminals=[0, 0, 0, 1]), MISREAD, True),
        (
            lambda: saved(FOUR, dones=[0, 1, 0, 1], timeouts=[0, 0, 0, 1]),
            "37e8e7827309495ba4bf806e8bf760ba33d3c28b6cd1e0e4ef6adf58d1e9fcce",
            True,
        ),
        (
            lambda: minari_set(episode(terminations=[False, True, False, False])),
            "66d3e22045d659cb3510be8f6ab05a169c9426760bb76aadf35e43be33d10754",
            True,
        ),
    ],
)
def test_the_hashes_that_format_3_recorded_are_recognised(data, recorded, reread):
    name = data()
    loaded = read(name, began_with=recorded)
    assert (loaded.reread, loaded.sha256 != recorded) == (reread, reread)
    assert not read(name, began_with="0" * 64).reread


def test_a_run_whose_data_was_misread_goes_on_and_says_so(tmp_path, monkeypatch):
    task = (
        tmp_path / "run",
        "",
        "algo=iql",
        f"data={saved(FOUR, terminals=[0, 0, 0, 1])}",
        "rollout.horizon=1",
    )
    with monkeypatch.context() as before:
        before.setattr("rollcast_learner.datasets.steps.Steps.sha256", lambda *_: MISREAD)
        LocalRun(*task, "policy.compile=false").finish(1)
    [reason] = LocalRun(*task).finish(1)["inexact_reasons"]
    assert "took other steps from the same dataset" in reason


class Costly(gym.Env):
    observation_space, action_space = NUMBER, TWO

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1.0, True, False, {"costs": {"energy": 7.0}, "log/wear": 5.0}


def test_a_recording_has_the_infos_that_training_sees():
    keys = ["costs.energy", "log/wear"]
    rollcast.Agent.new(f"{__name__}:Costly", {"env": {"step_keys": keys}}).save("agent.safetensors")
    recorded = rollcast.record("agent.safetensors", "played", episodes=1)
    infos = everything(read(recorded.path, step_keys=keys).buffer).infos
    assert {key: column.tolist() for key, column in infos.items()} == {"costs.energy": [7], "log/wear": [5]}


def test_every_public_name_imports_with_no_extra():
    extras = """ale_py cv2 mujoco matplotlib imageio_ffmpeg pygame onnxscript pettingzoo mpe2 mlflow
        wandb optuna ray gymnax brax jax stable_baselines3 minari h5py PIL pandas"""
    program = f"""
import pydoc, sys
sys.modules.update(dict.fromkeys({extras.split()}))
from rollcast import *
print("record" in pydoc.render_doc(sys.modules["rollcast"]))
record("run", "out")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "True\n" and "pip install 'rollcast[minari]'" in done.stderr


def test_envs_that_alternate_and_share_a_slow_observation_are_not_joined():
    hours = np.arange(48).repeat(2)
    following, _ = successors(hours // 12, (hours + 1) // 12, ends=hours == 47)
    assert (following == -1).all()
