"""Where an env server gets its actions: from a replica of its own, or from any of the inference service's."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from prometheus_client import CollectorRegistry

from rollcast_proto.checks import Checks
from rollcast_proto.errors import UsageError
from rollcast_proto.exchange import Exchange, Key
from rollcast_proto.messages import Reply, Start, Weights
from rollcast_runtime.address import Address
from rollcast_runtime.sockets import Dealer, Network

_RETRY_SECONDS = 0.5


class Inference(Protocol):
    def ask(self, exchange: Exchange) -> object:
        """Request actions. An exchange has at most one open request."""

    def cancel(self, key: Key) -> None: ...

    def answered(self) -> list[Exchange]:
        """Some of the exchanges whose outputs are ready. This never waits."""


class OwnInference(Inference, Protocol):
    """A replica inside the server's process. The caller supplies it, so that this package needs no torch."""

    device: Any

    def begin(self, start: Start) -> str:
        """Prepare for a new run, and return this replica's answer to the probe that all must agree on."""

    def load(self, weights: Weights) -> None: ...


OwnInferenceMaker = Callable[[CollectorRegistry], OwnInference]


@dataclass
class OpenRequest:
    exchange: Exchange
    sent: float
    dealer: Dealer | None = None


class ReplicaPool:
    """The connections to the inference service's replicas. It resends requests that get no reply."""

    def __init__(self, network: Network, learner: Address) -> None:
        self._network = network
        self._learner = learner
        self.listed: list[str] = []
        self.connected: list[Dealer] = []
        self._open: dict[Key, OpenRequest] = {}
        self._answered: dict[Key, Exchange] = {}
        self.problem = ""
        self._overdue: Counter[int] = Counter()  # timeouts by group; each moves it to the next replica
        self._dealers: dict[str, Dealer] = {}
        self._retry_at: dict[str, float] = {}
        self._reachable_at = time.monotonic()

    @property
    def unreachable_seconds(self) -> float:
        """How long this server has been unable to reach any of the listed replicas."""
        return 0.0 if self.connected or not self.listed else time.monotonic() - self._reachable_at

    def set_addresses(self, addresses: list[str]) -> None:
        self._note_reachable()
        self.listed = addresses
        for dealer in [dealer for address, dealer in self._dealers.items() if address not in addresses]:
            self.lost(dealer, "it has left")
        self._retry_at = {}
        self.tick()

    def reached(self, dealer: Dealer) -> None:
        if dealer in self._dealers.values():
            self.connected = [
                d for _, d in sorted(self._dealers.items()) if d is dealer or d in self.connected
            ]
            self._resend(None)

    def lost(self, dealer: Dealer, reason: str) -> None:
        self._note_reachable()
        for address in [address for address, known in self._dealers.items() if known is dealer]:
            del self._dealers[address]
            self._retry_at[address] = time.monotonic() + _RETRY_SECONDS
            self.problem = f"{address}: {reason}"
        self.connected = [known for known in self.connected if known is not dealer]
        dealer.close()
        self._resend(dealer)

    def ask(self, exchange: Exchange) -> None:
        self._open[exchange.key] = entry = OpenRequest(exchange, 0.0)
        self._send(entry)

    def cancel(self, key: Key) -> None:
        self._open.pop(key, None)
        self._answered.pop(key, None)

    def receive(self, reply: Reply, checks: Checks) -> bool:
        """False if nothing is waiting for this reply."""
        entry = self._open.get(key := (reply.group, reply.row))
        if entry is None or (entry.exchange.lease, entry.exchange.step) != (reply.lease, reply.step):
            return False
        checks.reply(reply, len(entry.exchange.outputs[0]))
        del self._open[key]
        entry.exchange.take(reply)
        self._answered[key] = entry.exchange
        return True

    def answered(self) -> list[Exchange]:
        answered, self._answered = self._answered, {}
        return list(answered.values())

    def tick(self) -> None:
        """Connect to missing replicas, and resend each overdue request to the next replica."""
        now = time.monotonic()
        for address in self.listed:
            if address not in self._dealers and now >= self._retry_at.get(address, 0):
                self._connect(address)
        overdue = [entry for entry in self._open.values() if now - entry.sent > self._network.timeout]
        self._overdue.update({entry.exchange.group for entry in overdue})
        for entry in overdue:
            self._send(entry)

    def close(self) -> None:
        for dealer in self._dealers.values():
            dealer.close()

    def _note_reachable(self) -> None:
        if self.connected or not self.listed:
            self._reachable_at = time.monotonic()

    def _connect(self, text: str) -> None:
        try:
            address = Address.parse(text)
            # A replica on the learner's own machine advertises no host.
            address = Address(self._learner.host, address.port) if address.wildcard else address.resolve()
            self._network.security.require(address)
        except (OSError, UsageError) as error:
            self.problem = f"{text}: {error}"
            self._retry_at[text] = time.monotonic() + _RETRY_SECONDS
        else:
            self._dealers[text] = Dealer(self._network, address)

    def _resend(self, dealer: Dealer | None) -> None:
        for entry in self._open.values():
            if entry.dealer is dealer:
                self._send(entry)

    def _send(self, entry: OpenRequest) -> None:
        entry.sent = time.monotonic()
        entry.dealer = None
        if self.connected:
            group = entry.exchange.group
            entry.dealer = self.connected[(group + self._overdue[group]) % len(self.connected)]
            entry.dealer.send(entry.exchange.request())
