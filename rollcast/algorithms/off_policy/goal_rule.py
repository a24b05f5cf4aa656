"""An env's `compute_reward` or `compute_terminated`, as a function of arrays in wire format."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rollcast_learner.data.hindsight import GoalSteps
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Array, Part


class Rule:
    def __init__(self, method: Callable[..., Any], part: Part, key: str, trial: GoalSteps) -> None:
        """The method is called on batches only if that gives the same results on the `trial` steps."""
        self.name = getattr(method, "__name__", "rule")
        self._method = method
        self._part = part
        self._key = key
        self.takes_batches = self.agrees_on(trial)

    def __call__(self, achieved: Array, desired: Array, infos: Mapping[str, Array]) -> Array:
        return self._results(self._arguments(achieved, desired, infos), self.takes_batches)

    def agrees_on(self, steps: GoalSteps) -> bool:
        """Whether the steps give the same results in a batch as one by one."""
        singly = self._results(self._arguments(steps.achieved, steps.desired, steps.infos), batched=False)
        for shift in range(3):  # an index along the wrong axis may spoil only one row
            rows = np.roll(np.arange(len(singly)), shift)
            achieved, desired, _, infos, *_ = steps.take(rows)
            try:
                together = self._results(self._arguments(achieved, desired, infos), batched=True)
            except UsageError:
                return False
            if not np.allclose(together, singly[rows], rtol=1e-4, atol=1e-3 * np.abs(singly).mean()):
                return False
        return True

    def _results(self, arguments: tuple[Array, ...], batched: bool) -> Array:
        try:
            results = self._method(*arguments) if batched else list(map(self._method, *arguments))
            return np.array(results, np.float64).reshape(len(arguments[0]))
        except Exception as error:
            fix = (
                f"If it reads {error} from its info, add that to env.step_keys, which takes single numbers"
                if isinstance(error, KeyError)
                else "It must take an achieved goal, a desired goal and an info, and return one number"
            )
            raise UsageError(
                f"for hindsight, the env's {self.name} failed:\n"
                f"{traceback.format_exc()}{fix}. Or set {self._key} to 0."
            ) from error

    def _arguments(self, achieved: Array, desired: Array, infos: Mapping[str, Array]) -> tuple[Array, ...]:
        """A batch's infos are an array of dicts, as Stable-Baselines3 gives them."""
        rows = np.empty(len(achieved), object)
        rows[:] = [{key: column[row] for key, column in infos.items()} for row in range(len(rows))]
        return self._in_env_format(achieved), self._in_env_format(desired), rows

    def _in_env_format(self, goals: Array) -> Array:
        part = self._part
        if part.kind == "choice":
            goals = goals + part.starts
        elif part.channels_last:
            channels_first = goals.reshape(-1, *part.shape[:-3], part.shape[-1], *part.shape[-3:-1])
            goals = np.moveaxis(channels_first, -3, -1)
        dtype = np.float64 if part.wire_dtype == np.float64 else part.dtype
        return goals.reshape(-1, *part.shape).astype(dtype)
