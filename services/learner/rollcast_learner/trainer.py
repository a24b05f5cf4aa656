"""Everything that a run computes and writes. The learner calls it from one worker thread."""

import importlib.metadata
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import structlog
import torch

from rollcast_learner.algorithm import Algorithm, Arrays, prefixed, within
from rollcast_learner.checkpoints import Checkpoints, RunState
from rollcast_learner.episodes import EpisodeTally
from rollcast_learner.horizon import Horizon, horizon_bytes
from rollcast_learner.observations import ObservationStatistics
from rollcast_learner.ppo import Ppo
from rollcast_learner.runlogs import RunLogs
from rollcast_learner.sac import Sac
from rollcast_policy.build import build_policy
from rollcast_policy.policy import FlatWeights, Policy, weights_sha256
from rollcast_policy.saved import SavedPolicy
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_proto.messages import Fragment, RestartPoint
from rollcast_proto.settings import to_toml
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.machine import size_text, usable_memory
from rollcast_runtime.runfolder import RunFolder, replace_file, write_json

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
        """Go on from a checkpoint's `state` and `arrays`, or without `arrays`, start a run."""
        config, spec = state.config, state.pedigree.spec
        assert spec is not None
        _require_memory(config, spec)
        torch.set_num_threads(1)  # more would change the bits; slices of a minibatch use the other cores
        self.state, self._folder, self._config, self._spec = state, folder, config, spec
        self._checkpoints = Checkpoints(folder / "checkpoints")
        self.policy = build_policy(config, spec, initialise=arrays is None).to(device)
        self._weights = FlatWeights(self.policy)
        self._statistics = ObservationStatistics(self.policy, config.env.frame_stack)
        if arrays is None and config.init_from is not None:
            self._start_from(config.init_from)
        self._algorithm = ALGORITHMS[config.algo](config, spec, self.policy, device)
        self.tally = EpisodeTally(config.env.count)
        self.versions = {0: self._weights.read()}
        self.points: Points = [None] * config.groups
        self._logs: RunLogs | None = None
        self._clock = _Clock(state)
        self.saved_version, self._saved_at = -1, time.monotonic()
        if arrays is None:
            self.checkpoint()
        else:
            self._restore(arrays)
        (folder / "summary.json").unlink(missing_ok=True)
        replace_file(folder / "config.toml", to_toml(config).encode())
        self._save_policy(folder.last_policy)
        self._logs = RunLogs(
            folder, config, self._algorithm.figures, state.started, state.steps, state.log_sizes
        )

    def update(self, fragments: Sequence[Fragment], points: Points) -> None:
        """Train on one horizon, and add the next version to `versions`."""
        began = time.perf_counter()
        self._horizon = horizon = Horizon(self._config, self._spec, fragments)
        self._figures = figures = self._algorithm.update(horizon)
        self._statistics.add(horizon)
        weights = self._weights.read()
        if not (all(map(math.isfinite, figures.values())) and np.isfinite(weights).all()):
            raise RollcastError(
                f"the loss is not finite in update {self.state.version + 1}. {self.what_is_kept()} "
                "Try a lower learning rate, or smaller rewards, in a new --out."
            )
        self.state.version = version = self.state.version + 1
        self.versions = {v: w for v, w in self.versions.items() if v >= version - self._config.rollout.lag}
        self.versions[version], self.points = weights, points
        self._figures["training_seconds"] = time.perf_counter() - began

    def record(self, times: Mapping[str, float]) -> dict[str, Any]:
        """Log the last update and save what is due, while the envs already act on its weights."""
        state, every = self.state, self._config.eval.every_steps
        episodes = self.tally.add(self._horizon)
        del self._horizon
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
        assert self._logs is not None
        self._logs.add(row, episodes)
        if every and state.steps // every > (state.steps - self._config.horizon_steps) // every:
            self._save_policy(self._folder.policy_at(state.steps))
        if time.monotonic() - self._saved_at >= self._config.checkpoint.every_seconds:
            self.checkpoint()
        return row

    def checkpoint(self) -> None:
        state = self.state
        if self.saved_version == state.version:
            return
        began = time.monotonic()
        state.log_sizes = self._logs.sync() if self._logs else {}
        arrays = prefixed("algorithm", self._algorithm.state()) | prefixed("episodes", self.tally.state())
        arrays |= prefixed("observations", self._statistics.state())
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
        """Write summary.json, after a checkpoint unless the run has failed."""
        state, pedigree = self.state, self.state.pedigree
        try:
            if error is None:
                self.checkpoint()
        finally:
            assert self._logs is not None
            self._logs.close()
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

    def _restore(self, arrays: Arrays) -> None:
        self.saved_version = self.state.version
        self.versions = {int(v): weights for v, weights in within("versions", arrays).items()}
        self._weights.write(self.versions[self.state.version])
        self._algorithm.restore(within("algorithm", arrays))
        self._statistics.restore(within("observations", arrays))
        self.tally.restore(within("episodes", arrays))
        if self._algorithm.buffer is not None:
            self._checkpoints.fill(self._algorithm.buffer, self.state.chunks)
        points: dict[int, dict[str, Any]] = {}
        for name, array in within("points", arrays).items():
            group, field = name.split("/")
            points.setdefault(int(group), {"state": None})[field] = (
                array.item() if field == "checksum" else array
            )
        for number, fields in points.items():
            self.points[number] = RestartPoint(**fields)

    def _start_from(self, run: str) -> None:
        source = SavedPolicy.read(RunFolder(Path(run)).find_policy())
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


class _Clock:
    """Keeps a run's wall time. Speed leaves out each life's first two updates, which hold its start-up."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._marks = deque([time.monotonic()], maxlen=10)

    @property
    def steps_per_second(self) -> float:
        state = self._state
        steps, seconds = (
            (state.timed_steps, state.timed_seconds) if state.timed_steps else (state.steps, state.seconds)
        )
        return steps / seconds if seconds else 0.0

    def update_done(self) -> float:
        """Gives the speed over the last few updates."""
        state, marks, now = self._state, self._marks, time.monotonic()
        state.seconds += now - marks[-1]
        if len(marks) > 2:
            state.timed_steps += state.config.horizon_steps
            state.timed_seconds += now - marks[-1]
        marks.append(now)
        return state.config.horizon_steps * (len(marks) - 1) / (now - marks[0])


def _require_memory(config: Config, spec: EnvSpec) -> None:
    if (needed := horizon_bytes(config, spec)) > (room := usable_memory()):
        raise UsageError(
            f"horizons of {config.env.count} envs × {config.rollout.horizon} steps need "
            f"{size_text(needed)} of memory, but the learner has {size_text(room)}. "
            "Lower env.count or rollout.horizon."
        )
