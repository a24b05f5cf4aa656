"""Envs and networks as people write them."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast.check import check_env
from rollcast.loading import env_for
from rollcast.results.evaluation import Match
from rollcast_env_server.envs.infos import StepInfos
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.errors import UsageError
from rollcast_proto.messages import End
from rollcast_proto.packing import pack_part
from tests.support.envs import ACTIONS, OBSERVATIONS, env
from tests.support.inprocess import resolved, settings_for
from tests.support.networks import network

TINY = ("steps=256", "env.count=4", "rollout.horizon=32", "ppo.epochs=1")


@pytest.mark.parametrize(
    ("observation", "action"),
    [(name, "discrete") for name in OBSERVATIONS] + [("box", name) for name in list(ACTIONS)[1:]],
)
def test_every_kind_of_space_learns_on_the_default_preset(local, observation, action):
    steps = 16_000 if action in ("box", "integer") or observation == "image" else 8000
    run = local(
        env("Cue"), f"steps={steps}", f"env.kwargs.observation={observation}", f"env.kwargs.action={action}"
    )
    assert run.finish()["exact"]  # so no action was outside its space or of another dtype
    assert run.score() > 7


@pytest.mark.parametrize(
    ("memory", "low", "high"),
    [
        ("lstm", 1, 1),
        pytest.param("gru", 1, 1, marks=pytest.mark.long),
        pytest.param("none", 0, 0.7, marks=pytest.mark.long),
    ],
)
def test_memory_and_masks_at_once(local, memory, low, high):
    run = local(env("Recall"), "steps=12k", f"policy.recurrent={memory}")
    assert run.finish()["exact"]  # so no masked action was taken
    assert low <= run.score(100) <= high


def test_taxi_never_takes_a_masked_action(local):
    run = local("Taxi-v4", *TINY)
    horizon = Horizon(run.config, run.spec, run.collect())
    assert not horizon.masks.all()
    assert np.take_along_axis(horizon.masks, horizon.actions.astype(int), 2).all()
    run.writer.conclude("interrupted")
    agent = rollcast.load(run.out)
    assert [agent.act(0, mask=np.eye(6)[only], sample=only % 2)[0] for only in range(6)] == list(range(6))


@pytest.mark.parametrize(
    "habit",
    ["key_order", "fortran", "strided", "reused", "float64", "lists", "reward_array", "reward_int", "info"],
)
def test_an_untidy_env_gives_the_same_weights(local, habit):
    tidy, untidy = (
        local(env("Untidy"), *TINY, f"env.kwargs.habit={name}").finish() for name in ("tidy", habit)
    )
    assert untidy["weights_sha256"] == tidy["weights_sha256"] and untidy["exact"]


def test_info_keys_reach_the_logs_and_text_stays_text(local):
    keys = ["odd", "odd:max", "odd:sum", "odd:mean", "odd:trace", "text", "lock", "absent"]
    run = local(env("Untidy"), *TINY, "env.kwargs.habit=info", f"env.info_keys={json.dumps(keys)}")
    run.finish()
    row = runs.rows(run.out / "monitor.csv")[0]
    assert [row[key] for key in keys[:4]] == ["7", "7.0", "16.0", "4.0"] and row["absent"] == ""
    assert row["text"] == '\'=1+1\\n\\x1b[2J,"x"'
    traces = [json.loads(line) for line in (run.out / "traces.jsonl").read_text().splitlines()]
    assert len(traces) == 32 and traces[0]["odd"] == [1, 3, 5, 7]
    assert b"info/odd:mean" in next(run.out.glob("tensorboard/events*")).read_bytes()


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ((env("Wordy"), "env.kwargs.kind=nested"), "item space has a Sequence"),
        ((env("Wordy"), "env.kwargs.kind=Text", "env.frame_stack=2"), "Use policy.recurrent"),
        ((env("OldStep"),), "four values.*shimmy"),
        ((env("OldReset"),), "old Gym API.*shimmy"),
        (("CartPole-v1", "env.kwargs.gravity=1"), "env.kwargs does not fit"),
        (("CartPole-v1", 'env.wrappers=["gymnasium.wrappers:TimeLimt"]'), "Did you mean TimeLimit"),
        (("nowhere.py:make",), "no file nowhere.py"),
        (("nowhere:Env-v0",), "no module 'nowhere'"),
        ((env("Dot"), "env.add_timestep=true"), "needs a 1-D Box"),
    ],
)
def test_what_cannot_train_names_its_fix(task, words):
    with pytest.raises(UsageError, match=words):
        check_env(settings_for(*task))


def test_minigrid_codes_are_not_a_image():
    wrapper = '{name="gymnasium.wrappers:FilterObservation", filter_keys=["image","direction"]}'
    _, spec = resolved(settings_for("minigrid:MiniGrid-MemoryS7-v0", f"env.wrappers=[{wrapper}]"))
    assert [(part.name, part.kind) for part in spec.observation] == [
        ("direction", "choice"),
        ("image", "vector"),
    ]


def test_stacked_rgb_frames_are_channel_first_and_in_order(local):
    """The learner's stacks, built from single frames, equal those of a plain Gymnasium env."""
    run = local(
        env("Dot"), *TINY, "env.frame_stack=3", "env.count=1", "rollout.horizon=20", "policy.hidden=[8]"
    )
    [fragment], plain = run.collect(), env_for(run.config)
    horizon = Horizon(run.config, run.spec, [fragment])
    observation, _ = plain.reset(seed=int(fragment.seeds[0]))
    assert fragment.frames[0].shape == (23, 1, 3, 20, 24)
    for t in range(20):
        expected = np.concatenate([frame.transpose(2, 0, 1) for frame in observation])
        assert np.array_equal(horizon.observations[0][t, 0], expected)
        observation, _, over, _, _ = plain.step(int(horizon.actions[t, 0, 0]))
        assert np.array_equal(
            horizon.next_observations[0][t, 0], pack_part(run.spec.observation[0], observation, 3)
        )
        observation = plain.reset()[0] if over else observation


def test_only_the_env_that_ended_forgets(local):
    run = local(
        env("Trace"), *TINY, "env.count=16", "env.group_size=16", "rollout.horizon=6", "policy.recurrent=lstm"
    )
    [fragment] = run.collect()
    ended = fragment.columns["ends"][-1] != End.NONE
    assert 0 < ended.sum() < 16
    assert np.array_equal(~fragment.last_state.any(1), ended) and fragment.final_states.any(1).all()


def test_preprocessing_by_config():
    resize = '{name="gymnasium.wrappers:ResizeObservation", shape=[32,48]}'
    assert resolved(settings_for(env("Dot"), f"env.wrappers=[{resize}]"))[1].observation[0].wire_shape == (
        3,
        32,
        48,
    )
    config, _ = resolved(settings_for("MountainCar-v0", "env.add_timestep=true", "env.max_episode_steps=300"))
    made = env_for(config)
    made.reset(seed=0)
    steps = [made.step(0) for _ in range(300)]
    assert [step[3] for step in steps] == [False] * 299 + [True] and steps[-1][0][-1] == 300


@pytest.mark.long
def test_atari_scores_are_raw_whole_games_while_lives_end_returns(local):
    run = local(
        "ALE/SpaceInvaders-v5",
        "steps=1536",
        "env.count=1",
        "rollout.horizon=1536",
        "atari.size=42",
        "ppo.epochs=1",
    )
    assert run.config.atari.sticky_actions == 0.25 and run.config.env.frame_stack == 4
    [fragment] = run.collect()
    horizon = Horizon(run.config, run.spec, [fragment])
    game = run.writer.tally.add(horizon)[0]
    ends, rewards = horizon.ends[: game.length, 0], horizon.raw_rewards[: game.length, 0]
    assert ends[ends != End.NONE].tolist() == [End.LIFE_LOST, End.LIFE_LOST, End.TERMINATED]
    assert horizon.terminated[: game.length].sum() == 3
    assert game.score == rewards.sum() > horizon.rewards[: game.length].sum() and horizon.rewards.max() == 1
    plain = env_for(run.config)
    assert plain.reset(seed=0)[0].shape == (4, 42, 42)
    before = plain.unwrapped.ale.getEpisodeFrameNumber()
    plain.step(0)
    assert plain.unwrapped.ale.getEpisodeFrameNumber() == before + 4  # and not 16: v5 ids skip by themselves


def test_evaluation_is_frozen_fair_and_capped(local):
    run = local("CartPole-v1", *TINY, "eval.max_steps=5")
    run.finish()
    agent = rollcast.load(run.out)
    trained = run.policy.inputs.parts[0].mean
    match, game = Match(agent, seed=0, sample=True), rollcast.make_env(run.out)
    scores = [match.play(game, episode) for episode in range(7)]
    assert trained.any() and torch.equal(agent.module.inputs.parts[0].mean, trained)
    assert len({played.score for played in scores}) > 1 and scores[2] == match.play(env_for(run.config), 2)
    assert Match(agent, 0).play(gym.make("CartPole-v1", max_episode_steps=-1), 0)[:3] == (5, 5, {})


def test_a_users_network_trains_repeatably_and_loads(local):
    first, second = (local("CartPole-v1", *TINY, f"policy.factory={network('sound')}") for _ in range(2))
    assert first.finish()["weights_sha256"] == second.finish()["weights_sha256"]
    assert any("encoder.module" in name for name in rollcast.load(first.out).module.state_dict())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("not_a_module", "returned a function"),
        ("wrong_input", r"raised on input \[3, 4\]"),
        ("not_flat", r"\[3, 2, 2\] for 3 rows"),
        ("random", "differently, even after"),
        ("mixes_rows", "depend on each other, even after"),
    ],
)
def test_a_network_that_breaks_the_contract_is_told_how(local, name, words):
    with pytest.raises(UsageError, match=words):
        local("CartPole-v1", f"policy.factory={network(name)}")


@pytest.mark.parametrize(
    ("task", "status", "words"),
    [
        (("CartPole-v1",), 0, ["16 envs", "steps/s", "repeatable    yes", "no problems"]),
        ((env("Unrepeatable"),), 0, ["repeatable    no", "self.np_random"]),
        ((env("Faulty"), "env.kwargs.fault=nan_observation", "env.kwargs.at=0"), 1, ["NaN"]),
        ((env("Faulty"), "env.kwargs.fault=raise", "env.kwargs.at=0"), 1, ["ZeroDivisionError"]),
        ((env("NoLegalAction"),), 1, ["all false"]),
    ],
)
def test_check(task, status, words):
    findings = check_env(settings_for(*task))
    assert findings.exit_status == status
    assert all(word in str(findings) for word in words), findings


def test_an_additive_mask_is_refused_at_the_start():
    with pytest.raises(UsageError, match=r"holds -inf.*mask == 0"):
        check_env(settings_for(env("AdditiveMask")))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_step_key_with_more_digits_than_a_double_is_refused(sign):
    infos = StepInfos(["id"], 1)
    infos.read(0, {"id": sign * (2**53 - 1)})
    assert int(infos.values[0, 0]) == sign * (2**53 - 1)
    with pytest.raises(UsageError, match=f"{sign * (2**53 + 1)} has more digits than a double"):
        infos.read(0, {"id": sign * (2**53 + 1)})
