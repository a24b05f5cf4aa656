"""Envs with `async def` methods. Each is replaced by a synchronous method that waits for its task.

All of a process's async envs run on one loop and one thread, so they can share a client or a browser.
"""

import asyncio
import contextlib
import inspect
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import psutil
from greenlet import getcurrent

from rollcast_env_server.factory.generators import OwnStreams
from rollcast_runtime.fibers import GRACE_SECONDS, shared_loop, wait_for
from rollcast_runtime.guarding import EnvLost

_METHODS = ("reset", "step", "close", "render", "action_masks", "observe", "state")
_MOST_THREADS = 4096
"""The size of `asyncio.to_thread`'s pool, whose default is too small for many envs."""

_BACKGROUND = OwnStreams(["python"], secrets.randbits(31))
"""The stream of tasks that outlive their call, as keep-alive pings draw from `random` at arbitrary times."""


def make_blocking(layer: Any) -> None:
    """Replace the coroutine methods of one env or wrapper."""
    for name in _METHODS:
        if inspect.iscoroutinefunction(inspect.getattr_static(layer, name, None)):
            setattr(layer, name, _Blocking(getattr(layer, name)))


def is_async(layers: list[Any]) -> bool:
    methods = (getattr(type(layer), name, None) for layer in layers for name in ("reset", "step"))
    return any(map(inspect.iscoroutinefunction, methods))


def awaited(value: Any) -> Any:
    """The result of `value` if it is a coroutine, or else `value` itself."""
    return _run(value, shared_loop()) if inspect.iscoroutine(value) else value


class _Blocking:
    def __init__(self, method: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        self.__wrapped__ = method

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Block until the result is ready. A caller inside the loop still gets a coroutine to await."""
        coroutine = self.__wrapped__(*arguments, **keywords)
        loop = shared_loop()
        return coroutine if asyncio._get_running_loop() is loop else _run(coroutine, loop)


class _Call:
    """One call of an env's coroutine, with the tasks and the child processes that it has started."""

    __slots__ = ("announce", "children", "is_over", "streams", "tasks")

    def __init__(self) -> None:
        self.streams = OwnStreams.current
        self.announce: Callable[[], object] = getattr(getcurrent(), "announce", tuple)
        self.tasks: list[asyncio.Task[Any]] = []
        self.children: list[asyncio.SubprocessTransport] = []
        self.is_over = False

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()
        try:
            wait_for(asyncio.gather(*self.tasks, return_exceptions=True), GRACE_SECONDS)
        finally:
            for child in self.children:
                if child.get_returncode() is None:
                    with contextlib.suppress(psutil.Error):
                        for process in psutil.Process(child.get_pid()).children(recursive=True):
                            process.kill()
                child.close()


_current: ContextVar[_Call | None] = ContextVar("call", default=None)


class _WithStreams(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, to swap in its env's random streams whenever it resumes."""

    __slots__ = ("_call", "_inner")

    def __init__(self, inner: Any, call: _Call) -> None:
        self._inner = inner
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __await__(self) -> Any:
        return self._inner.__await__()

    def send(self, value: Any) -> Any:
        return self._resume(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def _resume(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        call = self._call
        call.announce()
        try:
            if (streams := _BACKGROUND if call.is_over else call.streams) is None:
                return resume(*arguments)
            with streams:
                return resume(*arguments)
        except SystemExit as error:  # which would end the loop that the other envs share
            raise RuntimeError(f"the env called exit({error.code!r})") from error


def _run(coroutine: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop) -> Any:
    call, context = _Call(), copy_context()
    if loop.get_task_factory() is None:
        _set_up(loop)
    context.run(_current.set, call)
    call.tasks.append(task := asyncio.Task(_WithStreams(coroutine, call), loop=loop, context=context))
    if call.streams is not None:  # while other envs run
        call.streams.__exit__()
    try:
        in_time = wait_for(task)
    finally:
        try:
            if not task.done():
                call.cancel()
        finally:
            call.is_over = True
            call.tasks.clear()
            if call.streams is not None:
                call.streams.__enter__()
    if not in_time:
        raise EnvLost.hung(getcurrent().timeout)
    try:
        return task.result()
    except asyncio.CancelledError as error:  # a BaseException, which would not count as an env fault
        raise RuntimeError("the env's own task was cancelled") from error


def _set_up(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_task_factory(_make_task)
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    for name in ("subprocess_exec", "subprocess_shell"):
        setattr(loop, name, partial(_start_child, getattr(loop, name)))


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    if (call := _current.get()) is None:
        return asyncio.Task(coroutine, loop=loop, **options)
    task = asyncio.Task(_WithStreams(coroutine, call), loop=loop, **options)
    if not call.is_over:
        call.tasks.append(task)
    return task


async def _start_child(start: Callable[..., Awaitable[Any]], *arguments: Any, **keywords: Any) -> Any:
    transport, protocol = await start(*arguments, **keywords)
    if (call := _current.get()) is not None and not call.is_over:
        call.children.append(transport)
    return transport, protocol
