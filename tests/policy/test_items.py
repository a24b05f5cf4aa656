"""Sets, graphs, text and large discrete observations."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import GraphInstance
from hypothesis import given, settings
from hypothesis import strategies as st

import rollcast
from rollcast.check import check_env
from rollcast.results.export import export_onnx
from rollcast_proto.errors import UsageError
from tests.support import items
from tests.support.inprocess import LocalRun, resolved, settings_for
from tests.support.items import anything, env
from tests.support.tasks import MEMORY, SMALL, like_sac, mostly_long

QUICK = ("policy.item_width=16", "env.count=16", "rollout.horizon=16", "ppo.minibatch=64", "ppo.lr=5e-3")
POINTS = {"Largest": "observation", "Cheapest": "map"}


def task(name):
    return env(name), *([f"policy.points_at={POINTS[name]}"] if name in POINTS else [])


@pytest.mark.parametrize("name", mostly_long(["Largest", "Member", "Cheapest", "Order", "Tokens"], "Largest"))
def test_ppo_learns(local, name):
    run = local(*task(name), *QUICK, f"steps={12_000 if name == 'Member' else 4000}", "ppo.gamma=0")
    run.finish()
    assert run.score(30) > 3.6


@pytest.mark.long
@pytest.mark.parametrize("name", mostly_long(["Largest", "Order"], "Order"))
def test_dqn_learns(local, name):
    own = "dqn.gamma=0", "dqn.batch=32", "dqn.lr=3e-3", "dqn.updates_per_step=0.2", "dqn.warmup_steps=200"
    run = local(*task(name), *QUICK, "algo=dqn", *own, "policy.hidden=[32]", "steps=2000")
    run.finish()
    assert run.score(30) > 3.4


CASES = {
    "ppo": (),
    "recurrent": MEMORY,
    "attention": ("policy.attention_heads=2",),
    "dqn": (*like_sac("dqn"), *MEMORY, "dqn.sequence=4", "policy.points_at=graph"),
    "sac": (*like_sac("sac"), "env.kwargs.box=true"),
    "crossq": (*like_sac("crossq"), "env.kwargs.box=true"),
}


@pytest.mark.parametrize("case", mostly_long(list(CASES), "sac"))
@pytest.mark.exact
def test_a_resume_keeps_the_weights(tmp_path, case):
    own = env("Everything"), *SMALL, *CASES[case], "policy.item_width=8", "policy.item_layers=1", "steps=512"
    whole = LocalRun(tmp_path / "whole", *own).finish()
    LocalRun(tmp_path / "parts", *own).stop(2)
    parts = LocalRun(tmp_path / "parts", *own).finish()
    assert parts["exact"] and parts["weights_sha256"] == whole["weights_sha256"]


@functools.cache
def agent(heads=0, bound=16):
    """It points at nodes, and every weight is far from where it began."""
    policy = {"points_at": "graph", "attention_heads": heads, "item_width": 8}
    made = rollcast.Agent.new(env("Everything"), {"env": {"max_items": bound}, "policy": policy})
    random = torch.Generator().manual_seed(0)
    for parameter in made.module.parameters():
        parameter.detach().normal_(0, 0.3, generator=random)
    made.observe([anything(np.random.default_rng(seed)) for seed in range(20)])
    return made


def outputs(own, observation):
    """Each option's probability, and the value. They are the same in training, which trims padding."""
    found = []
    for training in (True, False):
        heads, values, _ = own.module.train(training).evaluate(own.tensors([observation]), None, None)
        found.append(torch.cat([heads[0].softmax(0), values]).detach())
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    return found[0]


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([0, 2]))
def test_order_numbering_and_padding_change_nothing(seed, heads):
    random = np.random.default_rng(seed)
    seen = anything(random)
    (things, text), (nodes, edges, links) = seen["inner"], seen["graph"]
    order = random.permutation(len(nodes))
    if edges is not None:
        shuffled = random.permutation(len(edges))
        edges, links = edges[shuffled], order.argsort()[links[shuffled]]
    things = tuple(things[place] for place in random.permutation(len(things)))
    other = seen | {"inner": (things, text), "graph": GraphInstance(nodes[order], edges, links)}
    expected = outputs(agent(heads), seen)
    assert expected.isfinite().all() and expected[len(nodes) : -1].sum() == 0
    torch.testing.assert_close(outputs(agent(heads, bound=40), seen), expected, atol=1e-5, rtol=1e-4)
    expected[: len(nodes)] = expected[order]
    torch.testing.assert_close(outputs(agent(heads), other), expected, atol=1e-5, rtol=1e-4)


def test_statistics_belong_to_a_feature_and_leave_out_the_padding(local):
    run = local(*task("Largest"), *QUICK)
    run.update()
    [normaliser] = run.policy.inputs.parts
    assert [normaliser.mean.item(), normaliser.deviation.item()] == pytest.approx([1050, 28.9], abs=5)


def test_too_many_items_end_the_run_and_name_the_key(local):
    config, _ = resolved(settings_for(env("Largest"), "env.kwargs.most=50"))
    assert 50 <= config.env.item_bounds[""] <= 100
    run = local(env("Growing"), *SMALL, "env.max_items=3")
    with pytest.raises(UsageError, match=r"has 4 items, but there is room for 3. Set env.max_items"):
        run.finish()


@pytest.mark.long
def test_a_pointer_plays_more_items_than_it_was_trained_on(local):
    run = local(*task("Largest"), *QUICK, "steps=1")
    run.finish()
    larger = {"env": {"kwargs": {"most": 70}}}
    assert rollcast.evaluate(run.out, config=larger, episodes=2).lengths == [4, 4]
    trained, many = rollcast.load(run.out), np.ones((70, 1), np.float32)
    with pytest.raises(UsageError, match="resized"):
        trained.act(many)
    assert trained.resized(70).act(many)[0] < 70 and trained.act(many[:0])[0] == 0
    assert local(env("Largest"), "env.kwargs.most=70", f"init_from={run.out}").spec.choices == (70,)


@pytest.mark.long
def test_a_game_points_too(local):
    run = local(env("Auction"), "policy.points_at=lots", *QUICK, "ppo.gamma=0", "steps=4000")
    run.finish()
    assert run.score() > 3.5


@pytest.mark.parametrize("name", ["minigrid:BabyAI-GoToLocal-v0", env("Everything")])
def test_check_takes_them_as_they_are(name, monkeypatch):
    monkeypatch.setattr("rollcast.check._PLAY_STEPS", 100)
    monkeypatch.setattr("rollcast_env_server.inspection.sizes.STEPS", 100)
    findings = check_env(settings_for(name))
    assert not findings.problems and "bytes of text" in findings.facts["observations"]
    assert findings.facts["repeatable"].startswith("yes")


def test_many_options_are_embedded():
    tokens = rollcast.Agent.new(env("Tokens")).module
    assert tokens.trunks[0].encoder.width == 32 * 32 + 2
    assert rollcast.Agent.new("Taxi-v4").module.trunks[0].encoder.width == 500


class LooksUp(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.tokens = torch.nn.EmbeddingBag(int(space["tokens"].nvec.max()), 4)
        self.levels = torch.nn.Embedding(int(space["level"].high.max()) + 1, 4)

    def forward(self, x):
        self.seen = x
        return self.tokens(x["tokens"]) + self.levels(x["level"]).sum(1)


def test_raw_inputs_are_the_envs_integers(local):
    run = local(
        env("Tokens"), *SMALL, f"policy.factory={__name__}:LooksUp", "policy.raw_inputs=true", "steps=128"
    )
    run.finish()
    trained, seen = rollcast.load(run.out), items.Tokens().reset(seed=0)[0]
    trained.act(seen)
    given = trained.module.trunks[0].encoder.module.seen
    assert all(given[key].dtype == torch.int64 and given[key][0].tolist() == list(seen[key]) for key in seen)


@pytest.mark.long
@pytest.mark.parametrize("heads", [0, 2])
def test_the_export_agrees_whatever_lies_in_the_padding(tmp_path, heads):
    agent(heads).save(tmp_path / "policy.safetensors")
    export_onnx(tmp_path / "policy.safetensors", tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def padded(rows, dtype, *shape):
        array = np.full((16, *shape), 99, dtype)
        array[: len(rows)] = np.reshape(rows, (-1, *shape))
        return array

    for seed in range(20):
        seen = anything(np.random.default_rng(seed))
        (things, text), (nodes, edges, links) = seen["inner"], seen["graph"]
        edges, links = ([], []) if edges is None else (edges, links)
        inputs = {
            "plain": seen["plain"],
            "inner.0.length": len(things),
            "inner.0.0": padded([kind for kind, _ in things], np.int64),
            "inner.0.1": padded([place for _, place in things], np.float32, 2),
            "inner.1": np.frombuffer(text.encode().ljust(6, b"\0"), np.uint8),
            "graph.nodes.length": len(nodes),
            "graph.nodes": padded(nodes, np.float32, 2),
            "graph.edges.length": len(edges),
            "graph.edges.links": padded(links, np.int64, 2),
            "graph.edges": padded(edges, np.int64),
        }
        feed = {f"observation.{name}": np.array([value]) for name, value in inputs.items()}
        [[action]] = session.run(["action"], feed | {"mask": np.ones((1, 9), bool)})
        assert action == agent(heads).act(seen)[0]
