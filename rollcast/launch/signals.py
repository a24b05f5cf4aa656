"""Signal handling for a process that supervises children."""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rollcast_runtime.processes import Child
from rollcast_runtime.system import pause_handlers, stop_signals


@contextlib.contextmanager
def _handled(handlers: Mapping[int, Any]) -> Iterator[None]:
    """Install signal handlers temporarily. Outside the main thread, this does nothing."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def caught_signals(interrupt: bool = False) -> Iterator[list[int]]:
    """Collect the signals that ask for a stop, in a list. With `interrupt`, each raises KeyboardInterrupt."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        # A closing terminal sends SIGHUP twice, which must not count as a second request to stop.
        if signal.Signals(number).name != "SIGHUP" or not caught:
            caught.append(number)
            if interrupt:
                raise KeyboardInterrupt

    with _handled(dict.fromkeys(stop_signals(), catch)):
        yield caught


def keeping_handlers() -> contextlib.AbstractContextManager[None]:
    """Restore the stop signals' handlers on exit, in case a library replaces them."""
    return _handled({number: signal.getsignal(number) for number in stop_signals()})


def pausing_together(children: Iterable[Child]) -> contextlib.AbstractContextManager[None]:
    """Forward Ctrl-Z to the children, which miss it because each has its own process group."""
    return _handled(pause_handlers(lambda: [child.pid for child in children]))
