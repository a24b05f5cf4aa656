"""`rollcast supervise` and `env-server --workers N`: services that are restarted when they die."""

import contextlib
import signal
import time
from collections.abc import Mapping, Sequence

from rollcast.launch.children import Child
from rollcast.launch.nursery import Nursery
from rollcast.launch.signals import caught_signals, pausing_together

_POLL_SECONDS = 0.05


def keep_running(
    commands: Sequence[Sequence[object]],
    preloaded: Sequence[str],
    variables: Mapping[str, str] | None = None,
    patience: float = 10.0,
) -> int:
    """Until one is done or a signal comes. Gives the exit status, or raises the error that one ends with.

    The others then have `patience` seconds to end, or until a second signal.
    """
    children: list[Child] = []
    with caught_signals() as caught, pausing_together(lambda: children), contextlib.ExitStack() as stack:
        nursery = stack.enter_context(contextlib.closing(Nursery(preloaded, variables)))
        for command in commands:
            children.append(Child(nursery, str(command[0]), command.__iter__))
            stack.callback(children[-1].close)
        while not caught and not any(child.done for child in children):
            for child in children:
                child.keep_alive()
            time.sleep(_POLL_SECONDS)
        for child in children:
            child.signal(signal.SIGTERM)
        deadline = time.monotonic() + patience
        while (
            len(caught) < 2 and time.monotonic() < deadline and None in [child.poll() for child in children]
        ):
            time.sleep(_POLL_SECONDS)
        return 128 + caught[0] if caught else 0
