"""Trying a policy on made-up observations, before anything depends on it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollcast_policy.policy import Decision, Policy
from rollcast_policy.randomness import watching_globals
from rollcast_policy.transfers import on_device
from rollcast_proto.errors import UsageError
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array
from rollcast_runtime.usercode import users_code

_ROWS = 3


def made_up_inputs(
    policy: Policy, rows: int, source: np.random.Generator
) -> tuple[list[Array], Array | None, Array | None]:
    """Observations, masks and a state that the policy can take."""
    spec, frames = policy.spec, policy.config.env.frame_stack
    observations = [
        (source.random((rows, *part.stacked_shape(frames))) * (1 if part.discrete else 9)).astype(
            part.wire_dtype
        )
        for part in spec.observation
    ]
    masks = np.ones((rows, sum(spec.choices)), bool) if spec.masked else None
    state = np.zeros((rows, policy.state_size), np.float32) if policy.state_size else None
    return observations, masks, state


def check_policy(policy: Policy) -> None:
    """Raise a UsageError that names the first method that breaks the contract."""
    for method in ("greedy", "sample", "explore"):
        name = f"{type(policy).__name__}.{method}"
        with users_code(name):
            decision, drew = _try(policy, method)
            _check_shapes(policy, name, decision)
            if drew and method == "greedy":
                raise UsageError(f"{name} draws random numbers. Leave those to `sample`.")
            if not torch.equal(decision.actions[0], _try(policy, method, other_rows=True)[0].actions[0]):
                raise UsageError(f"{name}'s action for one row depends on the other rows. Treat each alone.")


def draws_for_itself(policy: Policy, method: str) -> bool:
    """Whether the method takes random numbers from a global generator, and not only from its `noise`."""
    return _try(policy, method)[1]


@torch.no_grad()
def _try(policy: Policy, method: str, other_rows: bool = False) -> tuple[Any, bool]:
    """The method's answer, and whether it drew from a global generator."""
    source = stream(0, Purpose.PROBE)
    observations, masks, state = made_up_inputs(policy, _ROWS, source)
    noise = np.zeros((_ROWS, policy.noise_width), np.float32)
    policy.draw_noise(source, noise)
    for part in observations if other_rows else ():
        part[1:] = 0
    others = [masks, state] if method == "greedy" else [masks, state, noise]
    training, device = policy.training, policy.action_centre.device
    with watching_globals() as drew:
        answer = getattr(policy.eval(), method)(*on_device([observations, *others], device))
        policy.train(training)
        return answer, drew()


def _check_shapes(policy: Policy, name: str, decision: Any) -> None:
    if not isinstance(decision, Decision):
        raise UsageError(f"{name} gave a {type(decision).__name__}. Give rollcast.Decision(actions).")
    needed = {"actions": [_ROWS, policy.spec.action_width]}
    needed |= {"state": [_ROWS, policy.state_size]} if policy.state_size else {}
    needed |= {field: [_ROWS] for field in ("log_probs", "values") if getattr(decision, field) is not None}
    for field, shape in needed.items():
        value = getattr(decision, field)
        if not isinstance(value, Tensor) or list(value.shape) != shape:
            given = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise UsageError(
                f"for {_ROWS} rows, {name} must give {field} of the shape {shape}, but it gave {given}."
            )
