"""`rollcast fork`: a new run that shares its parent's history up to a step.

The fork starts from the parent's last checkpoint at or before that step, or from the start if none is
kept. Training is deterministic, so it reaches that step with the parent's weights, which the digests confirm.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollcast_config.changes import LOG_NAME, STOP, Change, read_changes, stop_at_step, write_changes
from rollcast_config.settings import merge, validate
from rollcast_config.timeline import Timeline
from rollcast_learner.evidence import read_digests
from rollcast_learner.storage.checkpoints import Checkpoint, Checkpoints
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import has_secrets
from rollcast_runtime.files import read_json, write_json
from rollcast_runtime.runfolder import DIGESTS, FORK, RunFolder

_LOGS = ("progress.csv", "monitor.csv", "traces.jsonl", "eval.csv")


def prepare_fork(
    parent: RunFolder,
    out: RunFolder,
    at: int | None,
    steps: int | None,
    changes: Mapping[str, Any],
    until: int | None = None,
) -> Settings:
    """Copy the parent's state to `out`, and return the fork's settings. `until` adds an early stop."""
    asked = {
        "parent": str(parent.path.resolve()),
        "at": at,
        "changes": {k: repr(v) for k, v in changes.items()},
    }
    again = asked.items() <= (read_json(out / FORK) or {}).items()
    if out.checkpoints() and again:
        config = Checkpoints(out).require(out.checkpoints()[-1]).state.config
        return config.model_dump(exclude_none=True) | ({"steps": steps} if steps else {})
    if out.checkpoints() or out.path.resolve().is_relative_to(parent.path.resolve()):
        raise UsageError(f"{out.path} holds another run, or lies inside one. Choose another --out.")
    if not again:  # otherwise an interrupted copy is redone
        out.require_ours()
    if not (paths := parent.checkpoints()):
        raise UsageError(f"{parent.path} has no checkpoint. Give the --out folder of a run.")

    newest = Checkpoints(parent).require(paths[-1])
    config, reached = newest.state.config, newest.state.version
    version = reached if at is None else -(-at // config.horizon_steps)
    if version > reached:
        raise UsageError(f"--at is {at}, but {parent.path} has reached only {newest.state.steps} steps.")
    config = _extended(config, version, steps)
    logged = read_changes(parent / LOG_NAME) if (parent / LOG_NAME).exists() else []
    timeline = Timeline(config, _inherited(logged, config, version) if changes else logged)
    for key, value in changes.items():
        timeline.change(version, key, value, "user")
    if until is not None:
        timeline.add(stop_at_step(until))
    if changes and version >= config.horizons:
        raise UsageError(
            f"{parent.path} is at its end, so a change would do nothing. "
            "Fork earlier with --at, or raise --steps."
        )

    start = None
    if earlier := [path for path in paths if _steps_of(path) <= version * config.horizon_steps]:
        start = newest if earlier[-1] == paths[-1] else Checkpoints(parent).require(earlier[-1])
    _require_digests(parent, config, start, version)
    summary = read_json(parent / "summary.json") or {}
    inexact = summary.get("inexact_reasons", newest.state.provenance.inexact)
    config = config.model_copy(update={"changes": str(out.pinned() / LOG_NAME) if timeline.changes else None})

    with out.lock("launcher"):
        write_json(out / FORK, asked | {"version": version, "inexact": inexact}, private=has_secrets(changes))
        if timeline.changes:
            write_changes(out / LOG_NAME, timeline.changes)
        if (parent / DIGESTS).exists():
            shutil.copyfile(parent / DIGESTS, out / DIGESTS)
        if start is not None:
            start.state.config = config
            start.state.changes = timeline.changes
            start.state.asked_changes = {}
            start.state.steering = {}  # a fork may use other callbacks
            _copy(parent, out, start)
    return config.model_dump(exclude_none=True)


def _steps_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _require_digests(parent: RunFolder, config: Config, start: Checkpoint | None, version: int) -> None:
    """The updates between the checkpoint and the fork are retrained, so each needs a digest to compare."""
    redone = set(range(start.state.version + 1 if start else 1, version + 1))
    unknown_start = start is None and not version and config.init_from
    if unknown_start or not redone <= read_digests(parent / DIGESTS).keys():
        kept = ", ".join(str(_steps_of(path)) for path in parent.checkpoints())
        raise UsageError(
            f"{parent.path} has neither a checkpoint at that step nor digests up to it, so a fork "
            f"there could not be checked against it. Fork --at one of: {kept}."
        )


def _extended(config: Config, version: int, steps: int | None) -> Config:
    """The config with another length. Up to `version`, schedules keep the parent's planned length."""
    if steps is None or steps == config.steps:
        return config
    at = version * config.horizon_steps
    if steps <= at:
        raise UsageError(f"--steps is {steps}, but the fork begins at {at} steps. Raise it.")
    planned = next((past.planned for past in config.extensions if at <= past.at), config.steps)
    kept = [past.model_dump() for past in config.extensions if past.at < at]
    return validate(
        merge(config.model_dump(), {"steps": steps, "extensions": [*kept, {"at": at, "planned": planned}]})
    )


def _inherited(changes: list[Change], config: Config, version: int) -> list[Change]:
    """The parent's changes up to the fork. Later ones reacted to training that the fork does not share."""
    last = (version + config.rollout.lag) * config.horizon_steps
    return [change for change in changes if change.key != STOP and change.step <= last]


def _copy(parent: RunFolder, out: RunFolder, start: Checkpoint) -> None:
    """The checkpoint is copied last, so a fork that has one is complete. Resuming trims the logs to it."""
    for name in [name for name in _LOGS if (parent / name).exists()]:
        shutil.copyfile(parent / name, out / name)
    if (parent / "tensorboard").is_dir():
        shutil.copytree(
            parent / "tensorboard", out / "tensorboard", copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    out.last_policy.parent.mkdir(exist_ok=True)
    saved = [parent.policy_at(steps) for steps in parent.policy_steps() if steps <= start.state.steps]
    for path in [*saved, *([parent.best_policy] if parent.best_policy.exists() else [])]:
        shutil.copyfile(path, out.last_policy.with_name(path.name))
    write_json(out / "summary.json", {"status": "interrupted", "steps": start.state.steps})
    Checkpoints(out).adopt(start, Checkpoints(parent))
