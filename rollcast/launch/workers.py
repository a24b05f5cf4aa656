"""`rollcast env-server --workers N`: several servers, each restarted when it dies."""

import contextlib
import signal
import time
from collections.abc import Sequence

from rollcast.launch.children import Child, close_all
from rollcast.launch.nursery import WITH_TORCH, WITHOUT_TORCH, Nursery
from rollcast.launch.signals import caught_signals, pausing_together


def supervise_workers(commands: Sequence[Sequence[object]], with_torch: bool) -> int:
    """Keep env servers running until their run ends or a signal comes, and give the exit status."""
    workers: list[Child] = []
    with caught_signals() as caught, pausing_together(lambda: workers), contextlib.ExitStack() as stack:
        nursery = stack.enter_context(
            contextlib.closing(Nursery(WITH_TORCH if with_torch else WITHOUT_TORCH))
        )
        for command in commands:
            workers.append(Child(nursery, "env-server", command.__iter__))
            stack.callback(workers[-1].close)
        while not caught and not any(worker.done for worker in workers):
            for worker in workers:
                worker.keep_alive()
            time.sleep(0.05)
        for worker in workers:
            worker.signal(signal.SIGTERM)
        close_all(workers, 10.0)
        return 128 + caught[0] if caught else 0
