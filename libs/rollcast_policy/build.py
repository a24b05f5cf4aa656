"""Building a run's policy, with initial weights that depend only on the run's seed."""

import copy
import weakref

from torch import Tensor

from rollcast_config.algorithms import algorithm_class
from rollcast_config.roles import roles
from rollcast_policy.multi_agent import MultiAgentPolicy
from rollcast_policy.networks.heads import ActionHead
from rollcast_policy.policy import Policy
from rollcast_policy.randomness import borrowed_globals, seed_globals
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.usercode import users_code

_alive: weakref.WeakSet[Policy] = weakref.WeakSet()


def build_policy(
    config: Config, spec: EnvSpec, *, initialise: bool = False, opponents: bool = False
) -> Policy:
    """Build the policy on the CPU. Pass `initialise` to train it, rather than to load weights into it.

    With `opponents`, the policy has slots for the past versions that self-play needs.
    """
    listed = roles(config, spec)
    with borrowed_globals(stream(config.seed, Purpose.WEIGHTS)), users_code(f"{config.algo}'s make_policy"):
        members = _unshared([_make(config, role.spec) for role in listed])
        policy = (
            MultiAgentPolicy(config, spec, listed, members, opponents and config.selfplay.pool > 0)
            if spec.agents
            else members[0]
        )
        if initialise:
            seed_globals(stream(config.seed, Purpose.WEIGHTS))
            policy.initialise()
    return policy


def _unshared(members: list[Policy]) -> list[Policy]:
    """Copy the members if they share tensors with another run's, as when a factory caches its module."""
    taken = {id(tensor) for policy in _alive for tensor in _tensors(policy)}
    if any(id(tensor) in taken for policy in members for tensor in _tensors(policy)):
        members = copy.deepcopy(members)
    _alive.update(members)
    return members


def _tensors(policy: Policy) -> list[Tensor]:
    return [*policy.parameters(), *policy.buffers()]


def _make(config: Config, spec: EnvSpec) -> Policy:
    policy = algorithm_class(config.algo).make_policy(config, spec)
    if not isinstance(policy, Policy):
        raise UsageError(
            f"{config.algo}'s make_policy returned a {type(policy).__name__}, not a rollcast.Policy."
        )
    if config.policy.head and not any(isinstance(module, ActionHead) for module in policy.modules()):
        raise UsageError(
            f"policy.head is set, but the policy of {config.algo} chooses its actions in its own way. "
            "Unset it, or use an algorithm with an actor, such as ppo or sac."
        )
    return policy
