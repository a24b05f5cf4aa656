"""Sets, graphs and text from a vector env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from gymnasium.vector.utils import concatenate, create_empty_array

import rollcast
from benchmarks import runs
from rollcast.check import check_env
from rollcast_env_server.factory.masks import mask_reader
from rollcast_proto.packing import pack_part
from tests.support import items
from tests.support.inprocess import LocalRun, settings_for

MODES = ["NextStep", "SameStep", "Disabled"]
SMALL = ("env.vector=true", "env.count=3", "env.group_size=3", "rollout.horizon=12", "policy.item_width=8")
SMALL += ("policy.hidden=[8]", "ppo.epochs=1", "ppo.minibatch=36")


@pytest.fixture(autouse=True)
def short_inspection(monkeypatch):
    monkeypatch.setattr("rollcast_env_server.inspection.sizes.STEPS", 10)
    monkeypatch.setattr("rollcast.check._PLAY_STEPS", 50)


class Uneven(items.Everything):
    """Its episodes end at different steps, in both ways."""

    def begin(self):
        self.length, self.truncates = self.np_random.integers(2, 6), bool(self.np_random.integers(2))


class Picky(items.Largest):
    """It forbids the second item, and its episodes end at a time limit."""

    truncates = True

    def info(self):
        return {"action_mask": np.arange(self.action_space.n) != 1}


class Lists(gym.vector.VectorEnv):
    """A user's own: it gives lists where Gymnasium gives tuples, and `final_obs` as a whole batch."""

    def __init__(self, makers, autoreset_mode):
        self.envs = [make() for make in makers]
        self.num_envs, self.metadata = len(makers), {"autoreset_mode": autoreset_mode}
        self.single_observation_space = self.envs[0].observation_space
        self.single_action_space = self.envs[0].action_space

    def reset(self, *, seed=None, options=None):
        return self.joined([env.reset(seed=seed + row)[0] for row, env in enumerate(self.envs)]), {}

    def step(self, actions):
        steps = [env.step(action)[:4] for env, action in zip(self.envs, actions, strict=True)]
        last, *outcome = zip(*steps, strict=True)
        seen = [env.reset()[0] if any(own[2:]) else own[0] for env, own in zip(self.envs, steps, strict=True)]
        return self.joined(seen), *outcome, {"final_obs": self.joined(last)}

    def joined(self, observations):
        space = self.single_observation_space
        batch = concatenate(space, observations, create_empty_array(space, self.num_envs))
        return batch | {"graph": list(batch["graph"]), "inner": tuple(map(list, batch["inner"]))}


class Tensors(gym.vector.VectorEnv):
    """Each env shows one more item than the env before, as a tensor. A `mistake` joins them in one."""

    single_observation_space = Dict(items=Sequence(Box(0, 1, (1,)), stack=True))
    single_action_space = Discrete(9)

    def __init__(self, num_envs, mistake=False):
        self.num_envs, self.mistake = num_envs, mistake
        self.metadata = {"autoreset_mode": "SameStep"}

    def reset(self, *, seed=None, options=None):
        sets = [torch.ones(row + 1, 1) for row in range(self.num_envs)]
        return {"items": torch.cat(sets) if self.mistake else sets}, {}

    def step(self, actions):
        assert (actions <= torch.arange(self.num_envs)).all()
        never = torch.zeros(self.num_envs, dtype=bool)
        return self.reset()[0], actions.float(), never, never, {}


KINDS = {
    "sync": gym.vector.SyncVectorEnv,
    "async": partial(gym.vector.AsyncVectorEnv, shared_memory=False),
    "shared": gym.vector.AsyncVectorEnv,
    "own": Lists,
}


def make(num_envs, name, kind, mode, **kwargs):
    one = globals().get(name) or getattr(items, name)
    return KINDS[kind]([partial(one, **kwargs)] * num_envs, autoreset_mode=mode)


def task(name, kind="sync", mode="NextStep"):
    return f"{__file__}:make", f"env.kwargs={{name='{name}',kind='{kind}',mode='{mode}'}}", *SMALL


def one_by_one(run, horizon, kind):
    """For each step that counts: where it is, and what an ordinary env shows before and after it."""
    first_seed = int(run.groups[0].envs.seeds[0])
    for row in range(run.config.env.count):
        env = kind()
        seen = env.reset(seed=first_seed + row)
        for t in np.flatnonzero(horizon.active[:, row]):
            observation, reward, terminated, truncated, info = env.step(int(horizon.actions[t, row, 0]))
            yield (t, row), seen, (observation, info), (reward, terminated, truncated)
            seen = env.reset() if terminated or truncated else (observation, info)


@pytest.mark.parametrize(
    ("kind", "mode"), [*((kind, mode) for kind in ("sync", "async") for mode in MODES), ("own", "SameStep")]
)
def test_the_horizon_holds_what_the_same_envs_give_one_by_one(local, kind, mode):
    run = local(*task("Uneven", kind, mode))
    horizon, steps = run.next(), 0
    assert horizon.truncated.any() and horizon.terminated.any()
    for at, (seen, _), (reached, _), outcome in one_by_one(run, horizon, Uneven):
        for place, part in enumerate(run.spec.observation):
            assert np.array_equal(horizon.observations[place][at], pack_part(part, seen))
            assert np.array_equal(horizon.next_observations[place][at], pack_part(part, reached))
        assert (horizon.raw_rewards[at], horizon.terminated[at], horizon.truncated[at]) == outcome
        steps += 1
    assert steps == horizon.active.sum() > 24
    run.close()


@pytest.mark.parametrize("mode", MODES)
def test_options_with_no_item_are_masked_together_with_the_envs_own(local, mode):
    run = local(*task("Picky", mode=mode), "policy.points_at=observation")
    horizon = run.next()
    assert horizon.truncated.any()
    for at, *sides, _ in one_by_one(run, horizon, Picky):
        for masks, (observation, info) in zip((horizon.masks, horizon.next_masks), sides, strict=True):
            assert np.array_equal(masks[at], info["action_mask"] & (np.arange(6) < len(observation)))


def test_a_policy_learns_to_point_and_then_plays_larger_sets(local):
    quick = (
        "env.count=16",
        "env.group_size=16",
        "ppo.minibatch=64",
        "ppo.epochs=2",
        "ppo.lr=1e-2",
        "ppo.gamma=0",
    )
    run = local(*task("Largest", mode="SameStep"), "policy.points_at=observation", *quick, "steps=3000")
    assert run.finish()["exact"] and run.score() > 3.5
    assert rollcast.evaluate(run.out, episodes=4, config={"env": {"kwargs": {"most": 50}}}).mean > 2
    with rollcast.make_env(run.out) as env:
        observation, info = env.reset(seed=0)
        assert env.observation_space.contains(observation)
        assert mask_reader(env)(info).sum() == len(observation)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.exact
def test_a_guessed_bound_grows_and_the_run_resumes_to_the_same_weights(local, tmp_path, mode):
    settings = (*task("Heap", mode=mode), "env.kwargs.pace=1", "steps=216")
    whole = local(*settings)
    assert whole.spec.item_bounds["heap"] < 64
    assert whole.finish()["exact"] and whole.state.spec.item_bounds["heap"] > 80
    for updates in (1, 2, None):
        summary = LocalRun(tmp_path, *settings).finish(updates)
    assert summary["exact"] and runs.outcome(tmp_path) == runs.outcome(whole.out)
    scores = rollcast.evaluate(whole.out, episodes=1, config={"env": {"kwargs": {"pace": 4}}})
    assert scores.lengths == [40] and not scores.faults


@pytest.mark.long
@pytest.mark.exact
def test_the_services_train_on_an_async_vector_env_to_the_same_weights(local, tmp_path):
    env, *settings = (*task("Cheapest", "async"), "env.count=6", "policy.points_at=map", "steps=216")
    alone = local(env, *settings)
    alone.finish()
    assert runs.train(tmp_path, env, *runs.sets(*settings), "--env-servers", 2)["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(alone.out)


def test_sets_may_be_tensors(local):
    horizon = local(f"{__file__}:Tensors", *SMALL, "policy.points_at=items").next()
    assert (horizon.observations[0][..., 0].sum(-1) == [1, 2, 3]).all()


def test_check_takes_them_as_they_are():
    findings = check_env(settings_for(*task("Uneven")))
    assert not findings.problems and findings.facts["repeatable"] == "yes"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (task("Order", "shared"), "shared_memory=False"),
        ((f"{__file__}:Tensors", *SMALL, "env.kwargs.mistake=true"), "list of 7 sets, .* a ndarray of 28"),
        ((*task("Order"), "env.frame_stack=2"), "policy.recurrent"),
    ],
)
def test_mistakes_are_named(settings, words):
    with pytest.raises(rollcast.UsageError, match=words):
        check_env(settings_for(*settings))
