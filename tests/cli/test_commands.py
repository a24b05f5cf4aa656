"""The command line and the Python API, as a user meets them."""

import json
import os
import socket
import subprocess
import sys
import tomllib

import imageio_ffmpeg
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollcast
from benchmarks import runs
from rollcast.results.export import export_onnx
from rollcast_env_server.factory.masks import mask_reader
from tests.support.cluster import rollcast as command
from tests.support.envs import env
from tests.support.tasks import SMALL, TASKS


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    config = {"eval": {"every_steps": 20_000, "episodes": 2}}
    return rollcast.train("CartPole-v1", steps=40_000, out=tmp_path_factory.mktemp("cartpole"), config=config)


def test_it_learns_and_its_folder_suits_other_tools(cartpole):
    summary = cartpole.summary
    assert (summary["status"], summary["steps"], summary["updates"], summary["exact"]) == (
        "finished",
        40_960,
        40,
        True,
    )
    scores = json.loads(command("eval", cartpole.path, "--episodes", 4, "--json").stdout)
    assert (
        scores["mean_return"] > 200 and scores["returns"] == scores["lengths"] and len(scores["returns"]) == 4
    )
    monitor = load_results(cartpole.path)
    assert len(monitor) == summary["episodes"]
    assert (
        np.mean([float(row["r"]) for row in runs.rows(cartpole.path / "monitor.csv")[-100:]])
        == summary["mean_return"]
    )
    events = EventAccumulator(str(cartpole.path / "tensorboard")).Reload().Scalars("rollout/mean_return")
    assert events[-1].step == 40_960 and events[-1].value == pytest.approx(summary["mean_return"])
    row = runs.rows(cartpole.path / "progress.csv")[-1]
    assert all(float(row[f"{phase}_seconds"]) > 0 for phase in ("stepping", "transfer", "training"))
    assert json.loads(command("status", cartpole.path, "--json").stdout)["status"] == "finished"


def test_a_finished_run_is_left_as_it_is(cartpole):
    assert rollcast.train("CartPole-v1", steps=40_000, out=cartpole.path).summary == cartpole.summary


@pytest.mark.long
@pytest.mark.parametrize("name", ["clip.mp4", pytest.param("clip.GIF", marks=pytest.mark.long)])
def test_video_without_a_display(cartpole, tmp_path, name):
    blind = {key: value for key, value in os.environ.items() if key != "DISPLAY"}
    flags = ["--env", "CartPole-v0", "--episodes", 1, "--sample", "--json", "--video", tmp_path / name]
    [length] = json.loads(command("eval", cartpole.path, *flags, env=blind).stdout)["lengths"]
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / name)[0] == length <= 200


def test_plot(cartpole, local, tmp_path):
    seeds = [
        local(
            env("Untidy"),
            *SMALL,
            "steps=512",
            f"seed={seed}",
            "env.kwargs.habit=info",
            'env.info_keys=["odd","text"]',
        )
        for seed in (0, 1)
    ]
    for run in seeds:
        run.finish()
    for x in ("steps", "time"):
        rollcast.plot(cartpole, *(run.out for run in seeds), out=tmp_path / "plot.svg", x=x)
    drawing = (tmp_path / "plot.svg").read_text()
    assert all(
        words in drawing
        for words in ("2 seeds", "env.id=CartPole-v1, evaluated", "<!-- odd -->", "FillBetween")
    )


@pytest.mark.parametrize(
    "task",
    [
        pytest.param(TASKS["image"], marks=pytest.mark.long),
        TASKS["standard_image"],
        pytest.param(TASKS["recurrent"], marks=pytest.mark.long),
        pytest.param(TASKS["dqn"], marks=pytest.mark.long),
        TASKS["sac"],
        (
            env("Cue"),
            *SMALL,
            "env.kwargs.observation=nested",
            "env.kwargs.action=mixed",
            "policy.recurrent=gru",
        ),
        (
            env("Cue"),
            *SMALL,
            "env.kwargs.observation=discrete",
            "env.kwargs.action=multi_discrete",
            "env.frame_stack=2",
        ),
    ],
)
def test_onnx_acts_as_the_agent_does(local, tmp_path, task):
    run = local(*task, "steps=512")
    run.finish()
    export_onnx(run.out, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    agent = rollcast.load(run.out)
    game = rollcast.make_env(run.out)
    observation, info = game.reset(seed=0)
    state, feed = None, {"state": np.zeros((1, agent.module.state_size), "f")}

    def leaf(value, name):
        for key in name.split(".")[1:]:
            value = value[int(key) if key.isdigit() else key]
        return np.asarray(value)[None]

    for _ in range(4):
        feed["mask"] = np.asarray(mask := mask_reader(game)(info))[None]
        inputs = {
            p.name: feed[p.name] if p.name in feed else leaf(observation, p.name)
            for p in session.get_inputs()
        }
        outputs = dict(
            zip((port.name for port in session.get_outputs()), session.run(None, inputs), strict=True)
        )
        feed["state"] = outputs.pop("next_state", None)
        assert outputs.pop("valid").all()
        action, state = agent.act(observation, state, mask)
        for name, value in outputs.items():
            assert value.dtype == leaf(action, name).dtype and value == pytest.approx(
                leaf(action, name), abs=1e-4
            )
        observation, _, _, _, info = game.step(action)


@pytest.mark.long
def test_onnx_plays_to_the_same_return_with_neither_rollcast_nor_torch(cartpole, tmp_path):
    assert "input observation" in command("export", cartpole.path, "--onnx", tmp_path / "policy.onnx").stdout
    example = runs.ROOT / "examples/play_onnx.py"
    script = f"import sys, runpy; sys.modules.update(rollcast=None, torch=None); runpy.run_path('{example}')"
    played = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "policy.onnx"], capture_output=True, text=True
    )
    agent, game, score, over = rollcast.load(cartpole.path), rollcast.make_env(cartpole.path), 0, False
    observation, _ = game.reset(seed=0)
    while not over:
        observation, reward, terminated, truncated, _ = game.step(agent.act(observation)[0])
        score, over = score + reward, terminated or truncated
    assert float(played.stdout) == score


def test_config_prints_toml_and_flags_come_from_variables():
    printed = command(
        "config", "Hopper-v5", "--algo", "sac", env=os.environ | {"ROLLCAST_STEPS": "2M"}
    ).stdout
    config = tomllib.loads(printed)
    assert (config["steps"], config["algo"], config["policy"]["hidden"]) == (2_000_000, "sac", [256, 256])


@pytest.fixture
def busy():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train CartPol-v1 --env-servers 2", "Did you mean"),
        ("train CartPole-v1 --set ppo.epocs=3", "Did you mean ppo.epochs"),
        pytest.param(
            "train CartPole-v1 --set ppo.minibatch=4096",
            "a horizon has only 2048 steps",
            marks=pytest.mark.long,
        ),
        pytest.param(
            "train CartPole-v1 --set env.count=1e9 --set env.group_size=1e9",
            "of memory",
            marks=pytest.mark.long,
        ),
        ("train CartPole-v1 --device cuda", "needs a GPU"),
        ("train CartPole-v1 --device gpu", "cuda:N"),
        pytest.param("train CartPole-v1 --learners 2", "--set learner.shards=2", marks=pytest.mark.long),
        ("train PongNoFrameskip-v4", "pip install 'rollcast[atari]'"),
        pytest.param("train Hopper-v5", "pip install 'rollcast[mujoco]'", marks=pytest.mark.long),
        ("train", "no env is named"),
        ("learner CartPole-v1 --bind BUSY", "--bind"),
        ("env-server --http BUSY", "--http"),
        ("learner CartPole-v1 --bind 0.0.0.0:0", "--insecure"),
        ("env-server --learner elsewhere.invalid:1", "rollcast keygen"),
        ("eval nowhere", "holds no trained policy"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, busy, line, words):
    for missing in ("ale_py", "mujoco"):
        (tmp_path / f"{missing}.py").write_text("raise ImportError('not installed')")
    done = command(*line.replace("BUSY", busy).split(), cwd=tmp_path)
    assert done.returncode == 2 and done.stderr.count("error: ") == 1 and "Traceback" not in done.stderr
    assert words in done.stderr.partition("error: ")[2] and not done.stdout


@pytest.mark.long
def test_the_custom_example_learns(tmp_path):
    flags = ["--config", "examples/custom/forager.toml", "--steps", "12k", "--out", tmp_path]
    assert command("train", *flags, cwd=runs.ROOT).returncode == 0
    assert np.mean([int(row["fed"]) for row in runs.rows(tmp_path / "monitor.csv")[-100:]]) > 0.9
    assert command("eval", ".", cwd=tmp_path).returncode == 0  # its files are found from another folder
