"""What a user sees of a run while it trains."""

import io
import re

import imageio_ffmpeg
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollcast
from benchmarks import runs
from rollcast.results.status import progress_lines
from rollcast_config.settings import validate
from rollcast_learner.progress_summary import ProgressSummary
from tests.support.cluster import rollcast as command
from tests.support.envs import env

PARKING = f"{runs.ROOT}/examples/parking.py:Parking"


@pytest.mark.long
def test_each_evaluation_leaves_a_video_and_the_terminal_tells_how_it_goes(tmp_path):
    settings = runs.sets("eval.video=true", "eval.every_steps=2k", "eval.episodes=1")
    done = command("train", PARKING, "--steps", "4k", *settings, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    videos = sorted((tmp_path / "videos").iterdir())
    assert [video.name for video in videos] == ["step-000000002048.mp4", "step-000000004096.mp4"]
    assert imageio_ffmpeg.count_frames_and_secs(videos[0])[0] > 5
    shown = EventAccumulator(str(tmp_path / "tensorboard/eval")).Reload().Images("eval/video")
    assert [image.step for image in shown] == [2048, 4096]
    assert Image.open(io.BytesIO(shown[0].encoded_image_string)).n_frames > 1

    told = r"return \S+  [▁-█]+ from \S+  success \d+%\s+entropy \S+  approx_kl \S+  explained_variance"
    assert re.search(told, done.stderr) and re.search(told, command("status", tmp_path).stdout)


@pytest.mark.long
def test_an_env_that_cannot_draw_is_still_evaluated_ten_times(tmp_path, capfd):
    config = {"eval": {"video": True, "episodes": 1}, "env": {"count": 2}, "rollout": {"horizon": 8}}
    rollcast.train(env("Cue"), steps=160, config=config, out=tmp_path, debug=True, progress=False)
    assert len(runs.rows(tmp_path / "eval.csv")) == 10 and not list(tmp_path.glob("videos/*"))


def test_the_trend_spans_a_long_run_and_tiny_returns_keep_their_digits():
    summary = ProgressSummary(validate({}))
    for update in range(1, 5001):
        summary.add({"update": update, "mean_return": update * 1e-9})
    status = {"steps": 0, "total_steps": 0, "waiting_for": None, "steps_per_second": 0, "mean_return": 5e-6}
    assert re.fullmatch(r"return 5e-06  ▁▂.{8}▇█ from 2...e-07", progress_lines(status | summary.fields())[1])
