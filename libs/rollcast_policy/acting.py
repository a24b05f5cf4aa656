"""Running a trained policy on arrays, outside training. A small batch takes a compiled pass."""

import contextlib
import threading
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollcast_policy.compiler.comparison import TRIES, difference
from rollcast_policy.compiler.program import Program
from rollcast_policy.contract import draws_for_itself
from rollcast_policy.cuda import to_tensor
from rollcast_policy.policy import Decision, Policy
from rollcast_policy.randomness import borrowed_globals
from rollcast_proto.spaces import Array
from rollcast_runtime.variables import is_library

Inputs = list[Array | None]
"""The noise, if it samples, the masks, the state, and then the parts of the observations."""


class Choice(NamedTuple):
    """A policy's `Decision` for B observations, before the gate."""

    actions: Array  # [B, action_width]
    state: Array | None  # [B, state_size]
    extras: Mapping[str, Tensor]  # each [B, ...]
    log_probs: Array | None = None  # [B], if it sampled


class Acting:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.compiles = policy.config.policy.compile and all(is_library(type(m)) for m in policy.modules())
        """A compiled pass copies the weights and calls no hooks, so clear this if anyone may use those."""
        self.batch_sizes: tuple[int, ...] = (1,)
        """Those that get a compiled pass. A smaller batch is padded to the next."""
        self._passes: dict[
            tuple[int, bool, bool], _Pass
        ] = {}  # by size, and whether it lacks noise and masks

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": {}}

    def decide(
        self,
        observations: list[Array],
        masks: Array | None,
        state: Array | None,
        random: np.random.Generator | None,
    ) -> Choice:
        """It samples with `random`, and is greedy without."""
        rows, noise = len(observations[0]), None
        if random is not None:
            self.policy.draw_noise(random, noise := np.zeros((rows, self.policy.noise_width), np.float32))
        inputs: Inputs = [noise, masks, state, *observations]
        draws = random is not None and self._draws_for_itself
        if rows <= self.batch_sizes[-1] and self.compiles and not draws:
            size = self.batch_sizes[bisect_left(self.batch_sizes, rows)]
            if (key := (size, noise is None, masks is None)) not in self._passes:
                self._passes[key] = _Pass(self.policy, inputs, size)
            if choice := self._passes[key].decide(inputs, rows):
                return choice
        with borrowed_globals(random) if random and draws else contextlib.nullcontext():
            decision = _decision(self.policy, *_tensors(inputs))
        after = None if decision.state is None else decision.state.numpy()
        log_probs = None if decision.log_probs is None else decision.log_probs.float().numpy()
        return Choice(decision.actions.float().numpy(), after, decision.extras or {}, log_probs)

    @cached_property
    def _draws_for_itself(self) -> bool:
        return draws_for_itself(self.policy, "sample")


class _Pass:
    """Its first results are compared with torch's. They stand if they agree, so no bit depends on a count."""

    def __init__(self, policy: Policy, example: Inputs, rows: int) -> None:
        self._function = partial(_table, policy)
        self._width = policy.spec.action_width
        self._staged = _tensors(
            [None if array is None else np.resize(array, (rows, *array.shape[1:])) for array in example]
        )
        self._views = [None if tensor is None else tensor.numpy() for tensor in self._staged]
        output = torch.zeros(rows, self._width + policy.state_size + 1)
        self._output = output.numpy()
        program = Program(self._function, self._staged, frozen=True)
        is_whole = program.compiled and not _decision(policy, *self._staged).extras
        self._replay = program.bind(self._staged, [output]) if is_whole else None
        self._uncompared = TRIES
        self._lock = threading.Lock()

    def decide(self, inputs: Inputs, rows: int) -> Choice | None:
        """None if torch must."""
        with self._lock:
            if self._replay is None:
                return None
            for view, array in zip(self._views, inputs, strict=True):
                if view is not None:
                    view[:rows] = array
            try:
                self._replay()
            except Exception:  # torch raises too, with a better message, if the inputs are at fault
                return None
            table = self._output[:rows].copy()
            if self._uncompared:
                self._uncompared -= 1
                if difference([table], [self._function(*self._staged)[0].numpy()[:rows]]):
                    self._replay = None
                    return None
        if 0 in np.isfinite(table).tobytes():
            return None
        state = table[:, self._width : -1]
        return Choice(table[:, : self._width], state if state.size else None, {}, table[:, -1])


def _tensors(inputs: Inputs) -> list[Any]:
    return [None if array is None else to_tensor(array) for array in inputs]


@torch.no_grad()
def _decision(
    policy: Policy, noise: Tensor | None, masks: Tensor | None, state: Tensor | None, *observations: Tensor
) -> Decision:
    parts = list(observations)
    return policy.greedy(parts, masks, state) if noise is None else policy.sample(parts, masks, state, noise)


def _table(policy: Policy, *inputs: Any) -> list[Tensor]:
    """The actions, and beside them any state, and then the log-probabilities or zeros."""
    decision = _decision(policy, *inputs)
    actions, states = decision.actions.float(), [] if decision.state is None else [decision.state]
    log_probs = 0 * actions[:, :1] if decision.log_probs is None else decision.log_probs.float().unsqueeze(1)
    return [torch.cat([actions, *states, log_probs], 1)]
