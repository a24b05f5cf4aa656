"""Making a run's policy, with first weights that follow from its seed."""

from rollcast_config.algorithms import algorithm_class
from rollcast_policy.policy import Policy
from rollcast_policy.randomness import borrowed_globals, seed_globals
from rollcast_proto.config import Config
from rollcast_proto.errors import UsageError
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec
from rollcast_runtime.usercode import users_code


def build_policy(config: Config, spec: EnvSpec, *, initialise: bool = False) -> Policy:
    """On the CPU. Without `initialise` it is ready to have weights loaded, not to be trained."""
    algorithm = algorithm_class(config.algo)
    with borrowed_globals(stream(config.seed, Purpose.WEIGHTS)), users_code(f"{config.algo}'s make_policy"):
        policy = algorithm.make_policy(config, spec)
        if not isinstance(policy, Policy):
            raise UsageError(
                f"{config.algo}'s make_policy gave a {type(policy).__name__}. It must give a rollcast.Policy."
            )
        if initialise:
            seed_globals(stream(config.seed, Purpose.WEIGHTS))
            policy.initialise()
    return policy
