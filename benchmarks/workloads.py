"""The speed workloads: float32, and the same networks and gradient steps for everyone."""

import time
from dataclasses import dataclass, replace

MARK = "an update has ended at"
WARM_UPDATES = 2
"""Speed is counted from the end of this update, which leaves start-up out."""


@dataclass(frozen=True)
class Workload:
    env: str
    envs: int
    updates: int  # that are timed
    epochs: int = 4
    minibatch: int = 256
    horizon: int = 128
    algo: str = "ppo"
    normalise: bool = False
    atari: bool = False
    lstm: int = 0
    vector: bool = False  # for Rollcast alone: the peers step ordinary envs

    @property
    def horizon_steps(self) -> int:
        return self.envs * self.horizon

    def settings(self, lag: int) -> list[str]:
        """The workload and nothing more: servers, groups and threads are left to the defaults."""
        return [
            "steps=1e9",
            f"algo={self.algo}",
            f"env.count={self.envs}",
            f"env.vector={self.vector}",
            f"rollout.horizon={self.horizon}",
            f"rollout.lag={lag}",
            f"policy.normalize_obs={self.normalise}",
            *(["policy.recurrent=lstm", f"policy.recurrent_size={self.lstm}"] if self.lstm else []),
            *(
                [
                    f"ppo.epochs={self.epochs}",
                    f"ppo.minibatch={self.minibatch}",
                    f"ppo.normalize_reward={self.normalise}",
                ]
                if self.algo == "ppo"
                else ["sac.warmup_steps=0", f"sac.batch={self.minibatch}"]
            ),
        ]


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", envs=64, updates=20, minibatch=2048),
    "cheetah": Workload("HalfCheetah-v5", envs=32, updates=12, minibatch=1024, normalise=True),
    "pong": Workload("PongNoFrameskip-v4", envs=16, updates=3, epochs=1, atari=True),
    "small": Workload("Hopper-v5", envs=8, updates=16, epochs=10, normalise=True),
    "sac": Workload("HalfCheetah-v5", envs=4, updates=8, horizon=16, algo="sac"),
    "recurrent": Workload("CartPole-v1", envs=64, updates=3, minibatch=2048, lstm=64),
}
WORKLOADS["native"] = replace(WORKLOADS["cartpole"], vector=True)


def mark_update() -> None:
    print(MARK, time.monotonic(), flush=True)
