"""Checking that a trained policy's spaces are compatible with an env's."""

from collections.abc import Sequence

import numpy as np

from rollcast_proto.bounds import sized_like
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import EnvSpec, Part

_ROUNDING = 1e-6
_FIX = "Train it again with the env named, so that it takes the env's spaces."


def spec_for_env(config: Config, trained: EnvSpec, env: EnvSpec, name: str) -> EnvSpec:
    """Return the spaces with which a policy acts in the env `name`, or raise if they are incompatible."""
    points = config.policy.points_at is not None
    if not config.env.id:
        if why := misfit(trained, env, points):
            raise UsageError(f"the policy was trained with no env, and does not fit {name}: {why}")
        return _adapted_spec(trained, env)
    if not same_spaces(trained, env, points):
        raise UsageError(
            f"{name}, as it is made here, has {env}, but the policy was trained on {trained}. "
            "Choose an env and wrappers with the same spaces."
        )
    return sized_like(trained, env)


def same_spaces(one: EnvSpec, other: EnvSpec, points: bool) -> bool:
    """Whether a policy for one spec can act in the other. With `points`, any number of actions fits."""

    def form(spec: EnvSpec) -> object:
        seen = [[part.form for part in view.observation if not part.central] for view in spec.views]
        return spec.agents, seen, [None if points else view.action for view in spec.views]

    return form(one) == form(other)


def misfit(trained: EnvSpec, env: EnvSpec, points: bool = False) -> str | None:
    """Explain why a policy trained only on a dataset cannot act in an env, or return None if it can.

    The policy's action bounds may be narrower than the env's, but not wider. A policy that `points` at items
    takes any number of actions.
    """
    if env.agents:
        return "it acts for one agent, and the env has several."
    action = (
        [part.changed(sizes=env.choices) for part in trained.action]
        if points and len(env.choices) == 1
        else trained.action
    )
    sides = {"observation": (trained.observation, env.observation), "action": (action, env.action)}
    for role, (its, ours) in sides.items():
        same_names = len(its) == len(ours) == 1 or [part.name for part in its] == [part.name for part in ours]
        if not (same_names and all(map(_alike, its, ours))):
            return f"its {role} is ({_listed(its)}), and the env's is ({_listed(ours)}). {_FIX}"
    if trained.continuous:
        (low, high), (least, most) = trained.action_bounds(), env.action_bounds()
        slack = _ROUNDING * np.abs([least, most])
        beyond = np.isfinite(low) & (low < least - slack[0])
        beyond |= np.isfinite(high) & (high > most + slack[1])
        if beyond.any():
            place = int(beyond.argmax())
            return (
                f"element {place} of its action spans {low[place]:g} to {high[place]:g}, and the env takes "
                f"only {least[place]:g} to {most[place]:g}. "
                "Give the data's actions in the env's own units, and train it again."
            )
    return None


def _adapted_spec(trained: EnvSpec, env: EnvSpec) -> EnvSpec:
    """The spaces of a compatible policy, with the env's nesting, shapes and masks.

    The action bounds stay those that the weights were trained for.
    """
    observation = [
        ours.changed(wide=its.wide)
        if its.padded
        else its.changed(**ours.model_dump(include={"path", "nesting", *["shape"] * (its.size == 1)}))
        for its, ours in zip(trained.observation, env.observation, strict=True)
    ]
    action = [
        ours.changed(low=its.low, high=its.high) for its, ours in zip(trained.action, env.action, strict=True)
    ]
    return EnvSpec(
        family=trained.family, observation=tuple(observation), action=tuple(action), masked=env.masked
    )


def _alike(its: Part, ours: Part) -> bool:
    if its.padded or ours.padded:  # no weight depends on the padded length
        fields = [
            [(field.name, field.size, field.sizes, field.starts) for field in part.fields]
            for part in (its, ours)
        ]
        return (its.kind, its.is_edges, fields[0]) == (ours.kind, ours.is_edges, fields[1])
    same_shape = its.shape == ours.shape or its.size == ours.size == 1
    same_scale = its.kind != "image" or its.high == ours.high
    return same_shape and same_scale and (its.sizes, its.starts) == (ours.sizes, ours.starts)


def _listed(parts: Sequence[Part]) -> str:
    return ", ".join(map(str, parts))
