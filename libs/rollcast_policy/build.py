"""The policy for each algorithm."""

from collections.abc import Callable

import torch

from rollcast_policy.actor_critic import ActorCritic
from rollcast_policy.policy import Policy
from rollcast_policy.soft_actor import OptimisticActor, SoftActor
from rollcast_proto.config import Config
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec

POLICIES: dict[str, Callable[[Config, EnvSpec], Policy]] = {
    "ppo": ActorCritic,
    "sac": SoftActor,
    "oac": OptimisticActor,
}


def build_policy(config: Config, spec: EnvSpec, *, initialise: bool = False) -> Policy:
    """On the CPU. Without `initialise` it is ready to have weights loaded, not to be trained."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(stream(config.seed, Purpose.WEIGHTS).integers(2**63)))
        policy = POLICIES[config.algo](config, spec)
        if initialise:
            policy.initialise()
    return policy
