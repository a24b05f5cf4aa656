"""The assignment of groups to env servers, as a state machine with no sockets and no clock."""

import heapq
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

SPEED_MARGIN = 1.5
"""A server's speed is ignored unless it is this many times faster or slower than the median."""
SPEED_SECONDS = 10.0
"""How long a server is timed before its speed counts. A move costs a replay, so noise must not cause one."""


class LeaseChange(NamedTuple):
    """An order that grants `group` to `server` under `lease`, or that revokes it."""

    server: bytes
    group: int
    lease: int
    grant: bool


@dataclass
class Holder:
    progressed: float
    groups: set[int] = field(default_factory=set)
    busy_seconds: float = 0.0
    busy_steps: float = 0.0
    first_timed: float | None = None

    @property
    def speed(self) -> float | None:
        """Env steps per second of stepping time, as a moving average."""
        return self.busy_steps / self.busy_seconds if self.busy_seconds else None


class LeaseTable:
    def __init__(self, groups: int, one_each: bool = False) -> None:
        """With `one_each`, no server is given more than one group."""
        self._one_each = one_each
        self.servers: dict[bytes, Holder] = {}
        self._holder: list[bytes | None] = [None] * groups
        self._lease = [0] * groups
        self._moves: dict[int, bytes] = {}

    def holds(self, server: bytes, group: int, lease: int) -> bool:
        return self._holder[group] == server and self._lease[group] == lease

    def join(self, server: bytes, now: float) -> None:
        self.servers.setdefault(server, Holder(now))

    def leave(self, server: bytes) -> set[int]:
        """Remove a server, and return the groups that it held."""
        groups = self.servers.pop(server).groups if server in self.servers else set()
        for group in groups:
            self._holder[group] = None
        return groups

    def dismiss(self, server: bytes) -> list[LeaseChange]:
        """Remove a server that is still connected, and return the orders that revoke its groups."""
        return [
            LeaseChange(server, group, self._lease[group], grant=False)
            for group in sorted(self.leave(server))
        ]

    def progress(self, server: bytes, now: float) -> None:
        if server in self.servers:
            self.servers[server].progressed = now

    def plan(self, now: float, unstarted: set[int], pinned: set[int]) -> list[LeaseChange]:
        """Lease every free group, and plan the fewest moves that balance the load.

        `unstarted` groups have no state, so they move at once. `pinned` groups cannot be replayed, so they
        stay. The others move at their next horizon boundary.
        """
        self._moves = {}
        if not self.servers:
            return []
        free = [group for group, holder in enumerate(self._holder) if holder is None]
        if self._one_each:
            idle = [server for server, holder in self.servers.items() if not holder.groups]
            return [order for pair in zip(free, idle, strict=False) for order in self._assign(*pair, now)]
        cost = self._costs(now)
        load = {server: len(holder.groups) for server, holder in self.servers.items()}
        # A heap of the servers, by the time that each would need with one more group.
        takers = [((load[server] + 1) * cost[server], rank, server) for rank, server in enumerate(load)]
        heapq.heapify(takers)

        def take() -> bytes:
            _, rank, server = takers[0]
            load[server] += 1
            heapq.heapreplace(takers, ((load[server] + 1) * cost[server], rank, server))
            return server

        # Give each server consecutive groups, which have different slots and so can share a forward pass.
        orders = []
        for group, taker in zip(free, sorted(take() for _ in free), strict=True):
            orders += self._assign(group, taker, now)
        movable = {
            server: sorted(g for g in holder.groups if g in unstarted or g not in pinned)
            for server, holder in self.servers.items()
        }
        givers = [(-load[server] * cost[server], server) for server in load if movable[server]]
        heapq.heapify(givers)
        while givers and takers[0][0] * 1.001 < -givers[0][0]:
            _, giver = heapq.heappop(givers)
            group, taker = movable[giver].pop(), take()
            if group in unstarted:
                orders += self._assign(group, taker, now)
            else:
                self._moves[group] = taker
            load[giver] -= 1
            if movable[giver]:
                heapq.heappush(givers, (-load[giver] * cost[giver], giver))
        return orders

    def finished(
        self, group: int, steps: int, seconds: float, now: float, movable: bool
    ) -> list[LeaseChange]:
        """A group has reached a horizon's boundary: note its holder's speed, and move it if planned."""
        server = self._holder[group]
        assert server is not None
        holder = self.servers[server]
        holder.progressed = now
        holder.busy_seconds = 0.95 * holder.busy_seconds + seconds
        holder.busy_steps = 0.95 * holder.busy_steps + steps
        if holder.first_timed is None:
            holder.first_timed = now
        taker = self._moves.pop(group, None)
        return self._assign(group, taker, now) if movable and taker and taker in self.servers else []

    def renew(self, group: int, now: float) -> list[LeaseChange]:
        """Have a group's holder start it again, under a new lease."""
        server = self._holder[group]
        return self._assign(group, server, now) if server is not None else []

    def stalled(self, owed: set[int], now: float, deadline: float) -> list[bytes]:
        """The servers that hold a group in `owed`, and have made no progress for `deadline` seconds."""
        for holder in self.servers.values():
            if not holder.groups & owed:
                holder.progressed = now
        return [server for server, holder in self.servers.items() if now - holder.progressed > deadline]

    def _assign(self, group: int, server: bytes, now: float) -> list[LeaseChange]:
        orders = []
        if (old := self._holder[group]) is not None:
            self.servers[old].groups.remove(group)
            orders.append(LeaseChange(old, group, self._lease[group], grant=False))
        self._holder[group] = server
        self._lease[group] += 1
        self.servers[server].groups.add(group)
        self.servers[server].progressed = now
        return [*orders, LeaseChange(server, group, self._lease[group], grant=True)]

    def _costs(self, now: float) -> dict[bytes, float]:
        """Each server's time for a group, as a multiple of the median's."""
        speeds = {
            server: speed
            for server, holder in self.servers.items()
            if (speed := holder.speed) and holder.first_timed is not None
            if now - holder.first_timed >= SPEED_SECONDS
        }
        costs = dict.fromkeys(self.servers, 1.0)
        median = statistics.median_high(speeds.values()) if speeds else 1.0
        for server, speed in speeds.items():
            if not 1 / SPEED_MARGIN < median / speed < SPEED_MARGIN:
                costs[server] = median / speed
        return costs
