"""The speed workloads: PPO, horizon 128, float32, and the same networks and gradient steps for everyone."""

from dataclasses import dataclass

HORIZON = 128
WARM_UPDATES = 2
"""Speed is counted from the end of this update, which leaves start-up out."""


@dataclass(frozen=True)
class Workload:
    env: str
    envs: int
    epochs: int
    minibatch: int
    updates: int
    normalise: bool = False
    atari: bool = False
    lstm: int = 0

    @property
    def steps(self) -> int:
        return self.updates * self.envs * HORIZON


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", envs=64, epochs=4, minibatch=2048, updates=22),
    "cheetah": Workload("HalfCheetah-v5", envs=32, epochs=4, minibatch=1024, updates=18, normalise=True),
    "pong": Workload("PongNoFrameskip-v4", envs=16, epochs=1, minibatch=256, updates=6, atari=True),
    "recurrent": Workload("CartPole-v1", envs=64, epochs=4, minibatch=2048, updates=8, lstm=64),
}
