"""`rollcast fork`: a new run that is its parent up to a step, and then goes its own way.

The fork starts from the parent's last checkpoint at or before that step, or from the start if none is
kept. Training repeats, so it arrives at the step in the parent's very weights.
"""

import shutil
from collections.abc import Mapping
from typing import Any

from rollcast_config.changes import LOG_NAME, STOP, Change, change_lines, read_changes
from rollcast_config.settings import merge, validate
from rollcast_config.timeline import Timeline
from rollcast_learner.storage.checkpoints import Checkpoint, Checkpoints
from rollcast_proto.config import Config, Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.runfolder import RunFolder, read_json, replace_file, write_json

_LOGS = ("progress.csv", "monitor.csv", "traces.jsonl", "eval.csv")


def prepare_fork(
    parent: RunFolder, out: RunFolder, at: int | None, steps: int | None, changes: Mapping[str, Any]
) -> Settings:
    """Fill `out`, and give the settings that train it. The parent is only read."""
    asked = {
        "parent": str(parent.path.resolve()),
        "at": at,
        "changes": {k: repr(v) for k, v in changes.items()},
    }
    if out.checkpoints() and read_json(out / "fork.json") == asked:  # the same command again resumes it
        config = Checkpoints(out).require(out.checkpoints()[-1]).state.config
        return config.model_dump(exclude_none=True) | ({"steps": steps} if steps else {})
    if out.checkpoints() or out.path.resolve().is_relative_to(parent.path.resolve()):
        raise UsageError(f"{out.path} holds another run, or lies inside one. Choose another --out.")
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
    if changes and version >= config.horizons:
        raise UsageError(
            f"{parent.path} is at its end, so a change would do nothing. "
            "Fork earlier with --at, or raise --steps."
        )

    with out.lock("launcher"):
        write_json(out / "fork.json", asked)
        if timeline.changes:
            replace_file(out / LOG_NAME, change_lines(timeline.changes))
        config = config.model_copy(
            update={"changes": str(out.pinned() / LOG_NAME) if timeline.changes else None}
        )
        earlier = [
            path for path in paths if int(path.name.removeprefix("step-")) <= version * config.horizon_steps
        ]
        if earlier:
            start = newest if earlier[-1] == paths[-1] else Checkpoints(parent).require(earlier[-1])
            start.state.config = config
            start.state.changes = timeline.changes
            start.state.asked_changes = {}
            _copy(parent, out, start)
    return config.model_dump(exclude_none=True)


def _extended(config: Config, version: int, steps: int | None) -> Config:
    """Up to `version`, schedules still aim where the parent's did."""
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
    """Later ones were answers to what the parent went on to do."""
    last = (version + config.rollout.lag) * config.horizon_steps
    return [change for change in changes if change.key != STOP and change.step <= last]


def _copy(parent: RunFolder, out: RunFolder, start: Checkpoint) -> None:
    """The checkpoint goes first, so that a copy that is cut short resumes. The logs are cut back to it."""
    Checkpoints(out).adopt(start, Checkpoints(parent))
    for name in [name for name in _LOGS if (parent / name).exists()]:
        shutil.copyfile(parent / name, out / name)
    if (parent / "tensorboard").is_dir():
        shutil.copytree(parent / "tensorboard", out / "tensorboard", dirs_exist_ok=True)
    out.last_policy.parent.mkdir(exist_ok=True)
    saved = [parent.policy_at(steps) for steps in parent.policy_steps() if steps <= start.state.steps]
    for path in [*saved, *([parent.best_policy] if parent.best_policy.exists() else [])]:
        shutil.copyfile(path, out.last_policy.with_name(path.name))
    write_json(out / "summary.json", {"status": "interrupted", "steps": start.state.steps})
