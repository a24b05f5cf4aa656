"""Batched simulators of other libraries, exclusive envs, and the defaults for many envs."""

import subprocess
import sys
import tomllib

import numpy as np
import pytest

import rollcast
from benchmarks import runs
from rollcast_config.resolve import with_exclusive_size
from rollcast_env_server.factory.exclusive import keeping_exclusive_envs
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.messages import End
from rollcast_runtime.leases import LeaseTable
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun, resolved, settings_for
from tests.support.simulators import calls, simulator

SMALL = ("env.vector=true", "env.count=4", "env.group_size=4", "rollout.horizon=15", "steps=180")
ROBOT = "benchmarks.robot:Robot"


@pytest.mark.parametrize(("form", "last"), [("{}", 4), ("{old=true}", 4), ("{gives_finals=true}", 5)])
def test_a_time_out_is_bootstrapped_from_the_last_observation_that_there_is(local, form, last):
    run = local(simulator("Counts"), *SMALL, f"env.kwargs={form}")
    assert run.config.policy.critic_only == ["critic"]
    horizon = Horizon(run.config, run.spec, fragments := run.collect())
    critic, policy = horizon.next_observations
    assert (horizon.ends[4::5, 0] == End.TRUNCATED).all() and (horizon.ends[2::3, 1] == End.TERMINATED).all()
    assert set(policy[horizon.truncated].flat) == {last} and set(critic[horizon.truncated].flat) == {-last}
    row = run.update(fragments)
    assert (row["/height"], row["info.steps"], row["reward_per_step"]) == (2, 7, 1) and "word" not in row


def test_a_privileged_group_is_the_critics_and_one_time_out_may_stand_for_all(local):
    run = local(simulator("Privileged"), *SMALL)
    horizon = run.next()
    assert run.config.policy.critic_only == ["privileged"]
    assert horizon.truncated.any() and not horizon.terminated.any()
    with pytest.raises(rollcast.UsageError, match="one flag for each env"):
        local(simulator("Privileged"), *SMALL, "env.kwargs.flags=[2,2]")


def test_a_dm_env_is_told_of_its_own_wrapper(local):
    with pytest.raises(rollcast.UsageError, match="DmControlCompatibilityV0"):
        local(f"{__file__}:DmEnv")


class DmEnv:
    observation_spec = action_spec = reset = step = dict


def test_a_torch_simulator_has_the_same_weights_through_a_resume(local, tmp_path):
    task = ("benchmarks.peers.rsl_rl:RslRlRobot", *SMALL, "env.generators=torch")
    whole = local(*task)
    assert whole.finish()["exact"]
    for updates in (1, None):
        LocalRun(tmp_path, *task).finish(updates)
    assert runs.outcome(tmp_path) == runs.outcome(whole.out)
    assert "/tracking" in runs.rows(tmp_path / "progress.csv")[0]


JAX = {
    "gymnax": ("gymnax:make", "env.kwargs.env_id=CartPole-v1", "env.max_episode_steps=6"),
    "wrapped gymnax": (simulator("flattened_cartpole"), "env.max_episode_steps=6"),
    "brax": (simulator("brax_as_its_trainer_has_it"),),
    "playground": (simulator("playground"), "env.max_episode_steps=6"),
}


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.exact) if "gymnax" in name else name for name in JAX]
)
def test_a_jax_env_trains_and_is_evaluated(tmp_path, name):
    env, *settings = JAX[name]
    line = [env, *runs.sets(*SMALL, *settings, "env.group_size=2")]
    assert runs.train(tmp_path / "whole", *line, "--env-servers", 1)["exact"]
    assert max(int(length) for _, length in runs.outcome(tmp_path / "whole")[1]) == 6
    if name == "wrapped gymnax":
        assert runs.train(tmp_path / "two", *line, "--env-servers", 2)["exact"]
        assert runs.outcome(tmp_path / "two") == runs.outcome(tmp_path / "whole")
        assert rollcast.evaluate(tmp_path / "two", episodes=2).lengths == [6, 6]


@pytest.mark.long
def test_a_jax_env_may_terminate_in_a_nan(tmp_path):
    summary = runs.train(tmp_path, "tests.support.jax_envs:Blows", *runs.sets(*SMALL))
    assert summary["exact"] and summary["episodes"] > 4


@pytest.mark.long
def test_a_jax_env_tells_its_ends_apart_and_keeps_their_last_observations(tmp_path):
    script = f"""
from tests.support.inprocess import LocalRun
task = *{JAX["gymnax"][:2]}, *{SMALL}, "env.max_episode_steps=14", "rollout.horizon=200"
run = LocalRun({str(tmp_path)!r}, *task)
horizon = run.next()
[seen], [reached] = horizon.observations, horizon.next_observations
over = horizon.ends > 0
assert abs(seen[..., 0] + 0.02 * seen[..., 1] - reached[..., 0])[over].max() < 1e-6
fallen = abs(reached[..., 2]) > 0.2094
assert horizon.truncated.any() and horizon.terminated.any() and (horizon.terminated == fallen).all()
starts = seen[1:][over[:-1]]
assert len(set(map(bytes, starts))) == len(starts) and abs(starts).max() <= 0.05
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=runs.ROOT)  # JAX's threads would bar forks


@pytest.mark.long
def test_a_simulator_that_allows_one_instance_is_told_of_exclusive_and_then_trains(tmp_path):
    line = [simulator("OnlyOne"), *runs.sets("env.vector=true", "env.count=6", "steps=768")]
    assert "env.exclusive=true" in command("train", *line, "--out", tmp_path / "refused").stderr
    summary = runs.train(tmp_path / "run", *line, *runs.sets("env.exclusive=true", "eval.every_steps=700"))
    assert summary["status"] == "finished" and "env.exclusive" in summary["inexact_reasons"][0]
    assert len(runs.services(tmp_path / "run", "env-server")) == 1
    assert runs.rows(tmp_path / "run/eval.csv")[0]["mean_return"] == "5.0"


def test_a_change_reaches_an_exclusive_simulator_at_once(local):
    with keeping_exclusive_envs():
        run = local(simulator("Counts"), *SMALL, "env.exclusive=true", change={"env.attributes.pay": 2.0})
        assert [run.update()["reward_per_step"] for _ in range(2)] == [1, 2]


def test_a_machine_is_opened_once_gets_only_the_runs_steps_and_has_a_curve(tmp_path):
    kwargs = f"env.kwargs={{folder='{tmp_path}',rate=2000}}"
    line = [simulator("Arm"), *runs.sets(kwargs, "env.exclusive=true", "rollout.lag=1", "steps=768")]
    assert runs.train(tmp_path / "run", *line)["episodes"] == 0
    assert calls(tmp_path) == ["open", "reset", *["step"] * 768, "close"]
    assert "never replayed" in command("verify", tmp_path / "run").stderr
    [axis] = rollcast.plot(tmp_path / "run").axes
    assert axis.get_ylabel() == "reward_per_step" and (axis.lines[0].get_ydata() < 0).all()


def test_an_exclusive_env_gets_the_policys_actions_in_a_warm_up_too(local):
    def first_actions(warmup):
        with keeping_exclusive_envs():
            run = local("Pendulum-v1", "algo=sac", "env.exclusive=true", f"sac.warmup_steps={warmup}")
            return run.next().actions

    np.testing.assert_allclose(first_actions(1000), first_actions(0), atol=1e-5)


def test_config_and_a_new_agent_never_move_a_machine(tmp_path):
    kwargs = {"folder": str(tmp_path)}
    printed = command("config", simulator("Arm"), "--set", f"env.kwargs.folder={tmp_path}").stdout
    assert "generators" not in tomllib.loads(printed)["env"]
    rollcast.Agent.new(simulator("Arm"), {"env": {"kwargs": kwargs}}).save(tmp_path / "policy.safetensors")
    rollcast.load(tmp_path / "policy.safetensors").act(np.zeros(3))
    assert calls(tmp_path) == ["open", "close"] * 2


def test_each_exclusive_env_waits_for_a_server_of_its_own():
    leases = LeaseTable(2, one_each=True)
    for server in (b"a", b"b"):
        leases.join(server, 0)
        assert [order.server for order in leases.plan(0, {0, 1}, set())] == [server]
    with pytest.raises(rollcast.UsageError, match="group_size cannot be 2"):
        with_exclusive_size({"env": {"exclusive": True, "count": 4, "group_size": 2}})


@pytest.mark.parametrize("env", ["CartPole-v1", ROBOT])
@pytest.mark.parametrize("count", [16, 64, 128, 1024, 16_384])
def test_the_defaults_follow_the_number_of_envs(env, count):
    config, _ = resolved(settings_for(env, "env.vector=true", f"env.count={count}"))
    assert 24 <= config.rollout.horizon <= 128 and 4 <= config.horizon_steps / config.ppo.minibatch <= 32
    assert config.horizons >= (200 if count > 1000 else 24)


def test_many_envs_give_an_off_policy_update_no_more_gradient_steps():
    config, _ = resolved(settings_for("Pendulum-v1", "algo=sac", "env.count=4096"))
    assert config.sac.updates_per_step * config.horizon_steps == 1024
