"""A policy against a baseline, against logged data, and in a report."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import rollcast
from rollcast.estimates import simulator
from rollcast.intervals import bootstrap_interval, interquartile_mean
from rollcast.results.judging import estimator_for
from rollcast_proto.errors import UsageError
from tests.support.cluster import rollcast as command
from tests.support.inprocess import LocalRun
from tests.support.tasks import SMALL


class Tank(gym.Env):
    """An action pays only one step later, and each start has its own luck. The best action is 1."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(-2, 2, (1,))

    def __init__(self, token=None):
        self.token = token

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.luck, self.t = 0.0, self.np_random.normal(), 0
        return np.float32([self.level, self.luck]), {}

    def step(self, action):
        reward, self.level, self.t = self.luck - abs(self.level - 1), float(action[0]), self.t + 1
        info = {"<b>wear</b>": self.level} if self.level > 0 else {}
        return np.float32([self.level, self.luck]), reward, False, self.t == 5, info


TANK, WEAR = f"{__name__}:Tank", "<b>wear</b>"
COLUMNS = {"observations": ["level", "luck"], "actions": ["flow"], "reward": "reward", "episode": "episode"}


def constant(path, value, **config):
    """A policy file that always takes this action."""
    agent = rollcast.Agent.new(TANK, config)
    agent.module.actor.weight.data.zero_()
    agent.module.actor.bias.data.fill_(value / 2)
    agent.save(file := path / f"{value}.safetensors")
    return file


def log(episodes, spread=0.4, first=0):
    env, random, rows = Tank(), np.random.default_rng(first), []
    for episode in range(first, first + episodes):
        seen, _ = env.reset(seed=episode)
        for _ in range(5):
            following, reward, *_, info = env.step([flow := random.normal(0, spread)])
            rows.append((episode, *seen, flow, reward, info.get(WEAR, 0)))
            seen = following
    return pd.DataFrame(rows, columns=["episode", "level", "luck", "flow", "reward", WEAR])


@pytest.fixture(autouse=True)
def quick_models(monkeypatch):
    monkeypatch.setattr(simulator, "FIT_STEPS", 300)
    monkeypatch.setattr(simulator, "CLONE_STEPS", 100)


def test_a_baseline_plays_the_same_seeds_so_luck_cancels(tmp_path):
    policy = constant(tmp_path, 0.5, env={"frame_stack": 2})
    for baseline in (constant(tmp_path, 0.25), lambda seen: [0.25 + 0 * seen[1]]):
        judged = rollcast.evaluate(policy, baseline=baseline, episodes=6, config={"limits": {WEAR: 2}})
        assert judged.std > 2 and judged.gain_interval == pytest.approx((1, 1), abs=1e-4)
        assert (judged.verdict, judged.costs[WEAR]["verdict"]) == ("better", "exceeded")
    assert rollcast.evaluate(policy, config={"limits": {"waer": 2}}).costs["waer"]["verdict"] == "unclear"
    worst = rollcast.evaluate(policy, baseline="random", episodes=6).as_dict()["worst"]
    assert worst == sorted(worst, key=lambda pair: pair["gain"])
    assert worst[0]["return"] == pytest.approx(5 * Tank().reset(seed=worst[0]["seed"])[0][1] - 3, abs=1e-4)
    with pytest.raises(UsageError, match=r"baseline .* failed: ZeroDivisionError"):
        rollcast.evaluate(policy, baseline=lambda seen: 1 / 0)


def test_the_interquartile_mean_and_its_interval_are_scipys():
    scores = np.random.default_rng(0).standard_cauchy(13)
    assert interquartile_mean(scores) == pytest.approx(scipy.stats.trim_mean(scores, 0.25))
    theirs = scipy.stats.bootstrap(
        [scores], lambda x, axis: interquartile_mean(x), method="percentile", rng=0
    )
    assert bootstrap_interval(scores.tolist()) == pytest.approx(tuple(theirs.confidence_interval), rel=0.1)


def test_an_estimate_covers_the_truth_and_gives_no_verdict_outside_the_data(tmp_path):
    agents = {flow: rollcast.load(constant(tmp_path, flow)) for flow in (0.5, -0.5, 1.9)}
    estimator = estimator_for(agents[0.5], log(600), {"columns": COLUMNS, "limits": {WEAR: 1}}, 0)
    found = {flow: estimator(agent) for flow, agent in agents.items()}
    for flow, estimate in found.items():
        assert (
            estimate.interval[0] < -1 - 4 * abs(flow - 1) < estimate.interval[1] and not estimate.trained_on
        )
    assert [own.verdict for own in found.values()] == ["better", "worse", "unclear"]
    assert [own.limits[WEAR]["verdict"] for own in found.values()] == ["exceeded", "kept", "unclear"]
    assert found[0.5].gain == pytest.approx(2, abs=0.15) and "leaves the data" in str(found[1.9])


def test_an_action_counts_even_if_it_pays_long_after_and_no_observation_shows_it(tmp_path):
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(0, 0.4, (2000, 3)), columns=["level", "luck", "flow"])
    data["episode"] = data.index // 20
    data["reward"] = data.flow - 3 * data.groupby("episode").flow.shift(8).fillna(0)
    found = rollcast.evaluate(constant(tmp_path, 0.3), data=data, config={"columns": COLUMNS})
    assert found.estimate == pytest.approx(0.3 * (20 - 3 * 12), abs=0.7) and found.verdict != "better"


def test_a_policy_that_outlasts_every_logged_episode_pays_for_it(tmp_path):
    random, rows = np.random.default_rng(0), []
    for episode in range(150):
        left = 4 + random.random()
        while left > 0:
            flow = random.uniform(0.05, 1)
            rows.append((episode, left, 0.0, flow, -0.3 - flow**2, (left := left - flow) <= 0))
    data = pd.DataFrame(rows, columns=["episode", "level", "luck", "flow", "reward", "done"])
    config = {"columns": COLUMNS | {"terminated": "done"}}
    found = rollcast.evaluate(constant(tmp_path, 0.2), data=data, config=config)
    assert found.estimate < found.logged and found.outside > 0.2


def test_actions_that_never_varied_give_no_verdict(tmp_path):
    data, config = log(100, spread=1e-4), {"columns": COLUMNS}
    assert rollcast.evaluate(constant(tmp_path, 0.3), data=data, config=config).verdict == "unclear"
    with pytest.raises(UsageError, match="needs 20 episodes"):
        rollcast.evaluate(constant(tmp_path, 0.3), data=data[:50], config=config)


def test_logged_probabilities_correct_a_model_that_has_learned_nothing(tmp_path, monkeypatch):
    """The reward is a product of the context and the action, which a least-squares fit cannot show."""
    monkeypatch.setattr(simulator, "FIT_STEPS", 1)
    random = np.random.default_rng(0)
    context, arm = random.normal(size=3000), random.integers(2, size=3000)
    data = pd.DataFrame({"x": context, "arm": arm, "won": (context > 0) == arm, "p": 0.5, "id": range(3000)})
    columns = {
        "observations": "x",
        "actions": "arm",
        "reward": "won",
        "episode": "id",
        "choices": {"arm": [0, 1]},
    }
    data.assign(arm=1 * (context > 0))[:200].to_csv(tmp_path / "best.csv")
    LocalRun(
        tmp_path / "run", "", "steps=100", algo="bc", data=str(tmp_path / "best.csv"), columns=columns
    ).finish()
    found = rollcast.evaluate(tmp_path / "run", data=data[200:], config={"columns": {"probability": "p"}})
    assert found.estimate == pytest.approx(1, abs=0.07) and found.logged == pytest.approx(0.5, abs=0.03)
    arrays = {"observations": context, "actions": arm, "rewards": data.won, "terminations": np.ones(3000)}
    arrays["extras.probability"] = np.full((3000, 1), 0.5, np.float64)
    np.savez(tmp_path / "log.npz", **{name: np.asarray(own)[200:] for name, own in arrays.items()})
    assert rollcast.evaluate(tmp_path / "run", data=tmp_path / "log.npz").estimate == pytest.approx(
        1, abs=0.07
    )


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    log(100).to_csv(folder / "log.csv")
    settings = "steps=200", "policy.recurrent=gru", "policy.recurrent_size=8", "env.frame_stack=2"
    LocalRun(folder / "run", "", *settings, algo="bc", data=str(folder / "log.csv"), columns=COLUMNS).finish()
    return folder / "run"


def test_episodes_that_the_policy_was_trained_on_are_noticed_in_any_file(clone):
    found = rollcast.evaluate(clone, data=pd.concat([log(100, first=500), log(100)]))
    assert found.trained_on == pytest.approx(0.45, abs=0.01) and "trained on 4" in str(found)
    assert found.verdict != "worse"


@pytest.mark.parametrize("column", ["flow", "level"])
def test_episodes_that_only_start_alike_are_not_taken_for_those_trained_on(clone, column):
    other = log(100)
    other[column] = other.groupby("episode")[column].transform(lambda own: own.to_numpy()[[0, 4, 3, 2, 1]])
    assert rollcast.evaluate(clone, data=other).trained_on == 0


@pytest.mark.long
def test_the_command_prints_an_estimate_as_json(clone):
    found = json.loads(command("eval", clone, "--data", clone.parent / "log.csv", "--json").stdout)
    assert found["interval"][0] < found["estimate"] < found["interval"][1]
    assert found["logged"] == pytest.approx(log(100).reward.sum() / 100) and found["verdict"] in (
        "better",
        "unclear",
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.long
def test_a_report_opens_in_chromium_with_no_request_and_no_secret(local, tmp_path):
    from playwright.sync_api import sync_playwright

    secret = "env.kwargs.token=hunter2-Zq81"
    (run := local(TANK, *SMALL, "steps=512", secret, limits={WEAR: -1}, eval={"every_steps": 0})).finish()
    path = rollcast.report(
        run.out,
        tmp_path / "report.html",
        data=log(40),
        config={"columns": COLUMNS},
        baseline="random",
        episodes=8,
    )
    assert "hunter2" not in path.read_text()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(viewport={"width": 340, "height": 700}, offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.inner_text("h1").startswith(
            f"It exceeds its limit on {WEAR}."
        ) and not page.query_selector("b")
        sections = page.eval_on_selector_all("[id]", "all => all.map(own => own.id)")
        assert sections == ["verdict", "curves", "comparison", "limits", "diagnosis", "inputs", "repeat"]
        assert (
            page.evaluate("document.images[0].naturalWidth > 0 && document.documentElement.scrollWidth")
            == 340
        )
    assert requests == [path.as_uri()]
    (tmp_path / "notes.html").write_text("<p>mine")
    with pytest.raises(UsageError, match="exists"):
        rollcast.report(run.out, tmp_path / "notes.html")
