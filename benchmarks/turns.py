"""Timing endless training runs in turns, with the others paused.

A shared machine's speed can halve within seconds. Turns about a second long give each run the same mix.
"""

import contextlib
import signal
import subprocess
import time
from collections.abc import Callable

import psutil

from benchmarks import runs

WARM_UPDATES = 2
"""Speed is counted from the end of this update, which leaves start-up out."""
TURN_SECONDS = 0.7


class Contender:
    """`updates` counts what `process` has finished. It is paused from the end of its warm-up."""

    def __init__(
        self, process: subprocess.Popen[bytes], updates: Callable[[], int], log: Callable[[], str]
    ) -> None:
        self._process, self._updates, self._log = process, updates, log
        self._family = [psutil.Process(process.pid)]

    def warm_up(self) -> None:
        self._reach(WARM_UPDATES)
        self._family += self._family[0].children(recursive=True)
        self._signal(signal.SIGSTOP)

    def turn(self) -> tuple[int, float]:
        """Run to the end of an update, and give the updates and the seconds."""
        before, began = self._updates(), time.perf_counter()
        self._signal(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self._reach(self._updates() + 1)
        self._signal(signal.SIGSTOP)
        return self._updates() - before, time.perf_counter() - began

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _reach(self, count: int) -> None:
        runs.wait_for(lambda: self._updates() >= count or self._has_failed(), f"update {count}", 300, 0.01)

    def _has_failed(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args} ended:\n{self._log()[-4000:]}")

    def _signal(self, number: int) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def updates_per_second(contenders: dict[str, Contender], turns: int) -> dict[str, float]:
    """One round."""
    taken = [{label: contender.turn() for label, contender in contenders.items()} for _ in range(turns)]
    return {label: sum(t[label][0] for t in taken) / sum(t[label][1] for t in taken) for label in contenders}
