"""Migrations of older checkpoints to the current format.

In format 1, tensors were identified by position, and a transition held whole frame stacks. In format 2, a
transition did not record its position in the episode. In format 3, a game's rewards and ends were part of its
observation, and the self-play opponent was part of its action.
"""

import copy
import re
from collections.abc import Iterator, Mapping

import numpy as np
from torch import nn

from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.storage.arrays import Arrays, prefixed, within
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, EnvSpec

_OPTIMISERS = {"adam": "optimiser", "critic_adam": "critic_optimiser", "actor_adam": "actor_optimiser"}
_RENAMED = {
    "rewards/returns": "reward_scaler.returns",
    "rewards/mean": "reward_scaler.moments.mean",
    "rewards/variance": "reward_scaler.moments.variance",
    "rewards/count": "reward_scaler.moments.count",
}
_MOVED = {
    "PPO": {"first_policy": "_anchors[0].start", "return_scaler": "reward_scaler"},
    "SoftActorCritic": {"first_actor": "_anchors[0].start", "error_size": "_anchors[0].error_size"},
    "DQN": {"error_size": "_anchors[0].error_size"},
}


def name_tensors(old: Mapping[str, Array], fresh: Snapshot, policy: nn.Module) -> Snapshot:
    """Format 1's arrays under format 2's names. `fresh` is what a new model of the same run saves."""
    arrays = prefixed("observations", within("observations", old))
    first = next(name.split("/")[1] for name in fresh.arrays if name.startswith("weights/"))
    for version, vector in within("versions", old).items():
        named = within(f"weights/{first}", fresh.arrays) | _split_weights(vector, policy)
        arrays |= prefixed(f"weights/{version}", named)

    algorithm, saved = within("algorithm", fresh.arrays), within("algorithm", old)
    for place, name in _places(list(algorithm), saved, policy):
        algorithm[name] = saved[place] if place in _RENAMED else saved[place].reshape(algorithm[name].shape)
    return Snapshot(arrays | prefixed("algorithm", algorithm), fresh.values)


def _split_weights(vector: Array, policy: nn.Module) -> Arrays:
    """Split format 1's flat vector, which holds only the policy's floating-point tensors, by name."""
    shapes = {
        name: tensor.shape for name, tensor in policy.state_dict().items() if tensor.is_floating_point()
    }
    ends = np.cumsum([shape.numel() for shape in shapes.values()])
    if ends[-1] != len(vector):
        raise UsageError(
            f"policy.factory now builds a network of {ends[-1]:,} numbers, "
            f"but the run's has {len(vector):,}. Undo the change to it, or use another --out."
        )
    pieces = zip(shapes.items(), np.split(vector, ends[:-1]), strict=True)
    return {name: piece.reshape(shape) for (name, shape), piece in pieces}


def _places(names: list[str], saved: Arrays, policy: nn.Module) -> Iterator[tuple[str, str]]:
    """Pairs of old and new names. Adam's state was its means, its squares, then each parameter's step."""
    yield from ((old, new) for old, new in _RENAMED.items() if old in saved)
    listed = {old: [name for name in names if name.startswith(f"{new}.")] for old, new in _OPTIMISERS.items()}
    critics = [name for name, _ in policy.named_parameters() if name.startswith("critics.")]
    listed["targets"] = [*(name.replace("critics", "targets", 1) for name in critics), "log_alpha"]
    for old, own in listed.items():
        if f"{old}/0" in saved:
            yield from ((f"{old}/{place}", name) for place, name in enumerate(own))


def to_format_4(saved: Snapshot, spec: EnvSpec, algorithm: type) -> Snapshot:
    arrays = dict(saved.arrays)
    for name, array in saved.arrays.items() if spec.agents else ():
        if name.endswith("open_steps/status"):
            arrays[name.removesuffix("status") + "turns"] = arrays.pop(name)[:, :2]
        elif name.startswith("points/") and name.endswith("/actions"):
            arrays[name] = array[..., : spec.action_width]
        elif name.startswith("points/") and name.endswith("/checksum"):
            arrays[name] = np.zeros_like(array)
    saved = Snapshot(arrays, copy.deepcopy(saved.values))
    for name in [name for name in saved.values if name.endswith("algorithm/self")]:
        _regroup(saved, name.removesuffix("self"), algorithm)
    return saved


def _regroup(saved: Snapshot, prefix: str, algorithm: type) -> None:
    """Rename the built-in algorithms' attributes: loose anchors, and PPO's second name for its scaler."""
    values, keys = saved.values, saved.values[f"{prefix}self"]["keys"]
    built_in = [kind.__name__ for kind in algorithm.__mro__ if kind.__module__.startswith("rollcast.")]
    moves = {old: new for kind in built_in for old, new in _MOVED.get(kind, {}).items() if old in keys}
    for old, new in moves.items():
        for held in (saved.arrays, values):
            for name in [name for name in held if f"{name}.".startswith(f"{prefix}{old}.")]:
                held[name.replace(prefix + old, prefix + new, 1)] = held.pop(name)
        keys[keys.index(old)] = re.split(r"[.\[]", new)[0]
    if any(new.startswith("_anchors") for new in moves.values()):
        values[f"{prefix}_anchors"] = {"kind": "list", "length": 1}
        kind = ["rollcast.algorithms.anchor", "Anchor"]
        values[f"{prefix}_anchors[0]"] = {"kind": "object", "of": kind, "keys": ["'start'", "'error_size'"]}
    if "return_scaler" in moves:  # it had no deadline baseline
        values[f"{prefix}reward_scaler"]["keys"].append("'baselines'")
        values[f"{prefix}reward_scaler.baselines"] = {"kind": "list", "length": 0, "items": []}
    keys[:] = dict.fromkeys(keys)
    note = values.get(f"{prefix}lessons")
    if isinstance(note, dict) and note.get("of", [""])[0].startswith("rollcast."):
        note["of"][1] = "DemonstrationSampler"


def split_stacks(chunk: Mapping[str, Array], spec: EnvSpec, depth: int, first_frame: int) -> Arrays:
    """A replay chunk of format 1 as one of format 2, whose frames are numbered from `first_frame`.

    Its actions were between -1 and 1. Which transitions shared a frame is not known, so each gets its own.
    """
    rows = len(chunk["rewards"])
    numbers = first_frame + np.arange(rows * (depth + 1)).reshape(rows, depth + 1)
    centre, reach = spec.action_span()
    stretch = {
        "seen": numbers[:, :-1],
        "reached": numbers[:, 1:],
        "frame_numbers": numbers.ravel(),
        "actions": centre + reach * chunk["actions"],
        "rewards": chunk["rewards"],
        "terminated": chunk["terminated"],
    }
    for place, part in enumerate(spec.observation):
        seen, reached = (
            chunk[f"{when}{place}"].reshape(rows, depth, *part.wire_shape) for when in ("seen", "reached")
        )
        stretch[f"frames{place}"] = np.concatenate([seen, reached[:, -1:]], 1).reshape(-1, *part.wire_shape)
    return stretch


class EpisodeFinder:
    """Adds `place` and `age` to the rows of a buffer's chunks, in order, by following shared frames."""

    def __init__(self, envs: int) -> None:
        self._envs = envs
        self._last = -1
        self._following: dict[int, tuple[int, int]] = {}  # by the newest frame that such a row has seen

    def add_places(self, chunk: Mapping[str, Array]) -> Arrays:
        found = []
        frames = (chunk[side][:, -1].tolist() for side in ("seen", "reached"))
        for seen, reached, terminated in zip(*frames, chunk["terminated"].tolist(), strict=True):
            place, age = self._following.pop(seen, (-1, 0))
            if place <= self._last:
                place, age = self._last + 1, 0
            if not terminated:
                self._following[reached] = place + self._envs, age + 1
            found.append((place, age))
            self._last = place
        places, ages = np.array(found).T
        return {**chunk, "place": places, "age": ages}
