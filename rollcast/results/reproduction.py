"""`rollcast reproduce`: replaying, in this process, the steps that led to an env's fault or crash."""

import contextlib
import faulthandler
import pdb
import sys
import traceback
from typing import NoReturn

import numpy as np

from rollcast_config.reading import read_saved_settings
from rollcast_env_server.envs.base import Envs, Watch
from rollcast_env_server.group import make_envs
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError, printable
from rollcast_proto.messages import FOR_ENV_SERVERS
from rollcast_proto.secrets import learn_secrets
from rollcast_proto.spaces import Array
from rollcast_runtime.faults import FaultRecord, Faults
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.streams import write_line
from rollcast_runtime.trust import ENV_KEYS, remember, require_trust


class _Recurred(BaseException):
    """It carries the env's exception past the handlers that would rebuild the env."""


def reproduce(folder: RunFolder, number: int | None, env: str | None, debugger: bool) -> int:
    """Returns the exit status, 1 if the fault recurred. A crash ends this process as it did the server."""
    number, record, actions = Faults(folder).read(number)
    config = _env_config(folder, env)
    remember({"env": {"id": env}})
    require_trust(config.model_dump(), folder.path, folder.origin(), ENV_KEYS)
    if len(actions) < record.end - min(record.seeded_at):
        raise UsageError(f"fault {number} came too long after its env's seed for all the actions to be kept.")
    numbers = config.group_envs(record.group)
    envs = [numbers[row] for row in record.rows]
    who = f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]} to {envs[-1]}"
    _say(
        f"fault {number}: {who}, {len(actions)} steps after the seed {record.seeds[0]}, with {_cause(record)}"
    )
    faulthandler.enable(2)
    with contextlib.closing(make_envs(config, record.spec, numbers, Watch(on_fault=_recur))) as group:
        try:
            _play(group, record, actions, pause=debugger and record.kind == "crash")
        except _Recurred as recurred:
            error = recurred.__cause__ or recurred
            _say("".join(traceback.format_exception(error)).rstrip())
            steps = max(0, group.action_log.end - min(record.seeded_at))
            _say(f"it failed again, {steps} steps after its seed")
            if debugger:
                pdb.post_mortem(error.__traceback__)
            return 1
    _say("it did not fail this time, so the cause lies outside the seed and the actions")
    return 0


def _play(group: Envs, record: FaultRecord, actions: Array, pause: bool) -> None:
    group.changes = record.changes
    rows, seeds, seeded_at = np.array([record.rows, record.seeds, record.seeded_at])
    whole = np.zeros((group.count, actions.shape[2]), np.float32)
    for step in range(record.end - len(actions), record.end + 1):
        last = step == record.end - (0 if record.end in seeded_at else 1)
        if pause and last:
            pdb.set_trace(header="The next call crashed. Set a breakpoint in the env, or step into it.")
        if (starting := seeded_at == step).any():
            list(group.start(rows[starting].tolist(), seeds[starting].tolist(), step))
        if step < record.end:
            whole[rows] = actions[step - record.end]
            group.action_log.add(step, whole)
            group.step(whole, step, rows[seeded_at <= step].tolist())


def _env_config(folder: RunFolder, env: str | None) -> Config:
    """Only what an env server gets, so that neither torch nor the algorithm's code is needed."""
    try:
        settings = read_saved_settings(folder.path)
        settings["env"]["id"] = env or settings["env"]["id"]
        learn_secrets(settings)
        return Config.model_validate({key: settings[key] for key in FOR_ENV_SERVERS})
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{folder / 'config.toml'} cannot be read: {error}") from None


def _recur(*_: object) -> NoReturn:
    raise _Recurred from sys.exception()


def _cause(record: FaultRecord) -> str:
    lines = record.traceback.strip().splitlines() or ["an end of its process"]
    return lines[0 if record.kind == "crash" else -1]


def _say(text: str) -> None:
    write_line(sys.stderr, printable(text))
