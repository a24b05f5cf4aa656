"""A dataset's numbers keep their digits, and only the last one of a terminated episode may be NaN."""

import gymnasium as gym
import numpy as np
import pytest

import rollcast
from rollcast.results.evaluation import Match, play_here, settings_for
from rollcast_proto.errors import UsageError
from tests.data.test_files import everything, loaded, minari_home, saved  # noqa: F401
from tests.data.test_rows import FOUR, episode, minari_set, read
from tests.env_server.test_blown_up import Blows
from tests.policy.test_precision import FORMS, ID, NORTHING, Side

SIDES = np.arange(64) % 2
SIDE = f"{Side.__module__}:Side"
QUICK = "policy.hidden=[8]", "policy.compile=false"
CLONE = "algo=bc", "steps=60", "rollout.horizon=20", "bc.lr=0.05", "bc.batch=32", *QUICK


def shown(form):
    return np.array([FORMS[form][1](side) for side in SIDES])


def score(run, form):
    settings = settings_for(SIDE, {"env": {"kwargs": {"form": form}}})
    return play_here(Match(rollcast.load(run.out), 0, settings=settings), 10).mean


@pytest.mark.parametrize("with_env", [False, True])
@pytest.mark.parametrize("form", ["doubles", "undeclared", "integers"])
def test_a_clone_sees_the_last_digits(local, form, with_env):
    task = (SIDE, f"env.kwargs.form={form}") if with_env else ("",)
    run = local(*task, *CLONE, f"data={saved({}, observations=shown(form), actions=SIDES)}")
    run.finish()
    assert score(run, form) == 1


def test_later_data_may_have_more_digits_than_the_first(local):
    first = local("", *CLONE, f"data={saved({}, observations=shown('doubles').astype('f'), actions=SIDES)}")
    first.finish(0)
    data = saved({}, observations=shown("doubles"), actions=SIDES)
    heir = local("", *CLONE, f"data={data}", f"init_from={first.out}")
    assert np.array_equal(everything(heir.algorithm.dataset).observations[0], shown("doubles"))


@pytest.mark.parametrize("form", ["doubles", "undeclared", "integers"])
def test_a_recording_keeps_digits_and_ids(local, form):
    player = local(SIDE, f"env.kwargs.form={form}", "env.step_keys=['id']", "env.count=1", *QUICK)
    player.finish(0)
    recorded = rollcast.record(player.out, "played", episodes=6)
    batch = everything(local("", *CLONE, f"data={recorded.path}", "env.step_keys=['id']").algorithm.dataset)
    sides = (batch.infos["id"] - ID).astype(int)
    assert set(sides) == {0, 1} and np.array_equal(batch.observations[0], shown(form)[sides])


def test_ids_in_the_infos_of_an_npz():
    arrays = FOUR | {"terminals": [0, 1, 0, 1]}
    buffer = read(saved(arrays, **{"infos.id": ID + np.arange(4)}), step_keys=["id"]).buffer
    assert (everything(buffer).infos["id"] - ID).tolist() == [0, 1, 2, 3]
    with pytest.raises(UsageError, match=r"infos\.id .* more digits than a double"):
        read(saved(arrays, **{"infos.id": 2**60 + np.arange(4)}), step_keys=["id"])


@pytest.mark.parametrize(("dtype", "ages"), [("f8", [0, 0, 1]), ("f4", [0, 1, 2])])
def test_rows_are_joined_in_the_precision_that_both_arrays_have(dtype, ages):
    seen, reached = NORTHING + np.array([[0.1, 1.2, 2.1], [1.1, 2.1, 3.1]])
    arrays = {"observations": seen.astype(dtype), "next_observations": reached, "actions": [0, 1, 0]}
    buffer = loaded(SIDE, saved(arrays, truncations=[0, 0, 1]), algo="bc").buffer
    assert buffer.column("age", np.arange(3)).tolist() == ages


class TwoKeys(Side):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Dict(x=self.observation_space, more=gym.spaces.Box(0, 1, (2,)))
        self.show = lambda side: {"x": FORMS["doubles"][1](side), "more": np.zeros(2, np.float32)}


def test_a_teacher_that_sees_only_some_keys_gets_their_digits(local):
    teacher = local("", *CLONE, f"data={saved({'observations.x': shown('doubles')}, actions=SIDES)}")
    teacher.finish()
    task = f"{__name__}:TwoKeys", "env.count=2", "rollout.horizon=8", *QUICK
    student = local(*task, "algo=distil", f"distil.teacher={teacher.out}")
    horizon = student.next()
    assert np.array_equal(student.algorithm.teachers_actions(horizon), horizon.observations[1] > NORTHING)


@pytest.mark.parametrize("declared", [[], [f"columns.bounds.actions=[{NORTHING},{NORTHING + 1}]"]])
def test_actions_that_float32_cannot_resolve_are_refused(declared):
    with pytest.raises(UsageError, match="as an offset"):
        loaded("", saved({}, observations=1.0 * SIDES, actions=shown("doubles")), *declared, algo="bc")


@pytest.mark.parametrize("last", [np.nan, np.inf, 1e300])
def test_a_terminal_observation_need_not_be_finite(last):
    arrays = FOUR | {"next_observations": [1, last, 11, 12]}
    batch = everything(read(saved(arrays, terminals=[0, 1, 0, 1])).buffer)
    assert batch.next_observations[0].ravel().tolist() == [1, 1, 11, 12]
    with pytest.raises(UsageError, match=r"next_observations has .* in row 1"):
        read(saved(arrays, timeouts=[0, 1, 0, 1]))


def test_a_minari_episode_that_is_cut_off_must_end_in_a_finite_observation():
    with pytest.raises(UsageError, match="observations has nan in row 4"):
        read(minari_set(episode(observations=np.float32([[0], [1], [2], [3], [np.nan]]))))


def test_a_recording_of_an_env_that_blows_up_trains(local):
    rollcast.Agent.new(f"{Blows.__module__}:Blows").save("agent.safetensors")
    recorded = rollcast.record("agent.safetensors", "played", episodes=2)
    run = local("", "algo=iql", f"data={recorded.path}", "steps=4", "rollout.horizon=2", *QUICK)
    assert everything(run.algorithm.dataset).next_observations[0].ravel().tolist() == [1, 2, 2] * 2
    assert run.finish()["status"] == "finished"
