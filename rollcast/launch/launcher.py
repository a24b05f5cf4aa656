"""`rollcast train`: the three services on this machine, supervised until the run ends."""

import contextlib
import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import structlog

from rollcast.flags import Steps, parse_changes, parse_count
from rollcast.launch.layout import Layout
from rollcast.launch.options import TrainOptions
from rollcast.launch.progress import Display
from rollcast.launch.services import final_check_seconds
from rollcast.launch.signals import caught_signals
from rollcast.run_settings import new_folder
from rollcast.steering.callbacks import CallbackHost, await_evaluation
from rollcast.steering.tracking import tracked
from rollcast_proto.config import Settings
from rollcast_proto.errors import RollcastError
from rollcast_runtime.files import read_json, write_json
from rollcast_runtime.processes import Child
from rollcast_runtime.runfolder import RunFolder

log = structlog.get_logger()

_POLL_SECONDS = 0.05
_STATUS_SECONDS = 0.5
_LEAST_GRACE_SECONDS = 5.0
_CLOSING_SECONDS = 30.0


def launch(settings: Settings, out: Path | None, options: TrainOptions) -> tuple[RunFolder, int]:
    """Train until the run ends or a signal arrives. Returns the folder, new without `out`, and the status."""
    made_here = out is None or not out.exists()
    folder = RunFolder(out or new_folder(settings))
    folder.require_ours()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(folder.lock("launcher"))
            with folder.lock("learner"):  # refuse now, before services.json is touched
                pass
            stack.enter_context(tracked(settings, folder, options.service.log_format))
            display = Display(options.progress, options.service.log_format == "json", live=not options.debug)
            stack.callback(display.close)
            if options.debug:
                from rollcast.launch.debug import run_here

                return folder, run_here(settings, folder.pinned(), options, display)
            stack.enter_context(folder.undoing_if_idle("services.json"))
            caught = stack.enter_context(caught_signals())
            layout = Layout(settings, folder, options, display.relay, stack)
            layout.start()
            return folder, Supervisor(layout, folder.pinned(), options, display).supervise(caught)
    finally:
        if made_here and not (folder / "checkpoints").exists():
            _remove_empty(folder)


def launch_fork(
    parent: Path, out: Path, at: Steps, steps: Steps, options: TrainOptions
) -> tuple[RunFolder, int]:
    """Launch a run that equals `parent` up to the step `at`. The changes go into the fork's own log."""
    from rollcast.steering.forks import prepare_fork

    counts = parse_count(at, "--at"), parse_count(steps, "--steps")
    settings = prepare_fork(RunFolder(parent), RunFolder(out), *counts, parse_changes(options.change))
    return launch(settings, out, replace(options, change=None))


def _remove_empty(folder: RunFolder) -> None:
    with contextlib.suppress(OSError):
        for name in (".launcher.lock", ".learner.lock", ".evaluator.lock", "services.json", "status.json"):
            (folder / name).unlink(missing_ok=True)
        folder.path.rmdir()


class Supervisor:
    def __init__(self, layout: Layout, folder: RunFolder, options: TrainOptions, display: Display) -> None:
        self._layout = layout
        self._learner = layout.learner
        self._folder = folder
        self._host = CallbackHost(options.callbacks, folder)
        self._grace = max(_LEAST_GRACE_SECONDS, options.service.peer_timeout)
        self._kill_learner_at = math.inf
        self._display = display
        self._listed: list[dict[str, Any]] = []
        self._status: dict[str, Any] = {}
        self._evaluator: Child | None = None
        self._evaluation_failed = False
        self._next_status = 0.0

    def supervise(self, caught: list[int]) -> int:
        try:
            self._watch(caught)
        except BaseException:
            self._stop_learner(caught)  # let the learner save, whatever has gone wrong
            self._close_exclusive_envs(caught)
            self._raise_learners_error()
            raise
        stopped_by = caught[0] if caught else None
        self._stop_learner(caught)
        self._read_status()
        self._close_exclusive_envs(caught)
        self._raise_learners_error()
        # A server that has not yet joined cannot be told that the run is over, so it is killed.
        deadline = time.monotonic() + (2.0 if self._status.get("updates") and not stopped_by else 0.0)
        for worker in self._layout.workers:
            worker.close(max(0.0, deadline - time.monotonic()))
        if stopped_by is None:
            stopped_by = self._finish_evaluating(caught) or self._check_finally(caught)
        return 128 + stopped_by if stopped_by else 0

    def _raise_learners_error(self) -> None:
        if error := self._learner.error():
            raise error from self._host.cause

    def _watch(self, caught: list[int]) -> None:
        while not caught and not self._learner.done:
            self._keep_learners_alive()
            for child in self._layout.workers:
                child.keep_alive()
            self._check_services()
            self._layout.pass_ports()
            self._pause(_POLL_SECONDS, caught)

    def _keep_learners_alive(self) -> None:
        """Restart all the learners together if one dies. Rank 0 notices the loss, saves and exits first."""
        leader, followers = self._learner, self._layout.followers
        if leader.poll() is None:
            for follower in followers:
                if follower.poll():
                    self._kill_learner_at = min(self._kill_learner_at, time.monotonic() + self._grace)
                if error := follower.error():  # it could not even start
                    raise error
            if time.monotonic() > self._kill_learner_at:  # rank 0 is the one that hangs
                leader.kill()
        elif not leader.done:
            for follower in followers:
                follower.kill()
            before = leader.pid
            leader.keep_alive()
            if leader.pid != before:
                self._kill_learner_at = math.inf
                for follower in followers:
                    follower.start()

    def _check_services(self) -> None:
        self._keep_evaluating()
        if time.monotonic() >= self._next_status or not self._status.get("groups"):
            self._next_status = time.monotonic() + _STATUS_SECONDS
            self._read_status()
            if self._layout.cluster:
                self._layout.cluster.check()
        if self._status:  # a run that had already finished has no status, and its files stay untouched
            self._list_services()

    def _pause(self, seconds: float, caught: list[int]) -> None:
        """Wait for `seconds`, and meanwhile run the caller's callbacks when the learner asks."""

        def meanwhile() -> None:
            self._check_services()
            if self._evaluation_failed or len(caught) > 1:
                raise RollcastError("a callback was waiting for an evaluation, but evaluation has stopped.")

        evaluation_of = partial(await_evaluation, self._folder, meanwhile=meanwhile)
        self._host.serve(self._learner.connection, seconds, evaluation_of)

    def _stop_learner(self, caught: list[int]) -> None:
        """Stop the learner, and wait for its update and its checkpoint. A second signal ends the wait."""
        self._learner.stop()
        while self._learner.poll() is None and len(caught) < 2:
            self._keep_evaluating()
            self._pause(_POLL_SECONDS / 5, caught)

    def _close_exclusive_envs(self, caught: list[int]) -> None:
        """Give exclusive envs time to `close`, which may release real hardware, before they are killed."""
        workers = self._layout.workers if self._layout.exclusive_groups else []
        deadline = time.monotonic() + _CLOSING_SECONDS
        for worker in workers:
            worker.stop()
        while len(caught) < 2 and any(worker.poll() is None for worker in workers):
            if time.monotonic() > deadline:
                log.warning(f"the exclusive env did not close in {_CLOSING_SECONDS:g} s, so it is killed")
                return
            time.sleep(_POLL_SECONDS / 5)

    def _list_services(self) -> None:
        if (listed := self._layout.listing()) and listed != self._listed:
            with contextlib.suppress(OSError):  # the learner reports a full disk
                write_json(self._folder / "services.json", listed, durable=False)
                self._listed = listed

    def _read_status(self) -> None:
        status = read_json(self._folder / "status.json")
        if not isinstance(status, dict) or status.get("pid") != self._learner.pid:
            return
        if status["steps"] > self._status.get("steps", 0):
            for child in (self._learner, *self._layout.workers):
                child.deaths = 0
        self._status = status
        self._display.update(status)
        if status["groups"] and status["status"] == "running":
            self._layout.start_env_servers(status["groups"])
        if status["evaluates"] and self._evaluator is None and status["status"] == "running":
            self._evaluator = self._layout.start_evaluator()

    def _keep_evaluating(self) -> bool:
        """Restart a dead evaluator, and return whether it still has work. Its errors never end the run."""
        if self._evaluator is None or self._evaluator.done or self._evaluation_failed:
            return False
        try:
            self._evaluator.keep_alive()
        except RollcastError as error:
            self._evaluation_failed = True
            log.warning(f"evaluation has stopped, and training is not affected: {error}")
        return True

    def _finish_evaluating(self, caught: list[int]) -> int | None:
        status = read_json(self._folder / "status.json") or {}
        if status.get("status") != "finished":
            return None
        if status.get("evaluates") and (self._evaluator is None or self._evaluator.done):
            self._evaluator = self._layout.start_evaluator()
        while self._keep_evaluating() and not caught:
            time.sleep(_POLL_SECONDS)
        return caught[0] if caught else None

    def _check_finally(self, caught: list[int]) -> int | None:
        """Compare the policy with constant actions. A check that fails or hangs does not affect the run."""
        if self._status and self._layout.steps_envs_here and (seconds := final_check_seconds(self._folder)):
            child = self._layout.start_final_check(seconds)
            deadline = time.monotonic() + seconds + _LEAST_GRACE_SECONDS
            while child.poll(_POLL_SECONDS) is None and not caught and time.monotonic() < deadline:
                pass
            if child.poll() is None and not caught:
                log.info("the policy was not compared with constant actions", cause="the env did not answer")
            child.close()
        return caught[0] if caught else None
