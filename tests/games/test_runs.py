"""Games have all that one agent has, and self-play repeats."""

import json

import numpy as np
import onnxruntime
import pytest

import rollcast
from benchmarks import runs
from benchmarks.chaos import ROLES, train_in_chaos
from rollcast.results.export import export_onnx
from rollcast.results.verification import verify_run
from rollcast_learner.data.horizon import Horizon
from rollcast_proto.games import SIDE, SLOT
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import RunFolder
from tests.support.cluster import rollcast as command
from tests.support.games import game
from tests.support.inprocess import LocalRun
from tests.support.tasks import MEMORY, like_sac, mostly_long

SMALL = ("env.count=6", "env.group_size=2", "rollout.horizon=9", "ppo.epochs=2", "policy.hidden=[16]")
POOL = ("selfplay.pool=3", "selfplay.every_steps=100", "selfplay.latest_share=0.2")
GAMES = {
    "tag": ("mpe2.simple_tag_v4:parallel_env", *SMALL, "policy.central_critic=true", "steps=2160"),
    "tag_pool": ("mpe2.simple_tag_v4:parallel_env", *SMALL, *POOL, "rollout.lag=1", "steps=2160"),
    "tictactoe": ("pettingzoo.classic.tictactoe_v3:env", *SMALL, *POOL, "policy.recurrent=gru", "steps=540"),
    "tag_sac": (
        "mpe2.simple_tag_v4:parallel_env",
        *SMALL,
        *like_sac("sac"),
        "sac.buffer=700",
        "sac.n_step=3",
        "steps=2160",
    ),
    "nim_dqn": (game("Nim"), *SMALL, *POOL, *like_sac("dqn"), *MEMORY, "dqn.sequence=2", "steps=540"),
}


def outcome(out):
    ratings = [row.get("elo") for row in runs.rows(out / "progress.csv")]
    return runs.outcome(out), ratings


@pytest.mark.parametrize("name", mostly_long(GAMES, "tag_pool"))
@pytest.mark.exact
def test_a_resume_and_a_fork_are_exact(local, tmp_path, name):
    whole = local(*GAMES[name], "checkpoint.every_seconds=0")
    whole.finish()
    for updates in (1, 3, None):
        summary = LocalRun(tmp_path / "run", *GAMES[name]).finish(updates)
    assert summary["exact"] and outcome(tmp_path / "run") == outcome(whole.out)
    assert verify_run(RunFolder(whole.out), "cpu").agree
    assert outcome(
        rollcast.fork(whole.out, tmp_path / "fork", at=whole.config.horizon_steps * 8, debug=True).path
    ) == outcome(whole.out)


@pytest.mark.long
@pytest.mark.parametrize(("name", "own"), [("tag_sac", False), ("tictactoe", True)])
@pytest.mark.exact
def test_the_same_on_one_and_three_servers_and_through_kills(local, tmp_path, name, own):
    env, *settings = GAMES[name]
    steps = f"steps={int(settings[-1].removeprefix('steps=')) * 8}"
    line = [env, *runs.sets(*settings, steps)]
    for servers in (1, 3):
        runs.train(tmp_path / str(servers), *line, "--env-servers", servers)
    hits = train_in_chaos(rough := tmp_path / "rough", line, updates=30, faults=6, seed=1, own_inference=own)
    assert {role for role, kind in hits if "kill" in kind} == set(ROLES)
    assert outcome(tmp_path / "1") == outcome(tmp_path / "3") == outcome(rough)
    assert read_json(rough / "summary.json")["exact"]


@pytest.mark.parametrize("lag", [0, 1])
def test_an_opponent_stays_for_a_whole_game_and_is_not_trained_on(local, lag):
    """Games of twenty moves span several horizons, in which the pool moves on."""
    settings = (
        "env.kwargs.stones=[20]",
        "env.kwargs.limited=true",
        "rollout.horizon=6",
        f"rollout.lag={lag}",
    )
    run = local(game("Nim"), *SMALL, *settings, *POOL, "selfplay.every_steps=1", "checkpoint.every_seconds=0")
    model, matches = run.state, {}
    split, trained = model.learners[0].steps.split, []
    model.learners[0].steps.split = lambda games: (own := split(games), trained.append(own.valid.sum(0)))[0]
    for number in range(40):
        fragments = run.collect()
        weights = model.weights.named(model.versions[run.config.acting_version(number)])
        extras = Horizon(run.config, run.spec, fragments).extras
        for (t, env), side in np.ndenumerate(extras[SIDE]):
            opponent = (
                weights[f"past.slots.{extras[SLOT][t, env]:.0f}.0.critic.bias"].item() if side >= 0 else None
            )
            assert matches.setdefault((env, (number * 6 + t) // 20), (side, opponent)) == (side, opponent)
        run.update(fragments)
    assert {side for side, _ in matches.values()} == {-1, 0, 1} and len({o for _, o in matches.values()}) > 4
    ours = [
        [10 * sum(s != seat for (e, _), (s, _) in matches.items() if e == env) for seat in (0, 1)]
        for env in range(6)
    ]
    assert np.sum(trained, 0).tolist() == np.ravel(ours).tolist()
    run.writer.checkpoint()
    files = list((run.out / "checkpoints/replay").iterdir())
    assert len(run.state.run.pool) == 3 and len(files) <= 3 + 2 and run.state.run.pool[0].first == 0


@pytest.mark.long
def test_self_play_solves_nim_and_its_rating_rises(local):
    settings = ("env.count=16", "rollout.horizon=32", "steps=10k", "policy.hidden=[32]", "ppo.lr=0.01")
    run = local(game("Nim"), *settings, "selfplay.pool=4", "selfplay.every_steps=2k", "eval.every_steps=512")
    run.finish()
    agent = rollcast.load(run.out)
    moves = [
        agent.act({"observation": stones, "action_mask": [1, 1]}, agent="second")[0]
        for stones in (2, 4, 5, 7)
    ]
    assert moves == [1, 0, 1, 0]
    assert float(runs.rows(run.out / "progress.csv")[-1]["elo"]) > 1250
    assert [axis.get_ylabel() for axis in rollcast.plot(run.out).axes] == ["elo"]
    first = run.out / "policies/step-000000000512.safetensors"
    scores = json.loads(command("eval", run.out, "--against", "random", "--episodes", 200, "--json").stdout)
    assert scores["wins"] + scores["losses"] == 200 and scores["wins"] > 140 and not scores["draws"]
    assert rollcast.evaluate(run.out, against=first, episodes=200, sample=True).outcomes["wins"] > 120


@pytest.mark.long
def test_logs_plots_video_export_and_callbacks_know_each_policy(local, tmp_path):
    run = local(game("Signal"), *SMALL, "steps=540", callback=lambda update: update.set_env(gain=100))
    run.finish()
    row = runs.rows(run.out / "progress.csv")[-1]
    assert (
        float(row["speaker/mean_return"]) > 10 > float(row["listener/mean_return"])
        and row["listener/value_loss"]
    )
    assert {axis.get_ylabel() for axis in rollcast.plot(run.out).axes} > {
        "speaker/mean_return",
        "listener/mean_return",
    }
    rollcast.evaluate(run.out, episodes=1, video=tmp_path / "game.gif")
    assert (tmp_path / "game.gif").stat().st_size

    export_onnx(run.out, tmp_path / "policy.onnx")
    observations, _ = rollcast.make_env(run.out).reset(seed=0)
    for name, observation in observations.items():
        session = onnxruntime.InferenceSession(tmp_path / f"policy.{name}.onnx")
        [[action]] = session.run(["action"], {"observation": np.asarray(observation)[None]})
        assert action == pytest.approx(rollcast.load(run.out).act(observation, agent=name)[0], abs=1e-5)
    with pytest.raises(rollcast.UsageError, match="one of speaker, listener"):
        rollcast.load(run.out).act(0)


def test_check_describes_a_game():
    done = command("check", "mpe2.simple_tag_v4:parallel_env")
    assert (
        done.returncode == 0 and "4, who act together" in done.stdout and "no problems found" in done.stdout
    )


@pytest.mark.parametrize("algo", mostly_long(["dqn", "sac"], "dqn"))
def test_an_off_policy_algorithm_solves_nim(local, algo):
    own = {"warmup_steps": 300, "updates_per_step": 0.2, "batch": 64, "lr": 5e-3, "n_step": 1}
    run = local(game("Nim"), f"algo={algo}", "env.count=8", "policy.hidden=[32]", "steps=4k", **{algo: own})
    run.finish()
    agent = rollcast.load(run.out)
    seen = [{"observation": stones, "action_mask": [1, 1]} for stones in (2, 4, 5, 7)]
    assert agent.act_batch(seen, agent="second")[0].tolist() == [1, 0, 1, 0]


def test_a_replayed_return_stays_within_one_agents_own_steps(local):
    """In Shifts, each agent sees its own number, and is paid that plus 1 for each step."""
    run = local(game("Shifts"), *SMALL, "algo=dqn", "dqn.warmup_steps=1e5", "rollout.horizon=5")
    run.finish(6)
    buffer = run.algorithm.buffer
    batch = buffer.batch(np.arange(len(buffer)), gamma=0.5, n_step=3)
    numbers, later = (side[0][:, :3].argmax(1) for side in (batch.observations, batch.next_observations))
    returns, going_on = batch.rewards / (numbers + 1), batch.discounts > 0
    assert np.array_equal(numbers, later) and set(returns) == {1, 1.5, 1.75}
    assert np.array_equal(returns[going_on], 2 - 2 * batch.discounts[going_on])
