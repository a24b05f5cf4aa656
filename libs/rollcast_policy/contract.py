"""Checking a policy on dummy observations, before a run depends on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollcast_policy.cuda import on_device
from rollcast_policy.networks.inputs import made_up
from rollcast_policy.policy import Decision, Policy
from rollcast_policy.randomness import watching_globals
from rollcast_proto.errors import UsageError
from rollcast_proto.games import Seat
from rollcast_proto.schema import Column, PolicyOutputs
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import Array
from rollcast_runtime.usercode import users_code

_ROWS = 3
_EXTRA_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_EXTRA_DTYPES |= {torch.float16, torch.float32, torch.float64}
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def made_up_inputs(
    policy: Policy, rows: int, source: np.random.Generator
) -> tuple[list[Array], Array | None, Array | None]:
    """Return dummy observations, masks and a hidden state that are valid inputs for the policy."""
    spec, frames = policy.spec, policy.config.env.frame_stack
    observations = [made_up(part, rows, frames, source) for part in spec.observation]
    for kind in spec.kinds:  # only each agent's own spec says which values are valid
        for place, part in zip(Seat(spec, kind.agents[0]).arrays, kind.spec.observation, strict=False):
            own = made_up(part, rows * len(kind.agents), 1, source)
            observations[place] = own.reshape(observations[place].shape)
    masks = np.ones((rows, sum(spec.choices)), bool) if spec.masked else None
    state = np.zeros((rows, policy.state_size), np.float32) if policy.state_size else None
    return observations, masks, state


def check_policy(policy: Policy) -> None:
    """Raise a UsageError that names the first method that breaks the contract."""
    for method in ("greedy", "sample", "explore"):
        name = f"{type(policy).__name__}.{method}"
        with users_code(name):
            decision, drew = _probe(policy, method)
            _check_shapes(policy, name, decision)
            if drew and method == "greedy":
                raise UsageError(f"{name} draws random numbers. Only `sample` and `explore` may.")
            if not torch.equal(decision.actions[0], _probe(policy, method, other_rows=True)[0].actions[0]):
                raise UsageError(f"{name}'s action for one row depends on the other rows, and must not.")


def outputs_of(policy: Policy) -> PolicyOutputs:
    """Describe the columns that the policy outputs during a rollout."""
    decision, draws = _probe(policy, "explore")
    columns = {
        name: Column(dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape[1:])
        for name, tensor in decision.columns().items()
    }
    return PolicyOutputs(columns=columns, state_size=policy.state_size, draws=draws)


def uses_global_rng(policy: Policy, method: str) -> bool:
    """Whether the method uses a global random generator, and not only its `noise` argument."""
    return _probe(policy, method)[1]


def plain_attributes(policy: Policy) -> dict[tuple[nn.Module, str], Any]:
    """The numbers and strings on the policy's modules. These are not published with the weights."""
    return {
        (module, name): value
        for module in policy.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and name not in _MODULE_ATTRIBUTES
    }


def require_same_acting(policy: Policy, built: Mapping[tuple[nn.Module, str], Any]) -> None:
    """Refuse a policy that acts differently from the replicas, whose `plain_attributes` are `built`."""
    now = plain_attributes(policy)
    changed = {key: value for key, value in now.items() if key not in built or built[key] != value}
    changed = {key: value for key, value in changed.items() if key in built or hasattr(type(key[0]), key[1])}
    if not changed:
        return
    ours = _probe(policy, "explore")[0]
    for module, name in changed:
        vars(module)[name] = built.get((module, name), getattr(type(module), name, None))
    theirs = _probe(policy, "explore")[0]
    for (module, name), value in changed.items():
        vars(module)[name] = value
    pairs = zip(*([*side.columns().values(), side.state] for side in (ours, theirs)), strict=True)
    if not all(a is b or torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs):
        names = ", ".join(f"{type(module).__name__}.{name}" for module, name in changed)
        raise UsageError(
            f"the algorithm changes how its policy acts through {names}, but only tensors reach the "
            "inference replicas. Make it a buffer, with register_buffer, and change it in place."
        )


def greedy_actions(policy: Policy) -> Tensor:
    """Greedy actions on the CPU, for dummy observations that depend only on the spaces."""
    actions: Tensor = _probe(policy, "greedy")[0].actions
    return actions.float().cpu()


@torch.no_grad()
def _probe(policy: Policy, method: str, other_rows: bool = False) -> tuple[Any, bool]:
    """Call the method on dummy inputs. Also return whether it used a global random generator."""
    source = stream(0, Purpose.PROBE)
    observations, masks, state = made_up_inputs(policy, _ROWS, source)
    noise = np.zeros((_ROWS, policy.noise_width), np.float32)
    policy.draw_noise(source, noise)
    for part in observations if other_rows else ():
        part[1:] = 0
    others = [masks, state] if method == "greedy" else [masks, state, noise]
    modes = {module: module.training for module in policy.modules()}
    inputs = on_device([observations, *others], policy.action_centre.device)
    with watching_globals() as drew:
        try:
            return getattr(policy.eval(), method)(*inputs), drew()
        finally:
            for module, training in modes.items():
                module.training = training


def _check_shapes(policy: Policy, name: str, decision: Any) -> None:
    if not isinstance(decision, Decision):
        raise UsageError(f"{name} gave a {type(decision).__name__}. Return rollcast.Decision(actions).")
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
    if not isinstance(extras := decision.extras or {}, Mapping):
        raise UsageError(f"{name} gave a {type(extras).__name__} as its extras. Return a dict of tensors.")
    for key, value in extras.items():
        is_tensor = isinstance(value, Tensor) and value.shape[:1] == (_ROWS,) and value.numel()
        if not (isinstance(key, str) and is_tensor and value.dtype in _EXTRA_DTYPES):
            raise UsageError(
                f"for {_ROWS} rows, {name} gave the extra {key!r} as {str(value)[:200]}. Each extra needs a "
                "string as its name, and a tensor with a row for each env, in a dtype that NumPy has."
            )
