"""Any two features train together, unless the manual's table says that they are refused."""

import functools
import itertools
import re

import pytest

import rollcast
from benchmarks import runs
from rollcast_config.reading import parse_assignment
from rollcast_config.settings import merge
from tests.support.parts import part

ENV = "tests.support.mix:make"
GAME = "env.kwargs.game=true"
ALGORITHMS = {
    name: [f"algo={name}"] for name in ("ppo", "sac", "crossq", "oac", "dqn", "bc", "iql", "distil")
}
ACTIONS = {f"{name} actions": [f"env.kwargs.action={name.lower()}"] for name in ("Discrete", "Box", "mixed")}
CORES = {
    "a GRU": ["policy.recurrent=gru"],
    "the long core": ["policy.recurrent=long"],
    "your core": [f"policy.recurrent={part('Leaky')}"],
}
FEATURES = {
    **ALGORITHMS,
    **ACTIONS,
    **CORES,
    **{f"{name}s": [f"env.kwargs.{name}=true"] for name in ("image", "set", "graph", "text")},
    "masks": ["env.kwargs.masks=true"],
    "hindsight": ["env.kwargs.goals=true"],
    "games": [GAME, "selfplay.pool=2"],
    "policy.central_critic": [GAME, "policy.central_critic=true"],
    "policy.points_at": ["env.kwargs.set=true", "policy.points_at=set"],
    "policy.head": [f"policy.head={part('InTurn')}"],
    "policy.critic_only": ["policy.critic_only=secret"],
    "env.vector": ["env.vector=true"],
    "env.frame_stack": ["env.frame_stack=2"],
    "env.step_keys": ["env.step_keys=cost"],
    "limits": ["limits.cost=3"],
    "rollout.lag": ["rollout.lag=3"],
    "rollout.whole_episodes": ["rollout.whole_episodes=true"],
    "--data": [],
    "--init-from": [],
}
TINY = [
    *("env.count=2", "rollout.horizon=6", "steps=36", "eval.every_steps=0", "env.max_items=4"),
    *("policy.hidden=[4]", "policy.recurrent_size=4", "policy.item_width=4", "policy.compile=false"),
    *("ppo.epochs=1", "ppo.minibatch=12", "distil.epochs=1", "bc.batch=8", "iql.batch=8", "iql.sequence=2"),
    *(
        f"{table}.{setting}"
        for table in ("sac", "crossq", "dqn")
        for setting in ("batch=16", "buffer=200", "warmup_steps=12", "updates_per_step=0.1", "sequence=2")
    ),
]


def refused_pairs():
    """In each row of the table, every feature in the first cell is refused with each in the second."""
    table = (runs.ROOT / "docs/built-in.md").read_text().partition("## What does not combine")[2]
    rows = re.findall(r"^\| (.*?) \| (.*?) \|", table.partition("\n## ")[0], re.MULTILINE)[1:]
    cells = [[cell.replace("`", "").split(", ") for cell in row] for row in rows]
    return {frozenset(pair) for row in cells for pair in itertools.product(*row)}


REFUSED = refused_pairs()
PAIRS = [
    pytest.param(one, other, marks=[] if one in ("sac", "iql") else [pytest.mark.long])
    for one, other in itertools.combinations(FEATURES, 2)
    if not any({one, other} <= rivals.keys() for rivals in (ALGORITHMS, ACTIONS, CORES))
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """For an env's settings: an untrained policy of PPO, and a function that records its episodes."""

    @functools.cache
    def make(*settings):
        folder = tmp_path_factory.mktemp("source")
        config = merge(*map(parse_assignment, [*TINY, *settings]))
        rollcast.Agent.new(ENV, config).save(policy := folder / "policy.safetensors")
        return policy, functools.cache(
            lambda: rollcast.record(policy, folder / "data", episodes=4, sample=True).path
        )

    return make


@pytest.mark.parametrize(("one", "other"), PAIRS)
def test_they_train_together_or_are_refused_as_the_manual_says(local, sources, one, other):
    pair, settings = {one, other}, [*FEATURES[one], *FEATURES[other]]
    if "oac" in pair and other not in ACTIONS:
        settings.append("env.kwargs.action=mixed")

    def train():
        source = functools.partial(sources, *(own for own in settings if not own.startswith("algo")))
        more = ["algo=sac"] if "hindsight" in pair and one not in ALGORITHMS else []
        more += [f"init_from={source()[0]}"] if "--init-from" in pair else []
        more += [f"distil.teacher={source()[0]}"] if "distil" in pair else []
        more += [f"data={source()[1]()}"] if pair & {"bc", "iql", "--data"} else []
        more += ["rollout.horizon=2", "steps=8", "selfplay.pool=0"] if pair & {"bc", "iql"} else []
        run = local(ENV, *TINY, *settings, *more)
        return run, run.finish()

    if pair in REFUSED:
        with pytest.raises(rollcast.UsageError):
            train()
    else:
        run, summary = train()
        assert summary["exact"] and run.score(1) <= 0
        assert any(runs.rows(run.out / "progress.csv")[-1][name] for name in run.state.columns)


def test_the_table_names_only_features_that_are_tried():
    assert REFUSED and set().union(*REFUSED) <= FEATURES.keys()
