"""`rollcast eval --video` and `eval.video`: an episode as MP4 or GIF, rendered without a display."""

import contextlib
import ctypes.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.loading import env_for
from rollcast.outputs import writing
from rollcast_env_server.factory.atari import AtariGame
from rollcast_env_server.factory.build import Env, find_wrapper
from rollcast_env_server.factory.generators import OwnStreams
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError, missing_extra

_FORMATS: dict[str, dict[str, Any]] = {
    ".mp4": {"macro_block_size": 2},
    ".gif": {"macro_block_size": 1, "codec": "gif", "pix_fmt_out": "rgb8", "quality": None},
}


@contextlib.contextmanager
def recording(config: Config, streams: OwnStreams, path: Path) -> Iterator[tuple[Env, Callable[[], None]]]:
    """Yield the run's env, and a function that adds its current image to the video."""
    try:
        import imageio_ffmpeg
    except ImportError:
        raise missing_extra("a video", "plot") from None
    if (options := _FORMATS.get(path.suffix.lower())) is None:
        raise UsageError(f"--video must end in .mp4 or .gif, not {path.name!r}.")
    _render_off_screen()
    try:
        env = env_for(config, None, streams, render_mode="rgb_array")
    except (UsageError, TypeError) as error:
        if "render_mode" not in str(error):
            raise
        raise UsageError(
            'a video needs the env made with render_mode="rgb_array", which this one does not take. '
            "Give it that argument and a `render` that returns an RGB array, "
            "or leave out --video and eval.video."
        ) from None
    with contextlib.closing(env):
        env.reset(seed=0)
        height, width = _image(env).shape[:2]
        is_atari = find_wrapper(env, AtariGame)
        fps = 60 / config.atari.frame_skip if is_atari else env.metadata.get("render_fps", 30)
        if path.suffix.lower() == ".gif":  # viewers slow down anything faster than 50 frames a second
            options = {**options, "output_params": ["-r", str(min(fps, 50))]}
        with writing(path, path.suffix):
            path.touch()
        video = imageio_ffmpeg.write_frames(
            path, (width, height), fps=fps, ffmpeg_log_level="error", **options
        )
        with contextlib.closing(video):
            video.send(None)
            yield env, lambda: video.send(_image(env))


def preview(video: Path) -> bytes:
    """A small GIF of a video's first 20 seconds, since TensorBoard cannot show an MP4."""
    import imageio_ffmpeg

    smaller = "fps=15,scale='min(320,iw)':-1,split[a][b];[a]palettegen[colours];[b][colours]paletteuse"
    arguments = ["-loglevel", "error", "-t", "20", "-i", str(video), "-vf", smaller, "-f", "gif", "-"]
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *arguments]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True, timeout=120
    ).stdout


def _render_off_screen() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        for backend, library in (("osmesa", "OSMesa"), ("egl", "EGL")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", backend)


def _image(env: Env) -> np.ndarray[Any, Any]:
    cannot_draw = sys.platform == "linux" and not {"DISPLAY", "MUJOCO_GL"} & os.environ.keys()
    if cannot_draw and "mujoco" in sys.modules:
        raise UsageError(
            "MuJoCo needs OSMesa or EGL to draw without a display. On Debian: apt install libosmesa6"
        )
    image = None
    with contextlib.suppress(NotImplementedError):
        image = env.render()
    if not (isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[2] >= 3):
        raise UsageError(
            'a video needs an env whose `render` gives an RGB array with render_mode="rgb_array".'
        )
    return np.ascontiguousarray(image[..., :3], np.uint8)
