"""`rollcast diagnose`, on envs that each have one mistake."""

import json
from types import SimpleNamespace

import pytest

import rollcast
from rollcast.results import baselines
from rollcast.results.diagnosis import _needs_its_noise
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun
from tests.support.tasks import TASKS

SYMPTOMS = {"no_better_than_random", "constant_does_as_well", "needs_its_noise"}


def cart(name):
    return f"tests.support.mistakes:{name}"


def trained(folder, name, steps):
    return LocalRun(folder, cart(name), f"steps={steps}", "env.group_size=16").finish()


@pytest.fixture(autouse=True)
def fewer_episodes(monkeypatch):
    monkeypatch.setattr("rollcast.results.diagnosis.PLAYED_STEPS", 1500)


@pytest.mark.parametrize(
    ("name", "kind", "evidence"),
    [
        ("IgnoresActions", "actions_do_not_matter", "the very same observations and rewards"),
        pytest.param("SpareLever", "unused_actions", "Changing action[1] at", marks=pytest.mark.long),
        ("StaleObservation", "observations_do_not_change", "never differed"),
        pytest.param(
            "StaleReward", "reward_ignores_actions", "the very same rewards", marks=pytest.mark.long
        ),
        ("NeverPays", "no_reward", "the reward 0"),
        ("CheapFailure", "failing_early_pays", "failing paid -"),
        pytest.param("UntoldFailure", "failing_early_pays", "a constant action", marks=pytest.mark.long),
        pytest.param("Brittle", "env_fails", "the motor burnt out", marks=pytest.mark.long),
        pytest.param(
            "PaysToPush", "constant_does_as_well", "always the highest action", marks=pytest.mark.long
        ),
    ],
)
def test_a_mistake_is_named_even_before_training_and_no_other_is(tmp_path, name, kind, evidence):
    rollcast.Agent.new(cart(name)).save(file := tmp_path / "new.safetensors")
    findings = rollcast.diagnose(file).findings
    assert evidence in findings[kind]
    assert findings.keys() - SYMPTOMS <= {kind}


@pytest.mark.long
def test_a_cart_that_can_run_away_learns_to_park_and_nothing_is_found(tmp_path):
    assert trained(tmp_path, "Cart", "60k")["health"] == {}
    diagnosis = rollcast.diagnose(tmp_path)
    assert diagnosis.findings == {} and diagnosis.players["the policy"]["success_rate"] > 0.9
    assert str(diagnosis).endswith("nothing found")


@pytest.mark.long
def test_a_policy_that_is_paid_to_put_off_success(tmp_path):
    trained(tmp_path, "PaysToLinger", "16k")
    assert "ran out of time" in rollcast.diagnose(tmp_path).findings["success_does_not_pay"]


@pytest.mark.long
def test_a_run_that_learns_nothing_says_so_and_the_command_says_why(tmp_path):
    assert (
        "rollcast diagnose" in trained(tmp_path, "IgnoresActions", "12k")["health"]["no_better_than_random"]
    )
    done = command("diagnose", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    assert {"actions_do_not_matter", "no_better_than_random"} <= json.loads(done.stdout)["findings"].keys()


def test_play_stops_after_a_few_failed_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr("rollcast.results.diagnosis.USUAL_STARTS", 2000)
    rollcast.Agent.new(cart("Brittle")).save(file := tmp_path / "new.safetensors")
    [(kind, text)] = rollcast.diagnose(file).findings.items()
    assert kind == "env_fails" and "failed in 10 episodes" in text and "Play was stopped" in text


def test_the_luck_of_a_start_does_not_hide_a_gain(tmp_path):
    rollcast.Agent.new(cart("Windfall")).save(file := tmp_path / "new.safetensors")
    assert rollcast.diagnose(file).findings.keys() == {"constant_does_as_well"}


def test_a_return_that_fell_is_read_from_the_logs(tmp_path):
    trained(tmp_path, "Cart", "1k")
    curve = [*range(50), *range(50, 0, -1)]
    rows = [f"{1024 * number},{score},100" for number, score in enumerate(curve)]
    (tmp_path / "progress.csv").write_text("\n".join(["steps,mean_return,mean_length", *rows, ""]))
    assert "then fell to 5.5" in rollcast.diagnose(tmp_path).findings["return_fell"]


@pytest.mark.long
@pytest.mark.parametrize("task", TASKS)
def test_every_kind_of_run_can_be_diagnosed(tmp_path, task):
    LocalRun(tmp_path, *TASKS[task]).finish(updates=2)
    diagnosis = rollcast.diagnose(tmp_path)
    assert "env_fails" not in diagnosis.findings and (diagnosis.players or diagnosis.not_played)


@pytest.mark.parametrize(("greedy", "found"), [(28.0, True), (29.5, False)])
def test_a_policy_needs_its_noise_if_it_loses_much_of_its_lead_without_it(greedy, found):
    scores = {baselines.POLICY: greedy, baselines.SAMPLED: 30.0, baselines.RANDOM: 25.0}
    outcomes = {name: dict.fromkeys(range(20), SimpleNamespace(score=own)) for name, own in scores.items()}
    assert bool(_needs_its_noise(baselines.Plays(outcomes, [], {}, []))) == found
