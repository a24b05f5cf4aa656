"""`--data`: from a name to a replay buffer that holds its steps."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch

from rollcast_config.algorithms import algorithm_class
from rollcast_learner.data.replay import INFO, STATES, ReplayBuffer
from rollcast_learner.datasets.steps import Misfit, Steps
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.packing import padding_frame
from rollcast_proto.spaces import Array, EnvSpec


class Reader(Protocol):
    def spec(self) -> EnvSpec: ...

    def steps(self, spec: EnvSpec, info_keys: list[str]) -> Steps: ...


class Loaded(NamedTuple):
    buffer: ReplayBuffer
    sha256: str  # of the steps, in whichever form the file has them


def spec_of(name: str) -> EnvSpec:
    """The spaces of a run that has no env."""
    with _reading(name) as reader:
        return reader.spec()


def load_data(config: Config, spec: EnvSpec, state_size: int, device: torch.device) -> Loaded:
    """`state_size` is that of the policy's memory, which is taken to be empty before each sequence."""
    assert config.data is not None
    with _reading(config.data) as reader:
        steps = reader.steps(spec, config.env.step_keys)
        _require_what_is_needed(config, steps)
    steps.ends[-1] = True
    sha256, count = steps.sha256(), len(steps.ends)
    columns = _frame_numbers(steps, config.env.frame_stack)
    frames = steps.frames
    if padding := padding_frame(spec.observation, config.env):
        frames = [np.concatenate([own, pad[None]]) for own, pad in zip(frames, padding, strict=True)]
        steps_back = np.arange(config.env.frame_stack)[::-1]
        for side, lead in (("seen", 0), ("reached", 1)):
            columns[side][steps_back > columns["age"][:, None] + lead] = len(frames[0]) - 1
    columns |= {"actions": steps.actions, "terminated": steps.terminated}
    columns["rewards"] = np.zeros(count, np.float32) if steps.rewards is None else steps.rewards
    columns |= {INFO + key: column for key, column in steps.infos.items()}
    if spec.masked:
        masks = (
            np.ones((len(steps.frames[0]), sum(spec.choices)), bool) if steps.masks is None else steps.masks
        )
        columns |= {"masks": masks[:count], "next_masks": masks[columns["reached"][:, -1]]}
    if state_size:
        columns[STATES] = np.zeros((count, state_size), np.float16)
    return Loaded(ReplayBuffer.holding(config, spec, frames, columns, device), sha256)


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


def _require_what_is_needed(config: Config, steps: Steps) -> None:
    needs_rewards = algorithm_class(config.algo).needs_rewards
    if needs_rewards and steps.rewards is None:
        raise Misfit(f"it has no array rewards, which {config.algo} needs. Save one, or use --algo bc.")
    needs_ends = needs_rewards or config.env.frame_stack > 1 or config.policy.recurrent != "none"
    if needs_ends and not steps.ends.any():
        raise Misfit(
            "no episode ends in it: terminations and truncations are missing or all false. Mark the last "
            "step of each episode in one of them, or of one long log in truncations."
        )


def _frame_numbers(steps: Steps, depth: int) -> dict[str, Array]:
    """Where an episode's last observation is unknown, the one before it stands in."""
    count = len(steps.ends)
    rows = np.arange(count, dtype=np.int32)
    lasts = rows[steps.ends]
    ages = rows - np.repeat(np.append(0, lasts[:-1] + 1).astype(np.int32), np.diff(lasts, prepend=-1))
    following = rows + 1
    following[lasts] = count + np.arange(len(lasts)) if len(steps.frames[0]) > count else lasts
    seen, reached = rows[:, None], following[:, None]
    if depth > 1:
        seen = seen - np.minimum(np.arange(depth, dtype=np.int32)[::-1], ages[:, None])
        reached = np.concatenate([seen[:, 1:], reached], 1)
    return {"seen": seen, "reached": reached, "place": rows, "age": ages}
