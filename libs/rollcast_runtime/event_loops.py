"""Running a user's synchronous code where an asyncio loop already counts as running in the thread.

Rollcast runs no such loop itself. A notebook does, and so does each instance of Playwright's synchronous API,
which parks its loop in a greenlet between calls. Neither `asyncio.run` nor another Playwright starts there.
"""

import asyncio
import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_thread = threading.local()


@contextlib.contextmanager
def outside_event_loop() -> Iterator[None]:
    """Hide this thread's running asyncio loop. That loop is blocked meanwhile in any case."""
    loop = asyncio._get_running_loop()
    # From Python 3.14, a thread has one current task, and not one for each loop.
    task = asyncio.current_task(loop) if loop and sys.version_info >= (3, 14) else None
    if loop:
        if task:
            asyncio._leave_task(loop, task)
        _clear_running_loop()
        asyncio.set_event_loop(_spare_loop())  # for code that calls get_event_loop().run_until_complete
    try:
        yield
    finally:
        if loop and loop.is_running():
            _clear_running_loop()
            asyncio.set_event_loop(loop)
            asyncio._set_running_loop(loop)
            if task:
                asyncio._enter_task(loop, task)


class OwnLoop:
    """Keeps the loop that an env leaves running between calls, and hides it from all other code."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None

    def call(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        with outside_event_loop():
            asyncio._set_running_loop(self.loop if self.loop and self.loop.is_running() else None)
            try:
                return function(*arguments, **keywords)
            finally:
                self.loop = asyncio._get_running_loop()
                _clear_running_loop()


def forget_parents_loop() -> None:
    """Give a forked child a new loop. Python 3.11 would reuse the parent's, which cannot run here."""
    if sys.version_info < (3, 12):
        asyncio.set_event_loop(asyncio.new_event_loop())


def _spare_loop() -> asyncio.AbstractEventLoop:
    spare: asyncio.AbstractEventLoop | None = getattr(_thread, "spare", None)
    if spare is None or spare.is_closed() or spare.is_running():
        spare = _thread.spare = asyncio.new_event_loop()
    return spare


def _clear_running_loop() -> None:
    """Unset the running loop. A greenlet that is suspended in that loop gets it back when it resumes."""
    greenlet, loop = sys.modules.get("greenlet"), asyncio._get_running_loop()
    if greenlet and loop and not isinstance(greenlet.gettrace(), _LoopKeeper):
        parked = [found for found in gc.get_objects() if issubclass(type(found), greenlet.greenlet)]
        greenlet.settrace(_LoopKeeper({own: loop for own in parked if own and own.parent is not None}))
    asyncio._set_running_loop(None)


class _LoopKeeper:
    """A greenlet trace function that restores the running loop with which each greenlet was suspended."""

    def __init__(self, loops: dict[Any, asyncio.AbstractEventLoop]) -> None:
        self._loops = WeakKeyDictionary(loops)

    def __call__(self, event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if origin.parent is not None and (loop := asyncio._get_running_loop()):
            self._loops[origin] = loop
        if target in self._loops:
            asyncio._set_running_loop(self._loops[target])
