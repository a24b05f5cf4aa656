"""The learner's side of the protocol. Messages and the time go in; messages collect in `outbox`."""

from dataclasses import dataclass

import structlog

from rollcast_learner.checkpoints import Pedigree
from rollcast_learner.rollouts import Outgoing, Rollouts
from rollcast_proto import messages as m
from rollcast_proto.checks import Checks
from rollcast_proto.config import Config
from rollcast_proto.errors import ProtocolError, RollcastError, UsageError
from rollcast_proto.spaces import Array

log = structlog.get_logger()

GATHER_SECONDS = 30.0
"""The longest that the first leases wait for the workers that the learner was told to expect."""
SILENCE_SECONDS = 10.0
STALL_SECONDS = 330.0
"""A server that owes work and shows none for this long, plus a group's step timeouts, is given up."""


@dataclass
class Server:
    name: str
    contact: float
    admitted: bool = False  # its env matches the run's
    work: int = 0


@dataclass
class Replica:
    name: str
    contact: float
    address: str
    probed: bool = False
    sent: int = -1
    loaded: int = -1


class Coordinator:
    def __init__(
        self, incarnation: int, asked: Config, pedigree: Pedigree, expected: tuple[int, int], now: float
    ) -> None:
        """`asked` need not be resolved yet. `expected` is how many env servers and replicas are coming."""
        self._incarnation, self._asked, self.pedigree = incarnation, asked, pedigree
        self._expected, self._gather_until = expected, now + GATHER_SECONDS
        self.servers: dict[bytes, Server] = {}
        self.replicas: dict[bytes, Replica] = {}
        self.cuda: bool | None = None
        self.outbox: Outgoing = []
        self.rollouts: Rollouts | None = None
        self._start: m.Start | None = None
        self._versions: dict[int, Array] = {}
        self._inspection_crashes = 0
        self._admitted_any = False

    def begin(
        self, start: m.Start, versions: dict[int, Array], points: list[m.RestartPoint | None], now: float
    ) -> None:
        """The config is resolved and the weights exist: set the workers going."""
        self._start, self._versions = start, versions
        self._checks = Checks(start.config, start.spec, start.state_size)
        self.rollouts = Rollouts(start.config, max(versions), points, self.pedigree.repeatable, now)
        for peer in [*self.replicas, *(peer for peer, server in self.servers.items() if server.admitted)]:
            self._send(peer, start)

    def publish(self, versions: dict[int, Array], now: float) -> None:
        """An update is done. `versions` are the live ones."""
        assert self.rollouts is not None
        self.rollouts.trained(now)
        self._versions = versions
        for peer in self.replicas:
            self._feed(peer)

    def receive(self, peer: bytes, message: m.Message, now: float) -> bool:
        """False if the message is stale. Raises ProtocolError if it is malformed."""
        member = self.servers.get(peer) or self.replicas.get(peer)
        if member is None:
            return self._greet(peer, message, now)
        if isinstance(message, m.Leave):
            self.lost(peer, now, left=True)
            return True
        if message.incarnation != self._incarnation:
            return False
        member.contact = now
        if isinstance(member, Server):
            return self._from_server(peer, member, message, now)
        return self._from_replica(peer, member, message, now)

    def lost(self, peer: bytes, now: float, left: bool = False) -> None:
        """A worker is gone: by its own word if `left`, or else without one."""
        tell = log.info if left else log.warning
        if server := self.servers.pop(peer, None):
            groups = self.rollouts.leases.leave(peer) if self.rollouts else set()
            tell(f"an env server {'left' if left else 'was lost'}", server=server.name, groups=len(groups))
            self.pedigree.recoveries += bool(groups) and not left
            if groups:
                self._balance(now)
        elif replica := self.replicas.pop(peer, None):
            tell(f"a replica {'left' if left else 'was lost'}", replica=replica.name)
            if replica.loaded >= 0:
                self.pedigree.recoveries += not left
                self._list_replicas(*self.servers)

    def tick(self, now: float) -> None:
        if self.rollouts is not None:
            env = self._asked.env
            deadline = STALL_SECONDS + env.step_timeout * env.group_size
            for peer in self.rollouts.leases.stalled(self.rollouts.owed(), now, deadline):
                if self.addresses():
                    self._refuse(peer, f"it held groups for {deadline:.0f} s and did nothing with them.", now)
                else:
                    self.rollouts.leases.progress(peer, now)
            self._balance(now)

    def addresses(self) -> list[str]:
        return [replica.address for replica in self.replicas.values() if replica.loaded >= 0]

    def waiting_for(self, now: float) -> dict[str, str]:
        """What keeps the run from progressing, by kind."""
        rollouts, missing = self.rollouts, {}
        if not any(server.admitted for server in self.servers.values()):
            missing["env_server"] = "an env server"
        if not (self.addresses() if rollouts else self.replicas):
            missing["inference"] = "an inference replica"
        if missing:
            return missing
        if rollouts is None or not rollouts.leases.servers:
            return {
                "env_server": "an env server to reach a replica" if rollouts else "the policy to be built"
            }
        silent = [
            self.servers[peer].name for peer in rollouts.leases.stalled(rollouts.owed(), now, SILENCE_SECONDS)
        ]
        return {"progress": f"steps from the env server {', '.join(silent[:3])}"} if silent else {}

    def _greet(self, peer: bytes, message: m.Message, now: float) -> bool:
        if isinstance(message, m.ServerHello):
            self.servers[peer] = Server(message.name, now)
            self._send(
                peer, m.Inspect(env=self._asked.env, atari=self._asked.atari, probe=not self.pedigree.spec)
            )
        elif isinstance(message, m.ReplicaHello):
            self.replicas[peer] = Replica(message.name, now, message.address)
            self.cuda = message.cuda if self.cuda is None else self.cuda
            if self._start:
                self._send(peer, self._start)
        else:
            return False
        return True

    def _from_server(self, peer: bytes, server: Server, message: m.Message, now: float) -> bool:
        rollouts = self.rollouts if server.admitted else None
        match message:
            case m.Fragment() if rollouts:
                self._checks.fragment(message)
                outgoing = rollouts.accept(peer, message, now)
                self._send_all(outgoing or [])
                return outgoing is not None
            case m.Pulse() if rollouts:
                if message.work != server.work:
                    server.work = message.work
                    rollouts.leases.progress(peer, now)
            case m.Report() if not server.admitted:
                self._admit(peer, server, message, now)
            case m.Ready() if rollouts:
                rollouts.leases.join(peer, now)
                self._balance(now)
            case m.Blame():
                self._blame(message, now)
            case m.Failure() if server.admitted or self.pedigree.spec is None:
                raise (UsageError if message.usage else RollcastError)(message.reason)
            case m.Failure():
                self._refuse(peer, f"it cannot build the env: {message.reason}", now)
            case _:
                raise ProtocolError(f"{type(message).__name__} from an env server is out of place")
        return True

    def _from_replica(self, peer: bytes, replica: Replica, message: m.Message, now: float) -> bool:
        if isinstance(message, m.Ready) and self._start:
            self.pedigree.probe = self.pedigree.probe or message.probe
            if message.probe != self.pedigree.probe:
                self.pedigree.note("replicas compute different bits: their hardware or libraries differ")
            replica.probed = True
        elif isinstance(message, m.Loaded):
            if message.version != replica.sent:
                return False
            new, replica.loaded = replica.loaded < 0, message.version
            if new:
                log.info("a replica joined", replica=replica.name)
                self._list_replicas(*self.servers)
                self._balance(now)
        else:
            raise ProtocolError(f"{type(message).__name__} from a replica is out of place")
        self._feed(peer)
        return True

    def _admit(self, peer: bytes, server: Server, report: m.Report, now: float) -> None:
        known = self.pedigree
        if known.spec is None:
            known.spec, known.env_code, known.env_versions = report.spec, report.code, report.versions
            known.repeatable = report.unrepeatable is None
            if report.unrepeatable:
                known.note(f"the env is not repeatable: {report.unrepeatable}")
        if report.spec != known.spec:
            return self._refuse(
                peer, f"its env's spaces differ: it has {report.spec}, the run {known.spec}.", now
            )
        if report.code != known.env_code:
            if self._admitted_any or not self._asked.env.accept_new_code:
                reason = (
                    f"its copy of the env's code ({report.code}) differs from the run's ({known.env_code}). "
                    "Give it the same files. If the change is meant, resume the run with "
                    "--set env.accept_new_code=true."
                )
                return self._refuse(peer, reason, now)
            known.env_code = report.code
            known.note("the env's code was changed in mid-run")
        if report.versions != known.env_versions:
            known.note(f"env servers have different libraries: {report.versions} and {known.env_versions}")
        if report.fault:
            known.note(f"an env fault while it was being inspected: {report.fault[:200]}")
        server.admitted = self._admitted_any = True
        log.info("an env server joined", server=server.name)
        if self._start:
            self._send(peer, self._start)
            self._list_replicas(peer)

    def _blame(self, blame: m.Blame, now: float) -> None:
        log.warning("an env hung or crashed its server", group=blame.group, horizon=blame.horizon)
        if blame.group is None:
            self._inspection_crashes += 1
            if self._inspection_crashes > self._asked.env.max_faults and not self._admitted_any:
                raise RollcastError(f"the env hangs or crashes its server as it starts:\n{blame.traceback}")
        elif self.rollouts:
            self._send_all(self.rollouts.blame(blame, now))

    def _refuse(self, peer: bytes, reason: str, now: float) -> None:
        log.warning("turned an env server away", server=self.servers[peer].name, reason=reason)
        self._send(peer, m.Refused(reason=reason))
        self.lost(peer, now, left=True)

    def _balance(self, now: float) -> None:
        assert self.rollouts is not None
        servers, replicas = self._expected
        if len(self.rollouts.leases.servers) >= servers and len(self.addresses()) >= replicas:
            self._gather_until = now
        if now >= self._gather_until:
            self._send_all(self.rollouts.balance(now))

    def _feed(self, peer: bytes) -> None:
        """Send a replica the next live version that it lacks, one unacknowledged message at a time."""
        replica = self.replicas[peer]
        lacking = [version for version in self._versions if version > replica.sent]
        if replica.probed and replica.loaded == replica.sent and lacking:
            replica.sent = min(lacking)
            self._send(peer, m.Weights(version=replica.sent, values=self._versions[replica.sent]))

    def _list_replicas(self, *peers: bytes) -> None:
        message = m.Replicas(addresses=self.addresses())
        self._send_all([(peer, message) for peer in peers if self.servers[peer].admitted])

    def _send(self, peer: bytes, message: m.Message) -> None:
        message.incarnation = self._incarnation
        self.outbox.append((peer, message))

    def _send_all(self, outgoing: Outgoing) -> None:
        for peer, message in outgoing:
            self._send(peer, message)
