"""ROUTER and DEALER sockets that carry typed messages into an inbox.

High-water marks are off, since a full queue makes libzmq drop messages or abort; the protocol bounds
every queue instead. A connection is never reused after a break, which may have swallowed a message.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import structlog
import zmq
from prometheus_client import CollectorRegistry, Counter
from zmq.utils.monitor import parse_monitor_message

from rollcast_proto import codec
from rollcast_proto.errors import ProtocolError, UsageError
from rollcast_proto.messages import Fragment, Message, Refused, Weights
from rollcast_runtime.address import Address, cannot_listen
from rollcast_runtime.inbox import Inbox
from rollcast_runtime.keys import Key
from rollcast_runtime.machine import give_back

log = structlog.get_logger()

_BATCH = 128
_HARD_FRAME_BYTES = 64 * codec.FRAME_BYTES  # past this libzmq hangs up, before the codec can count it
_NEVER_MS = 2**30  # -1 also stops reconnects, but discards what arrived before the break
# pyzmq's enums and wrappers cost more than the calls under them, which matters once per step.
_EVENTS, _POLLIN, _RCVMORE = zmq.EVENTS, int(zmq.POLLIN), zmq.RCVMORE
_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_backend: Any = zmq.backend.Socket
_send, _recv, _get = _backend.send, _backend.recv, _backend.get


@dataclass(frozen=True)
class Security:
    key: Key | None = None
    insecure: bool = False
    encrypts: bool = True  # otherwise the key is only a password, with no cost per message

    def with_own_key(self, encrypts: bool) -> "Security":
        """Add a new key if there is none, so that only this process's own children can join."""
        return self if self.key else Security(Key.new(), encrypts=encrypts)

    def require(self, address: Address) -> None:
        if not (address.loopback or self.key or self.insecure):
            raise UsageError(
                f"{address} is not a loopback address, so other hosts could reach this run. Make a key with "
                "`rollcast keygen FILE` and give every service --key FILE, or pass --insecure."
            )


class Received(NamedTuple):
    socket: "Router | Dealer"
    peer: bytes
    message: Message


@dataclass(frozen=True)
class Connected:
    socket: "Dealer"


@dataclass(frozen=True)
class Closed:
    socket: "Dealer"
    reason: str
    rejected: bool = False  # the peer is there, but the handshake failed


@dataclass(frozen=True)
class PeerLost:
    socket: "Router"
    peer: bytes


class Network:
    """One process's sockets, with their inbox, their key, their timeout and their counters."""

    def __init__(self, inbox: Inbox, security: Security, timeout: float, registry: CollectorRegistry) -> None:
        self.inbox = inbox
        self.security = security
        self.timeout = timeout
        self.context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self.open: set[_Socket] = set()
        self._authenticates = False
        self._last_warning = 0.0
        self.dropped = Counter(
            "rollcast_dropped_messages", "Messages dropped, by reason.", ["reason"], registry=registry
        )
        self.received_bytes = Counter("rollcast_received_bytes", "Bytes received.", registry=registry)
        for reason in ("malformed", "stale", "handshake"):
            self.dropped.labels(reason)

    def authenticate(self, key: Key) -> None:
        if not self._authenticates:
            self._authenticates = True
            key.guard(self.context)

    def drop(self, reason: str, detail: object = None) -> None:
        """Count a dropped message, and log the `detail` at most once a second."""
        self.dropped.labels(reason).inc()
        if detail is not None and time.monotonic() - self._last_warning > 1:
            self._last_warning = time.monotonic()
            log.warning("dropped a message", reason=reason, detail=str(detail))

    def close(self) -> None:
        for socket in list(self.open):
            socket.close(linger=2.0)
        self.context.destroy()
        self.inbox.close()


class _Socket:
    def __init__(self, network: Network, kind: int) -> None:
        self.network = network
        self._inbox = network.inbox
        self._socket = socket = network.context.socket(kind)
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        socket.maxmsgsize = _HARD_FRAME_BYTES
        socket.heartbeat_ivl = max(1, int(network.timeout * 200))
        socket.heartbeat_timeout = socket.handshake_ivl = max(1, int(network.timeout * 1000))
        self._monitor = socket.get_monitor_socket()
        self._watched = [(socket.fileno(), self._read), (self._monitor.fileno(), self._read_monitor)]
        for descriptor, reader in self._watched:
            self._inbox.watch(descriptor, reader)
        network.open.add(self)

    def close(self, linger: float = 0.0) -> None:
        if self in self.network.open:
            self.network.open.remove(self)
            for descriptor, reader in self._watched:
                self._inbox.forget(descriptor, reader)
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close(int(linger * 1000))

    def _send(self, frames: Sequence[codec.Frame], copy: bool = True) -> bool:
        """With `copy`, the caller may reuse its arrays at once."""
        socket = self._socket
        try:
            for frame in frames[:-1]:
                _send(socket, frame, _MORE, copy)
            _send(socket, frames[-1], _LAST, copy)
        except zmq.ZMQError:
            return False
        finally:
            if not socket.closed:
                self._inbox.mark(self._read)
        return True

    def _read(self, events: list[Any]) -> bool:
        socket = self._socket
        for _ in range(_BATCH):
            if not _get(socket, _EVENTS) & _POLLIN:
                return False
            frames = [_recv(socket)]
            while _get(socket, _RCVMORE):
                frames.append(_recv(socket))
            self.network.received_bytes.inc(size := sum(map(len, frames)))
            self._on_frames(frames, events)
            del frames
            give_back(size)
        return True

    def _read_monitor(self, events: list[Any]) -> bool:
        while _get(self._monitor, _EVENTS) & _POLLIN:
            self._on_event(parse_monitor_message(self._monitor.recv_multipart())["event"], events)
        return False

    def _on_frames(self, frames: list[bytes], events: list[Any]) -> None:
        raise NotImplementedError

    def _on_event(self, event: int, events: list[Any]) -> None:
        raise NotImplementedError


_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_CONNECTION_ENDED = _HANDSHAKE_FAILED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED


class Router(_Socket):
    """A listening socket. It posts `Received`, and `PeerLost` for each peer that was passed to `follow`."""

    def __init__(self, network: Network, address: Address, flag: str = "--bind") -> None:
        network.security.require(address)
        super().__init__(network, zmq.ROUTER)
        socket = self._socket
        socket.router_mandatory = True
        socket.backlog = 4096
        if key := network.security.key:
            network.authenticate(key)
            key.lock(socket, network.security.encrypts)
        try:
            resolved = address.resolve()
            socket.ipv6 = resolved.ipv6
            socket.bind(f"tcp://{resolved}")
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise cannot_listen(address, flag, str(error.strerror).split(" (addr")[0]) from None
        self.address = Address.parse(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        self._followed: set[bytes] = set()
        self._probe_due = False

    def send(self, peer: bytes, message: Message) -> None:
        self.send_each([(peer, message)])

    def send_each(self, messages: Sequence[tuple[bytes, Message]]) -> None:
        """Send several messages. All are encoded first, so that ZeroMQ's thread gets them in one burst."""
        for peer, message, frames in [(*pair, codec.encode(pair[1])) for pair in messages]:
            # Weights are immutable, so all replicas are sent the same buffer without a copy.
            if not self._send([peer, *frames], copy=not isinstance(message, Weights)):
                self._lose(peer)

    def follow(self, peer: bytes) -> None:
        self._followed.add(peer)

    def probe(self) -> None:
        """Find the peers that are gone. ZeroMQ's monitor reports a disconnection, but not the peer."""
        self._probe_due = False
        if not self._socket.closed:
            for peer in [peer for peer in self._followed if not self._send([peer, b""])]:
                self._lose(peer)

    def _lose(self, peer: bytes) -> None:
        if peer in self._followed:
            self._followed.remove(peer)
            self._inbox.post(PeerLost(self, peer))

    def _on_frames(self, frames: list[bytes], events: list[Any]) -> None:
        try:
            events.append(Received(self, frames[0], codec.decode(frames[1:])))
        except ProtocolError as error:
            self.network.drop("malformed", error)
            if isinstance(error, codec.VersionMismatch):
                self.send(frames[0], Refused(reason=f"{error}. Install the same Rollcast on every host."))

    def _on_event(self, event: int, events: list[Any]) -> None:
        if event & _HANDSHAKE_FAILED:
            self.network.drop("handshake", "a peer failed the handshake: it may have another key, or none")
        elif event == zmq.EVENT_DISCONNECTED and self._followed and not self._probe_due:
            self._probe_due = True
            self._inbox.soon(self.probe)


class Dealer(_Socket):
    """A socket that connects once to a resolved address. It posts `Connected`, `Received`, then `Closed`."""

    def __init__(self, network: Network, address: Address) -> None:
        super().__init__(network, zmq.DEALER)
        self.address = address
        self._is_remote = not address.loopback
        self._reached = self._connected = self.ended = False
        socket = self._socket
        socket.reconnect_ivl = _NEVER_MS
        socket.connect_timeout = min(3000, int(network.timeout * 1000))
        socket.ipv6 = address.ipv6
        if key := network.security.key:
            key.present(socket, network.security.encrypts)
        socket.connect(f"tcp://{address}")

    def send(self, message: Message) -> None:
        """Send a message; a failure arrives as `Closed`. Fragments are immutable, so they are not copied."""
        self._send(codec.encode(message, self._is_remote), copy=not isinstance(message, Fragment))

    def _on_frames(self, frames: list[bytes], events: list[Any]) -> None:
        if frames[0]:  # an empty frame is a router's probe
            try:
                events.append(Received(self, b"", codec.decode(frames)))
            except ProtocolError as error:
                self.network.drop("malformed", error)

    def _on_event(self, event: int, events: list[Any]) -> None:
        if event == zmq.EVENT_CONNECTED:
            self._reached = True
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._connected = True
            events.append(Connected(self))
        elif event & _CONNECTION_ENDED and not self.ended:
            self.ended = True
            while self._read(events):  # deliver the remaining messages before `Closed`
                pass
            events.append(self._closure())

    def _closure(self) -> Closed:
        if self._connected:
            return Closed(self, "the connection broke")
        if not self._reached:
            return Closed(self, "nothing answers there")
        if self.network.security.key:
            return Closed(self, "the handshake failed: check that both sides have the same --key", True)
        return Closed(self, "the handshake failed: if it has a key, pass the same file with --key", True)
