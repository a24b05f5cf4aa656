"""The env servers behind a `VectorEnv`, called from ordinary blocking code. No event loop is involved."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cloudpickle
from prometheus_client import CollectorRegistry

from rollcast.launch.services import run_env_server
from rollcast_env_server.hosted.values import from_wire, to_wire
from rollcast_proto import messages as m
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.address import LOOPBACK, Address
from rollcast_runtime.inbox import Inbox, Tick
from rollcast_runtime.processes import Child
from rollcast_runtime.service import PEER_TIMEOUT, Lifetime, ServiceOptions
from rollcast_runtime.sockets import Network, PeerLost, Received, Router, Security

_REMINDER_SECONDS = 10.0


class EnvError(RollcastError):
    """An env raised on its server. The text holds its traceback."""


class EnvAttributeError(EnvError, AttributeError):
    pass


class ServerLost(RollcastError):
    pass


class ServerPool:
    def __init__(
        self,
        hosts: Sequence[m.Host],
        factory: Callable[..., Any] | None,
        bind: Address | None,
        security: Security,
        join_timeout: float,
        step_timeout: float,
    ) -> None:
        """There is one server per entry of `hosts`. They start here, or with `bind` join from any host."""
        security = security if bind else security.with_own_key(encrypts=False)
        self._inbox = Inbox()
        self._network = network = Network(self._inbox, security, PEER_TIMEOUT, CollectorRegistry())
        self._peers: list[bytes] = []
        self._names: dict[bytes, str] = {}
        self._processes: list[Child] = []
        self._hosts = hosts
        self._number = 0
        self._step_timeout = step_timeout
        self._broken: str | None = None
        self._asked: list[int] = list(range(len(hosts)))
        routers: list[Router] = []
        self.close = weakref.finalize(
            self, _shut_down, os.getpid(), network, routers, self._peers, self._processes
        )
        try:
            self._router = Router(network, bind or Address(LOOPBACK, 0), "bind=")
            routers.append(self._router)
            for _ in hosts if bind is None else ():
                self._spawn(factory, security)
            self.descriptions = self.receive(join_timeout)
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def send(self, method: Any, arguments: Sequence[tuple[Any, ...] | None]) -> None:
        """Start a call on each server, except those whose `arguments` are None."""
        if self._broken or not self.close.alive:
            raise ServerLost(self._broken or "this vector env is closed.")
        self._number += 1
        self._asked = [index for index, own in enumerate(arguments) if own is not None]
        # Build every call before sending any, since a server that wakes may preempt this process.
        calls = [
            m.Call(number=self._number, method=method, arguments=to_wire(arguments[i])) for i in self._asked
        ]
        for index, call in zip(self._asked, calls, strict=True):
            self._router.send(self._peers[index], call)

    def receive(self, timeout: float | None = None) -> list[Any]:
        """The results of the last `send`, in the servers' order."""
        if timeout is None:
            timeout = self._step_timeout * max(host.count for host in self._hosts)
        results: dict[int, m.Result] = {}
        waited, remind_at = 0.0, _REMINDER_SECONDS
        while len(results) < len(self._asked):
            began = time.monotonic()
            events = self._inbox.receive()
            for event in events:
                self._handle(event, results)
            if events == [Tick()]:
                self._check_alive()
            waited += min(time.monotonic() - began, 1.0)  # time while this process is suspended is no hang
            joining = len(self._peers) < len(self._hosts)
            what = f"{len(self._hosts) - len(self._peers)} more env servers to join at {self._router.address}"
            if waited > timeout:
                raise self._mark_broken(
                    f"gave up after {timeout:g} s of waiting for {what if joining else 'the envs'}"
                )
            if joining and waited > remind_at:
                remind_at += _REMINDER_SECONDS
                print(f"rollcast.VectorEnv is waiting for {what}", file=sys.stderr)
        for result in results.values():
            if result.error is not None:
                if result.kind == UsageError.__name__:
                    raise UsageError(result.error)
                kind = EnvAttributeError if result.kind == AttributeError.__name__ else EnvError
                raise kind(f"an env raised on its server:\n{result.error}")
        return [from_wire(results[index].value) for index in self._asked]

    def _handle(self, event: object, results: dict[int, m.Result]) -> None:
        if isinstance(event, PeerLost):
            raise self._mark_broken(f"the env server {self._names[event.peer]} was lost")
        if not isinstance(event, Received):
            return
        peer, message = event.peer, event.message
        if peer in self._names:
            if isinstance(message, m.Result) and message.number == self._number:
                results[self._peers.index(peer)] = message
            elif isinstance(message, m.Leave):
                raise self._mark_broken(f"the env server {self._names[peer]} was told to stop")
        elif isinstance(message, m.ServerHello) and len(self._peers) < len(self._hosts):
            self._router.follow(peer)
            self._router.send(peer, self._hosts[len(self._peers)])
            self._peers.append(peer)
            self._names[peer] = message.name
        elif isinstance(message, m.ServerHello | m.ReplicaHello):
            self._router.send(
                peer, m.Refused(reason="this is a VectorEnv, and it has all the servers that it needs.")
            )

    def _check_alive(self) -> None:
        self._router.probe()
        for process in self._processes:
            if process.poll() is not None:
                raise self._mark_broken(
                    f"the env server with pid {process.pid} died with status {process.poll()}"
                )

    def _mark_broken(self, cause: str) -> ServerLost:
        self._broken = f"{cause}. Its envs' state is gone: make a new vector env, and reset it."
        return ServerLost(self._broken)

    def _spawn(self, factory: Callable[..., Any] | None, security: Security) -> None:
        options = ServiceOptions(security=security, log_level="warning")
        make = factory and partial(_call_pickled, cloudpickle.dumps(factory))
        work = partial(run_env_server, options, self._router.address, False, Lifetime(patience=5.0), make)
        self._processes.append(Child("env-server", work))


def _call_pickled(factory: bytes, /, **kwargs: Any) -> Any:
    """Unpickle only when called, so that a factory that fails to load is reported like one that raises."""
    return cloudpickle.loads(factory)(**kwargs)


def _shut_down(
    owner: int, network: Network, routers: list[Router], peers: list[bytes], processes: list[Child]
) -> None:
    if os.getpid() != owner:  # a fork of the caller must leave them alone
        return
    for peer in peers:
        routers[0].send(peer, m.Finish())
    network.close()
    deadline = time.monotonic() + 3 * (len(peers) == len(processes))
    for process in processes:
        process.close(max(0.0, deadline - time.monotonic()))
