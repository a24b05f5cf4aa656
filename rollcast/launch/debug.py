"""`train --debug`: the whole run on the caller's thread, with no timeouts, so that `breakpoint()` works."""

import bdb
import contextlib
import signal
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch

from rollcast.flags import parse_changes
from rollcast.launch.options import TrainOptions, deadline_after
from rollcast.launch.progress import Display
from rollcast.launch.services import final_check_seconds
from rollcast.launch.signals import caught_signals
from rollcast.local_source import LocalSource
from rollcast.placement import device_for
from rollcast.results.evaluation import play_here
from rollcast.results.final_check import check_against_constants
from rollcast.results.watch import Evaluator
from rollcast.run_settings import describe_run
from rollcast.steering.callbacks import make_callbacks
from rollcast_env_server.factory.exclusive import keeping_exclusive_envs
from rollcast_learner.algorithms.thread_pool import thread_pool
from rollcast_learner.data_source import source_for
from rollcast_learner.loop import train
from rollcast_learner.run import open_run, running
from rollcast_policy.devices import choose_device
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.source_files import source_files


def run_here(settings: Settings, folder: RunFolder, options: TrainOptions, display: Display) -> int:
    """Train until the run ends or a signal arrives, and return the exit status."""
    source_files.scripted.clear()  # a notebook may have passed other objects before
    with (
        folder.lock("learner"),
        folder.lock("evaluator"),
        keeping_exclusive_envs(),
        contextlib.closing(Evaluator(folder, play_here)) as evaluator,
        contextlib.ExitStack() as stack,
        _for_a_debugger(),
        caught_signals(interrupt=True) as caught,
    ):
        device = choose_device(device_for(options.device, settings, folder))
        envs = LocalSource(folder, device, deadline_after(options.max_time))
        stack.callback(envs.close)
        source = source_for(settings, folder, envs, describe_run)
        callbacks = partial(make_callbacks, folder, evaluator.of, passed=options.callbacks)
        try:
            state, writer = open_run(
                settings, folder, source, device, parse_changes(options.change), callbacks
            )
            if state.config.env.exclusive and (state.config.groups > 1 or state.config.eval.every_steps):
                raise UsageError(
                    "--debug has one process, which can hold one exclusive env. Leave it out, or unset "
                    "eval.every_steps and make env.count one group."
                )
            was_done = state.done
            with running(folder, state, source, writer):
                for row in train(state, source, writer):
                    display.show_row(row, state.config, state.done)
                    evaluator.catch_up()
            evaluator.catch_up()
            if not was_done and (seconds := final_check_seconds(folder)):
                check_against_constants(folder, seconds)
        except KeyboardInterrupt:
            return 128 + (caught[0] if caught else signal.SIGINT)
    return 0


@contextlib.contextmanager
def _for_a_debugger() -> Iterator[None]:
    """Use one thread, and make quitting the debugger stop the run instead of counting as an env fault."""
    threads = torch.get_num_threads()
    with patch.object(bdb, "BdbQuit", KeyboardInterrupt), patch.object(thread_pool, "most_helpers", 0):
        try:
            yield
        finally:
            torch.set_num_threads(threads)
