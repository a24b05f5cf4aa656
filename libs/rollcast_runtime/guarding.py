"""Playing an env in a child process, which may hang or crash in its parent's place."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from rollcast_runtime.crashes import BUILD_SECONDS
from rollcast_runtime.processes import Child, to_parent

Send = Callable[..., None]
"""Sends its arguments to the parent as results. With none, it only shows that the child is alive."""

_TICK_SECONDS = 0.1


class EnvLost(Exception):
    """An env has hung in a `guarded` child, or ended its process."""


def guarded(
    role: str, work: Callable[[Send], None], timeout: float, given: Iterable[str] = ()
) -> Iterator[Any]:
    """The results that `work` sends from a child, which shields this process from the env that it plays.

    The child has time to build an env before it first sends, and `timeout` seconds from then on.
    Ticks are counted, not clock time, so that a pause of both processes is no hang.
    """
    limit, silent = max(timeout, BUILD_SECONDS), 0.0
    with contextlib.closing(Child(role, partial(_send_results, work), "fork", given=given)) as child:
        while silent <= limit + _TICK_SECONDS:
            if not child.has_spoken(_TICK_SECONDS):
                silent += _TICK_SECONDS
                continue
            try:
                results = child.connection.recv()
            except EOFError:
                child.poll(timeout)
                raise child.error() or EnvLost("the env ended its process") from None
            if results is None:
                return
            limit, silent = timeout, 0.0
            yield from results
    raise EnvLost(f"the env hung for more than {timeout:g} s: see env.step_timeout")


def _send_results(work: Callable[[Send], None]) -> None:
    last_sent = float("-inf")

    def send(*results: Any) -> None:
        nonlocal last_sent
        if results or time.monotonic() - last_sent > _TICK_SECONDS:
            last_sent = time.monotonic()
            to_parent().send(results)

    work(send)
    to_parent().send(None)
