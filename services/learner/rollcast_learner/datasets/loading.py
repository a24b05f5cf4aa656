"""`--data`: from a name to a replay buffer that holds its steps."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import structlog
import torch

from rollcast_config.algorithms import algorithm_class
from rollcast_config.roles import roles
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.datasets import decision_log
from rollcast_learner.datasets.array_files import NEXT, open_arrays
from rollcast_learner.datasets.arrays import EXTRA, INFO, DataError
from rollcast_learner.datasets.holdout import split
from rollcast_learner.datasets.served_steps import ServedSteps
from rollcast_learner.datasets.steps import MASKS, Reader, Steps
from rollcast_proto.bounds import grown, with_bounds
from rollcast_proto.columns import HDF5_SUFFIXES, TABLE_SUFFIXES, ColumnsConfig, data_files, is_table
from rollcast_proto.config import Config, EnvConfig
from rollcast_proto.errors import TooManyItems, UsageError
from rollcast_proto.gym_spaces import MOST_TEXT_BYTES, TRIAL_BOUND
from rollcast_proto.packing import padding_frame
from rollcast_proto.padding import item_counts
from rollcast_proto.spaces import Array, EnvSpec

log = structlog.get_logger()

_FEW_GAPS = 100
"""Up to this many rows with an unknown next step are accepted, however small the dataset."""
_FIRST_BOUNDS = {"items": 32, "text": MOST_TEXT_BYTES // 2}
"""The initial bounds of padded parts when there is no env. They grow until the data fits."""


class Loaded(NamedTuple):
    buffer: ReplayBuffer
    sha256: str  # of the steps, independent of the file's format
    reread: bool  # the run began with this file, but an earlier release read it as different steps
    held_out: ReplayBuffer | None
    sketch: Array  # identifies the episodes in `buffer`; see `holdout`


def spec_of(
    name: str,
    columns: ColumnsConfig | None = None,
    earlier: EnvSpec | None = None,
    env: EnvConfig | None = None,
) -> EnvSpec:
    """The spaces of a run that has no env. `earlier` are those of the run that it starts from."""
    columns, env = columns or ColumnsConfig(), env or EnvConfig()
    with reading(name, columns, env.step_keys) as reader:
        spec = reader.spec(columns, env, earlier)
    open_ended = [part for part in spec.observation if part.padded and part.shape[0] == TRIAL_BOUND]
    bounds = {part.name: _FIRST_BOUNDS[part.kind] for part in open_ended}
    return spec if env.max_items else with_bounds(spec, bounds)


def widened_by_data(config: Config, spec: EnvSpec) -> EnvSpec:
    assert config.data is not None
    with reading(config.data, config.columns, config.env.step_keys) as reader:
        return reader.widened(spec)


def folder_name(policy: str) -> str:
    return quote(policy, safe="").replace(".", "%2E")


def data_by_policy(config: Config, spec: EnvSpec) -> list[tuple[str, EnvSpec]]:
    """Each policy's dataset and spaces. With several policies, `--data` is a folder with one for each."""
    assert config.data is not None
    if len(listed := roles(config, spec)) == 1:
        return [(config.data, listed[0].spec)]
    sets = []
    for role in listed:
        places = [Path(config.data, folder_name(role.name) + suffix) for suffix in ("", ".npz")]
        if len(found := [place for place in places if place.exists()]) != 1:
            raise UsageError(
                f"--data {config.data}: the game has the policies {', '.join(own.name for own in listed)}, "
                f"so give a folder with one dataset for each, such as either {places[0]} or {places[1]}."
            )
        sets.append((str(found[0]), role.spec))
    return sets


def with_room_for_data(config: Config, spec: EnvSpec) -> EnvSpec:
    """`spec`, with its guessed item bounds grown to fit every observation in the run's dataset."""
    if not (config.data and spec.item_bounds):
        return spec
    needs = dict.fromkeys(spec.item_bounds, 0)
    for data, view in data_by_policy(config, spec):
        padded = [part for part in view.observation if part.padded]
        with reading(data, config.columns) as reader:
            for piece in reader.pieces(view):
                for part in padded:
                    sizes = (piece.room_needed(role, part) for role in ("observations", *NEXT))
                    needs[part.name] = max(needs[part.name], *sizes)
    while lacking := [name for name, need in needs.items() if need > spec.item_bounds[name]]:
        name = lacking[0]
        refusal = (
            f"--data {config.data}: it needs room for {needs[name]} in {name or 'the observation'}, and the "
            f"run has {spec.item_bounds[name]}. Data is never truncated, so raise env.max_items or unset it."
        )
        spec = grown(spec, config.env, TooManyItems(refusal, lacking))
    return spec


def load_data(
    config: Config, spec: EnvSpec, state_size: int, device: torch.device, began_with: str | None = None
) -> Loaded:
    """Load the run's dataset. `state_size` is the size of the policy's hidden state.

    When a run resumes, `began_with` is the dataset hash that it recorded.
    """
    assert config.data is not None
    needs_history = config.env.frame_stack > 1 or state_size > 0
    with reading(config.data, config.columns, config.env.step_keys) as reader:
        reader.require_declared(spec, config.columns)
        steps = reader.steps(spec, config.env.step_keys)
        sha256, count = steps.sha256(spec.observation), len(steps.ends)
        if began_with is None:
            reader.require_understood()
            _require_what_is_needed(config, steps, needs_history)
            if reader.unread:
                log.warning("the run does not use all of its dataset", unused=", ".join(reader.unread))
        reread = (
            bool(began_with) and began_with != sha256 and began_with == _hash_of_format_3(reader, steps, spec)
        )
        if spec.masked or config.policy.points_at is not None:
            steps.observed[MASKS] = _masks_of(steps, spec, config.policy.points_at)
    steps = steps.in_episode_order() if needs_history else steps
    held, sketch = split(steps, spec, config.held_out)
    columns = _frame_numbers(steps, config.env.frame_stack) | steps.columns
    columns.setdefault("rewards", np.zeros(count, np.float32))
    if spec.masked:
        masks = steps.observed[MASKS]
        columns |= {"masks": masks[:count], "next_masks": masks[columns["reached"][:, -1]]}
    frames = steps.frames
    if padding := padding_frame(spec.observation, config.env):
        frames = [np.concatenate([own, pad[None]]) for own, pad in zip(frames, padding, strict=True)]
        steps_back = np.arange(config.env.frame_stack)[::-1]
        for side, lead in (("seen", 0), ("reached", 1)):
            columns[side][steps_back > columns["age"][:, None] + lead] = len(frames[0]) - 1
    del steps  # so that each column is freed once it has been split
    held_out = None
    buffer_of = partial(ReplayBuffer.holding, config, spec, frames)
    if held.any():
        held_out = buffer_of(_select_rows(dict(columns), held), torch.device("cpu"))
        columns = _select_rows(columns, ~held)
    return Loaded(buffer_of(columns, device), sha256, reread, held_out, sketch)


def logged_steps(name: str, columns: ColumnsConfig, spec: EnvSpec, info_keys: Sequence[str]) -> Steps:
    """The steps in episode order, for off-policy evaluation. Actions may exceed the bounds of `spec`."""
    unbounded = [
        part if part.discrete else part.changed(low=(None,) * part.size, high=(None,) * part.size)
        for part in spec.action
    ]
    with reading(name, columns, info_keys) as reader:
        steps = reader.steps(spec if spec.agents else spec.changed(action=unbounded), info_keys)
        reader.require_understood()
        if "rewards" not in steps.columns:
            raise DataError("it has no rewards. Set columns.reward for a table, or save an array `rewards`.")
        if unclear := steps.unclear_order or steps.unclear_ends:
            raise DataError(unclear)
    return steps.in_episode_order()


def _select_rows(columns: dict[str, Array], chosen: Array) -> dict[str, Array]:
    """Keep only the `chosen` rows. It works in place, a column at a time, to save memory."""
    for name, column in columns.items():
        columns[name] = column[chosen]
    places = np.arange(len(columns["place"]), dtype=np.int32)
    return columns | {"place": places, "age": np.minimum(columns["age"], places)}


@contextlib.contextmanager
def reading(name: str, columns: ColumnsConfig, info_keys: Sequence[str] = ()) -> Iterator[Reader]:
    try:
        if Path(name, decision_log.FILE).is_file():
            yield ServedSteps(Path(name))
        elif is_table(name):
            from rollcast_learner.datasets.tables import Table

            yield Table(data_files(name), columns, info_keys)
        elif files := data_files(name):
            yield open_arrays(files)
        elif name.lower().endswith((".npz", *TABLE_SUFFIXES, *HDF5_SUFFIXES)):
            raise DataError("there is no such file.")
        else:
            from rollcast_learner.datasets.minari_sets import MinariReader

            yield MinariReader(name)
    except DataError as error:
        raise UsageError(f"--data {name}: {error}") from None


def _require_what_is_needed(config: Config, steps: Steps, needs_history: bool) -> None:
    needs_rewards = algorithm_class(config.algo).needs_rewards
    if needs_rewards and "rewards" not in steps.columns:
        fix = "Set columns.reward" if config.columns.actions else "Save an array of that name"
        raise DataError(f"it has no rewards, which {config.algo} needs. {fix}, or use --algo bc.")
    if (needs_rewards or needs_history) and steps.unclear_order:
        raise DataError(steps.unclear_order)
    if needs_rewards and steps.unclear_ends:
        raise DataError(steps.unclear_ends)
    count = len(steps.ends)
    no_next = np.count_nonzero(steps.ends & ~steps.columns["terminated"]) * (len(steps.frames[0]) == count)
    if needs_rewards and no_next > max(_FEW_GAPS, count // 4) and not steps.ends.all():
        raise DataError(
            f"{no_next:,} of its {count:,} rows are time limits, with no next observation, so the "
            "later effects of actions would be undervalued. Save next_observations, or if nothing follows "
            "those steps, mark them in terminations."
        )
    if needs_history and steps.unclear_ends and not steps.ends[:-1].any():
        raise DataError(steps.unclear_ends)
    if needs_history and steps.unjoined > max(_FEW_GAPS, count // 2):
        raise DataError(
            f"the next step of {steps.unjoined:,} of its rows is missing, or cannot be told from others "
            "with the same observation, so a frame stack or a recurrent network would have no history. "
            "Sort the rows by episode and then by time, or unset env.frame_stack and policy.recurrent."
        )


def _masks_of(steps: Steps, spec: EnvSpec, points_at: str | None) -> Array:
    """The data's action masks, or all true. As in an env, a pointer policy cannot choose padding."""
    masks = steps.observed.get(MASKS, np.ones((len(steps.frames[0]), sum(spec.choices)), bool))
    for part, tables in zip(spec.observation, steps.frames, strict=True):
        if part.is_pointed_at(points_at):
            has_item = np.arange(spec.choices[0]) < item_counts(part, tables).clip(1)[:, None]
            if not has_item[np.arange(len(steps.ends)), steps.columns["actions"][:, 0].astype(int)].all():
                raise DataError(
                    f"some of its actions point past the last item of {points_at}. "
                    "Unset policy.points_at, or use data whose actions are the items' indices."
                )
            masks = masks & has_item
    return masks


def _hash_of_format_3(reader: Reader, steps: Steps, spec: EnvSpec) -> str:
    """The hash as format 3 computed it: without extras, and in float32 except for byte images."""
    read = reader.as_in_format_3(steps, spec)
    for place, part in enumerate(spec.observation):
        if not (part.discrete or part.padded or (part.kind, part.dtype) == ("image", "uint8")):
            read.observed[place] = read.observed[place].astype(np.float32)
    read.columns = {
        name: column.astype(np.float32) if name.startswith(INFO) else column
        for name, column in read.columns.items()
        if not name.startswith(EXTRA)
    }
    return read.sha256()


def _frame_numbers(steps: Steps, depth: int) -> dict[str, Array]:
    rows = np.arange(len(steps.ends), dtype=np.int32)
    ages = rows - np.repeat(steps.starts().astype(np.int32), steps.lengths())
    seen, reached = rows[:, None], steps.reached()[:, None]
    if depth > 1:
        seen = seen - np.minimum(np.arange(depth, dtype=np.int32)[::-1], ages[:, None])
        reached = np.concatenate([seen[:, 1:], reached], 1)
    return {"seen": seen, "reached": reached, "place": rows, "age": ages}
