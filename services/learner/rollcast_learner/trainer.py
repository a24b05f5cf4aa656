"""Everything that a run computes and writes. The learner calls it from one worker thread."""

import contextlib
import importlib.metadata
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import structlog
import torch

from rollcast_config.settings import to_toml
from rollcast_config.timeline import Timeline
from rollcast_learner.algorithms.state import Snapshot
from rollcast_learner.data.episodes import EpisodeTally
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.logs.clock import Clock
from rollcast_learner.logs.runlogs import TIME_COLUMNS, RunLogs, free_names
from rollcast_learner.memory_needs import require_memory
from rollcast_learner.model import Model
from rollcast_learner.storage.arrays import (
    Arrays,
    Points,
    points_as_arrays,
    points_from_arrays,
    prefixed,
    within,
)
from rollcast_learner.storage.checkpoints import Checkpoints, RunState
from rollcast_learner.storage.migrations import name_tensors
from rollcast_policy.saved import SavedPolicy
from rollcast_policy.weights import weights_sha256
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.messages import Fragment, Weights
from rollcast_proto.spaces import Array
from rollcast_runtime.evaluations import cut_back
from rollcast_runtime.runfolder import RunFolder, replace_file, write_json
from rollcast_runtime.sources import sources

log = structlog.get_logger()


class Trainer:
    def __init__(
        self, folder: RunFolder, state: RunState, arrays: Arrays | None, device: torch.device
    ) -> None:
        """Go on from a checkpoint's `state` and `arrays`, or without `arrays`, start a run.

        A run that goes on writes nothing until it has a horizon to train on.
        """
        config, spec = state.config, state.pedigree.spec
        assert spec is not None
        require_memory(config, spec, state.pedigree.time_limit)
        torch.set_num_threads(1)  # more would change the bits; slices of a minibatch use the other cores
        self.state = state
        self._folder = folder
        self._identity = folder.path.stat()
        self._config = config
        self._spec = spec
        self._checkpoints = Checkpoints(folder)
        self._timeline = Timeline(config)
        if arrays is not None and not state.version and state.pedigree.forget_changed(sources.hashes()):
            arrays = None  # nothing has been trained yet, so mended code simply begins again
        self.model = Model(config, spec, device, new=arrays is None)
        self.policy = self.model.policy
        if state.version < config.horizons and (
            refusal := state.pedigree.admit_code(sources.hashes(), config.env.accept_new_code)
        ):
            raise UsageError(f"the learner cannot go on: {refusal}")
        self.tally = EpisodeTally(config.env.count)
        self.points: Points = [None] * config.groups
        self._logs: RunLogs | None = None
        self._clock = Clock(state)
        self._horizon: Horizon | None = None  # trained on, and not yet logged
        self._torn = False  # the logs are ahead of the state, or behind it
        self.saved_version = -1
        self._saved_at = time.monotonic()
        if arrays is None:
            self.checkpoint()
            self._open()
        else:
            self._restore(arrays)

    @property
    def versions(self) -> dict[int, Array]:
        return self.model.versions

    def weights(self) -> dict[int, Weights]:
        """By version, what the replicas need. Each comes with the settings of the horizon that it acts in."""
        lag = self._config.rollout.lag
        return {
            version: Weights(version=version, values=values, settings=self._timeline.values_at(version + lag))
            for version, values in self.versions.items()
        }

    def update(self, fragments: Sequence[Fragment], points: Points) -> None:
        """Train on one horizon, and add the next version. If that fails, nothing has changed."""
        began = time.perf_counter()
        if self._logs is None:
            self._open()
        horizon = Horizon(self._config, self._spec, fragments)
        self._metrics = self.model.update(horizon, self._timeline.values_at(horizon.number))
        self.state.version = self.model.version
        self.points = points
        self._horizon = horizon
        self._training_seconds = time.perf_counter() - began

    def record(self, times: Mapping[str, float]) -> dict[str, Any]:
        """Log the last update and save what is due, while the envs already act on its weights."""
        state, every = self.state, self._config.eval.every_steps
        assert self._horizon is not None and self._logs is not None
        horizon, self._horizon, self._torn = self._horizon, None, True
        self.require_folder()
        episodes = self.tally.add(horizon)
        mean_return, mean_length = self.tally.means()
        row = {
            "update": state.version,
            "steps": state.steps,
            "episodes": self.tally.count,
            "mean_return": mean_return,
            "mean_length": mean_length,
            "steps_per_second": self._clock.update_done(),
            "seconds": state.seconds,
            **times,
            "training_seconds": self._training_seconds,
        }
        row |= {name: self._metrics[name] for name in free_names(self._metrics)}
        self._logs.add(row, episodes)
        if every and state.steps // every > (state.steps - self._config.horizon_steps) // every:
            self._save_policy(self._folder.policy_at(state.steps))
        self._torn = False
        if time.monotonic() - self._saved_at >= self._config.checkpoint.every_seconds:
            self.checkpoint()
        return row

    def checkpoint(self) -> None:
        state = self.state
        if self.saved_version == state.version:
            return
        began = time.monotonic()
        self.require_folder()
        state.log_sizes = self._logs.sync() if self._logs else {}
        learned = self.model.save()
        state.algorithm = learned.values
        arrays = learned.arrays | prefixed("episodes", self.tally.state()) | points_as_arrays(self.points)
        self._checkpoints.write(state, arrays, self.model.runner.buffer)
        self.saved_version = state.version
        self._save_policy(self._folder.last_policy)
        self._saved_at = time.monotonic()
        log.debug("wrote a checkpoint", steps=state.steps, seconds=round(self._saved_at - began, 4))

    def what_is_kept(self) -> str:
        return (
            f"The last good checkpoint, at {self.saved_version * self._config.horizon_steps} steps, is kept."
        )

    def conclude(self, status: str, error: str | None = None) -> None:
        """Save the last whole update, and write summary.json.

        A run that has not moved on is left as it is.
        """
        state, pedigree = self.state, self.state.pedigree
        if self._logs is None:
            if status != "finished":
                return
            if self._folder.is_finished():
                return self._mend_last_policy()
            self._open()  # it died between its last checkpoint and its summary
        assert self._logs is not None
        with contextlib.closing(self._logs), contextlib.suppress(*([OSError] if error else [])):
            if self._horizon is not None:
                self.record(dict.fromkeys(TIME_COLUMNS[:-1], 0.0))
            if self.model.whole and not self._torn:
                self.checkpoint()
        self.require_folder()
        own = {name: importlib.metadata.version(name) for name in ("rollcast", "torch", "numpy", "pyzmq")}
        summary = {
            "status": status,
            **({"error": error} if error else {}),
            "steps": state.steps,
            "updates": state.version,
            "episodes": self.tally.count,
            "seconds": round(state.seconds, 3),
            "steps_per_second": round(self._clock.steps_per_second, 1),
            "mean_return": self.tally.means()[0],
            "weights_sha256": weights_sha256(self.versions[state.version]),
            "exact": not pedigree.inexact,
            "inexact_reasons": pedigree.inexact,
            "recoveries": pedigree.recoveries,
            "device": state.device,
            "versions": own | pedigree.env_versions,
        }
        write_json(self._folder / "summary.json", summary)

    def _open(self) -> None:
        """Cut the folder back to the state that the run goes on from."""
        folder, state = self._folder, self.state
        self.require_folder()
        replace_file(folder / "config.toml", to_toml(self._config).encode())
        self._save_policy(folder.last_policy)
        cut_back(folder, state.steps)
        self._logs = RunLogs(folder, state, self.model.runner.algorithm.columns)
        (folder / "summary.json").unlink(missing_ok=True)

    def require_folder(self) -> None:
        path = self._folder.path
        if not (path.exists() and os.path.samestat(path.stat(), self._identity)):
            raise RollcastError(
                f"{path} was moved or deleted while the run was live. Give --out its new place to go on."
            )

    def _mend_last_policy(self) -> None:
        try:
            SavedPolicy.read(self._folder.last_policy)
        except UsageError:
            self._save_policy(self._folder.last_policy)

    def _restore(self, arrays: Arrays) -> None:
        state, model = self.state, self.model
        self.saved_version = state.version
        saved = (
            name_tensors(arrays, model.save(), model.policy)
            if state.format == 1
            else Snapshot(arrays, state.algorithm)
        )
        model.restore(saved, state.version)
        if model.runner.buffer is not None:
            self._checkpoints.fill(model.runner.buffer, state)
        model.keep()
        self.tally.restore(within("episodes", arrays))
        self.points = points_from_arrays(arrays, self._config.groups)

    def _save_policy(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        saved = SavedPolicy(self._config, self._spec, self.state.steps, self.state.origin, self.policy)
        replace_file(path, saved.to_bytes())
