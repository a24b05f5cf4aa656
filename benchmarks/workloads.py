"""The speed workloads: float32, and the same networks and gradient steps for everyone."""

import time
from dataclasses import dataclass, replace

MARK = "an update has ended at"
WARM_UPDATES = 2
"""Speed is counted from the end of this update, which leaves start-up out."""
DQN_HIDDEN = [128, 128]
DQN_UPDATES_PER_STEP = 0.5
ROBOT_HIDDEN = [128, 128]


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
    agents: int = 1
    vector: bool = False  # Stable-Baselines3 steps ordinary envs even so
    robot: bool = False
    defaults: bool = False  # the figures here are what Rollcast chooses, and are not given to it

    @property
    def horizon_steps(self) -> int:
        return self.envs * self.horizon * self.agents

    def settings(self, lag: int) -> list[str]:
        """The workload and nothing more: servers, groups and threads are left to the defaults."""
        if self.defaults:
            return ["steps=1e9"]
        return [
            "steps=1e9",
            f"algo={self.algo}",
            f"env.count={self.envs}",
            f"env.vector={self.vector}",
            f"rollout.horizon={self.horizon}",
            f"rollout.lag={lag}",
            *([f"policy.normalize_obs={self.normalise}"] if self.algo == "ppo" else []),
            *(["policy.recurrent=lstm", f"policy.recurrent_size={self.lstm}"] if self.lstm else []),
            *(["policy.hidden=[64,64]"] if self.agents > 1 else []),
            *([f"policy.hidden={ROBOT_HIDDEN}", "policy.activation=elu"] if self.robot else []),
            *self._algorithm_settings(),
        ]

    def _algorithm_settings(self) -> list[str]:
        if self.algo == "sac":
            return ["sac.warmup_steps=0", f"sac.batch={self.minibatch}"]
        if self.algo == "dqn":  # Stable-Baselines3's has no double or dueling form
            return [
                "dqn.warmup_steps=0",
                f"dqn.batch={self.minibatch}",
                f"dqn.updates_per_step={DQN_UPDATES_PER_STEP}",
                "dqn.epsilon=0.1",
                "dqn.double=false",
                "dqn.dueling=false",
                "dqn.n_step=1",
                f"policy.hidden={DQN_HIDDEN}",
                "policy.layer_norm=false",
            ]
        return [
            f"ppo.epochs={self.epochs}",
            f"ppo.minibatch={self.minibatch}",
            f"ppo.normalize_reward={self.normalise}",
            "ppo.recompute_every=0",
            "ppo.novelty=0",
            "policy.robust_scaling=false",  # with which the layers would not be the peers' tanh
        ]


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", envs=64, updates=20, minibatch=2048),
    "cheetah": Workload("HalfCheetah-v5", envs=32, updates=12, minibatch=1024, normalise=True),
    "pong": Workload("PongNoFrameskip-v4", envs=16, updates=3, epochs=1, atari=True),
    "small": Workload("Hopper-v5", envs=8, updates=16, epochs=10, normalise=True),
    "sac": Workload("HalfCheetah-v5", envs=4, updates=8, horizon=16, algo="sac"),
    "dqn": Workload("CartPole-v1", envs=8, updates=40, minibatch=128, horizon=16, algo="dqn"),
    "spread": Workload(
        "mpe2.simple_spread_v4:parallel_env",
        envs=16,
        updates=8,
        epochs=5,
        minibatch=768,
        horizon=64,
        agents=3,
    ),
    "robot": Workload(
        "benchmarks.robot:Robot",
        envs=2048,
        updates=8,
        epochs=5,
        minibatch=12_288,
        horizon=24,
        normalise=True,
        vector=True,
        robot=True,
    ),
    "waiting": Workload("benchmarks.waiting_envs:Waits-v0", envs=64, updates=10, minibatch=1024, horizon=64),
    "own": Workload("benchmarks.envs:Cart", envs=16, updates=30, defaults=True),
    "recurrent": Workload("CartPole-v1", envs=64, updates=3, minibatch=2048, lstm=64),
}
WORKLOADS["native"] = replace(WORKLOADS["cartpole"], vector=True)


def mark_update() -> None:
    print(MARK, time.monotonic(), flush=True)
