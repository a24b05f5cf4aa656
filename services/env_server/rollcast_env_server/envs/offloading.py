"""Runs each synchronous env that waits in its own process or thread, so that their waits overlap.

A process is safe for any env, and can be killed if it hangs. Threads scale to more envs.
"""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import gymnasium as gym
from greenlet import getcurrent

from rollcast_env_server.factory.atari import LIFE_LOST
from rollcast_env_server.factory.build import build_env, set_attribute
from rollcast_env_server.factory.generators import OwnStreams, StrayDraws, notes_on_draws
from rollcast_env_server.factory.masks import mask_reader
from rollcast_proto.config import AtariConfig, Config, EnvConfig
from rollcast_proto.errors import RollcastError
from rollcast_proto.games import MASK
from rollcast_proto.messages import SUCCESS, Waiting
from rollcast_proto.packing import EXECUTED
from rollcast_proto.secrets import learn_secrets
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime import system
from rollcast_runtime.fibers import GRACE_SECONDS, Cancelled, Errand, wait_for
from rollcast_runtime.guarding import EnvLost
from rollcast_runtime.machine import usable_memory
from rollcast_runtime.processes import Child, ForkServer, to_parent
from rollcast_runtime.service import Rejoin
from rollcast_runtime.source_files import Hashes, source_files
from rollcast_runtime.usercode import all_given, also_look_in, search_folders

FEW_ENVS = 32
"""A run with at most this many envs uses processes, even if threads would be safe."""
MOST_PROCESSES = 256
_SWITCH_SECONDS = 0.05
"""Every thread that waits for the GIL wakes up this often. At Python's 5 ms, hundreds would fill a core."""
_PROCESS_BYTES = 40 << 20
"""A process's memory without its env. A server's processes may use half of the machine's memory."""

TASKS, THREADS, PROCESSES, IN_TURN = "as tasks", "on threads", "in processes", "in turn"
DRAWS = "it draws from a global random generator"

_drawn_on_threads: set[str] = set()


def how_envs_overlap(config: Config, spec: EnvSpec, waiting: Waiting | None, held: int) -> tuple[str, str]:
    """The concurrency mode for a server with `held` envs, and the reason if that mode is `IN_TURN`."""
    env = config.env
    if env.exclusive:
        return IN_TURN, "env.exclusive is set"
    if waiting is not None and waiting.is_async and not waiting.hazard:
        return TASKS, ""
    if env.concurrency == 1:
        return IN_TURN, "env.concurrency is 1"
    if env.vector or (waiting is None and env.concurrency is None):
        return IN_TURN, "a vector env steps its own envs" if env.vector else "they hardly wait"
    waiting = waiting or Waiting()
    hazard = DRAWS if env.generators and _drawn_on_threads else waiting.hazard
    room = min(MOST_PROCESSES, usable_memory() // 2 // (_PROCESS_BYTES + waiting.process_bytes))
    prefers_processes = hazard or waiting.could_share or env.generators or env.count <= FEW_ENVS
    if prefers_processes and held <= room and not spec.agents:
        return PROCESSES, ""
    if not hazard:
        return THREADS, ""
    limit = "a game gets no process of its own" if spec.agents else f"a server has room for {room} processes"
    return IN_TURN, f"its instances cannot share a process, as {hazard}, and {limit}"


@dataclass
class ChildReport:
    """The source files and generators that envs used in child processes, for the checks of exactness."""

    files: Hashes = field(default_factory=dict)
    generators: set[str] = field(default_factory=set)  # global ones, drawn from without a stream


class _Worker:
    """Owns one env, on that env's thread or in its process."""

    def __init__(
        self, config: EnvConfig, atari: AtariConfig, streams: OwnStreams | None, masked: bool
    ) -> None:
        self._build = partial(build_env, config, atari, streams=streams)
        self._masked = masked
        self._read = (MASK, SUCCESS, EXECUTED, LIFE_LOST, *config.info_keys, *config.step_keys)
        self.env: Any = None

    def call(self, name: str, *arguments: Any) -> Any:
        return getattr(self, name)(*arguments)

    def abort(self) -> None:
        """Closing a stuck env from another thread often frees it, and ends what it has started."""

        def close() -> None:
            with contextlib.suppress(Exception):
                self.env.close()

        threading.Thread(target=close, daemon=True).start()

    def build(self) -> None:
        self.env = self._build()
        self._read_mask = mask_reader(self.env)

    def reset(self, seed: int | None) -> Any:
        observation, info = self.env.reset(seed=seed)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        with contextlib.suppress(*[Exception] if truncated else []):  # no action follows, so none is needed
            info = info if terminated else self._with_mask(info)
        return observation, reward, terminated, truncated, info

    def set_attribute(self, name: str, value: Any) -> bool:
        return set_attribute(self.env, name, value)

    def close(self) -> None:
        self.env.close()

    def trimmed(self, info: Any) -> Any:
        """Blank the info values that Rollcast does not read, which may be large or impossible to pickle."""
        if not isinstance(info, dict):
            return info
        return {
            k: v if any(name.startswith(str(k)) for name in self._read) else None for k, v in info.items()
        }

    def _with_mask(self, info: Any) -> Any:
        return {**info, MASK: self._read_mask(info)} if self._masked else info


class _InProcess:
    """A `_Worker` in a child process."""

    env = None

    def __init__(self, worker: _Worker, server: ForkServer, config: EnvConfig, seen: ChildReport) -> None:
        work = partial(_serve, worker, search_folders(), [config.kwargs, config.wrappers])
        self._start = partial(
            Child, "env", work, server, given=all_given(), outlives=system.FAMILIES_END_ALONE
        )
        self._child: Child | None = None
        self._seen = seen

    def call(self, *request: Any) -> Any:
        child = self._child = self._child or self._start()
        try:
            child.connection.send_bytes(pickle.dumps(request))
            value, error, files, generators = child.connection.recv()
        except (EOFError, OSError):
            self.close()
            raise EnvLost(f"the env ended its process, with the status {child.poll()}") from None
        if request[0] == "close":
            self.close()
        self._seen.files |= files
        self._seen.generators |= generators
        if error is not None:
            raise error
        return value

    def abort(self) -> None:
        if self._child is not None:
            self._child.kill()

    def close(self) -> None:
        if (child := self._child) is not None and not child.connection.closed:
            child.connection.close()
            child.poll(GRACE_SECONDS)
            child.kill_family()
            child.close(GRACE_SECONDS)


def _serve(worker: _Worker, folders: list[Path], settings: Any) -> None:
    """The child process's main loop. The child and its env's subprocesses end when the server does."""
    faulthandler.enable()
    learn_secrets(settings)
    for folder in folders:
        also_look_in(folder)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    draws: StrayDraws | None = None
    drawn: set[str] = set()
    with contextlib.suppress(EOFError, OSError):
        while True:
            name, *arguments = to_parent().recv()
            value: Any = None
            error: Exception | None = None
            try:
                if name == "set_attribute":
                    learn_secrets(dict([arguments]))
                if (value := worker.call(name, *arguments)) and name in ("reset", "step"):
                    value = *value[:-1], worker.trimmed(value[-1])
            except RollcastError as raised:
                error = raised
            except (Exception, SystemExit):
                error = RuntimeError(f"in the env's own process:\n{traceback.format_exc().rstrip()}")
            files = source_files.hashes() if source_files.read_new() or name == "build" else {}
            to_parent().send_bytes(pickle.dumps((value, error, files, drawn)))
            draws = draws or StrayDraws()
            drawn = draws.since_last()  # while the policy chooses the next action


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    system.end_family()


class OffloadedEnv(gym.Env[Any, Any]):
    """A proxy that runs each method on the env's thread, while the caller's fiber yields to others."""

    def __init__(self, worker: _Worker | _InProcess, on_stuck: Callable[[], object]) -> None:
        self._worker = worker
        self._on_stuck = on_stuck
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._is_busy = False
        self._thread = threading.Thread(target=self._work, name="env", daemon=True)
        self._thread.start()
        try:
            self._call("build")
        except BaseException:
            self._end()
            raise

    @property
    def unwrapped(self) -> Any:
        return self if self._worker.env is None else self._worker.env.unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._call("reset", seed)

    def step(self, action: Any) -> Any:
        return self._call("step", action)

    def set_attribute(self, name: str, value: Any) -> bool:
        return bool(self._call("set_attribute", name, value))

    def close(self) -> None:
        try:
            self._call("close", timeout=GRACE_SECONDS if self._is_busy else None)
        finally:
            self._end()

    def _call(self, *request: Any, timeout: float | None = None) -> Any:
        errand = Errand()
        self._is_busy = True
        self._jobs.put((errand, request))
        if not wait_for(errand, timeout):
            raise EnvLost.hung(timeout or getcurrent().timeout)
        self._is_busy = False
        if errand.error is not None:
            raise errand.error
        return errand.value

    def _end(self) -> None:
        if self._is_busy:
            if isinstance(self._worker, _Worker):  # its thread ends as soon as it next runs Python code
                ident = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Cancelled))
                system.kill_children_of(self._thread)
                self._on_stuck()
            self._worker.abort()
        self._jobs.put(None)

    def _work(self) -> None:
        with contextlib.suppress(Cancelled):
            while job := self._jobs.get():
                errand, request = job
                try:
                    errand.finish(self._worker.call(*request), None)
                except (Exception, SystemExit) as error:
                    errand.finish(None, error)
        if isinstance(self._worker, _InProcess):
            self._worker.close()


def build_on_thread(config: EnvConfig, atari: AtariConfig, masked: bool) -> OffloadedEnv:
    return OffloadedEnv(_Worker(config, atari, None, masked), on_stuck=tuple)


Offload = Callable[[int, EnvConfig, AtariConfig, OwnStreams, ChildReport], OffloadedEnv]
"""Builds the offloaded env with this index in the run."""


class Offloader:
    """Makes a server's offloaded envs."""

    def __init__(self, spec: EnvSpec) -> None:
        self._spec = spec
        self._server: ForkServer | None = None
        self._draws: StrayDraws | None = None
        self._unstreamed: Collection[str] = ()  # the generators that threads must leave alone
        self._stuck: set[int] = set()  # the envs that have left a thread behind, and so now get processes

    def make(
        self,
        mode: str,
        number: int,
        config: EnvConfig,
        atari: AtariConfig,
        streams: OwnStreams,
        seen: ChildReport,
    ) -> OffloadedEnv:
        worker: _Worker | _InProcess
        if mode == PROCESSES or number in self._stuck:
            if self._server is None:
                uses_torch = any(b"import torch" in text for text in source_files.python_texts())
                self._server = ForkServer([__name__, *["torch"] * uses_torch])
            inner = _Worker(config, atari, streams, self._spec.masked)
            worker = _InProcess(inner, self._server, config, seen)
        else:
            worker = _Worker(config, atari, None, self._spec.masked)
            sys.setswitchinterval(_SWITCH_SECONDS)
            self._unstreamed = streams.names
        return OffloadedEnv(worker, partial(self._stuck.update, [] if self._spec.agents else [number]))

    def watch_draws(self) -> list[str]:
        """Notes on draws from this process's global generators since the last call.

        An env may run on threads if its source merely mentions a generator, but threads have no own streams.
        If the env does draw, the server drops its unsent work and stops using threads, so the run is exact.
        """
        self._draws = self._draws or StrayDraws()
        if foreseen := (drawn := self._draws.since_last()).intersection(self._unstreamed):
            _drawn_on_threads.update(foreseen)
            raise Rejoin(f"the env is not safe on threads, since {DRAWS}")
        return notes_on_draws(drawn)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
