"""What the off-policy algorithms share: scaling, priorities, hindsight, memory, and a user's own parts."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollcast
from benchmarks import runs
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.errors import UsageError
from tests.support.cluster import rollcast as command
from tests.support.envs import Base, env
from tests.support.inprocess import LocalRun
from tests.support.tasks import BITS, MEMORY, SMALL, TASKS, like_sac

OWN = "tests.support.off_policy"
DQN = (*SMALL, *like_sac("dqn"))


def changes_in_one_update(run):
    first = torch.nn.utils.parameters_to_vector(run.policy.parameters())
    run.update()
    return torch.nn.utils.parameters_to_vector(run.policy.parameters()) - first


@pytest.mark.parametrize(
    ("algo", "name"), [("sac", "Thermostat"), ("crossq", "Thermostat"), ("dqn", "Battery")]
)
def test_other_units_change_only_the_values(local, algo, name):
    values, seen = [], np.float32({"Thermostat": [290, 275, 293], "Battery": [500, 3, 60]}[name])
    for units, factor in (("", 1), ("rewards", 1), ("observations", 1000)):
        settings = f"env.kwargs.name={name}", f"env.kwargs.variant='{units}'", "steps=384"
        run = local("benchmarks.everyday:make", *SMALL, *like_sac(algo), *settings)
        run.finish()
        values.append(rollcast.load(run.out).value(factor * seen))
    assert values == pytest.approx([values[0], 1000 * values[0], values[0]], rel=0.01)


@pytest.mark.parametrize("name", ["crossq", "sac", "goals"])
def test_the_built_in_losses_are_compiled(local, name):
    run = local(*TASKS[name], "learner.threads=2")
    run.finish(3)
    steps = [prepared.step for prepared in run.state.learners[0]._losses._prepared.values()]
    assert all(program.compiled for step in steps for program in step._recordings._programs.values())
    assert all(step._recordings._programs for step in steps) and not run.state.compiling.record.fault


def test_crossqs_statistics_do_not_follow_the_threads_or_the_shards(local):
    settings = (*TASKS["crossq"], "crossq.batch=256", "crossq.warmup_steps=0", "crossq.priority=0")
    whole, *cut = (
        changes_in_one_update(local(*settings, f"learner.{key}={count}"))
        for key, count in (("threads", 1), ("threads", 2), ("shards", 2))
    )
    assert all((whole - other).norm() < 0.01 * whole.norm() for other in cut)


def test_crossqs_critic_is_torchs_batch_norm(local):
    twin = local(*TASKS["crossq"]).policy.critics.twins[0]
    x = hidden = torch.randn(64, 4)
    for layer in twin.layers:
        hidden = torch.nn.functional.batch_norm(layer(hidden), None, None, training=True).relu()
    shares = torch.cat([torch.full((1, 64), 1 / 64), torch.zeros(1, 8)], 1)
    rows = torch.cat([x, 1000 * torch.randn(8, 4)])
    (first, moments), (second, _) = (twin.measure(rows, shares, half) for half in range(2))
    twin.moments.copy_(moments.detach())
    measured = torch.cat([first, second])
    torch.testing.assert_close([measured[:64], twin(x)], [hidden, twin.output(hidden)], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("pessimism", "bonus"), [(1.0, True), (0.0, False), (0.5, False)])
def test_a_target_blends_the_twins_and_weights_follow_the_values(local, pessimism, bonus):
    own = f"sac.pessimism={pessimism}", f"sac.entropy_bonus={str(bonus).lower()}", "sac.relative_values=true"
    run = local(*TASKS["sac"], *own)
    run.finish(3)
    algorithm, policy = run.algorithm, run.policy
    batch = algorithm.buffer.sample(np.random.default_rng(0), 16, gamma=0.9)
    for name in ("observations", "next_observations", "actions", "rewards", "discounts", "weights"):
        setattr(batch, name, algorithm.tensors(getattr(batch, name)))
    batch.next_noise = torch.randn(batch.actions.shape)
    algorithm.hand_back = lambda name, value: None
    algorithm.evaluate(batch)
    for twin in policy.critics.twins:
        twin[-1].bias.data -= batch.values.detach().mean()
    batch.weights = torch.ones(16)
    algorithm.evaluate(batch)
    assert batch.values.min() < 0 < batch.values.max()

    reached = policy.inputs(batch.next_observations)
    actions, [log_probs], _, _ = policy.draw(policy.heads_for(reached, None)(), None, batch.next_noise)
    twins = torch.stack(algorithm.targets(reached, actions))
    later = (
        pessimism * twins.amin(0) + (1 - pessimism) * twins.mean(0) - bonus * algorithm.alpha() * log_probs
    )
    torch.testing.assert_close(batch.targets, batch.rewards / policy.reward_unit + batch.discounts * later)
    relevance = policy.inputs.relevance(policy.inputs(batch.observations))
    torch.testing.assert_close(batch.weights, relevance**2 / (1 + 4 * batch.values.clamp(max=0) ** 2))
    assert not batch.weights.requires_grad


@pytest.mark.parametrize(("alpha", "relative"), [("auto", True), (0.2, False)])
def test_a_fixed_temperature_keeps_its_units(local, alpha, relative):
    run = local("benchmarks.everyday:make", "env.kwargs.name=Pipe", "algo=sac", f"sac.alpha={alpha}")
    assert run.algorithm.config.sac.relative_values == relative


def test_crossqs_critics_learn_to_predict_a_steps_effects(local):
    run = local("Pendulum-v1", *SMALL, *like_sac("crossq"), "crossq.updates_per_step=1", "steps=1000")
    run.finish()
    logged = [row["prediction_loss"] for row in runs.rows(run.out / "progress.csv")]
    first, *_, last = map(float, filter(None, logged))
    assert last < first / 3


@pytest.mark.parametrize(("values_loss", "weight"), [(0.01, 0.08), (50.0, 100.0)])
def test_crossqs_predictions_never_swamp_its_values(local, values_loss, weight):
    algorithm = local(*TASKS["crossq"]).algorithm
    algorithm.hand_back = algorithm.log = lambda name, value: None
    algorithm.recent_losses.copy_(torch.tensor([values_loss, 0.5]))
    zeros, ones = torch.zeros(4), torch.ones(4)
    batch = rollcast.Batch(q_values=[zeros, zeros], targets=zeros, weights=ones, prediction_errors=ones)
    assert algorithm.loss(batch).item() == pytest.approx(weight)


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_the_errors_come_back_in_the_rows_order(local, compiled):
    run = local(
        *TASKS["goals"], "learner.threads=3", "learner.shards=2", "dqn.lr=0", f"policy.compile={compiled}"
    )
    run.finish(4)
    batch = run.algorithm.buffer.sample(np.random.default_rng(0), 32, gamma=0.9)
    run.algorithm.train(batch)
    errors = run.algorithm.handed_back("errors")
    run.algorithm.evaluate(whole := batch.to(run.device))
    torch.testing.assert_close(errors, whole.values - whole.targets)
    assert batch.weights.std() > 0


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("Line", "dqn.n_step=3"),
        ("Line", "env.frame_stack=2"),
        ("TakesNoBatch", "seed=0"),
        ("WrongOnBatches", "seed=0"),
        ("KnowsItsEnds", "seed=0"),
        ("NeedsInfo", "env.step_keys=effort"),
    ],
)
def test_hindsight_tells_a_step_as_the_env_would_have(local, name, more):
    run = local(f"{OWN}:{name}", *DQN, more, "dqn.warmup_steps=1e4")
    run.finish(3)
    buffer, n_step = run.algorithm.buffer, run.config.dqn.n_step
    batch = buffer.sample(np.random.default_rng(0), 500, 0.5, n_step)
    goals, real_goals = batch.observations[1], buffer.batch(batch.rows, 0.5).observations[1]
    assert 0.5 < (goals != real_goals).mean() < 0.85
    assert np.array_equal(goals, batch.next_observations[1]) and (goals == goals[:, :1]).all()
    for place, (row, [goal, *_]) in enumerate(zip(batch.rows, goals, strict=True)):
        rest = buffer.batch((later := buffer.along(row[None], np.arange(8)))[later >= 0], 0.5)
        path = rest.next_observations[0][:, -1]
        assert goal in path or goal == real_goals[place, 0]
        rewards, discount = 0.0, 1.0
        for x, [action] in zip(path[:n_step], rest.actions, strict=False):
            arrival = -0.25 * action if name == "NeedsInfo" else 0
            rewards += discount * ((arrival if x == goal else -1) - 5 * (x < 0))
            discount *= 0.5 * (x != goal and x >= 0)
        assert (batch.rewards[place], batch.discounts[place]) == (rewards, discount)


def test_hindsight_solves_what_chance_cannot(local):
    settings = ("algo=dqn", "env.kwargs.bits=10", "env.group_size=8", "steps=6k", "policy.hidden=[64]")
    run = local(BITS, *settings, "dqn.lr=3e-3")
    run.finish()
    assert run.config.dqn.hindsight == 0.8 and run.score(20) > -6


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_replayed_memory_is_the_one_that_acted(local, kind):
    """With weights that stand still. The episodes are longer than a horizon, and than what is unrolled."""
    still = "sac.lr=0", "policy.normalize_obs=false", "env.max_episode_steps=37", "sac.n_step=2"
    run = local(*TASKS["recurrent_sac"], *still, f"policy.recurrent={kind}")
    run.finish(6)
    buffer, policy = run.algorithm.buffer, run.policy
    batch = buffer.sample(np.random.default_rng(0), 64, 0.9, n_step=2)
    for part in (own.to(run.device) for own in batch.slices(3)):
        now, later = (policy.actor[0](policy.inputs(x)) for x in (part.observations, part.next_observations))
        for place, row in enumerate(part.rows.numpy()):
            age = int(buffer.column("age", row))
            steps = buffer.along(row[None], np.arange(-age, 2))
            episode = buffer.batch(steps[steps >= 0], 0.9).to(run.device)
            state, features = torch.zeros(1, policy.state_size), []
            for seen in torch.cat([episode.observations[0][:1], episode.next_observations[0]]):
                inputs, state = policy.look([seen[None]], state)
                features.append(policy.actor[0](inputs)[0])
            torch.testing.assert_close(
                [now[place], later[place]], [features[age], features[-1]], atol=2e-3, rtol=0
            )


def test_dqn_remembers(local):
    settings = ("steps=4k", "dqn.updates_per_step=0.2", "dqn.lr=4e-3", "dqn.batch=128", "dqn.sequence=5")
    run = local(env("Recall"), *DQN, *MEMORY, *settings, "dqn.target_every=10")
    run.finish()
    assert run.score(20) > 0.85


def test_a_users_columns_and_sampler_go_through_a_resume(local, tmp_path):
    settings = (*TASKS["sac"], f"algo={OWN}:OwnColumns", "steps=768")
    whole = local(*settings)
    whole.finish()
    LocalRun(tmp_path, *settings).finish(3)
    assert LocalRun(tmp_path, *settings).finish()["exact"]
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)
    assert whole.algorithm.buffer.sampler.heard.shape == (32,)


@pytest.mark.parametrize("task", ["sac", "dqn"])
def test_a_users_sampler_gets_each_batchs_errors_before_it_draws_the_next(local, task):
    calls = []

    class Recording(rollcast.Sampler):
        def draw(self, buffer, random, count):
            calls.append(("draw", count))
            return super().draw(buffer, random, count)

        def set_errors(self, buffer, rows, errors):
            calls.append(("errors", len(errors)))

    run = local(*TASKS[task], f"{task}.batch=32", f"{task}.warmup_steps=0", f"{task}.updates_per_step=0.1")
    run.algorithm.buffer.sampler = Recording()
    run.update()
    assert len(calls) > 2 and calls == [("draw", 32), ("errors", 32)] * (len(calls) // 2)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_step_keys_reach_horizons_and_batches(local, mode):
    task = (f"{OWN}:lines", "env.vector=true", f"env.kwargs.mode={mode}") if mode else (f"{OWN}:Line",)
    keys = "env.step_keys=['effort','crash.depth']"
    run = local(*task, *DQN, keys, "dqn.hindsight=0")
    horizon = Horizon(run.config, run.spec, fragments := run.collect())
    valid, crashed = horizon.valid, horizon.next_observations[0][..., 0] < 0
    assert np.array_equal(horizon.infos["effort"][valid], 0.25 * horizon.actions[valid][:, 0])
    assert np.array_equal(horizon.infos["crash.depth"][valid], 2 * crashed[valid]) and crashed.any()
    run.update(fragments)
    batch = run.algorithm.buffer.sample(np.random.default_rng(0), 50, 0.9)
    assert np.array_equal(batch.infos["effort"], 0.25 * batch.actions[:, 0])
    assert local(*task, *SMALL, keys, f"algo={OWN}:ReadsInfos").update()["update"] == 1


def test_a_step_key_that_never_comes_is_named(local):
    [fragment, *_] = local(f"{OWN}:Line", *SMALL, "env.step_keys=efort").collect()
    assert "env.step_keys has efort" in fragment.warnings[0] and "had: " in fragment.warnings[0]


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ((f"{OWN}:NeedsInfo", *DQN), "'effort' from its info, add that to env.step_keys"),
        (
            (f"{OWN}:Line", *DQN, "env.wrappers=[{name='gymnasium.wrappers:ClipReward',min_reward=-1}]"),
            "ClipReward",
        ),
        ((f"{OWN}:Line", *DQN, "env.step_keys=crash"), "must be one number at each step"),
        ((*TASKS["goals"], f"algo={OWN}:NoErrors"), "hand_back"),
        ((*TASKS["sac"], f"algo={OWN}:SecondBuffer"), "self.demonstrations is a ReplayBuffer"),
        ((*TASKS["discrete"], f"algo={OWN}:ShortColumn"), r"bonus must .* \[16, 8\]"),
        ((*TASKS["crossq"], "learner.shards=8"), "too few rows"),
    ],
)
def test_refusals(local, task, reason):
    with pytest.raises(UsageError, match=reason):
        local(*task).finish(2)


@pytest.mark.long
def test_the_lagrangian_example_meets_a_limit_that_ppo_breaks(local):
    folder = runs.ROOT / "examples/algorithms"
    task = (f"{folder}/delivery.py:Delivery", "steps=60k", "env.group_size=16", "env.info_keys=cost:sum")
    costs = []
    for more in ("steps=20k", f"algo={folder}/lagrangian.py:Lagrangian"):
        run = local(*task, more)
        run.finish()
        costs.append(float(runs.rows(run.out / "progress.csv")[-1]["cost:sum"]))
    assert costs[0] > 20 and 7 < costs[1] < 10


@pytest.mark.long
@pytest.mark.parametrize("name", ["crossq", "goals", "recurrent_sac"])
def test_its_policy_can_be_exported(local, tmp_path, name):
    """The command compares the export's actions with the policy's."""
    run = local(*TASKS[name], "steps=384")
    run.finish()
    done = command("export", run.out, "--onnx", tmp_path / "policy.onnx")
    assert done.returncode == 0 and ("state" in done.stdout) == (name == "recurrent_sac"), done.stderr


class Cured(Base):
    """Its first 300 steps cost a thousand each, or only one of them does."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, rare):
        self.rare, self.taken = rare, 0

    def advance(self, action):
        self.taken += 1
        return -1000.0 if (self.taken == 100 if self.rare else self.taken < 300) else -1.0


@pytest.mark.parametrize("rare", [False, True])
def test_a_cured_blow_up_is_forgotten_and_a_rare_cost_is_not(local, rare):
    settings = f"env.kwargs.rare={rare}", "algo=sac", "sac.updates_per_step=0.01", "steps=3200"
    run = local(f"{__name__}:Cured", *settings, "policy.hidden=[8]")
    run.finish()
    batch = run.algorithm._without_forgotten(run.algorithm.buffer.batch(np.array([396, 3000]), gamma=0.9))
    assert batch.weights.tolist() == [rare, 1]
    assert run.policy.reward_unit.item() > 30 if rare else run.policy.reward_unit.item() == 1
