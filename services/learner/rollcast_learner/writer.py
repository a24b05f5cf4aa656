"""The outputs of training: callbacks, logs, policy files, checkpoints and the summary."""

import contextlib
import importlib.metadata
import math
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import structlog

from rollcast_config.changes import ATTRIBUTE, Callbacks, UpdateResult
from rollcast_learner.data.episodes import Episode, EpisodeTally
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.evidence import Evidence
from rollcast_learner.health_warnings import LEAST_PATIENCE, judged_by_scores
from rollcast_learner.loop import Row, Writer
from rollcast_learner.run_logs import RunLogs, SettingsFiles
from rollcast_learner.storage.arrays import Arrays, points_as_arrays, prefixed, within
from rollcast_learner.storage.checkpoints import Checkpoints, RunState
from rollcast_learner.train_state import TrainState
from rollcast_policy.devices import unrepeatable_kernels
from rollcast_policy.saved import SavedPolicy
from rollcast_policy.weights import weights_sha256
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.secrets import scrubbed
from rollcast_proto.spaces import Array
from rollcast_runtime.csv_files import HELD_OUT_LOSS, REWARD_PER_STEP, TIME_COLUMNS, cut_back
from rollcast_runtime.files import remove_file, replace_file, write_json
from rollcast_runtime.runfolder import RunFolder

log = structlog.get_logger()

_QUICK_UPDATE_SECONDS = 5.0


class RunWriter(Writer):
    def __init__(
        self, folder: RunFolder, state: TrainState, evidence: Evidence, callbacks: Callbacks | None
    ) -> None:
        """Call `begin` or `resume` next."""
        self.evidence = evidence
        self.tally = EpisodeTally(state.config.env.count)
        self._folder = folder
        self._identity = folder.path.stat()
        self._state = state
        self._run = state.run
        self._config = state.config
        self._callbacks = callbacks
        self._checkpoints = Checkpoints(folder)
        self._settings_files = SettingsFiles(folder, state.run)
        self._speed = SpeedMeter(state.run)
        self._logs: RunLogs | None = None  # until the folder is opened
        self._result: UpdateResult | None = None  # shown to the callbacks, but not yet logged
        self._warned: set[str] = set()
        self._update_began = 0.0
        self._training_seconds = 0.0
        self._update_seconds = math.inf  # of the last update, including its rollout
        self._logged = state.version  # the latest version in the logs
        self._saved = -1  # the latest version in a committed checkpoint
        self._drafted: int | None = None  # the version of a checkpoint that awaits the next digest
        self._policy_lags = False  # whether the last policy file is older than the checkpoint
        self._saving_since: float | None = None
        self._saved_at = time.monotonic()

    def begin(self) -> None:
        self.checkpoint()
        self._open()

    def resume(self, arrays: Arrays) -> None:
        """Restore the episode statistics. Nothing is written until there is a horizon to train on."""
        self._saved = self._state.version
        self.tally.restore(within("episodes", arrays))

    def catch_up(self) -> None:
        """If a callback's failure ended the run last time, call the callbacks again for that update."""
        if result := self._run.unanswered:
            logs = self._open()
            try:
                self._apply_callbacks(result)
            finally:
                logs.add_row(result.metrics, [Episode(*episode) for episode in result.episodes])

    def begin_update(self) -> None:
        self._open()
        self._update_began = time.perf_counter()

    def check(self, horizon: Horizon, weights: Array) -> None:
        self.evidence.require_parent(horizon, weights)

    def run_callbacks(self, horizon: Horizon, metrics: Mapping[str, float]) -> None:
        """Call the callbacks. If there are none, `record` summarises later, so the envs need not wait."""
        self._training_seconds = time.perf_counter() - self._update_began
        if self._callbacks is None:
            return self.evidence.check_callbacks(None)
        self._result = self._run.unanswered = self._summarise(horizon, metrics)
        self._apply_callbacks(self._result)

    def record(self, horizon: Horizon, metrics: Mapping[str, float]) -> Row:
        result = self._result if self._callbacks else self._summarise(horizon, metrics)
        self._result = None
        if result is None:  # summarising has failed, so this update can be neither logged nor saved
            return {}
        self._update_seconds = sum(result.metrics[column] for column in TIME_COLUMNS)
        self.require_folder()
        self.evidence.add(horizon, answered=self._run.unanswered is None)
        logs = self._open()
        logs.add_episodes(result.episodes, self._run.steps)
        logs.add_row(result.metrics, result.episodes)
        self._settings_files.add_changes()
        for kernel in sorted(unrepeatable_kernels):
            self._run.provenance.note(f"the network uses {kernel}, which is not deterministic on a GPU")
        self._logged = self._state.version
        for kind, text in self.warnings().items():
            if kind not in self._warned:  # once, since a sign may come and go
                self._warned.add(kind)
                log.warning(text, kind=kind)
        # Commit a checkpoint only after the next update's digest, so that a resume has one to compare with.
        self._commit()
        if time.monotonic() - self._saved_at >= self._config.checkpoint.every_seconds:
            self._draft()
        return result.metrics

    def warnings(self) -> dict[str, str]:
        """The health warnings that hold now, by kind."""
        state, config = self._state, self._config
        # In these runs, the first returns are no baseline for random play, or the task changes over time.
        if config.init_from or config.limits or state.spec.agents or state.timeline.env_at(state.version):
            return state.warnings()
        late = self._run.steps >= LEAST_PATIENCE and (state.done or 2 * state.version >= config.horizons)
        step_gain = state.learners[0].health.step_gain.estimate()
        return judged_by_scores(state.warnings(), self.tally, step_gain, late)

    @property
    def wants_next_digest(self) -> bool:
        """Whether one more update would be quick, and would give a resume a digest to compare with."""
        if self._state.done or self._run.provenance.inexact or self.evidence.digests.ahead:
            return False
        return self._update_seconds < _QUICK_UPDATE_SECONDS and self._saved == self._state.version

    def digest_next_update(self, horizon: Horizon) -> None:
        """After `conclude`, compute one more update and keep only its digest, for a resume to compare."""
        metrics = self._state.update(horizon, self.check)
        # A callback that asked for an evaluation would wait for a policy that is never saved.
        answered = self._callbacks is not None and not self._config.eval.every_steps
        if answered:
            self._apply_callbacks(replace(self._summarise(horizon, metrics), rehearsal=True))
        self.evidence.add(horizon, answered)

    def checkpoint(self) -> None:
        """Save the last complete update, unless a failure has corrupted the state."""
        self._commit()
        if self._state.whole and self._saved < self._logged == self._state.version:
            self._draft()
            self._commit()

    def publish_policy(self) -> None:
        """Write the last policy now, for a server that watches it, and not only with the next checkpoint."""
        with contextlib.suppress(PermissionError):
            self._save_policy(self._folder.last_policy, urgent=False)

    def saving_seconds(self) -> float:
        """How long the checkpoint in progress has taken so far. Any thread may call this."""
        began = self._saving_since
        return 0.0 if began is None else time.monotonic() - began

    def withdraw(self, attributes: Sequence[str]) -> None:
        """Remove the changes to attributes that the envs lack, or every resume would fail on them again."""
        self._state.timeline.withdraw([ATTRIBUTE + name for name in attributes])
        self._run.asked_changes = {}
        self._open()
        self._settings_files.rewrite()
        self._draft()  # this version may have been saved with them
        self._commit()

    def what_is_kept(self) -> str:
        return f"The last good checkpoint, at {self._saved * self._config.horizon_steps} steps, is kept."

    def conclude(self, status: str, error: str | None = None) -> None:
        """Save the last complete update, and write summary.json. A run with no progress is left untouched."""
        if self._logs is None and status != "finished":
            return
        if self._logs is None and self._folder.is_finished():
            return self._repair_last_policy()
        with contextlib.closing(self._open()), contextlib.suppress(*([OSError] if error else [])):
            self._settings_files.add_changes()
            self.checkpoint()
            if self._policy_lags and self._state.whole:
                self._save_policy(self._folder.last_policy)
        self.require_folder()
        run, provenance = self._run, self._run.provenance
        own = {name: importlib.metadata.version(name) for name in ("rollcast", "torch", "numpy", "pyzmq")}
        summary = {
            "status": status,
            **({"error": scrubbed(error)} if error else {}),
            "steps": run.steps,
            "updates": run.version,
            "episodes": self.tally.count,
            "seconds": round(run.seconds, 3),
            "steps_per_second": round(self._speed.steps_per_second, 1),
            "mean_return": self.tally.means()[0],
            "weights_sha256": weights_sha256(self._state.versions[run.version]),
            **({"data_sha256": provenance.data} if provenance.data else {}),
            "exact": not provenance.inexact,
            "inexact_reasons": provenance.inexact,
            "recoveries": provenance.recoveries,
            "health": self.warnings(),
            "device": run.device,
            "versions": own | provenance.env_versions,
        }
        write_json(self._folder / "summary.json", summary)

    def require_folder(self) -> None:
        path = self._folder.path
        if not (path.exists() and os.path.samestat(path.stat(), self._identity)):
            raise RollcastError(
                f"{path} was moved or deleted while the run was live. To resume, pass its new path as --out."
            )

    def _summarise(self, horizon: Horizon, metrics: Mapping[str, float]) -> UpdateResult:
        """Count the update's episodes, and save its policy if that is to be evaluated."""
        run, config = self._run, self._config
        episodes = self.tally.add(horizon)
        mean_return, mean_length = self.tally.means()
        played = horizon.valid.sum()
        row = {
            "update": run.version,
            "steps": run.steps,
            "episodes": self.tally.count,
            "mean_return": mean_return,
            "mean_length": mean_length,
            "steps_per_second": self._speed.update_done(),
            "seconds": run.seconds,
            **dict.fromkeys(TIME_COLUMNS, 0.0),
            "training_seconds": self._training_seconds,
            REWARD_PER_STEP: float(horizon.raw_rewards.sum() / played) if played else None,
            **metrics,
        }
        taken = {*row, *self._state.columns}
        from_envs = horizon.logged | self.tally.info_means()
        row |= {f"info.{key}" if key in taken else key: mean for key, mean in from_envs.items()}
        every = config.eval.every_steps
        if every and run.steps // every > (run.steps - config.horizon_steps) // every:
            self.require_folder()
            self._save_policy(self._folder.policy_at(run.steps))
        if not every:
            self._keep_if_best([value for name, value in metrics.items() if name.endswith(HELD_OUT_LOSS)])
        values = self._state.timeline.values_at(run.version + config.rollout.lag, undecided=True)
        return UpdateResult(row, episodes, run.callback_state, values)

    def _keep_if_best(self, held_out_losses: list[float]) -> None:
        """Save the best policy if the held-out losses, one per policy, have their lowest sum so far."""
        least, best = self._run.least_held_out_loss, self._folder.best_policy
        if held_out_losses and (least is None or sum(held_out_losses) < least or not best.exists()):
            self.require_folder()
            self._save_policy(best)
            self._run.least_held_out_loss = sum(held_out_losses)

    def _apply_callbacks(self, result: UpdateResult) -> None:
        """Call the callbacks, and apply their changes only if all of them return."""
        run, timeline = self._run, self._state.timeline
        if self._callbacks is not None:
            answer = self._callbacks(result)
            self.evidence.check_callbacks(answer)
            if run.version > self.evidence.fork_version:  # until then, the parent run's changes apply
                for key, value in answer.changes.items():
                    timeline.change(run.version, key, value, "callback")
                if answer.stop:
                    timeline.stop(run.version)
            run.callback_state = answer.state
            result.metrics |= answer.logs
        run.unanswered = None

    def _open(self) -> RunLogs:
        """Open the logs. The first call cuts the folder back to the state that the run resumes from."""
        if self._logs is None:
            self.require_folder()
            self._settings_files.rewrite()
            self.evidence.digests.open()
            self._save_policy(self._folder.last_policy)
            cut_back(self._folder, self._run.steps, self._config)
            self._logs = RunLogs(self._folder, self._run, self._state.columns)
            remove_file(self._folder / "summary.json")
        return self._logs

    def _draft(self) -> None:
        run, state = self._run, self._state
        began = self._saving_since = time.monotonic()
        self.require_folder()
        run.log_sizes = self._logs.sync() if self._logs else {}
        self.evidence.note_marks()
        learned = state.save()
        run.algorithm = learned.values
        arrays = learned.arrays | prefixed("episodes", self.tally.state()) | points_as_arrays(state.points)
        self._drafted = None  # a new draft replaces any that waits
        self._checkpoints.draft(run, arrays, state.buffers, state.frozen_names())
        self._drafted = run.version
        self._policy_lags = True
        with contextlib.suppress(PermissionError):  # its reader on Windows must not hold up the run
            self._save_policy(self._folder.last_policy, urgent=False)
            self._policy_lags = False
        self._saved_at = time.monotonic()
        self._saving_since = None
        log.debug("wrote a checkpoint", steps=run.steps, seconds=round(self._saved_at - began, 4))

    def _commit(self) -> None:
        version, self._drafted = self._drafted, None
        if version is not None:
            self._checkpoints.commit(version * self._config.horizon_steps, self._run)
            self._saved = version

    def _repair_last_policy(self) -> None:
        try:
            SavedPolicy.read(self._folder.last_policy)
        except UsageError:
            self._save_policy(self._folder.last_policy)

    def _save_policy(self, path: Path, urgent: bool = True) -> None:
        path.parent.mkdir(exist_ok=True)
        state = self._state
        saved = SavedPolicy(
            self._config,
            state.spec,
            self._run.steps,
            self._run.origin,
            state.policy,
            handover=state.handover(),
            data_sketch=state.data_sketch,
        )
        replace_file(path, saved.to_bytes(), urgent=urgent)


class SpeedMeter:
    """Measures throughput. The mean leaves out the first two updates after each start, which are slower."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._times = deque([time.perf_counter()], maxlen=10)

    @property
    def steps_per_second(self) -> float:
        state = self._state
        steps, seconds = (
            (state.timed_steps, state.timed_seconds) if state.timed_steps else (state.steps, state.seconds)
        )
        return steps / seconds if seconds else 0.0

    def update_done(self) -> float:
        """Count an update, and return the steps per second over the last few."""
        state, times, now = self._state, self._times, time.perf_counter()
        state.seconds += now - times[-1]
        if len(times) > 2:
            state.timed_steps += state.config.horizon_steps
            state.timed_seconds += now - times[-1]
        times.append(now)
        return state.config.horizon_steps * (len(times) - 1) / (now - times[0])
