"""Rank 0's side: it alone talks to the workers and writes the run, and it keeps the others in step."""

import json
import zlib
from collections.abc import Callable

import torch

from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.ranks.broadcaster import Broadcaster
from rollcast_learner.ranks.group import RankGroup
from rollcast_learner.storage.arrays import pack
from rollcast_learner.storage.checkpoints import Checkpoints, RunState
from rollcast_learner.train_state import TrainState
from rollcast_policy.devices import unrepeatable_kernels
from rollcast_policy.multi_agent import own_tensors
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec
from rollcast_runtime.address import require_shards
from rollcast_runtime.usercode import search_folders

_SAMPLED_ELEMENTS = 1 << 14


def _checksums(state: TrainState) -> dict[str, int]:
    """A checksum of each part of the state that all learners must share. Large arrays are sampled."""
    weights = state.weights.named(state.versions[state.version])
    arrays = {
        f"policy.{name}": weights[name].reshape(-1).view(torch.uint8).numpy()
        for name in own_tensors(state.policy)
    }
    kept = state.undo_point or Snapshot()
    arrays |= {name: array for name, array in kept.arrays.items() if not name.startswith("league/")}
    return {name: zlib.crc32(repr(value).encode()) for name, value in kept.values.items()} | {
        name: zlib.crc32(array.reshape(-1)[:: array.size // _SAMPLED_ELEMENTS | 1].tobytes())
        for name, array in arrays.items()
    }


def compare(group: RankGroup, state: TrainState) -> tuple[list[str], set[str]]:
    """Compare the ranks after an update. Returns the names that differ, and non-deterministic kernels."""
    digests = _checksums(state)
    own = zlib.crc32(json.dumps(digests, sort_keys=True).encode()), sorted(unrepeatable_kernels)
    overall, kernels = zip(*group.gather(own), strict=True)
    every = group.gather(digests) if len(set(overall)) > 1 else []
    differing = {name for other in every for name, _ in other.items() ^ digests.items()}
    return sorted(differing), set().union(*kernels)


class LeaderState(TrainState):
    """The training state of rank 0, which has the other ranks make each update too."""

    def __init__(
        self,
        run: RunState,
        device: torch.device,
        new: bool,
        checkpoints: Checkpoints,
        broadcaster: Broadcaster,
    ) -> None:
        """The other ranks build their states meanwhile. Call `synchronise` once this one is loaded."""
        self._group = broadcaster.group
        self._send = broadcaster.send
        self._changes_sent = 0
        require_shards(run.config.learner.shards, self._group.size)
        details = run.model_dump(include={"config": True, "version": True, "provenance": {"spec"}})
        self._send("begin", {"run": details, "folders": list(map(str, search_folders()))})
        super().__init__(run, device, new, checkpoints, self._group)

    def synchronise(self) -> None:
        """Check the other ranks' data, code and devices, and send them this state."""
        provenance = self.run.provenance
        self._send("report", None)
        for rank, (device, files, data) in enumerate(self._group.gather(None)[1:], 1):
            if data != self.data_sha256:
                raise UsageError(f"rank {rank} has other data in {self.config.data}. Give each the same.")
            if refusal := provenance.admit_code(files, accept_new_code=False):
                raise UsageError(f"rank {rank} cannot take part: {refusal}")
            if device != self.run.device:
                provenance.note(
                    f"the learners compute on different machines: {self.run.device}, and {device}"
                )
        self._send_state()
        for policy, buffer in self.buffers.items():
            for first, stretch in buffer.stretches(buffer.oldest):
                self._send("transitions", [policy, first if first == buffer.oldest else None], pack(stretch))
                self._group.gather(None)

    def grow(self, spec: EnvSpec) -> None:
        self._send("grow", spec.model_dump())
        super().grow(spec)
        self._group.gather(None)

    def update(self, horizon: Horizon, check: Callable[[Horizon, Array], None]) -> dict[str, float]:
        """Update on every rank. Each gets the whole horizon, since an algorithm may shuffle or keep it.

        If the ranks' states differ afterwards, the others copy rank 0's.
        """
        arrays, others = horizon.parts()
        changes = [change.model_dump() for change in self.run.changes[self._changes_sent :]]
        self._changes_sent += len(changes)
        self._send("update", {"horizon": others, "changes": changes}, pack(arrays))
        metrics = super().update(horizon, check)
        differing, kernels = compare(self._group, self)
        unrepeatable_kernels.update(kernels)
        if differing:
            own = [name for name in differing if not name.startswith("policy.")] or differing
            name = min(own, key=len).replace("algorithm/", "self.")
            self.run.provenance.note(f"the learners came to differ in {name}, and went on from rank 0's")
            self._send_state()
        return metrics

    def _send_state(self) -> None:
        saved = self.save()
        self._send("state", saved.values, pack(saved.arrays))
        self._group.gather(None)
