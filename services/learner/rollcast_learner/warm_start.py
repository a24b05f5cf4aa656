"""`--init-from`: another run's weights, matched to this run's policies and spaces by name."""

import numpy as np
import torch

from rollcast_config.algorithms import algorithm_class
from rollcast_config.roles import roles
from rollcast_learner.algorithms.saving import Snapshot
from rollcast_learner.policy_learner import PolicyLearner
from rollcast_learner.storage.arrays import prefixed
from rollcast_learner.storage.sources import state_beside
from rollcast_policy.contract import greedy_actions
from rollcast_policy.fitting import misfit
from rollcast_policy.multi_agent import members_of
from rollcast_policy.policy import Actor, Policy
from rollcast_policy.saved import SavedPolicy, read_source
from rollcast_policy.weights import mismatch
from rollcast_proto.errors import UsageError
from rollcast_proto.spaces import Part

_DEVIATIONS = 0.15, 0.5
"""The range for a standard deviation that is copied from another algorithm, for actions within ±1."""


def start_from(run: str, policy: Policy) -> SavedPolicy:
    """Load another run's weights into `policy`, and return that run's saved policy."""
    source = read_source(run)
    points = policy.config.policy.points_at is not None
    if not source.config.env.id and (why := misfit(source.spec, policy.spec, points)):
        raise UsageError(f"--init-from {run} was trained with no env, and does not fit this run: {why}")
    ours, theirs = _by_name(policy), _by_name(source.policy)
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    if ours.keys() != theirs.keys():
        raise UsageError(
            f"--init-from {run} has the policies {list(theirs)}, and this run has {list(ours)}. "
            "Give them the same names with agents.policies."
        )
    if policy.config.policy.central_critic and source.spec.agents != policy.spec.agents:
        raise UsageError(
            f"--init-from {run} has a central critic for the agents {list(source.spec.agents)}, "
            f"and this game lists {list(policy.spec.agents)}. List them in the same order."
        )
    for name, own in ours.items():
        if difference := _load(own, theirs[name]):
            raise UsageError(
                f"--init-from {run} has another network: {difference}. "
                "Use the same spaces and policy settings. An actor that another algorithm cannot take "
                "can be the --teacher of --algo distil."
            )
    return source


def carry_over(source: SavedPolicy, learners: list[PolicyLearner]) -> None:
    """If the source was trained by the same algorithm, load what that had learned besides the policy."""
    learned, algorithm = source.learned, type(learners[0].algorithm)
    state = Snapshot(dict(learned.arrays))
    if not learned.algorithm:
        learned.algorithm, state = state_beside(source) or ("", state)
    saved_as = algorithm_class(source.config.algo)  # a built-in one, for a subclass that keeps its policy
    shared = [own for own in algorithm.__mro__ if own is saved_as or own.__name__ == learned.algorithm]
    for learner in learners if shared else ():
        carried = learner.load_carried(learner.algorithm_part(state), shared[0])
        learned.arrays |= prefixed(f"{learner.prefix}algorithm", carried)  # for the run's copy of its source


def _by_name(policy: Policy) -> dict[str, Policy]:
    names = [role.name for role in roles(policy.config, policy.spec)]
    return dict(zip(names, members_of(policy), strict=True))


def _load(ours: Policy, theirs: Policy) -> str | None:
    """Copy the weights, or return a description of why they would mean something else here."""
    other_observation = _other_parts("observation", ours.spec.observation, theirs.spec.observation)
    points = ours.config.policy.points_at is not None  # at any number of items
    if difference := other_observation or (
        None if points else _other_parts("action", ours.spec.action, theirs.spec.action)
    ):
        return difference
    own, its = ours.state_dict(), theirs.state_dict()
    difference = mismatch(own, its)
    if not mismatch({name: own[name] for name in own if name in its}, its):
        ours.load_state_dict(its, strict=False)
    rescaled = not np.array_equal(ours.spec.action_span(), theirs.spec.action_span())
    if not difference and (
        not rescaled or torch.allclose(greedy_actions(ours), greedy_actions(theirs), atol=1e-6)
    ):
        return None
    actor, place = theirs.actor_parts(), ours.parts_to_fill()
    if actor is None or place is None:
        return difference or _other_bounds(ours, theirs)
    # A run with no env took its action bounds from a dataset.
    same_critic = ours.config.algo == theirs.config.algo and theirs.config.env.id
    if rescaled and (actor.squashed or same_critic or actor.weight is None):
        return _other_bounds(ours, theirs)
    if difference := mismatch(ours.inputs.state_dict(), theirs.inputs.state_dict()):
        return difference
    ours.inputs.load_state_dict(theirs.inputs.state_dict())
    return copy_actor(actor, place)


@torch.no_grad()
def copy_actor(actor: Actor, place: Actor) -> str | None:
    """Copy an actor into `place`, rescaled to give the same actions, or describe how the two differ."""
    own, its = place.tensors(), actor.tensors()
    if difference := mismatch(own, its):
        return difference
    if actor.span and actor.squashed != place.squashed:
        return f"its policy.squash is {actor.squashed}, and this run's is not"
    for name, tensor in own.items():
        tensor.copy_(its[name])
    if actor.span and place.span and place.log_std is not None:
        assert place.weight is not None and place.bias is not None
        (centre, reach), (own_centre, own_reach) = [side.to(place.bias) for side in actor.span], place.span
        means = slice(len(place.log_std))
        ratio, shift = (side / own_reach.clamp(min=1e-30) for side in (reach, centre - own_centre))
        place.weight[means] *= ratio.unsqueeze(1)
        place.bias[means] = place.bias[means] * ratio + shift
        deviation = torch.zeros(1) if actor.log_std is None else actor.log_std.exp()
        place.log_std.copy_((deviation.to(ratio) * ratio).clamp(*_DEVIATIONS).log())
    return None


def _other_bounds(ours: Policy, theirs: Policy) -> str:
    its, own = (np.array(policy.spec.action_bounds()).tolist() for policy in (theirs, ours))
    return f"its actions span the bounds {its}, so within this env's {own} they would be rescaled"


def _other_parts(role: str, ours: tuple[Part, ...], theirs: tuple[Part, ...]) -> str | None:
    """Describe how two spaces differ, if they do. Parts are sorted by name; a lone part's is ignored."""
    own, its = (
        [
            (part.name if len(parts) > 1 else "", part.form.size, part.sizes, part.starts, _scale(part))
            for part in parts
        ]
        for parts in (ours, theirs)
    )
    if own == its:
        return None
    return f"its {role} is ({', '.join(map(str, theirs))}), and this env's is ({', '.join(map(str, ours))})"


def _scale(part: Part) -> float | None:
    """What an image is divided by."""
    return part.high[0] if part.kind == "image" else 1.0
