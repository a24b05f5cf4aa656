"""Running a trained policy on NumPy arrays, outside training. Small batches use a compiled forward pass."""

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
from rollcast_policy.contract import uses_global_rng
from rollcast_policy.cuda import to_tensor
from rollcast_policy.policy import Decision, Policy
from rollcast_policy.randomness import borrowed_globals
from rollcast_proto.spaces import Array
from rollcast_runtime.variables import is_library

Inputs = list[Array | None]
"""The noise (None for greedy actions), the masks, the hidden state, and then the observations' parts."""


class Choice(NamedTuple):
    """A policy's `Decision` for B observations, as arrays. `ActionGate` has not been applied yet."""

    actions: Array  # [B, action_width]
    state: Array | None  # [B, state_size]
    extras: Mapping[str, Tensor]  # each [B, ...]
    log_probs: Array | None = None  # [B], if it sampled


class Acting:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.compiles = policy.config.policy.compile and all(is_library(type(m)) for m in policy.modules())
        """Turn this off if the weights may change or have hooks: a compiled pass would ignore both."""
        self.batch_sizes: tuple[int, ...] = (1,)
        """The batch sizes that are compiled. Any smaller batch is padded to the next of these."""
        self._passes: dict[tuple[int, bool, bool], _CompiledPass] = {}  # by (size, is greedy, has no masks)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passes": {}}

    def decide(
        self,
        observations: list[Array],
        masks: Array | None,
        state: Array | None,
        random: np.random.Generator | None,
    ) -> Choice:
        """Sample actions with `random`, or choose the greedy ones if it is None."""
        rows, noise = len(observations[0]), None
        if random is not None:
            self.policy.draw_noise(random, noise := np.zeros((rows, self.policy.noise_width), np.float32))
        inputs: Inputs = [noise, masks, state, *observations]
        draws = random is not None and self._uses_global_rng
        if rows <= self.batch_sizes[-1] and self.compiles and not draws:
            size = self.batch_sizes[bisect_left(self.batch_sizes, rows)]
            if (key := (size, noise is None, masks is None)) not in self._passes:
                self._passes[key] = _CompiledPass(self.policy, inputs, size)
            if choice := self._passes[key].decide(inputs, rows):
                return choice
        with borrowed_globals(random) if random and draws else contextlib.nullcontext():
            decision = _decision(self.policy, *_tensors(inputs))
        after = None if decision.state is None else decision.state.numpy()
        log_probs = None if decision.log_probs is None else decision.log_probs.float().numpy()
        return Choice(decision.actions.float().numpy(), after, decision.extras or {}, log_probs)

    @cached_property
    def _uses_global_rng(self) -> bool:
        return uses_global_rng(self.policy, "sample")


class _CompiledPass:
    """A compiled forward pass. Its first results are checked against torch's, which changes no bits."""

    def __init__(self, policy: Policy, example: Inputs, rows: int) -> None:
        self._function = partial(_packed_decision, policy)
        self._width = policy.spec.action_width
        self._staged = _tensors(
            [None if array is None else np.resize(array, (rows, *array.shape[1:])) for array in example]
        )
        self._views = [None if tensor is None else tensor.numpy() for tensor in self._staged]
        output = torch.zeros(rows, self._width + policy.state_size + 1)
        self._output = output.numpy()
        program = Program(self._function, self._staged, frozen=True)
        is_usable = program.compiled and not _decision(policy, *self._staged).extras
        self._replay = program.bind(self._staged, [output]) if is_usable else None
        self._checks_left = TRIES
        self._lock = threading.Lock()

    def decide(self, inputs: Inputs, rows: int) -> Choice | None:
        """Return None if the caller must fall back to torch."""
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
            packed = self._output[:rows].copy()
            if self._checks_left:
                self._checks_left -= 1
                if difference([packed], [self._function(*self._staged)[0].numpy()[:rows]]):
                    self._replay = None
                    return None
        if 0 in np.isfinite(packed).tobytes():
            return None
        state = packed[:, self._width : -1]
        return Choice(packed[:, : self._width], state if state.size else None, {}, packed[:, -1])


def _tensors(inputs: Inputs) -> list[Any]:
    return [None if array is None else to_tensor(array) for array in inputs]


@torch.no_grad()
def _decision(
    policy: Policy, noise: Tensor | None, masks: Tensor | None, state: Tensor | None, *observations: Tensor
) -> Decision:
    parts = list(observations)
    return policy.greedy(parts, masks, state) if noise is None else policy.sample(parts, masks, state, noise)


def _packed_decision(policy: Policy, *inputs: Any) -> list[Tensor]:
    """Concatenate the actions, any hidden state, and the log-probabilities (or zeros) into one tensor."""
    decision = _decision(policy, *inputs)
    actions, states = decision.actions.float(), [] if decision.state is None else [decision.state]
    log_probs = 0 * actions[:, :1] if decision.log_probs is None else decision.log_probs.float().unsqueeze(1)
    return [torch.cat([actions, *states, log_probs], 1)]
