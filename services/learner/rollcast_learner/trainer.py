"""Everything that a run computes and writes. The learner calls it from one worker thread."""

import contextlib
import importlib.metadata
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import structlog
import torch

from rollcast_config.settings import to_toml
from rollcast_learner.algorithms.base import Algorithm, Arrays, prefixed, within
from rollcast_learner.data.episodes import EpisodeTally
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.data.observations import ObservationStatistics
from rollcast_learner.logs.clock import Clock
from rollcast_learner.logs.runlogs import TIME_COLUMNS, RunLogs
from rollcast_learner.memory_needs import require_memory
from rollcast_learner.ppo import Ppo
from rollcast_learner.sac import Sac
from rollcast_learner.storage.checkpoints import Checkpoints, RunState
from rollcast_policy.build import build_policy
from rollcast_policy.policy import FlatWeights, Policy, weights_sha256
from rollcast_policy.saved import SavedPolicy, read_source
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.messages import Fragment, RestartPoint
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.evaluations import cut_back
from rollcast_runtime.runfolder import RunFolder, replace_file, write_json
from rollcast_runtime.sources import sources

log = structlog.get_logger()

ALGORITHMS: dict[str, Callable[[Config, EnvSpec, Policy, torch.device], Algorithm]] = {
    "ppo": Ppo,
    "sac": Sac,
    "oac": Sac,
}

Points = list[RestartPoint | None]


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
        self.policy = build_policy(config, spec, initialise=arrays is None).to(device)
        if config.policy.factory and state.version < config.horizons:
            refusal = state.pedigree.admit_code(sources.hashes(), config.env.accept_new_code)
            if refusal is not None:
                raise UsageError(f"the learner cannot go on with policy.factory: {refusal}")
        self._weights = FlatWeights(self.policy)
        self._statistics = ObservationStatistics(config, spec, self.policy)
        if arrays is None and config.init_from is not None:
            self._start_from(config.init_from)
        self._algorithm = ALGORITHMS[config.algo](config, spec, self.policy, device)
        self.tally = EpisodeTally(config.env.count)
        self.versions = {0: self._weights.read()}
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

    def update(self, fragments: Sequence[Fragment], points: Points) -> None:
        """Train on one horizon, and add the next version to `versions`.

        If that fails, nothing has changed.
        """
        began, buffer = time.perf_counter(), self._algorithm.buffer
        if self._logs is None:
            self._open()
        horizon = Horizon(self._config, self._spec, fragments)
        before = {name: array.copy() for name, array in self._learned().items()}
        written = 0 if buffer is None else buffer.written
        try:
            self._figures = self._algorithm.update(horizon)
            self._statistics.add(horizon)
            weights = self._weights.read()
            if not (all(map(math.isfinite, self._figures.values())) and np.isfinite(weights).all()):
                raise RollcastError(
                    f"the loss is not finite in update {self.state.version + 1}, "
                    f"at {self.state.steps} steps. Try a lower learning rate, or smaller rewards, "
                    "in a new --out."
                )
        except Exception:
            self._set_learned(before)
            if buffer is not None:  # the rows that this overwrote are the first that a resumed run overwrites
                buffer.written = written
            raise
        self.state.version = version = self.state.version + 1
        self.versions = {v: w for v, w in self.versions.items() if v >= version - self._config.rollout.lag}
        self.versions[version] = weights
        self.points = points
        self._horizon = horizon
        self._figures["training_seconds"] = time.perf_counter() - began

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
            **self._figures,
            **times,
        }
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
        arrays = self._learned() | prefixed("episodes", self.tally.state())
        arrays |= {f"versions/{version}": weights for version, weights in self.versions.items()}
        for group, point in enumerate(self.points):
            fields = {} if point is None else vars(point)
            arrays |= {f"points/{group}/{k}": np.asarray(v) for k, v in fields.items() if v is not None}
        self._checkpoints.write(state, arrays, self._algorithm.buffer)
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
            if not self._torn:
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
        self._logs = RunLogs(
            folder, self._config, self._algorithm.figures, state.started, state.steps, state.log_sizes
        )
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

    def _learned(self) -> Arrays:
        """What an update changes, besides the weights and the buffer."""
        return prefixed("algorithm", self._algorithm.state()) | prefixed(
            "observations", self._statistics.state()
        )

    def _set_learned(self, arrays: Arrays) -> None:
        self._weights.write(self.versions[self.state.version])
        self._algorithm.restore(within("algorithm", arrays))
        self._statistics.restore(within("observations", arrays))

    def _restore(self, arrays: Arrays) -> None:
        self.saved_version = self.state.version
        self.versions = {int(v): weights for v, weights in within("versions", arrays).items()}
        if (saved := len(self.versions[self.state.version])) != self._weights.size:
            raise UsageError(
                f"policy.factory now builds a network of {self._weights.size:,} numbers, "
                f"but the run's has {saved:,}. Undo the change to {self._config.policy.factory}, "
                "or use another --out."
            )
        self._set_learned(arrays)
        self.tally.restore(within("episodes", arrays))
        if self._algorithm.buffer is not None:
            self._checkpoints.fill(self._algorithm.buffer, self.state)
        points: dict[int, dict[str, Any]] = {}
        for name, array in within("points", arrays).items():
            group, field = name.split("/")
            points.setdefault(int(group), {"state": None})[field] = (
                array.item() if field == "checksum" else array
            )
        for number, fields in points.items():
            self.points[number] = RestartPoint(**fields)

    def _start_from(self, run: str) -> None:
        source = read_source(run)
        theirs, ours = (
            {k: list(t.shape) for k, t in p.state_dict().items()} for p in (source.policy, self.policy)
        )
        if theirs != ours:
            name = next(key for key in [*ours, *theirs] if ours.get(key) != theirs.get(key))
            raise UsageError(
                f"--init-from {run} has another network: its {name} is {theirs.get(name, 'absent')}, "
                f"and this run's is {ours.get(name, 'absent')}. "
                "Use the same algorithm, spaces and policy settings."
            )
        self.policy.load_state_dict(source.policy.state_dict())
        self._statistics.adopt(source.steps)

    def _save_policy(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        saved = SavedPolicy(self._config, self._spec, self.state.steps, self.state.origin, self.policy)
        replace_file(path, saved.to_bytes())
