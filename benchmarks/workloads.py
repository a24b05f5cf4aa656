"""The speed workloads: float32, and the same networks and gradient steps for everyone."""

from dataclasses import dataclass

MARK = "an update has ended"


@dataclass(frozen=True)
class Workload:
    env: str
    envs: int
    epochs: int = 4
    minibatch: int = 256
    horizon: int = 128
    algo: str = "ppo"
    normalise: bool = False
    atari: bool = False
    lstm: int = 0
    turns: int = 6  # in a round

    @property
    def horizon_steps(self) -> int:
        return self.envs * self.horizon

    def settings(self, lag: int) -> list[str]:
        """The workload and nothing more: servers, groups and threads are left to the defaults."""
        return [
            "steps=1e9",
            f"algo={self.algo}",
            f"env.count={self.envs}",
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
    "cartpole": Workload("CartPole-v1", envs=64, minibatch=2048),
    "cheetah": Workload("HalfCheetah-v5", envs=32, minibatch=1024, normalise=True),
    "pong": Workload("PongNoFrameskip-v4", envs=16, epochs=1, atari=True, turns=2),
    "recurrent": Workload("CartPole-v1", envs=64, minibatch=2048, lstm=64, turns=2),
    "sac": Workload("HalfCheetah-v5", envs=4, horizon=16, algo="sac", turns=4),
}


def mark_update() -> None:
    print(MARK, flush=True)
