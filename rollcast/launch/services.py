"""The entry point of each service, which its own command and `train` both call.

Each imports its service lazily, so that start-up is fast and an env server needs no torch.
"""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rollcast.launch.signals import caught_signals, pausing_together
from rollcast.run_settings import describe_run
from rollcast.steering.callbacks import ask_parent, await_evaluation, make_callbacks
from rollcast_learner.options import LearnerOptions
from rollcast_proto.errors import UsageError
from rollcast_runtime.address import Address, Place
from rollcast_runtime.files import read_json
from rollcast_runtime.processes import Child, ForkServer, Work, is_child
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import Lifetime, ServiceOptions
from rollcast_runtime.system import set_title

WITHOUT_TORCH = (__name__, "rollcast_env_server.service")
WITH_TORCH = (
    *WITHOUT_TORCH,
    "rollcast_inference.service",
    "rollcast_learner.service",
    "rollcast.algorithms.ppo.algorithm",
)
"""What a fork server imports for its children."""

_POLL_SECONDS = 0.05
_UNTIL_THE_END = Lifetime()
_LEAST_CHECKED_STEPS = 10_000
_LEAST_CHECK_SECONDS = 5.0


def run_learner(service: ServiceOptions, options: LearnerOptions, parent_has_callbacks: bool = False) -> int:
    service.set_up("learner")
    _show_device("learner", options.device)
    from rollcast_learner.service import serve

    evaluation_of = partial(await_evaluation, options.folder)
    caller = ask_parent if parent_has_callbacks else None
    callbacks = partial(make_callbacks, options.folder, evaluation_of, caller=caller)
    return serve(service, options, callbacks, describe_run)


def run_follower(service: ServiceOptions, place: Place, device: str) -> int:
    """Run a learner other than rank 0."""
    service.set_up("learner")
    _show_device("learner", device)
    from rollcast_learner.ranks.follower import follow

    return follow(service, place, device)


def run_inference(
    service: ServiceOptions,
    learner: Address,
    device: str,
    bind: Address | None = None,
    advertise: Address | None = None,
    lifetime: Lifetime = _UNTIL_THE_END,
) -> int:
    service.set_up("inference")
    service.security.require(learner)
    _show_device("inference", device)
    from rollcast_inference.service import serve

    return serve(service, learner, bind=bind, advertise=advertise, device=device, lifetime=lifetime)


def run_env_server(
    service: ServiceOptions,
    learner: Address,
    own_inference: bool = False,
    lifetime: Lifetime = _UNTIL_THE_END,
    factory: Callable[..., Any] | None = None,
    device: str = "cpu",
) -> int:
    """Run an env server. `device` applies to its own inference replica."""
    service.set_up("env-server")
    _show_device("env-server", device)
    service.security.require(learner)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for simulators: parallelism comes from more servers
    from rollcast_env_server.service import serve

    return serve(
        service, learner, lifetime, factory, is_child(), _own_replica(device) if own_inference else None
    )


def run_evaluator(service: ServiceOptions, folder: RunFolder) -> None:
    service.set_up("eval")
    from rollcast.results.watch import watch_run

    watch_run(folder, None, None, False, _UNTIL_THE_END)


def run_final_check(service: ServiceOptions, folder: RunFolder, seconds: float) -> None:
    service.set_up("eval")
    from rollcast.results.final_check import check_against_constants

    check_against_constants(folder, seconds)


def final_check_seconds(folder: RunFolder) -> float:
    """The time that a run's final check may take. It is 0 for a run that is unfinished or very short."""
    summary = read_json(folder / "summary.json") or {}
    if summary.get("status") != "finished" or summary["steps"] < _LEAST_CHECKED_STEPS:
        return 0.0
    return max(_LEAST_CHECK_SECONDS, float(summary["seconds"]) / 10)


def keep_running(role: str, works: Sequence[Work], preloaded: Sequence[str], patience: float = 10.0) -> int:
    """Run children and restart any that die, until one finishes, reports an error, or a signal arrives.

    The others then have `patience` seconds to end, or until a second signal. A reported error is raised at
    once.
    """
    children: list[Child] = []
    with caught_signals() as caught, pausing_together(children), contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(ForkServer(preloaded)))
        for work in works:
            children.append(stack.enter_context(contextlib.closing(Child(role, work, server))))
        while not caught and not any(child.done for child in children):
            for child in children:
                child.keep_alive()
            time.sleep(_POLL_SECONDS)
        for child in children:
            child.stop()
        deadline = time.monotonic() + patience
        while len(caught) < 2 and time.monotonic() < deadline and any(c.poll() is None for c in children):
            time.sleep(_POLL_SECONDS)
        return 128 + caught[0] if caught else 0


def _show_device(role: str, device: str) -> None:
    """Add the GPU to a child's process title, so that `ps` shows it."""
    if is_child() and "cuda" in device:
        set_title(f"{role} on {device}")


def _own_replica(device: str) -> Any:
    try:
        from rollcast_inference.replica import Replica
        from rollcast_policy.devices import choose_device
    except ModuleNotFoundError as error:
        raise UsageError(
            f"--own-inference needs {error.name}, which is not installed here. Install Rollcast with all its "
            "dependencies, or leave the flag out and run `rollcast inference` beside the learner."
        ) from None
    return partial(Replica, device=choose_device(device))
