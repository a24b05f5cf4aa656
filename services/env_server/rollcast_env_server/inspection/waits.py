"""Whether an env mostly waits, and whether its instances can then overlap within one process."""

import contextlib
import dis
import inspect
import os
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from greenlet import getcurrent

from rollcast_env_server.factory.build import Env, layers
from rollcast_env_server.inspection.probing import (
    PROBE_SEED,
    Probe,
    fingerprint_of,
    first_reset,
    play_randomly,
)
from rollcast_runtime.fibers import Fibers
from rollcast_runtime.pacing import Lap
from rollcast_runtime.variables import Marks, Reach, changed, is_library, mark_of

_POLL_SECONDS = 0.001
_PROCESS_WIDE = {"chdir", "putenv", "setattr", "__setitem__"}


def waiting_share(plays: list[list[Lap]]) -> float | None:
    """The share of its time that the env waits, or None unless it mostly waits.

    `plays` times rollouts with the same seed. To exclude imports and noise, each step counts with its
    fastest time, and the computing is that of the cheapest rollout.
    """
    plays = [play for play in plays if play]
    steps = [min(lap.elapsed for lap in laps) for laps in zip(*plays, strict=False)]
    computing = min((sum(lap.computing for lap in play[: len(steps)]) for play in plays), default=0.0)
    total = Lap(sum(steps), computing)
    return total.waiting / total.elapsed if total.mostly_waits(len(steps)) else None


def users_classes(env: Env) -> list[type]:
    return [type(layer) for layer in layers(env) if not is_library(type(layer))]


def could_share(classes: list[type]) -> bool:
    """Whether their code reaches anything through which instances might affect each other, however rarely."""
    reach = Reach(classes)
    for code in reach.codes:
        operations = {step.opname for step in dis.get_instructions(code)}
        sets_variables = "environ" in code.co_names and "STORE_SUBSCR" in operations
        if sets_variables or "STORE_GLOBAL" in operations or _PROCESS_WIDE.intersection(code.co_names):
            return True
    return any(
        isinstance(value, list | dict | set | deque | bytearray | np.ndarray)
        or hasattr(value, "cache_info")
        or not is_library(type(value))
        for name, value in reach.variables.items()
        if not name.endswith(".metadata")
    )


class OverlapTrial:
    """Steps three new instances concurrently to find races. The first must repeat the probe's rollout."""

    def __init__(
        self, build: Callable[[], Env], probe: Probe, timeout: float, beat: Callable[[], None]
    ) -> None:
        self._build = build
        self._probe = probe
        self._timeout = timeout
        self._beat = beat
        self.difference: str | None = None
        self.error: str | None = None
        self.changed: list[str] = []

    def run(self, classes: list[type], count: int) -> None:
        """The `classes`' variables are watched throughout, since a step may change one and put it back."""
        fibers, plays = Fibers(), [self._play(variant) for variant in range(min(count, 3))]
        before = self._marks(classes)
        while plays:
            for key, play in enumerate(plays):
                fibers.start(key, lambda own: next(own, None), play)
            while fibers:
                fibers.wait(_POLL_SECONDS)
                self._beat()
                with contextlib.suppress(RuntimeError):  # a thread has given a class an attribute meanwhile
                    self.changed = self.changed or changed(before, self._marks(classes))
            plays = [play for play in plays if inspect.getgeneratorstate(play) != inspect.GEN_CLOSED]
        fibers.close()

    def _marks(self, classes: list[type]) -> Marks:
        process = {"os.environ": mark_of(dict(os.environ)), "the working directory": mark_of(os.getcwd())}  # noqa: PTH109
        return Reach(classes).marks() | process if classes else {}

    def _play(self, variant: int) -> Generator[None, None, None]:
        probe, seen = self._probe, list[Any]()
        getcurrent().prepare(self._timeout, tuple)
        try:
            with contextlib.closing(self._build()) as env:
                steps = play_randomly(env, probe.spec, first_reset(env, PROBE_SEED - variant), variant)
                for _ in probe.first:
                    seen.append(fingerprint_of(next(steps)))
                    yield
                    getcurrent().prepare(self._timeout, tuple)
        except (Exception, SystemExit) as error:
            self.error = f"{type(error).__name__}: {error}"[:200]
        if not variant:
            self.difference = probe.difference(iter(seen))
