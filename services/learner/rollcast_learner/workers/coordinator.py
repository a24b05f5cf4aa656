"""The learner's side of the protocol, as a state machine. Outgoing messages collect in `outbox`."""

from dataclasses import dataclass

import structlog

from rollcast_config.algorithms import own_tables
from rollcast_config.timeline import Timeline
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.workers.rollouts import Outgoing, Rollouts
from rollcast_proto import messages as m
from rollcast_proto.checks import Checks
from rollcast_proto.config import Config
from rollcast_proto.errors import NoSuchAttribute, ProtocolError, RollcastError, UsageError
from rollcast_proto.schema import Schema

log = structlog.get_logger()

MOST_WARNINGS = 5
GATHER_SECONDS = 30.0
"""The longest that the first leases wait for the workers that the learner was told to expect."""
SILENCE_SECONDS = 10.0
STALL_SECONDS = 330.0
"""A server with work to do is dropped after this long without progress, plus a group's step timeouts."""


@dataclass
class JoinedServer:
    name: str
    contact: float
    admitted: bool = False  # its env matches the run's
    ready: bool = False  # it has had a replica to ask
    failure: str | None = None  # why it could not build the env
    work: int = 0


@dataclass
class JoinedReplica:
    name: str
    contact: float
    address: str | None  # None if it is an env server's own
    probed: bool = False
    sent: int = -1
    loaded: int = -1


def start_message(schema: Schema, replica: bool) -> m.Start:
    settings, tables = m.worker_settings(schema.config, replica), own_tables(schema.config) if replica else {}
    return m.Start(settings=settings, spec=schema.spec, outputs=schema.outputs, tables=tables)


class Coordinator:
    def __init__(
        self, incarnation: int, asked: Config, provenance: Provenance, expected: tuple[int, int], now: float
    ) -> None:
        """`asked` need not be resolved yet. `expected` is how many env servers and replicas are coming."""
        self._incarnation = incarnation
        self._config = asked
        self.provenance = provenance
        self._expected = expected
        self._gather_until = now + GATHER_SECONDS
        self.servers: dict[bytes, JoinedServer] = {}
        self.replicas: dict[bytes, JoinedReplica] = {}
        self.cuda: bool | None = None
        self.needs_workers = True
        self.outbox: Outgoing = []
        self.faults: list[m.Fault | m.CrashReport] = []  # with histories, for the run's folder
        self.rollouts: Rollouts | None = None
        self._starts: dict[bool, m.Start] = {}  # by whether the worker is a replica
        self._versions: dict[int, m.Weights] = {}
        self._inspection_crashes = 0
        self._admitted_any = False
        self._warned: set[str] = set()

    def begin(
        self,
        schema: Schema,
        versions: dict[int, m.Weights],
        points: list[m.RestartPoint | None],
        now: float,
        timeline: Timeline | None = None,
    ) -> None:
        """Start the workers, once the config is resolved and the weights exist."""
        self._config = config = schema.config
        self._versions = versions
        self._starts = {replica: start_message(schema, replica) for replica in (False, True)}
        self._checks = Checks(schema)
        self.rollouts = Rollouts(
            config, max(versions), points, self.provenance, now, timeline or Timeline(config)
        )
        for peer in self.replicas | self.servers:
            self._start(peer)

    def publish(self, versions: dict[int, m.Weights], now: float) -> None:
        """Send the live `versions` to the replicas after an update."""
        assert self.rollouts is not None
        self.rollouts.trained(now)
        self._versions = versions
        for peer in self.replicas:
            self._send_weights(peer)

    def receive(self, peer: bytes, message: m.Message, now: float) -> bool:
        """Handle a message. Returns False if it is stale, and raises ProtocolError if it is malformed."""
        server, replica = self.servers.get(peer), self.replicas.get(peer)
        if server is None and replica is None:
            return self._register(peer, message, now)
        if isinstance(message, m.Leave):
            self.lost(peer, now, left=True)
            return True
        if message.incarnation != self._incarnation:
            return False
        for member in (server, replica):
            if member is not None:
                member.contact = now
        if isinstance(message, m.Failure) and message.unfit:
            self._refuse(peer, f"it cannot serve this run: {message.reason}", now)
            return True
        if replica and (server is None or isinstance(message, m.Ready | m.Loaded)):
            return self._from_replica(peer, replica, message, now)
        assert server is not None
        return self._from_server(peer, server, message, now)

    def lost(self, peer: bytes, now: float, left: bool = False) -> None:
        """Remove a worker. With `left`, it went on purpose, so this counts as no recovery."""
        tell = log.info if left else log.warning
        replica = self.replicas.pop(peer, None)
        if server := self.servers.pop(peer, None):
            groups = self.rollouts.leases.leave(peer) if self.rollouts else set()
            tell(f"an env server {'left' if left else 'was lost'}", server=server.name, groups=len(groups))
            self.provenance.recoveries += bool(groups) and not left
            if groups:
                self._balance(now)
        elif replica:
            tell(f"a replica {'left' if left else 'was lost'}", replica=replica.name)
            if replica.loaded >= 0:
                self.provenance.recoveries += not left
                self._list_replicas(*self.servers)

    def tick(self, now: float) -> None:
        if (rollouts := self.rollouts) is None:
            if self.servers and all(failures := [server.failure for server in self.servers.values()]):
                raise RollcastError(failures[0])
            return
        env, owed = self._config.env, rollouts.owed()
        deadline = STALL_SECONDS + env.step_timeout * env.group_size
        for peer in rollouts.leases.stalled(owed, now, deadline):
            if self._can_act(peer):
                self._refuse(peer, f"it held groups for {deadline:.0f} s and did nothing with them.", now)
            else:
                rollouts.leases.progress(peer, now)
        for peer in rollouts.leases.stalled(owed, now, SILENCE_SECONDS):
            if not self._can_act(peer) and any(map(self._can_act, rollouts.leases.servers)):
                log.warning(
                    "an env server has no replica, so others take its groups", server=self.servers[peer].name
                )
                self._send_all(rollouts.dismiss(peer))
        self._balance(now)

    def addresses(self) -> list[str]:
        return [r.address for r in self.replicas.values() if r.address is not None and r.loaded >= 0]

    def waiting_for(self, now: float) -> dict[str, str]:
        """What keeps the run from progressing, by kind."""
        if not self.needs_workers:
            return {}
        rollouts, missing = self.rollouts, {}
        if not any(server.admitted for server in self.servers.values()):
            missing["env_server"] = "an env server"
        if not (self._loaded_replicas() if rollouts else self.replicas):
            missing["inference"] = "an inference replica"
        if missing:
            return missing
        if rollouts is None or not rollouts.leases.servers:
            what = "an env server to reach a replica" if rollouts else "the policy to be built"
            return {"env_server": what}
        if self._config.env.exclusive and len(rollouts.leases.servers) < self._config.groups:
            return {"env_server": f"{self._config.groups} env servers, one for each exclusive env"}
        stalled = rollouts.leases.stalled(rollouts.owed(), now, SILENCE_SECONDS)
        silent = [self.servers[peer].name for peer in stalled]
        return {"progress": f"steps from the env server {', '.join(silent[:3])}"} if silent else {}

    def _loaded_replicas(self) -> int:
        return sum(replica.loaded >= 0 for replica in self.replicas.values())

    def _can_act(self, server: bytes) -> bool:
        return server in self.replicas or bool(self.addresses())

    def _register(self, peer: bytes, message: m.Message, now: float) -> bool:
        if isinstance(message, m.ServerHello):
            self.servers[peer] = JoinedServer(message.name, now)
            if message.own_inference:
                self.replicas[peer] = JoinedReplica(message.name, now, None)
                self.cuda = message.cuda if self.cuda is None else self.cuda
            self._send(
                peer, m.Inspect(settings=m.worker_settings(self._config), probe=not self.provenance.spec)
            )
        elif isinstance(message, m.ReplicaHello):
            self.replicas[peer] = JoinedReplica(message.name, now, message.address)
            self.cuda = message.cuda if self.cuda is None else self.cuda
            self._start(peer)
        else:
            return False
        return True

    def _from_server(self, peer: bytes, server: JoinedServer, message: m.Message, now: float) -> bool:
        rollouts = self.rollouts if server.admitted else None
        match message:
            case m.Fragment() if rollouts:
                self._checks.fragment(message)
                outgoing = rollouts.accept(peer, message, now)
                self._send_all(outgoing or [])
                if outgoing is not None:
                    self._note_files_and_warnings(message)
                return outgoing is not None
            case m.Heartbeat() if rollouts:
                if message.work != server.work:
                    server.work = message.work
                    rollouts.leases.progress(peer, now)
            case m.Report() if not server.admitted:
                self._admit(peer, server, message, now)
            case m.Ready() if rollouts:
                server.ready = True
                rollouts.leases.join(peer, now)
                self._balance(now)
            case m.Fault() if rollouts:
                self._checks.history(message.group, message.history)
                self.faults.append(message)
            case m.Overflow() if rollouts:
                rollouts.note_overflow(peer, message)
            case m.CrashReport():
                self._note_crash(message, now)
            case m.Failure() if server.admitted or self.provenance.spec is None:
                # Wait for the other servers, which may find the cause, such as an exclusive env.
                server.failure = message.reason
                if message.attributes:
                    raise NoSuchAttribute(message.reason, message.attributes)
                if server.admitted or message.usage or all(other.failure for other in self.servers.values()):
                    raise (UsageError if message.usage else RollcastError)(message.reason)
            case m.Failure():
                self._refuse(peer, f"it cannot build the env: {message.reason}", now)
            case _:
                raise ProtocolError(f"{type(message).__name__} from an env server is out of place")
        return True

    def _from_replica(self, peer: bytes, replica: JoinedReplica, message: m.Message, now: float) -> bool:
        if isinstance(message, m.Ready) and self._starts:
            if refusal := self.provenance.admit_code(message.files, self._config.env.accept_new_code):
                self._refuse(peer, refusal, now)
                return True
            self.provenance.probe = self.provenance.probe or message.probe
            if message.probe != self.provenance.probe:
                self.provenance.note("replicas compute different bits: their hardware or libraries differ")
            replica.probed = True
        elif isinstance(message, m.Loaded):
            if message.version != replica.sent:
                return False
            new = replica.loaded < 0
            replica.loaded = message.version
            if new:
                self._activate_replica(peer, replica, now)
        elif isinstance(message, m.Failure) and replica.loaded >= 0:
            raise RollcastError(message.reason)
        else:
            raise ProtocolError(f"{type(message).__name__} from a replica is out of place")
        self._send_weights(peer)
        return True

    def _note_files_and_warnings(self, fragment: m.Fragment) -> None:
        if fragment.files:
            self.provenance.add_late_code(fragment.files)
        for warning in set(fragment.warnings) - self._warned:
            if len(self._warned) < MOST_WARNINGS:
                self._warned.add(warning)
                log.warning(warning)

    def _activate_replica(self, peer: bytes, replica: JoinedReplica, now: float) -> None:
        """Start using a replica that has its first weights, and lease groups to the servers it can answer."""
        assert self.rollouts is not None
        if replica.address is None:
            served = [peer] if self.servers[peer].admitted else []
        else:
            log.info("a replica joined", replica=replica.name)
            self._list_replicas(*self.servers)
            served = [peer for peer, server in self.servers.items() if server.ready]
        for server in served:
            self.rollouts.leases.join(server, now)
        self._balance(now)

    def _start(self, peer: bytes) -> None:
        if self._starts and (peer not in self.servers or self.servers[peer].admitted):
            known = self.provenance
            replays = known.repeatable and not known.lasting and self._config.env.replay
            start = self._starts[peer in self.replicas]
            self._send(peer, start.model_copy(update={"waiting": known.waiting, "replays": replays}))

    def _admit(self, peer: bytes, server: JoinedServer, report: m.Report, now: float) -> None:
        if refusal := self.provenance.admit(report, self._config.env.accept_new_code):
            return self._refuse(peer, refusal, now)
        for other, failure in [(other, s.failure) for other, s in self.servers.items() if s.failure]:
            self._refuse(other, f"it cannot build the env: {failure}", now)
        server.admitted = self._admitted_any = True
        log.info("an env server joined", server=server.name)
        if self._starts:
            self._start(peer)
            self._list_replicas(peer)

    def _note_crash(self, crash: m.CrashReport, now: float) -> None:
        if crash.group is None:
            log.warning("an env hung or crashed its server as it was inspected")
            self._inspection_crashes += 1
            if self._inspection_crashes > self._config.env.max_faults and not self._admitted_any:
                raise RollcastError(f"the env hangs or crashes its server as it starts:\n{crash.traceback}")
        elif self.rollouts:
            if crash.traceback and (waiting := self.provenance.waiting) and not waiting.is_async:
                waiting.hazard = "it has crashed its server"  # so that the next crash costs one env
            if crash.history is not None and self.rollouts.is_envs_fault(crash):
                self._checks.history(crash.group, crash.history)
                self.faults.append(crash)
            self._send_all(self.rollouts.note_crash(crash, now))

    def _refuse(self, peer: bytes, reason: str, now: float) -> None:
        if peer in self.servers:
            log.warning("turned an env server away", server=self.servers[peer].name, reason=reason)
        else:
            log.warning("turned a replica away", replica=self.replicas[peer].name, reason=reason)
        self._send(peer, m.Refused(reason=reason))
        self.lost(peer, now, left=True)

    def _balance(self, now: float) -> None:
        assert self.rollouts is not None
        servers, replicas = self._expected
        servers = min(servers, self._config.groups)
        if len(self.rollouts.leases.servers) >= servers and self._loaded_replicas() >= replicas:
            self._gather_until = now
        if now >= self._gather_until:
            self._send_all(self.rollouts.balance(now))

    def _send_weights(self, peer: bytes) -> None:
        """Send a replica the next live version that it lacks, one unacknowledged message at a time."""
        replica = self.replicas[peer]
        lacking = [version for version in self._versions if version > replica.sent]
        if replica.probed and replica.loaded == replica.sent and lacking:
            weights = self._versions[min(lacking)]
            self._send(peer, weights if replica.sent < 0 else weights.without_frozen())
            replica.sent = weights.version

    def _list_replicas(self, *peers: bytes) -> None:
        message = m.Replicas(addresses=self.addresses())
        for peer in peers:
            if self.servers[peer].admitted and peer not in self.replicas:
                self._send(peer, message)

    def _send(self, peer: bytes, message: m.Message) -> None:
        message.incarnation = self._incarnation
        self.outbox.append((peer, message))

    def _send_all(self, outgoing: Outgoing) -> None:
        for peer, message in outgoing:
            self._send(peer, message)
