"""A policy file, made ready to serve."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from rollcast.agent import Agent
from rollcast.results.portable import Portable
from rollcast.serving.requests import Reader, Refusal
from rollcast_learner.datasets.steps import frame_bytes
from rollcast_policy.acting import Acting
from rollcast_policy.contract import made_up_inputs
from rollcast_policy.saved import SavedPolicy
from rollcast_proto.errors import UsageError
from rollcast_proto.gate import ActionGate
from rollcast_proto.packing import padding_frame
from rollcast_proto.spaces import Array

BATCH_SIZES = 1, 4, 16, 64
"""A forward pass is compiled for each size, and a batch is padded to the next one up."""
MOST_PADDED_NUMBERS = 1 << 12
"""With a larger observation, padding would cost more than compiling saves."""


class Served:
    """One policy, ready to serve. A multi-agent env may have several."""

    def __init__(self, agent: Agent, sample: bool, logs: bool, compiles: bool) -> None:
        """Raises UsageError if the policy cannot act. With `logs`, critic-only parts are read too."""
        self.agent, self.spec, policy = agent, agent.spec, agent.saved.policy
        settings = agent.config.policy
        hidden = [
            n
            for n, part in enumerate(self.spec.observation)
            if part.central or (settings.hides(part) and not logs)
        ]
        self.reader, self.gate = Reader(self.spec, hidden), ActionGate(self.spec)
        self.frames, self.state_size = agent.config.env.frame_stack, policy.state_size
        self.is_stateful = self.frames > 1 or self.state_size > 0
        self._padding = padding_frame(self.spec.observation, agent.config.env)
        self.acting = Acting(policy)
        self.acting.compiles &= compiles
        numbers = self.frames * sum(part.size for part in self.spec.observation)
        self.acting.batch_sizes = BATCH_SIZES if numbers <= MOST_PADDED_NUMBERS else BATCH_SIZES[:1]
        is_valid = all(own.isfinite().all() for own in policy.parameters())
        random = np.random.default_rng(0)
        for rows in self.acting.batch_sizes if self.acting.compiles else (1,):
            observations, masks, state = made_up_inputs(policy, rows, random)
            choice = self.acting.decide(observations, masks, state, random if sample else None)
            is_valid &= self.gate.allows(choice.actions, masks).all()
        if not is_valid:
            raise UsageError(f"{agent.saved.path} has weights, or gives actions, that are not finite.")

    @cached_property
    def portable(self) -> Portable:
        return Portable(Agent(self.agent.saved)).eval()

    @property
    def interface(self) -> object:
        """What callers and sessions rely on. A replacement for this policy must have the same."""
        observation = [part.changed(wide=False) for part in self.spec.observation]
        names = self.agent.config.columns.model_dump(include={"observations", "actions", "choices"})
        return (
            observation,
            self.spec.action,
            self.spec.masked,
            self.reader.unread,
            self.frames,
            self.frames > 1 and self.agent.config.env.frame_padding,
            self.state_size,
            self.agent.config.policy.recurrent,
            names,
        )

    @property
    def session_bytes(self) -> int:
        return 1024 + 4 * self.state_size + frame_bytes(self.spec) * self.frames * (self.frames > 1)

    def stacked(self, frames: list[Array], before: list[Array] | None) -> list[Array]:
        """The frame stacks after adding `frames` to `before`, which is None at an episode's start."""
        if self.frames == 1:
            return frames
        before = before or [np.concatenate([own] * self.frames) for own in self._padding or frames]
        return [np.concatenate([old[len(new) :], new]) for old, new in zip(before, frames, strict=True)]


@dataclass(frozen=True)
class Policies:
    version: int
    stamp: object  # of its file
    whole: Agent
    by_name: dict[str, Served]  # by agent or policy name, and also under "" if there is only one

    @classmethod
    def read(
        cls, path: Path, sample: bool, logs: bool, compiles: bool, before: "Policies | None"
    ) -> "Policies":
        """Load a policy file. Its version is its steps, or `before.version + 1` if that is higher."""
        stamp, whole = stamp_of(path), Agent(SavedPolicy.read(path))
        served = {id(own): Served(own, sample, logs, compiles) for own in whole.policies.values() or [whole]}
        names = [*whole.policies, *whole.spec.agents, *[""] * (len(served) == 1)]
        by_name = {name: served[id(whole.of(name or None))] for name in names}
        if before and _interfaces(by_name) != _interfaces(before.by_name):
            raise UsageError(
                f"{path} has other spaces, columns, frame stacks or hidden states than the policy being "
                f"served. It has {whole.spec}. Start another server for it."
            )
        return cls(max(whole.steps, before.version + 1 if before else 0), stamp, whole, by_name)

    def of(self, agent: str | None) -> Served:
        if (served := self.by_name.get(agent or "")) is None:
            names = ", ".join(self.whole.spec.agents)
            raise Refusal(400, "agent", f"must be one of {names}." if names else "is only for games.")
        return served


def stamp_of(path: Path) -> object:
    """What changes whenever the file is written or replaced. None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _interfaces(by_name: dict[str, Served]) -> dict[str, object]:
    return {name: own.interface for name, own in by_name.items()}
