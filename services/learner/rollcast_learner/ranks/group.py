"""How the ranks find each other, and their collectives: gloo on CPUs, NCCL on GPUs. Nothing is pickled."""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import structlog
import torch
from prometheus_client import CollectorRegistry
from torch import Tensor, distributed

from rollcast_learner.algorithms.ranks import Ranks
from rollcast_learner.algorithms.thread_pool import thread_pool
from rollcast_proto.errors import RollcastError, UsageError
from rollcast_runtime.address import Address, Place, cannot_listen, host_towards
from rollcast_runtime.health import Health
from rollcast_runtime.machine import usable_cores
from rollcast_runtime.ports import RANKS, listen, with_known_port

log = structlog.get_logger()
T = TypeVar("T")

_FAILURE = "failure"
RENDEZVOUS_SECONDS = 600.0
_POLL_SECONDS = 0.02


class RankLost(RollcastError):
    """Another learner has died or hangs. All must start again, from the checkpoint."""


class RankGroup(Ranks):
    """All the ranks. A call raises RankLost if a rank has died, or keeps the others waiting for `timeout`."""

    def __init__(self, place: Place, device: torch.device, timeout: float) -> None:
        self.rank = place.rank
        self.size = place.size
        self.timeout = timeout
        self._place = place
        self._inboxes: dict[int, Tensor] = {}  # by size
        self._last_join: Any = None
        self._store: distributed.Store | None = None
        thread_pool.most_helpers = max(1, usable_cores() // place.local_size) - 1
        if not place.store.loopback and not place.rank:
            log.warning(
                "the learners talk over torch.distributed, which has no keys. Keep their network private"
            )
        with self.watching():
            self._store = meet(place, timeout)
            self._notes = self.new_channel("notes")
            if len(kinds := set(self.gather(device.type))) > 1:
                raise UsageError("some learners have a GPU, and some have none. Give all the same --device.")
            self._gradients = self._nccl(device) if "cuda" in kinds else self._notes

    def deal(self, flat: Tensor) -> Sequence[Tensor]:
        if len(flat) not in self._inboxes:
            self._inboxes[len(flat)] = torch.empty_like(flat)
        inbox = self._inboxes[len(flat)]
        with self.watching():
            self._gradients.alltoall_base(inbox, flat, [], [], distributed.AllToAllOptions()).wait()
        self.sent_bytes += flat.nbytes // self.size * (self.size - 1)
        return inbox.chunk(self.size)

    def join(self, part: Tensor, flat: Tensor) -> None:
        with self.watching():
            self._last_join = self._gradients._allgather_base(flat, part)
            self._last_join.wait()
        self.sent_bytes += part.nbytes * (self.size - 1)

    def confirm(self) -> None:
        """Raise any error of the last `join`. With a timeout, NCCL's `wait` blocks this thread too."""
        work, self._last_join = self._last_join, None
        if work is not None:
            with self.watching():
                work.wait(timedelta(seconds=self.timeout))

    def gather(self, value: Any) -> list[Any]:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = self.gather_tensors(self._notes, torch.tensor([len(text)]))
        padded = torch.full((int(lengths.max()),), ord(" "), dtype=torch.uint8)
        padded.numpy()[: len(text)] = text
        return [json.loads(row.tobytes()) for row in self.gather_tensors(self._notes, padded).numpy()]

    def gather_tensors(self, channel: Any, own: Tensor) -> Tensor:
        """All-gather a tensor, with a new first axis for the ranks."""
        every = own.new_empty(self.size, *own.shape)
        with self.watching():
            channel.allgather([list(every)], [own]).wait()
        return every

    def new_channel(self, name: str) -> Any:
        """A new gloo process group, which only one thread may use at a time."""
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timedelta(seconds=self.timeout)
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interface.partition(",")[0])]
        else:  # the address that leads to rank 0, which on one machine is loopback
            options._devices = [gloo.create_device(hostname=host_towards(self._place.store.resolve()))]
        assert self._store is not None
        with self.watching():
            return gloo(distributed.PrefixStore(name, self._store), self.rank, self.size, options)

    def fail(self, error: RollcastError) -> None:
        """Leave an error for rank 0 to end the run with, once it finds this rank gone."""
        assert self._store is not None
        with contextlib.suppress(RuntimeError):
            self._store.set(_FAILURE, f"{error.exit_status}rank {self.rank}: {error}")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Turn torch's distributed errors into RankLost, or into the error that another rank reported."""
        try:
            yield
        except RollcastError:
            raise
        except RuntimeError as error:
            raise self._failure() or RankLost(str(error).partition("\n")[0]) from None

    def _failure(self) -> RollcastError | None:
        with contextlib.suppress(RuntimeError):
            if not self.rank and self._store is not None and self._store.check([_FAILURE]):
                text = self._store.get(_FAILURE).decode()
                return (UsageError if int(text[0]) == UsageError.exit_status else RollcastError)(text[1:])
        return None

    def _nccl(self, device: torch.device) -> Any:
        assert self._store is not None
        if self._place.store.loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # At a timeout NCCL then gives up its connections, but leaves the process alive, to save the run.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        distributed.init_process_group(
            "nccl",
            store=distributed.PrefixStore("nccl", self._store),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=self.timeout),
            device_id=device,
        )
        return distributed.group.WORLD


def meet(place: Place, timeout: float) -> distributed.Store:
    """Wait for every rank, and return a store that is private to this start of the learners.

    Torchrun's store outlives its workers, so rank 0 gives each start (a "life") an id, which a rank joins
    once.
    """
    hosts = not (place.rank or place.store_is_torchruns)
    listener = listen(RANKS, place.store, _Listener) if hosts else None
    address = (
        listener.address if listener else _wait_until(lambda: _reach(place.store), f"rank 0 at {place.store}")
    )
    store = distributed.TCPStore(
        *address,
        is_master=hosts,
        timeout=timedelta(seconds=RENDEZVOUS_SECONDS),  # it looks its peer's name up, and DNS may be slow
        wait_for_workers=False,
        master_listen_fd=listener.descriptor if listener else None,
    )
    store.set_timeout(timedelta(seconds=timeout))
    if not place.rank:
        store.set("rollcast/life", secrets.token_hex(8))
    is_new: dict[str, bool] = {}  # by life: whether this rank was not in it before

    def all_are_here() -> bool:
        if not store.check(["rollcast/life"]):
            return False
        if (life := store.get("rollcast/life").decode()) not in is_new:
            is_new[life] = store.add(f"rollcast/{life}/{place.rank}", 1) == 1
        return is_new[life] and store.check([f"rollcast/{life}/{rank}" for rank in range(place.size)])

    _wait_until(all_are_here, f"all {place.size} learners to start")
    return distributed.PrefixStore(f"rollcast/{list(is_new)[-1]}", store)


class _Listener:
    """The store's listening socket. By default, torch would listen on every interface."""

    def __init__(self, address: Address) -> None:
        try:
            resolved = address.resolve()
            server = socket.create_server(resolved, family=resolved.family, backlog=1024)
        except OSError as error:
            raise cannot_listen(address, "MASTER_PORT", error.strerror) from None
        self.address = Address(address.host, server.getsockname()[1])
        self.descriptor = server.detach()


def _reach(store: Address) -> Address | None:
    """The store's address, if it answers there."""
    if address := with_known_port(store):
        with contextlib.suppress(OSError), socket.create_connection(address, timeout=3):
            return address
    return None


def _wait_until(condition: Callable[[], T | None], what: str) -> T:
    deadline, health = time.monotonic() + RENDEZVOUS_SECONDS, Health(CollectorRegistry())
    health.wait_for(what)
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise RollcastError(f"waited {RENDEZVOUS_SECONDS:.0f} s for {what}.")
        health.remind()
        time.sleep(_POLL_SECONDS)
    return result
