"""Users' files, arguments and spaces arrive as they were meant."""

import datetime
import json
import os
import subprocess
import sys
import tomllib
from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import DummyVecEnv

import rollcast
from benchmarks import runs
from rollcast.check import check_env
from rollcast.loading import env_for
from rollcast.results.export import export_onnx
from rollcast.run_settings import gather_settings
from rollcast_config.reading import read_settings
from rollcast_config.resolve import resume
from rollcast_config.settings import to_toml, validate
from rollcast_env_server.factory.build import build_env
from rollcast_env_server.inspection.probing import PROBE_SEED
from rollcast_proto.errors import UsageError
from tests.support.awkward import Tidy, awkward
from tests.support.cluster import rollcast as command
from tests.support.inprocess import resolved, settings_for
from tests.support.tasks import SMALL


@pytest.mark.long
def test_actions_are_scaled_to_their_bounds(local, tmp_path):
    run = local(awkward("Heater"), "steps=60k")
    run.finish()
    assert rollcast.load(run.out).act(np.zeros(2))[0] == pytest.approx([22], abs=0.5)
    export_onnx(run.out, tmp_path / "policy.onnx")  # which checks that it acts alike


@pytest.mark.long
@pytest.mark.parametrize(
    "kwargs", [{}, {"low": -1.0, "high": 1.0, "shape": [3, 16, 20]}, {"shape": [20, 20], "high": 5000.0}]
)
def test_images_of_any_range_are_convolved(local, tmp_path, kwargs):
    run = local(
        awkward("Range"), "steps=20k", "policy.hidden=[32]", "env.frame_stack=2", env={"kwargs": kwargs}
    )
    assert run.finish()["exact"] and run.score() > 5
    assert any(tensor.ndim == 4 for tensor in run.policy.parameters())
    export_onnx(run.out, tmp_path / "policy.onnx")


def test_a_users_network_gets_floats_as_the_env_gives_them(local, tmp_path):
    (file := tmp_path / "flat.py").write_text(
        "import torch\ndef make(space):\n    assert space.shape == (16, 20, "
        "1)\n    return torch.nn.Flatten()\n"
    )
    assert len(local(awkward("Range"), *SMALL, f"policy.factory={file}:make").policy.trunks) == 2


@pytest.mark.parametrize("name", ["Heater", "Range"])
def test_an_older_runs_config_and_weights_keep_its_scale_and_encoder(local, tmp_path, name):
    old = local(
        awkward(name),
        *SMALL,
        "steps=128",
        "policy.scale_actions=false",
        "policy.convolve_floats=false",
        "policy.convolve_tables=true",
        "policy.hidden=[9]",
    )
    old.finish()
    lines = [
        "extensions = []",
        *(old.out / "config.toml").read_text().partition("[resolved]")[0].splitlines(),
    ]
    (file := tmp_path / "old.toml").write_text(
        "\n".join(x for x in lines if not x.startswith(("format", "scale_", "convolve_")))
    )
    assert resolved(read_settings(file))[0].policy == old.config.policy
    for source in (old.out, old.out / "policies/last.safetensors"):
        heir = local(awkward(name), *SMALL, init_from=str(source))
        assert heir.config.policy == old.config.policy
        assert np.array_equal(heir.state.versions[0], old.state.versions[1])


MEANT = {
    "a": None,
    "b": None,
    "c": (10, 300),
    "d": 0.5,
    "e": {0: -1},
    "f": datetime.date(2020, 1, 2),
    "g": [1, None],
    "h": "none",
}
TYPED = {
    "a": "None",
    "b": "null",
    "c": "(10,300)",
    "d": ".5",
    "e": "{0: -1}",
    "f": "2020-01-02",
    "g": "[1, null]",
    "h": "none",
}


@pytest.mark.parametrize("source", ["flags", "yaml", "python"])
def test_kwargs_arrive_as_meant_and_survive_config_toml(tmp_path, source):
    (file := tmp_path / "a.yaml").write_text(
        "env: {kwargs: {a: ~, b: null, d: .5, e: {0: -1}, f: 2020-01-02, g: [1, null], h: none}}"
    )
    settings = {
        "flags": lambda: gather_settings(
            awkward("Keeps"), None, [f"env.kwargs.{k}={v}" for k, v in TYPED.items()]
        ),
        "yaml": lambda: gather_settings(awkward("Keeps"), file, ["env.kwargs.c=(10, 300)"]),
        "python": lambda: gather_settings(awkward("Keeps"), {"env": {"kwargs": MEANT}}),
    }[source]()
    (saved := tmp_path / "config.toml").write_text(to_toml(config := resolved(settings)[0]))
    assert build_env(validate(read_settings(saved)).env, None).kwargs == MEANT
    assert resume(config, settings, 0) == config


@pytest.mark.long
def test_none_reaches_a_registered_env_through_the_services(tmp_path):
    runs.train(tmp_path, "FrozenLake-v1", *runs.sets(*SMALL, "steps=128", "env.kwargs.map_name=None"))
    assert rollcast.make_env(tmp_path).observation_space.n == 64


@pytest.mark.parametrize("weights", [[1.0, 0.5], np.array([1.0, 0.5])])
def test_a_wrappers_argument_can_be_an_array(weights):
    wrappers = [{"name": awkward("Weighted"), "weights": weights}]
    env = env_for(resolved(settings_for(awkward("Objectives"), env={"wrappers": wrappers}))[0])
    env.reset(seed=0)
    assert env.step(1)[1] == 0.5


@pytest.mark.long
def test_a_file_behaves_as_under_plain_python_and_results_stay_clean(tmp_path):
    name = os.path.relpath(awkward("Unruly"), tmp_path)
    flags = runs.sets(*SMALL, "steps=128", "env.max_episode_steps=5")
    trained = command("train", name, *flags, "--out", "run", "--env-servers", 1, cwd=tmp_path)
    assert json.loads(trained.stdout)["exact"]
    lines = trained.stderr.splitlines()
    counted = [
        int(line.split()[4]) for before, line in pairwise(lines) if before == "a step" and "more time" in line
    ]
    assert lines.count("a step") + sum(counted) >= 128
    assert json.loads(command("eval", "run", "--json", cwd=tmp_path).stdout)["lengths"] == [5] * 10
    assert tomllib.loads(command("config", name, cwd=tmp_path).stdout)["env"]["id"] == name
    checked = command("check", name, cwd=tmp_path)
    assert checked.returncode == 0 and "options=None" in checked.stdout and "a step" not in checked.stdout


@pytest.mark.long
def test_an_env_can_spawn_its_own_functions(tmp_path):
    assert runs.train(tmp_path, awkward("Spawns"), *runs.sets("env.count=1", "steps=64"))["exact"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("HoldsPort", "env.count=1"), pytest.param("Objectives", "RewardWrapper", marks=pytest.mark.long)],
)
def test_check_and_train_refuse_in_the_same_words(tmp_path, name, words):
    with runs.reserved_port() as address:
        flags = [awkward(name), *runs.sets(f"env.kwargs.port={address.port}") * (name == "HoldsPort")]
        checked, trained = command("check", *flags), command("train", *flags, "--out", tmp_path / "run")
    assert checked.returncode == trained.returncode == 2 and words in checked.stderr
    assert trained.stderr.endswith(checked.stderr) and "Traceback" not in trained.stderr


def test_a_file_may_have_the_name_of_the_library_that_it_imports(tmp_path):
    (file := tmp_path / "colorsys.py").write_text(
        "import colorsys, gymnasium\ncolorsys.rgb_to_hsv\nmake = lambda: gymnasium.make('CartPole-v1')\n"
    )
    assert command("check", f"{file}:make").returncode == 0


@pytest.mark.parametrize(
    ("how", "words"),
    [pytest.param("raise", "bad luck", marks=pytest.mark.long), ("quit", "ended its process")],
)
def test_check_warns_of_what_a_run_survives(how, words):
    kwargs = (f"env.kwargs.how={how}", f"env.kwargs.seeds=[{PROBE_SEED}]", "env.kwargs.at=200")
    done = command("check", awkward("Unlucky"), *runs.sets(*kwargs))
    assert done.returncode == 0 and words in done.stdout.partition("warning: ")[2]


def test_a_factorys_own_time_limit_gives_way():
    env = env_for(resolved(settings_for(awkward("limited"), "env.max_episode_steps=500"))[0])
    env.reset(seed=0)
    assert [env.step([0.0])[3] for _ in range(500)].index(True) == 499


@pytest.mark.long
def test_dotted_info_keys_reach_nested_ones_and_a_missing_key_is_named(tmp_path):
    flags = [awkward("Tidy"), *runs.sets(*SMALL, "steps=128", 'env.info_keys=["sucess", "costs.energy:sum"]')]
    trained = command("train", *flags, "--out", tmp_path)
    assert runs.rows(tmp_path / "monitor.csv")[0]["costs.energy:sum"] == "1.5"
    for text in (trained.stderr, command("check", *flags).stdout):
        assert text.count("env.info_keys has sucess,") == 1 and "costs.energy, success" in text


def test_an_enormous_reward_is_a_fault_and_an_enormous_info_is_logged(local):
    run = local(awkward("Enormous"), *SMALL, "steps=2048", "env.kwargs.where=reward", "env.info_keys=size")
    assert "the reward is 1e+200" in run.finish()["inexact_reasons"][0]
    assert runs.rows(run.out / "monitor.csv")[0]["size"] == "1e+308"


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        (["policy.hidden=[1000000,1000000]"], "policy.hidden"),
        (["algo=sac", "sac.batch=1000G"], "sac.batch"),
        (["inference.slots=1000G"], "inference.slots"),
        (
            ["env.count=10M", "rollout.horizon=1", "steps=1e12", "env.max_episode_steps=50k"],
            "kept for replays",
        ),
    ],
)
def test_what_cannot_fit_in_memory_is_refused(local, assignments, words):
    with pytest.raises(UsageError, match=words):
        local("Pendulum-v1", *assignments)


class Varied(Tidy):
    action_space = Box(0, 3, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"start": None if options is None else options["start"].tolist()}

    def step(self, action):
        size = int(action[0])
        return *super().step(0)[:4], {"value": 0.7 if size else 0, "path": np.arange(size)}


def test_the_sb3_vec_env_gives_each_envs_info_as_it_is():
    results = []
    for envs in (DummyVecEnv([Varied] * 3), rollcast.sb3.VecEnv(Varied, 3, 2)):
        envs.seed(0)
        envs.set_options([{"start": np.arange(2) + row} for row in range(3)])
        envs.reset()
        first = repr(envs.reset_infos)
        steps = [envs.step(np.float32([[0], [1], [2]]))[3] for _ in range(6)]
        results.append((first, repr([[sorted(info.items()) for info in infos] for infos in steps])))
        envs.close()
    assert results[0] == results[1]


@pytest.mark.long
def test_a_script_with_no_main_guard_is_told_so(tmp_path):
    (tmp_path / "script.py").write_text(
        "import gymnasium, rollcast\nmake = lambda: gymnasium.make('CartPole-v1')\n"
        "rollcast.train('script.py:make', steps=128, out='run')\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "__name__ ==" in done.stderr and "in use by" not in done.stderr


def test_messages_name_the_real_cause(local, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="only on request"):
        check_env(settings_for("json:Unasked-v0"))
    monkeypatch.setattr("rollcast.check._PLAY_SECONDS", 0)
    assert "no episode ended" not in str(check_env(settings_for(awkward("Tidy"))))
    run = local(awkward("Tidy"), *SMALL, "steps=128")
    run.finish()
    assert "a video needs the env made with" in command("eval", run.out, "--video", tmp_path / "a.gif").stderr
    with pytest.raises(UsageError, match="make_env"):
        rollcast.load(run.out).act({})
