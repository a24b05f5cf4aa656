"""The `Update` that callbacks receive, and their calling: first the config's, then those from Python."""

import copy
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import structlog

from rollcast_config.changes import ATTRIBUTE, CallbackAnswer, Callbacks, UpdateResult, checked_value
from rollcast_config.reading import read_settings
from rollcast_config.settings import validate
from rollcast_config.timeline import with_values
from rollcast_proto.config import Config
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.csv_files import Evaluation, read_evaluations, require_free
from rollcast_runtime.processes import to_parent
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.usercode import load_object, users_code
from rollcast_runtime.variables import Reach, code_mark, mark_of

log = structlog.get_logger()


MIN_EPISODES = 10
"""`stop_at` waits for this many, since one lucky episode proves nothing."""
_STEERING_NAMES = {"set", "set_env", "stop", "state"}
"""A callback whose code has none of these names only watches, so what it keeps cannot change the run."""
_POLL_SECONDS = 0.02
_REMINDER_SECONDS = 30.0


Evaluator = Callable[[int], Evaluation]
"""Waits for the scores of the policy that was saved at the given step, and returns them."""


class Update:
    """What a callback receives after each update: the run's progress, and methods that steer it.

    Changes take effect once all the callbacks have returned.
    """

    def __init__(self, config: Config, folder: RunFolder, result: UpdateResult, evaluator: Evaluator) -> None:
        self.number: int = result.metrics["update"]
        """The number of updates so far."""
        self.steps: int = result.metrics["steps"]
        """The number of env steps so far."""
        self.path: Path = folder.path
        """The run's folder."""
        self.metrics = {name: value for name, value in result.metrics.items() if value is not None}
        """This update's row of progress.csv, without its empty cells.

        `mean_return`, `is_success` and each of `env.info_keys` are means over the last 100 episodes.
        """
        self.state = copy.deepcopy(result.state)
        """A dictionary for the callbacks' own data. It must fit JSON, and is saved in every checkpoint."""
        self._config = config
        self._folder = folder
        self._result = result
        self._evaluator = evaluator
        self._answer = CallbackAnswer({})

    @cached_property
    def episodes(self) -> list[dict[str, Any]]:
        """The episodes that ended in this update's rollout, with `env`, `return`, `length` and info keys."""
        return [
            {**info, "env": env, "return": score, "length": length}
            for env, score, length, info in self._result.episodes
        ]

    @property
    def config(self) -> Config:
        """The run's settings, with the current values of all schedules and changes."""
        asked = {key: value for key, value in self._answer.changes.items() if not key.startswith(ATTRIBUTE)}
        return with_values(self._config, self._result.values | asked)

    def set(self, key: str, value: float) -> None:
        """Change a floating-point hyperparameter of the algorithm.

        Args:
            key: Its dotted key, such as `ppo.lr`. One that cannot change mid-run raises `UsageError`.
            value: The new value, which replaces any schedule. `ppo.anneal_lr` still anneals a new `ppo.lr`.
        """
        self._answer.changes[key] = checked_value(self._config, key, value)

    def set_env(self, **attributes: Any) -> None:
        """Set the given `attributes` of every env, from its next episode on.

        Each is set on the innermost of the env and its wrappers that has it. If none has it, the run ends
        with an error, and the change is withdrawn so that the run can resume.
        """
        for name, value in attributes.items():
            self.set(ATTRIBUTE + name, value)

    def log(self, name: str, value: Any) -> None:
        """Write `value`, a number or text, to the column `name` of this update's row of progress.csv."""
        require_free(name)
        if not isinstance(value, str):
            if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
                raise UsageError(f"{name} is {value!r}, but only one number, or text, can be logged.")
            value = np.asarray(value).item()
        self.metrics[name] = self._answer.logs[name] = int(value) if isinstance(value, bool) else value

    def stop(self) -> None:
        """End the run after this update, as `finished`. It resumes only if you raise its `steps`."""
        self._answer.stop = True

    def evaluation(self) -> dict[str, Any] | None:
        """Return the latest saved policy's row of eval.csv, or None if no policy has been saved yet.

        This needs `eval.every_steps`. It waits for the row, so the result never depends on timing. The info
        keys' means are also under `info`.
        """
        if not self._config.eval.every_steps:
            raise UsageError(
                "update.evaluation() needs policies to be saved and evaluated. Set eval.every_steps."
            )
        if not (saved := [steps for steps in self._folder.policy_steps() if steps <= self.steps]):
            return None
        evaluation = self._evaluator(saved[-1])
        return {"steps": saved[-1], **evaluation.as_row(), "info": evaluation.info}

    def _finish(self) -> CallbackAnswer:
        """The state goes through JSON now, so that it is the same with and without a crash."""
        try:
            self._answer.state = json.loads(json.dumps(dict(self.state), default=_plain))
        except (TypeError, ValueError) as error:
            raise UsageError(f"update.state must hold only what JSON can: {error}.") from None
        return self._answer


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


Callback = Callable[[Update], object]


def make_callbacks(
    folder: RunFolder,
    evaluator: Evaluator,
    config: Config,
    passed: Sequence[Callback] = (),
    caller: Callbacks | None = None,
) -> Callbacks | None:
    """Combine the config's callbacks with Python's: `passed` in this process, or `caller` in the parent."""
    callbacks = [load_object(reference, "callbacks") for reference in config.callbacks]
    if config.stop_at is not None:
        callbacks.append(stop_at_return)
    own = partial(call_all, callbacks, config, folder, evaluator) if callbacks else None
    if passed:
        caller = partial(call_all, passed, config, folder, evaluator)
    return partial(_one_after_another, own, caller) if caller else own


def call_all(
    callbacks: Sequence[Callback],
    config: Config,
    folder: RunFolder,
    evaluator: Evaluator,
    result: UpdateResult,
) -> CallbackAnswer:
    update = Update(config, folder, result, evaluator)
    reaches = [Reach([callback]) for callback in callbacks]
    steering = [
        callback for callback, reach in zip(callbacks, reaches, strict=True) if reach.names & _STEERING_NAMES
    ]
    before = Reach(steering).marks()
    for callback in steering if result.rehearsal else callbacks:
        with users_code(f"the callback {_name(callback)}"):
            callback(update)
    codes = {
        _name(callback): mark_of(sorted(map(code_mark, Reach([callback]).codes))) for callback in steering
    }
    return replace(update._finish(), steering=codes, marks_before=before, marks_after=Reach(steering).marks())


def _name(callback: Callback) -> str:
    return getattr(callback, "__name__", type(callback).__name__)


def stop_at_return(update: Update) -> None:
    if update.metrics["episodes"] >= MIN_EPISODES and update.metrics["mean_return"] >= update._config.stop_at:
        update.stop()


def require_callables(callbacks: Sequence[object]) -> None:
    for callback in callbacks:
        if not callable(callback):
            raise UsageError(f"a callback must be a function of one `Update`, or its name, not {callback!r}.")


def await_evaluation(
    folder: RunFolder, steps: int, meanwhile: Callable[[], object] = lambda: None
) -> Evaluation:
    """Wait for another process to evaluate the policy. `meanwhile` may raise, to give up."""
    remind_at = time.monotonic() + _REMINDER_SECONDS
    while (found := read_evaluations(folder).get(steps)) is None:
        if time.monotonic() > remind_at:
            remind_at += _REMINDER_SECONDS
            log.warning(f"a callback is waiting for `rollcast eval {folder.path} --watch`", steps=steps)
        meanwhile()
        time.sleep(_POLL_SECONDS)
    return found


def ask_parent(result: UpdateResult) -> CallbackAnswer:
    """The learner's end of a `CallbackHost`."""
    try:
        to_parent().send(result)
        answer: CallbackAnswer | RollcastError = to_parent().recv()
    except (EOFError, ConnectionError):
        raise RollcastError("the process that holds the callbacks has gone.") from None
    if isinstance(answer, RollcastError):
        raise answer
    return answer


class CallbackHost:
    """Runs the callbacks that were passed from Python in the caller's process, so that closures work."""

    def __init__(self, callbacks: Sequence[Callback], folder: RunFolder) -> None:
        self._callbacks = callbacks
        self._folder = folder
        self.cause: BaseException | None = None
        """The exception of the callback that ended the run."""

    def serve(self, learner: Connection, seconds: float, evaluator: Evaluator) -> None:
        """Answer the learner, if it asks within `seconds`."""
        try:
            if learner.poll(seconds):
                learner.send(self._answer(learner.recv(), evaluator))
        except (EOFError, OSError):  # it has died, and will be started again
            time.sleep(seconds)

    @cached_property
    def _config(self) -> Config:
        return validate(read_settings(self._folder / "config.toml"))

    def _answer(self, result: UpdateResult, evaluator: Evaluator) -> CallbackAnswer | RollcastError:
        try:
            return call_all(self._callbacks, self._config, self._folder, evaluator, result)
        except RollcastError as error:
            self.cause = error.__cause__
            return (UsageError if isinstance(error, UsageError) else RollcastError)(str(error))


def _one_after_another(first: Callbacks | None, second: Callbacks, result: UpdateResult) -> CallbackAnswer:
    """A rehearsed update skips `second`, whose variables in the caller's process would keep its effects."""
    early = first(result) if first else CallbackAnswer(result.state)
    if result.rehearsal:
        return early
    settings = {key: value for key, value in early.changes.items() if not key.startswith(ATTRIBUTE)}
    late = second(
        UpdateResult(result.metrics | early.logs, result.episodes, early.state, result.values | settings)
    )
    tables = {
        name: table | vars(late)[name] for name, table in vars(early).items() if name not in ("state", "stop")
    }
    return CallbackAnswer(late.state, stop=early.stop or late.stop, **tables)
