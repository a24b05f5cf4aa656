"""The processes of a run: how many of each kind there are, and what each is started with."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import structlog

from rollcast.flags import parse_changes
from rollcast.launch import services
from rollcast.launch.on_ray import RayCluster, RayTask
from rollcast.launch.options import Shares, TrainOptions, deadline_after, local_devices, quietened, ray_shares
from rollcast.launch.signals import pausing_together
from rollcast.placement import SMALL_WORK, Placement, find_placement
from rollcast.run_settings import given_names
from rollcast_config.offline import trains_offline
from rollcast_config.reading import find_saved_settings
from rollcast_config.resolve import with_exclusive_size
from rollcast_config.settings import check_settings, merge
from rollcast_learner.options import LearnerOptions
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.address import LOOPBACK, Address, Place
from rollcast_runtime.crashes import BUILD_SECONDS
from rollcast_runtime.machine import usable_cores
from rollcast_runtime.ports import HTTP, RANKS, WORKERS
from rollcast_runtime.processes import Child, ForkServer, Work, to_parent
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.service import ServiceOptions

log = structlog.get_logger()

Closable = TypeVar("Closable", Child, ForkServer, RayCluster)


class Layout:
    """Starts a run's processes, and registers them with `stack`. `relay` takes each line that they print."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        options: TrainOptions,
        relay: Callable[[str], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self.followers: list[Child | RayTask] = []
        self.workers: list[Child] = []
        self._settings = settings
        self._folder = folder.pinned()
        self._options = options
        self._relay = relay
        self._stack = stack
        self._deadline = deadline_after(options.max_time)
        self._children: list[Child] = []
        self._http_hosts: dict[Child, str] = {}
        self._listed: dict[Child, dict[str, Any]] = {}  # one that has ended keeps its entry
        self._env_servers = 0
        self._shares = Shares(0, 0)
        env = _env_settings(settings, folder)
        self.exclusive_groups = env["count"] // env["group_size"] if env.get("exclusive") else 0
        self._is_vector = bool(env.get("vector"))
        stack.enter_context(pausing_together(self._children))
        self._fork_server = self._closing(ForkServer(services.WITH_TORCH))
        self._torch_free_server: ForkServer | None = None

        self._service = replace(options.service, http=None)
        self._bind = options.bind or Address(LOOPBACK, 0)
        self.cluster = self._closing(RayCluster(options.ray)) if options.ray else None
        if self.cluster:
            self._bind = options.bind or Address(self.cluster.own_host, 0)
        if self.cluster or options.bind is None:  # on Ray, the key reaches the workers inside their tasks
            security = self._service.security.with_own_key(encrypts=self.cluster is not None)
            self._service = replace(self._service, security=security)

    def start(self) -> None:
        gpus, simulates_on_gpu = self._detect_gpus()
        options = self._options
        on_gpu = bool(gpus or "cuda" in options.device)
        self._own_inference = options.inference_servers is None and (simulates_on_gpu or not on_gpu)
        gpu = "cuda" if gpus else options.device
        self._own_device = gpu if self._own_inference and on_gpu else "cpu"
        replicas = options.inference_servers
        if replicas is None:  # with --bind, start one for any torch-free env servers that join
            replicas = int(not self._own_inference or options.bind is not None)
        cores = self.cluster.resources("CPU") if self.cluster else usable_cores()
        # A replica on a GPU mostly waits. Saving a core for it could leave one server with two groups, and
        # every horizon would then take twice as long.
        spare_cores = max(1, cores if self._own_inference or on_gpu else cores - replicas)
        if self.exclusive_groups or simulates_on_gpu:
            spare_cores = self.exclusive_groups or 1
        self._most_env_servers = spare_cores if options.env_servers is None else options.env_servers
        if self.exclusive_groups:  # every server opens the env, even one that then gets no group
            self._most_env_servers = min(self._most_env_servers, self.exclusive_groups)
        if trains_offline(self._settings, self._folder):
            self._most_env_servers = replicas = 0

        learner_devices, replica_devices = self._place(gpus, replicas)
        self._start_learners(learner_devices, replicas)
        for device in replica_devices:
            bind = None if self.cluster else Address(self._bind.host, 0)
            work = partial(services.run_inference, device=device, bind=bind)
            self._add_worker("inference", work, self._fork_server, self._shares.replica)
        # Until the first server has seen the env, nobody knows how many groups there will be.
        self.start_env_servers(options.env_servers or min(2, self._settings["env"].get("count", 2)))

    def start_env_servers(self, groups: int) -> None:
        """Start env servers until there is one for each group, or as many as the run may have."""
        while self._env_servers < min(groups, self._most_env_servers):
            self._env_servers += 1
            if not (self._own_inference or self._torch_free_server):
                self._torch_free_server = self._closing(ForkServer(services.WITHOUT_TORCH))
            work = partial(
                services.run_env_server, own_inference=self._own_inference, device=self._own_device
            )
            self._add_worker("env-server", work, self._torch_free_server or self._fork_server, gpus=0)

    def start_evaluator(self) -> Child:
        work = partial(services.run_evaluator, self._service, self._folder)
        return self._start("evaluator", work, self._fork_server)

    def start_final_check(self, seconds: float) -> Child:
        work = partial(services.run_final_check, self._service, self._folder, seconds)
        return self._start("evaluator", work, self._fork_server)

    @property
    def steps_envs_here(self) -> bool:
        """Whether this machine has env servers, and so can make the env."""
        return self._env_servers > 0 and self.cluster is None

    def pass_ports(self) -> None:
        """Pass the ports that rank 0 has reported on to the workers and the other learners."""
        for_workers, for_ranks = self.learner.port(WORKERS), self.learner.port(RANKS)
        tasks = self.cluster.workers if self.cluster else []
        workers: list[Child | RayTask] = [*self.workers, *tasks]
        for worker in workers:
            worker.tell_port(for_workers)
        for follower in self.followers:
            follower.tell_port(for_ranks)

    def listing(self) -> list[dict[str, Any]]:
        """The content of services.json: every service that has reported its HTTP port.

        A restarted service is listed with its new process id at once, and its old address until it reports
        again.
        """
        listed = []
        for child, host in self._http_hosts.items():
            if port := child.port(HTTP):
                self._listed[child] = {"http": str(Address(host, port).local())}
            also_replica = child.role == "env-server" and self._own_inference
            roles = (child.role, "inference") if also_replica else (child.role,)
            listed += [
                {"role": role, "pid": child.pid, **self._listed[child]}
                for role in roles
                if child in self._listed
            ]
        return listed

    def _detect_gpus(self) -> tuple[int, bool]:
        """The number of GPUs to use, and whether the env runs on one.

        A child process finds out, since a process that has opened the GPU driver cannot be forked.
        """
        options = self._options
        if self.cluster or options.device == "cpu":
            spreads = self.cluster is not None and options.device in ("auto", "cuda")
            return self.cluster.resources("GPU") if self.cluster and spreads else 0, False
        weighs = options.device == "auto" and options.learners == 1
        looks_at_env = (weighs or self._is_vector) and options.env_servers != 0
        work = partial(_send_gpus, self._settings, self._folder, looks_at_env)
        given = given_names(self._settings)
        gpus = 0
        placement = Placement(suits_gpu=True, simulates_on_gpu=False)
        child = Child("GPU count", work, self._fork_server, given=given, relay=self._relay)
        with contextlib.closing(child), contextlib.suppress(EOFError):
            gpus = child.connection.recv() if child.has_spoken(60.0) else 0
            if gpus and child.has_spoken(BUILD_SECONDS):
                placement = child.connection.recv()
        if weighs and not placement.suits_gpu:
            log.info(SMALL_WORK)
            self._options = replace(options, device="cpu")
            return 0, False
        return (0 if ":" in options.device else gpus), placement.simulates_on_gpu

    def _place(self, gpus: int, replicas: int) -> tuple[list[str], list[str]]:
        """The device of each learner, and of each replica."""
        device, learners = self._options.device, self._options.learners
        if self.cluster is None:
            return local_devices(device, gpus, learners, replicas)
        # Ray shows each task its own GPU alone. Rank 0 writes the folder, so it stays on this machine.
        if not (gpus and self.cluster.has_gpu_here()):
            self._shares = ray_shares(gpus, 0, replicas)._replace(learner=0)
            return ["cpu" if device == "auto" else device] * learners, [device] * replicas
        self._shares = ray_shares(gpus, learners, replicas)
        return [device] * learners, [device] * replicas

    def _start_learners(self, devices: list[str], replicas: int) -> None:
        places = self._places()
        options = LearnerOptions(
            settings=self._settings,
            folder=self._folder,
            bind=self._bind,
            device=devices[0],
            deadline=self._deadline,
            expected=(self._most_env_servers, replicas),
            changes=parse_changes(self._options.change),
            place=places[0] if places else None,
        )
        variables = {}
        if self.cluster and self._shares.learner:
            variables["CUDA_VISIBLE_DEVICES"] = self.cluster.reserve_gpu_here(self._shares.learner)
        work = partial(
            services.run_learner, options=options, parent_has_callbacks=bool(self._options.callbacks)
        )
        service = replace(self._service, http=self._options.service.http)
        self.learner = self._start_service("learner", work, service, self._fork_server, variables)
        for place, device in zip(places[1:], devices[1:], strict=True):
            work = partial(services.run_follower, place=place, device=device)
            if self.cluster:  # Ray does not restart it, since all must start together
                task = self.cluster.submit(
                    "learner", partial(work, self._service), 1, self._shares.learner, 0
                )
                self.followers.append(task)
            else:
                self.followers.append(self._start_service("learner", work, self._service, self._fork_server))

    def _places(self) -> list[Place]:
        """Each learner's rank and rendezvous address, or an empty list for a single learner."""
        if (size := self._options.learners) == 1:
            return []
        store = Address(self.cluster.own_host if self.cluster else LOOPBACK, 0)
        return [Place(rank, size, *((0, 1) if self.cluster else (rank, size)), store) for rank in range(size)]

    def _add_worker(self, role: str, work: Callable[..., int], server: ForkServer, gpus: float) -> None:
        service = quietened(self._service)
        if self.cluster is None:
            work = partial(work, learner=self._bind.local())
            return self.workers.append(self._start_service(role, work, service, server))
        learner = Address(self.cluster.own_host, self._bind.port) if self._bind.wildcard else self._bind
        self.cluster.workers.append(self.cluster.submit(role, partial(work, service, learner), 1, gpus))

    def _start_service(
        self,
        role: str,
        work: Callable[[ServiceOptions], int],
        service: ServiceOptions,
        server: ForkServer,
        variables: dict[str, str] | None = None,
    ) -> Child:
        http = service.http or Address(LOOPBACK, 0)
        child = self._start(role, partial(work, replace(service, http=http)), server, variables)
        self._http_hosts[child] = http.host
        return child

    def _start(
        self, role: str, work: Work, server: ForkServer, variables: dict[str, str] | None = None
    ) -> Child:
        given = given_names(self._settings)
        child = Child(role, work, server, given=given, variables=variables, relay=self._relay)
        self._children.append(self._closing(child))
        return child

    def _closing(self, thing: Closable) -> Closable:
        self._stack.callback(thing.close)
        return thing


def _env_settings(settings: Settings, folder: RunFolder) -> Settings:
    """The env settings that decide the layout. A resumed run keeps any that are not given again."""
    saved: Settings = {}
    with contextlib.suppress(UsageError):  # the learner takes the settings from the checkpoint
        saved = check_settings({"env": find_saved_settings(folder.path).get("env")})
    return dict(with_exclusive_size(merge(saved, {"env": settings["env"]}))["env"])


def _send_gpus(settings: Settings, folder: RunFolder, looks_at_env: bool) -> None:
    from rollcast_policy.devices import usable_gpus

    to_parent().send(gpus := usable_gpus())
    if gpus and looks_at_env:
        to_parent().send(find_placement(settings, folder))
    os._exit(0)  # an orderly exit would take a core from the run as it starts
