"""`--data`: from a name to a replay buffer that holds its steps."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import structlog
import torch

from rollcast_config.algorithms import algorithm_class
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.datasets.joins import episode_order, gaps_in
from rollcast_learner.datasets.spaces import require_declared
from rollcast_learner.datasets.steps import Misfit, Steps
from rollcast_proto.config import ColumnsConfig, Config
from rollcast_proto.errors import UsageError
from rollcast_proto.packing import padding_frame, widened_for
from rollcast_proto.spaces import Array, EnvSpec, Part

log = structlog.get_logger()

_FEW_GAPS = 100
"""So few rows with an unknown next step are accepted in a data set of any size."""


class Reader(Protocol):
    unread: dict[str, None]
    """After `steps`, the names of the arrays that the run has no use for."""

    def spec(self, columns: ColumnsConfig, earlier: EnvSpec | None) -> EnvSpec: ...

    def examples(self, part: Part) -> Array:
        """Observations of this part, as they were saved."""

    def steps(self, spec: EnvSpec, info_keys: list[str]) -> Steps: ...

    def require_understood(self) -> None:
        """After `steps`, refuse an unread array that may change what the others mean."""

    def as_in_format_3(self, steps: Steps, spec: EnvSpec) -> Steps:
        """The steps whose hash a run of that format has recorded for this data."""


class Loaded(NamedTuple):
    buffer: ReplayBuffer
    sha256: str  # of the steps, in whichever form the file has them
    reread: bool  # it is the data that the run began with, but an earlier release took other steps from it


def spec_of(name: str, columns: ColumnsConfig | None = None, earlier: EnvSpec | None = None) -> EnvSpec:
    """The spaces of a run that has no env. `earlier` are those of the run that it starts from."""
    with _reading(name) as reader:
        return reader.spec(columns or ColumnsConfig(), earlier)


def widened_by_data(name: str, spec: EnvSpec) -> EnvSpec:
    """`spec`, with 64 bits for each float32 Box in which the data set has more digits than that holds."""
    with _reading(name) as reader:
        return widened_for(spec, reader.examples)


def load_data(
    config: Config, spec: EnvSpec, state_size: int, device: torch.device, began_with: str | None = None
) -> Loaded:
    """`state_size` is that of the policy's hidden state, which is taken to be empty before each sequence.

    Unless the run is new, `began_with` is the hash that it has recorded.
    """
    assert config.data is not None
    needs_history = config.env.frame_stack > 1 or state_size > 0
    with _reading(config.data) as reader:
        require_declared(spec, config.columns)
        steps = reader.steps(spec, config.env.step_keys)
        sha256, count = steps.sha256(), len(steps.ends)
        if began_with is None:
            reader.require_understood()
            _require_what_is_needed(config, steps, needs_history)
            if reader.unread:
                log.warning("the run does not use all of its data set", unused=", ".join(reader.unread))
        reread = (
            bool(began_with) and began_with != sha256 and began_with == _hash_of_format_3(reader, steps, spec)
        )
    if needs_history and steps.following is not None:
        steps = _in_episode_order(steps, steps.following)
    columns = _frame_numbers(steps, config.env.frame_stack)
    frames = steps.frames
    if padding := padding_frame(spec.observation, config.env):
        frames = [np.concatenate([own, pad[None]]) for own, pad in zip(frames, padding, strict=True)]
        steps_back = np.arange(config.env.frame_stack)[::-1]
        for side, lead in (("seen", 0), ("reached", 1)):
            columns[side][steps_back > columns["age"][:, None] + lead] = len(frames[0]) - 1
    columns |= {"actions": steps.actions, "terminated": steps.terminated}
    columns["rewards"] = np.zeros(count, np.float32) if steps.rewards is None else steps.rewards
    columns |= {f"infos.{key}": column for key, column in steps.infos.items()}
    if spec.masked:
        masks = (
            np.ones((len(steps.frames[0]), sum(spec.choices)), bool) if steps.masks is None else steps.masks
        )
        columns |= {"masks": masks[:count], "next_masks": masks[columns["reached"][:, -1]]}
    return Loaded(ReplayBuffer.holding(config, spec, frames, columns, device), sha256, reread)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[Reader]:
    try:
        if Path(name).is_file():
            from rollcast_learner.datasets.npz_files import NpzFile

            yield NpzFile(Path(name))
        elif name.lower().endswith(".npz"):
            raise Misfit("there is no such file.")
        else:
            from rollcast_learner.datasets.minari_sets import MinariSet

            yield MinariSet(name)
    except Misfit as error:
        raise UsageError(f"--data {name}: {error}") from None


def _require_what_is_needed(config: Config, steps: Steps, needs_history: bool) -> None:
    needs_rewards = algorithm_class(config.algo).needs_rewards
    if needs_rewards and steps.rewards is None:
        raise Misfit(f"it has no array rewards, which {config.algo} needs. Save one, or use --algo bc.")
    if (needs_rewards or needs_history) and steps.unclear_order:
        raise Misfit(steps.unclear_order)
    if needs_rewards and steps.unclear_ends:
        raise Misfit(steps.unclear_ends)
    count = len(steps.ends)
    blind = np.count_nonzero(steps.ends & ~steps.terminated) if len(steps.frames[0]) == count else 0
    if needs_rewards and blind > max(_FEW_GAPS, count // 4) and not steps.ends.all():
        raise Misfit(
            f"{blind:,} of its {count:,} rows are time limits, and it does not tell what they led to, so the "
            "later effects of actions would be undervalued. Save next_observations, or if nothing follows "
            "those steps, mark them in terminations."
        )
    if needs_history and steps.unclear_ends and not steps.ends[:-1].any():
        raise Misfit(steps.unclear_ends)
    if needs_history and steps.unjoined > max(_FEW_GAPS, count // 2):
        raise Misfit(
            f"the next step of {steps.unjoined:,} of its rows is missing, or cannot be told from others "
            "with the same observation, so a frame stack or a recurrent network would have no history. "
            "Sort the rows by episode and then by time, or unset env.frame_stack and policy.recurrent."
        )


def _in_episode_order(steps: Steps, following: Array) -> Steps:
    if not (steps.ends & (following >= 0)).any():
        return steps
    order = episode_order(following)
    return steps.arranged(order, gaps_in(following, order))


def _hash_of_format_3(reader: Reader, steps: Steps, spec: EnvSpec) -> str:
    """That format held every Box but an image of bytes, and every info, as float32."""
    read = reader.as_in_format_3(steps, spec)
    frames = [
        own
        if part.discrete or part.padded or (part.kind, part.dtype) == ("image", "uint8")
        else own.astype(np.float32)
        for part, own in zip(spec.observation, read.frames, strict=True)
    ]
    infos = {key: column.astype(np.float32) for key, column in read.infos.items()}
    return replace(read, frames=frames, infos=infos).sha256()


def _frame_numbers(steps: Steps, depth: int) -> dict[str, Array]:
    rows = np.arange(len(steps.ends), dtype=np.int32)
    lasts = rows[steps.ends]
    ages = rows - np.repeat(np.append(0, lasts[:-1] + 1).astype(np.int32), np.diff(lasts, prepend=-1))
    seen, reached = rows[:, None], steps.reached()[:, None]
    if depth > 1:
        seen = seen - np.minimum(np.arange(depth, dtype=np.int32)[::-1], ages[:, None])
        reached = np.concatenate([seen[:, 1:], reached], 1)
    return {"seen": seen, "reached": reached, "place": rows, "age": ages}
