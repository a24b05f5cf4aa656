"""Hindsight gives a step the reward and the end that the env would have, or the run is refused."""

import numpy as np
import pytest

from benchmarks import runs
from rollcast.algorithms.off_policy import goals
from rollcast_proto.errors import UsageError
from tests.support.inprocess import LocalRun
from tests.support.tasks import SMALL, like_sac

OWN = "tests.support.goals"
DQN = (*SMALL, *like_sac("dqn"))
UNTRAINED = (*DQN, "dqn.warmup_steps=1e5")
FAR = "env.kwargs.away=50"


def task(name, *more):
    """A class, or in lower case one of the ways to wrap it."""
    made = (f"{OWN}:wrapped", f"env.kwargs.how={name}") if name.islower() else (f"{OWN}:{name}",)
    return *made, *UNTRAINED, *more


def drawn(run):
    """A batch, and how far each of its steps has ended from the goal that it began with."""
    batch = run.algorithm.buffer.sample(np.random.default_rng(0), 1000, gamma=1.0)
    return batch, np.abs(batch.next_observations[0] - batch.observations[1])[:, 0]


def changing(**attributes):
    return lambda update: update.set_env(**attributes) if update.number == 2 else None


@pytest.mark.parametrize(
    ("name", "more", "extra"),
    [
        ("Walk", (FAR,), 0),  # its ends are known although no real episode has succeeded
        ("Hidden", (), 0),
        ("AbstractEnds", (), 0),
        ("SaysItNeverEnds", (), 0),
        ("ThirdRowSucceeds", (), 0),
        ("centred", (), 0),
        ("shifted", (), 1),
        ("Effort", (), -0.25 * np.arange(3)),
    ],
)
def test_a_relabelled_step_has_the_envs_reward_and_end(local, name, more, extra):
    run = local(*task(name, *more))
    run.finish(2)
    batch, gaps = drawn(run)
    extras = np.broadcast_to(extra, 3)[batch.actions[:, 0].astype(int)]
    assert np.array_equal(batch.rewards, (gaps == 0) - 1 + extras)
    assert np.array_equal(batch.discounts == 0, gaps == 0) and (gaps == 0).mean() > 0.2


@pytest.mark.parametrize(
    ("name", "achieved", "desired"),
    [
        ("Surveyed", "float64", "float64"),
        ("Surveyed", "float32", "float32"),
        ("RoundGoal", "float32", "float32"),
        ("RoundGoal", "float64", "float32"),
    ],
)
def test_goals_that_are_doubles_keep_their_digits_whatever_their_boxes_say(local, name, achieved, desired):
    run = local(*task(name, f"env.kwargs.achieved={achieved}", f"env.kwargs.desired={desired}"))
    run.finish(2)
    batch, gaps = drawn(run)
    assert np.array_equal(batch.rewards, (gaps == 0) - 1) and 0.125 in gaps
    assert np.array_equal(batch.discounts == 0, gaps == 0) and (gaps == 0).mean() > 0.2


@pytest.mark.parametrize("name", ["NextGoal", "OnTheEdge"])
def test_a_new_goal_or_a_rounded_one_invents_no_reward(local, name):
    run = local(*task(name))
    run.finish(4)
    batch, gaps = drawn(run)
    assert set(batch.rewards) == {0, -1} and not batch.rewards[gaps == 0].any()
    assert (batch.rewards[gaps > 0.15] == -1).all() and batch.discounts.all()


def test_a_cost_that_no_trial_has_met_is_kept(local):
    run = local(*task("Bumps", FAR))
    run.finish(8)
    batch, gaps = drawn(run)
    assert set(batch.rewards - (gaps == 0) + 1) == {0, -2}


@pytest.mark.parametrize(
    ("name", "more", "cause"),
    [
        *((name, (FAR,), "with its goal moved") for name in ("tenfold", "scaled", "Bonus", "Shaped")),
        ("SurveyedBonus", (), "with its goal moved"),
        ("clipped", (FAR,), "with its goal moved"),
        ("relative", (), "whichever goal|with its goal moved"),
        ("BonusFromInfo", (FAR, "env.step_keys=near"), "with its goal moved"),
        ("tenfold", ("env.kwargs.base=Hidden",), "paid -10, but compute_reward gives -1"),
        ("scaled", ("env.kwargs.base=Hidden",), "paid -1, but compute_reward gives 0"),
        ("HiddenBonus", (), "paid 10, but compute_reward gives 0"),
        ("OwnGoal", (), "whichever goal it is given"),
        ("OwnPlace", (), "reads the env's state"),
        ("DrawsItsRadius", (), "reads the env's state: after a reset"),
        ("Strays", (), "end by their goal.*compute_terminated"),
        ("EndsTooSoon", (), "compute_terminated is true"),
        ("Walk", (f"algo={OWN}:Doubles",), "Doubles.rewards scales"),
        ("Walk", (f"algo={OWN}:DoublesInUpdate",), "changes horizon.rewards"),
    ],
)
def test_what_would_be_relabelled_wrongly_is_refused_by_the_first_update(local, name, more, cause):
    with pytest.raises(UsageError, match=f"({cause}).*dqn.hindsight to 0"):
        local(*task(name, *more)).update()


def test_every_horizon_is_checked_and_a_refused_run_can_go_on_without_hindsight(tmp_path):
    settings = task("Tightens", "env.count=2", "dqn.buffer=1e4", "rollout.horizon=1024")
    run = LocalRun(tmp_path, *settings)
    with pytest.raises(UsageError, match=r"paid -1, but compute_reward gives 0.*--change dqn\.hindsight=0"):
        run.stop(10)
    assert run.state.version == 2
    assert LocalRun(tmp_path, *settings, change={"dqn.hindsight": 0.0}).finish(1)["updates"] == 3


def test_batches_are_compared_with_single_goals_on_every_horizon(local):
    run = local(*task("ThirdRowSucceeds", FAR))
    run.algorithm.buffer.hindsight.rules.reward.takes_batches = True
    with pytest.raises(UsageError, match="other numbers for a batch"):
        run.finish(6)


@pytest.mark.parametrize(
    ("name", "more", "radius", "cause"),
    [("Walk", (FAR,), 1.5, "after the change to radius"), ("Dense", (), 1.5, "end by their goal")],
)
def test_a_curriculum_that_changes_the_rules_is_refused(local, name, more, radius, cause):
    run = local(*task(name, *more), callback=changing(radius=radius))
    with pytest.raises(UsageError, match=cause):
        run.finish(5)
    assert run.state.version == 2


def test_a_radius_in_the_info_gives_old_rows_and_new_ones_their_own(local):
    run = local(*task("RadiusInInfo", "env.step_keys=radius"), callback=changing(radius=1.5))
    run.finish(5)
    batch, gaps = drawn(run)
    assert np.array_equal(batch.rewards + 1, gaps < batch.infos["radius"])
    assert set(batch.infos["radius"]) == {0.5, 1.5}


def test_the_checks_leave_no_trace_in_the_weights_or_through_a_resume(local, tmp_path, monkeypatch):
    settings = f"{OWN}:Effort", *DQN, f"algo={OWN}:Curious", "steps=640", "policy.compile=false"
    LocalRun(tmp_path, *settings, callback=changing(away=1)).finish(3)
    resumed = LocalRun(tmp_path, *settings, callback=changing(away=1))
    assert resumed.finish()["exact"] and resumed.algorithm.calls == 5
    monkeypatch.setattr(goals.CheckedRules, "require_additive", lambda *_: None)
    whole = local(*settings, callback=changing(away=1))
    whole.finish()
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)


@pytest.mark.parametrize("scale", [1, 10])
def test_demonstrations_must_have_the_envs_rewards(local, tmp_path, scale):
    places = np.float32([[0], [1], [2]])
    arrays = {"observations.achieved_goal": places, "observations.desired_goal": np.full_like(places, 3)}
    ends = np.array([False, False, True])
    arrays |= {"actions": np.full(3, 2), "rewards": scale * (ends - 1.0), "terminations": ends}
    np.savez(data := tmp_path / "shown.npz", **arrays)
    if scale == 1:
        assert local(*task("Walk"), data=str(data)).update()
    else:
        with pytest.raises(UsageError, match="a step of --data has the reward -10"):
            local(*task("Walk"), data=str(data))


@pytest.mark.parametrize(
    ("name", "words"), [("TightensLate", "after many episodes"), ("ShowsOffset", "changes with the goal")]
)
def test_what_no_real_step_would_show_is_refused_at_the_start(local, name, words):
    with pytest.raises(UsageError, match=words):
        local(*task(name, FAR))


def test_a_recurrent_policy_sees_the_new_goal_all_along_its_sequence(local):
    run = local(*task("Walk", FAR, "policy.recurrent=gru", "dqn.sequence=3"))
    run.finish(3)
    batch, gaps = drawn(run)
    assert np.array_equal(batch.rewards, (gaps == 0) - 1) and (gaps == 0).mean() > 0.1
    for side in (batch.observations, batch.next_observations):
        past = side.past
        for part, sequences in zip(side, past.parts, strict=True):
            assert np.array_equal(sequences[past.sequences, past.steps], part)
    goals = past.parts[1][..., 0]
    assert (goals == goals[:, :1]).all()
    assert not past.states[goals[:, 0] < 50].any() and past.states[goals[:, 0] >= 50].any()
