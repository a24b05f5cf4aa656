"""Joins fragments of the same horizon along the env axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast_proto.messages import End, Fragment
from rollcast_proto.spaces import Array

_MAX_NOTES = 8


def places_by_fragment(flags: Array, sizes: Sequence[int]) -> Array:
    """For each true flag [T, N] in (step, env) order, return its index in (fragment, step, env) order."""
    fragment_of_env = np.repeat(np.arange(len(sizes)), sizes)
    return np.argsort(np.argsort(fragment_of_env[np.nonzero(flags)[1]], kind="stable"))


def joined_infos(fragments: Sequence[Fragment], ends: Array) -> list[dict[str, Any]]:
    """Return the info of each episode that finishes in `ends` [T, N], or none if all are empty."""
    if not any(own.infos for own in fragments):
        return []
    infos = [
        info
        for own in fragments
        for info in own.infos or [{}] * int(np.count_nonzero(own.columns["ends"] >= End.TERMINATED))
    ]
    places = places_by_fragment(ends >= End.TERMINATED, [len(own.seeds) for own in fragments])
    return [infos[place] for place in places]


def executed_actions(fragment: Fragment) -> Array:
    return fragment.columns["actions"] if fragment.executed_actions is None else fragment.executed_actions


def joined(parts: Sequence[Fragment]) -> Fragment:
    """Join the single-env fragments of a group into the fragment that lockstep would have produced."""

    def join(name: str, axis: int = 0) -> Any:
        arrays = [getattr(part, name) for part in parts]
        if (given := next((array for array in arrays if array is not None), None)) is None:
            return None
        return np.concatenate([np.zeros_like(given) if array is None else array for array in arrays], axis)

    columns = {name: np.concatenate([part.columns[name] for part in parts], 1) for name in parts[0].columns}
    ends = columns["ends"]
    finals = places_by_fragment((ends == End.TERMINATED) | (ends == End.TRUNCATED), [1] * len(parts))
    final_states = join("final_states")
    whole = {
        "frames": [np.concatenate(own, 1) for own in zip(*(part.frames for part in parts), strict=True)],
        "finals": [np.concatenate(own)[finals] for own in zip(*(part.finals for part in parts), strict=True)],
        "columns": columns,
        "final_states": None if final_states is None else final_states[finals],
        "infos": joined_infos(parts, ends),
        "fresh": [row for row, part in enumerate(parts) if part.fresh],
        "acting_errors": join("acting_errors", 1),
        "files": {name: digest for part in parts for name, digest in part.files.items()},
        "step_seconds": sum(part.step_seconds for part in parts) / len(parts),
    }
    if any(part.executed_actions is not None for part in parts):
        whole["executed_actions"] = np.concatenate([executed_actions(part) for part in parts], 1)
    for name in ("first_state", "last_state", "seeds", "ages", "env_seconds"):
        whole[name] = join(name)
    for name in ("notes", "warnings"):
        whole[name] = list(dict.fromkeys(text for part in parts for text in getattr(part, name)))[:_MAX_NOTES]
    return max(parts, key=lambda part: part.seconds).model_copy(update=whole)
