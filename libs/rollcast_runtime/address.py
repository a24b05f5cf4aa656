"""HOST:PORT addresses, and a learner's rank among several learners."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from typing import NamedTuple

from rollcast_proto.errors import UsageError
from rollcast_runtime import system

ANY_HOST = "0.0.0.0"
LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, flag: str = "an address") -> "Address":
        host, colon, port = text.removeprefix("tcp://").rpartition(":")
        if not (colon and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
            raise UsageError(f"{flag} must be HOST:PORT, such as 127.0.0.1:5555, not {text!r}.")
        return cls(ANY_HOST if host in ("", "*") else host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if self.ipv6 else f"{self.host}:{self.port}"

    @property
    def ipv6(self) -> bool:
        return ":" in self.host

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if self.ipv6 else socket.AF_INET

    @property
    def wildcard(self) -> bool:
        return self.host in (ANY_HOST, "::")

    @property
    def loopback(self) -> bool:
        """Whether this is a loopback address. Names are not resolved, so only `localhost` counts."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def resolve(self) -> "Address":
        """Resolve the host name, preferring IPv4. This blocks, and may raise OSError."""
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except UnicodeError as error:
            raise OSError(str(error)) from None
        best = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Address(str(best[4][0]), self.port)

    def local(self) -> "Address":
        """The address at which this machine can connect to a socket bound to this one."""
        return Address("::1" if self.ipv6 else LOOPBACK, self.port) if self.wildcard else self


def host_towards(peer: Address) -> str:
    """This machine's address on the route to a resolved `peer`. No packet is sent."""
    with socket.socket(peer.family, socket.SOCK_DGRAM) as probe:
        probe.connect((peer.host, peer.port or 1))  # any port has the same route, but macOS refuses 0
        return str(probe.getsockname()[0])


def cannot_listen(address: Address, flag: str, reason: object) -> UsageError:
    return UsageError(f"cannot listen on {address}: {reason}. Free that port, or give another with {flag}.")


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int  # among the learners on its host
    local_size: int
    store: Address  # the rendezvous store; with port 0, rank 0 chooses the port
    store_is_torchruns: bool = False  # otherwise rank 0 hosts it

    def __post_init__(self) -> None:
        if not system.HAS_COLLECTIVES:
            raise UsageError(
                "several learners need Linux or macOS. Start one, which computes every shard by itself."
            )

    @classmethod
    def from_torchrun(cls) -> "Place | None":
        variables = os.environ
        is_complete = {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= {*variables}
        if not is_complete or variables.get("WORLD_SIZE", "1") == "1":
            return None
        return cls(
            rank=int(variables["RANK"]),
            size=int(variables["WORLD_SIZE"]),
            local_rank=int(variables.get("LOCAL_RANK", 0)),
            local_size=int(variables.get("LOCAL_WORLD_SIZE", 1)),
            store=Address(variables["MASTER_ADDR"], int(variables["MASTER_PORT"])),
            store_is_torchruns=variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )


def require_shards(shards: int, learners: int) -> None:
    if shards % learners:
        raise UsageError(
            f"{learners} learners cannot share learner.shards = {shards}. Start a number that divides it, "
            f"or begin a run with --set learner.shards={learners}, or a multiple of that."
        )
