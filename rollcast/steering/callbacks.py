"""Calling a run's callbacks in turn: the config's and the built-in one, and then those passed from Python."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import structlog

from rollcast.steering.update import Evaluator, Update
from rollcast_config.changes import ATTRIBUTE
from rollcast_config.turns import Answer, Steer, Turn
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_runtime.evaluations import Evaluation, read_evaluations
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.usercode import load_object, users_code

log = structlog.get_logger()

Callback = Callable[[Update], object]

LEAST_EPISODES = 10
"""`stop_at` waits for so many, since one lucky episode proves nothing."""
_POLL_SECONDS = 0.02
_REMINDER_SECONDS = 30.0


def make_steer(folder: RunFolder, evaluator: Evaluator, caller: Steer | None, config: Config) -> Steer | None:
    """For the learner. `caller` stands for the callbacks that were passed from Python."""
    callbacks = [load_object(reference, "callbacks") for reference in config.callbacks]
    if config.stop_at is not None:
        callbacks.append(stop_at_return)
    own = partial(call_all, callbacks, config, folder, evaluator) if callbacks else None
    return partial(_one_after_another, own, caller) if own and caller else own or caller


def call_all(
    callbacks: Sequence[Callback], config: Config, folder: RunFolder, evaluator: Evaluator, turn: Turn
) -> Answer:
    update = Update(config, folder, turn, evaluator)
    for callback in callbacks:
        with users_code(f"the callback {getattr(callback, '__name__', type(callback).__name__)}"):
            callback(update)
    return update._finish()


def stop_at_return(update: Update) -> None:
    if (
        update.metrics["episodes"] >= LEAST_EPISODES
        and update.metrics["mean_return"] >= update._config.stop_at
    ):
        update.stop()


def require_callables(callbacks: Sequence[object]) -> None:
    for callback in callbacks:
        if not callable(callback):
            raise UsageError(f"a callback must be a function of one `Update`, or its name, not {callback!r}.")


def await_evaluation(
    folder: RunFolder, steps: int, meanwhile: Callable[[], object] = lambda: None
) -> Evaluation:
    """Wait for another process to play the policy. `meanwhile` may raise, to give up."""
    remind_at = time.monotonic() + _REMINDER_SECONDS
    while (found := read_evaluations(folder).get(steps)) is None:
        if time.monotonic() > remind_at:
            remind_at += _REMINDER_SECONDS
            log.warning(f"a callback is waiting for `rollcast eval {folder.path} --watch`", steps=steps)
        meanwhile()
        time.sleep(_POLL_SECONDS)
    return found


def _one_after_another(first: Steer, second: Steer, turn: Turn) -> Answer:
    early = first(turn)
    settings = {key: value for key, value in early.changes.items() if not key.startswith(ATTRIBUTE)}
    late = second(Turn(turn.metrics | early.logs, turn.episodes, early.state, turn.values | settings))
    return Answer(late.state, early.changes | late.changes, early.logs | late.logs, early.stop or late.stop)
