"""A user's recurrent core, action head and extras, under the built-in algorithms."""

import itertools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import rollcast
from benchmarks import runs
from benchmarks.chaos import ROLES, train_in_chaos
from rollcast.results.export import export_onnx
from tests.support.envs import env
from tests.support.games import game
from tests.support.inprocess import LocalRun
from tests.support.parts import SKIRMISH, TRANSFORMER, UNIT_THEN_TARGET, Leaky, extras_of, part
from tests.support.tasks import SMALL, like_sac

LEAKY, IN_TURN = f"policy.recurrent={part('Leaky')}", f"policy.head={part('InTurn')}"
BOTH = (SKIRMISH, *SMALL, TRANSFORMER, UNIT_THEN_TARGET, "policy.recurrent_size=8", "policy.hidden=[8]")


@pytest.mark.parametrize(
    "task", [BOTH, (part("Gear"), *SMALL, LEAKY, IN_TURN, "policy.recurrent_place=before")]
)
def test_training_finds_the_log_probabilities_that_acting_gave(local, task):
    row = local(*task, "ppo.lr=0", "env.max_episode_steps=5").update()
    assert row["approx_kl"] == pytest.approx(0, abs=1e-10) and row["entropy"] > 0.5


def test_a_heads_samples_are_legal_and_follow_its_log_probabilities():
    agent = rollcast.Agent.new(SKIRMISH, {"policy": {"head": UNIT_THEN_TARGET.partition("=")[2]}})
    legal = np.int8([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    seen = {"legal": legal, "worth": np.ones(4, np.float32)}
    every = torch.tensor(list(itertools.product(range(3), range(4)))).float()
    chances = agent.module.log_prob(agent.tensors([seen] * 12), every).exp().detach().view(3, 4).numpy()
    agent.seed(0)
    counts = np.zeros((3, 4))
    np.add.at(counts, tuple(agent.act_batch([seen] * 4000, sample=True)[0].T), 1 / 4000)
    assert chances.sum() == pytest.approx(1) and np.array_equal(counts > 0, legal)
    assert counts == pytest.approx(chances, abs=0.03)


@pytest.mark.parametrize("algo", ["ppo", pytest.param("sac", marks=pytest.mark.long)])
def test_own_parts_resume_to_the_same_weights_and_export(local, tmp_path, algo):
    task = (
        *BOTH,
        *((*like_sac(algo), "sac.sequence=4") if algo == "sac" else ()),
        "env.info_keys=illegal:max",
        "steps=384",
    )
    whole = local(*task)
    whole.finish()
    for updates in (2, None):
        summary = LocalRun(tmp_path, *task).finish(updates)
    assert summary["exact"] and runs.outcome(tmp_path) == runs.outcome(whole.out)
    assert {float(row["illegal:max"]) for row in runs.rows(tmp_path / "progress.csv")} == {0}

    export_onnx(tmp_path, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    agent, played = rollcast.load(tmp_path), rollcast.make_env(tmp_path)
    (seen, _), state = played.reset(seed=0), None
    exported = np.zeros((1, agent.module.state_size), np.float32)
    for _ in range(8):
        feed = {f"observation.{key}": value[None] for key, value in seen.items()}
        chosen, exported, valid = session.run(None, feed | {"state": exported})
        action, state = agent.act(seen, state)
        assert valid.all() and np.array_equal(chosen[0], action)
        seen = played.step(action)[0]


@pytest.mark.long
@pytest.mark.exact
def test_own_parts_keep_the_weights_through_kills_of_every_role(local, tmp_path):
    whole = local(*BOTH, "steps=3840")
    whole.finish()
    arguments = [BOTH[0], *runs.sets(*BOTH[1:], "steps=3840")]
    hits = train_in_chaos(rough := tmp_path / "rough", arguments, updates=20, faults=3, seed=0)
    assert {role for role, _ in hits} == set(ROLES) and runs.outcome(rough) == runs.outcome(whole.out)


def test_a_head_with_embeddings_is_compiled_and_agrees_with_torch(local):
    run = local(SKIRMISH, *SMALL, UNIT_THEN_TARGET, "steps=384")
    assert not run.finish()["health"]
    [prepared] = run.algorithm._backend._prepared.values()
    assert [program.compiled for program in prepared.step._recordings._programs.values()] == [True]


@pytest.mark.long
def test_the_transformer_recalls(local):
    small = "policy.hidden=[16]", "policy.recurrent_size=16", "ppo.lr=5e-3", "ppo.epochs=4"
    run = local(env("Recall"), TRANSFORMER, *small, "steps=6k")
    run.finish()
    assert run.score(20) == 1


class Counts(Leaky):
    calls = 0

    def forward(self, x, state):
        self.calls += 1
        return super().forward(x + self.calls, state)


class ForgetsInUnroll(Leaky):
    def unroll(self, x, state):
        return super().unroll(x, 0 * state)


class MixesRows(Leaky):
    def forward(self, x, state):
        return super().forward(x - x.mean(0), state)


class Narrow(Leaky):
    def forward(self, x, state):
        return x, state


class Silent(rollcast.ActionHead):
    def forward(self, features, observations, choose):
        pass


class TooWide(rollcast.ActionHead):
    def forward(self, features, observations, choose):
        choose(features)


@pytest.mark.parametrize(
    ("key", "name", "words"),
    [
        ("recurrent", "Counts", "Keep all its memory in the state"),
        ("recurrent", "ForgetsInUnroll", "other outputs in a sequence"),
        ("recurrent", "MixesRows", "Treat each row independently"),
        ("recurrent", "Narrow", "as its `width` and `state_size` say"),
        ("recurrent", "Silent", "subclass of rollcast.RecurrentCore"),
        ("head", "Narrow", "subclass of rollcast.ActionHead"),
        ("head", "Silent", "chose 0 Box and 0 discrete elements"),
        ("head", "TooWide", "gave 64 logits"),
    ],
)
def test_a_part_that_breaks_its_contract_is_refused(local, key, name, words):
    with pytest.raises(rollcast.UsageError, match=words):
        local("CartPole-v1", f"policy.{key}={__name__}:{name}")


EXTRAS = {
    "ppo": ("CartPole-v1", *SMALL, f"algo={part('TellingPPO')}"),
    "recurrent": (
        "CartPole-v1",
        *SMALL,
        "env.vector=true",
        "policy.recurrent=gru",
        f"algo={part('TellingPPO')}",
    ),
    "sac": ("Pendulum-v1", *SMALL, *like_sac("sac"), f"algo={part('TellingSAC')}"),
    "game": (game("Nim"), *SMALL, *like_sac("dqn"), "selfplay.pool=2", f"algo={part('TellingDQN')}"),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_extras_reach_the_batches_in_their_own_dtypes_and_survive_a_resume(tmp_path, name):
    """The algorithm's loss compares each row's extras with its observation."""
    for updates in (3, None):
        summary = LocalRun(tmp_path, *EXTRAS[name], "steps=640").finish(updates)
    assert summary["exact"] and float(runs.rows(tmp_path / "progress.csv")[-1]["extras"]) == 3


def test_extras_reach_the_horizon_with_a_row_for_each_step_and_env(local):
    run = local(*EXTRAS["ppo"])
    run.update()
    run.update()  # from here on, the compiled pass acts
    horizon = run.next()
    for name, expected in extras_of([torch.tensor(horizon.observations[0]).flatten(0, 1)]).items():
        assert np.array_equal(horizon.extras[name], expected.unflatten(0, (16, 8)))


@pytest.mark.parametrize(
    ("first", "then"), [("ppo", "sac"), ("sac", "ppo"), ("ppo", "dqn"), ("dqn", "ppo"), ("sac", "dqn")]
)
def test_a_recurrent_actor_goes_on_under_another_algorithm(local, first, then):
    source = local(
        env("Recall"),
        *SMALL,
        f"algo={first}",
        "policy.recurrent=lstm",
        "policy.hidden=[8]",
        "ppo.lr=0",
        "steps=128",
    )
    source.finish()
    heir = local(env("Recall"), *SMALL, f"algo={then}", f"init_from={source.out}")
    heir.finish(0)
    agents, states = [rollcast.load(run.out) for run in (source, heir)], [None, None]
    random, chosen = np.random.default_rng(0), []
    with torch.no_grad():
        for _ in range(12):
            seen = {"cue": random.integers(4, size=64), "clock": 50 * random.standard_normal((64, 1))}
            actions, states = zip(
                *(a.act_batch(seen, s) for a, s in zip(agents, states, strict=True)), strict=True
            )
            chosen.append(actions)
    assert all(np.array_equal(*pair) for pair in chosen) and len(np.unique(chosen)) > 1


class Offset(gym.Env):
    observation_space = gym.spaces.Dict(
        named=gym.spaces.Discrete(3, start=1), listed=gym.spaces.Sequence(gym.spaces.Discrete(2, start=-1))
    )
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.named = int(self.np_random.integers(1, 4))
        return {"named": self.named, "listed": (-1, 0)}, {}

    def step(self, action):
        reward = float(action == self.named - 1)
        return {"named": 1, "listed": (0,)}, reward, True, False, {}


class Obeys(rollcast.ActionHead):
    def __init__(self, inputs, spec):
        super().__init__(inputs, spec)
        self.layer = torch.nn.Linear(inputs, 4)

    def forward(self, features, observations, choose):
        wanted = observations["named"] + observations["listed"][:, :, 1].sum(1, keepdim=True)
        choose(self.layer(features), mask=torch.arange(4) == wanted)


def test_a_head_sees_the_envs_values_of_a_space_that_does_not_start_at_0(local):
    settings = (
        f"policy.head={__file__}:Obeys",
        "env.count=4",
        "rollout.horizon=8",
        "steps=128",
        "ppo.epochs=1",
    )
    assert local(f"{__file__}:Offset", *settings).finish()["mean_return"] == 1
