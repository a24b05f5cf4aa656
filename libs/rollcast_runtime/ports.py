"""Port discovery for the children of `train`, which avoids reserving ports in advance.

A child listens on any free port and reports it to its parent, which tells the children that must connect.
"""

import contextlib
from collections.abc import Callable
from typing import Protocol, TypeVar

from rollcast_proto.errors import UsageError
from rollcast_runtime.address import Address
from rollcast_runtime.processes import earlier_port, is_child, report_port, to_parent

HTTP, WORKERS, RANKS = "http", "workers", "ranks"
"""What a child listens for: health checks, env servers and replicas, or the other learners."""


class Listener(Protocol):
    address: Address


L = TypeVar("L", bound=Listener)

_told = 0


def listen(purpose: str, address: Address, bind: Callable[[Address], L]) -> L:
    """Bind, and report the port. With port 0, a restarted child reuses its earlier port if that is free."""
    listener = None
    if not address.port and (port := earlier_port(purpose)):
        with contextlib.suppress(UsageError):
            listener = bind(Address(address.host, port))
    listener = listener or bind(address)
    report_port(purpose, listener.address.port)
    return listener


def with_known_port(peer: Address) -> Address | None:
    """The peer's address, with port 0 replaced by the last `Child.tell_port`. None until that is known."""
    global _told
    with contextlib.suppress(EOFError, OSError):  # the parent has died, and so will this process
        while not peer.port and is_child() and to_parent().poll():
            _told = to_parent().recv()
    return Address(peer.host, port) if (port := peer.port or _told) else None
