"""SAC beside Stable-Baselines3's on HalfCheetah-v5, at the settings of Rollcast's preset.

python -m benchmarks.peers.sb3_sac speed        interleaved short runs
python -m benchmarks.peers.sb3_sac SEED...      Stable-Baselines3's return at 50,000 steps
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks import runs

ENV, WARM_UP = "HalfCheetah-v5", 5000


def build(seed: int, threads: int, warm_up: int = WARM_UP) -> SAC:
    torch.set_num_threads(threads)
    envs = make_vec_env(ENV, 4, seed)
    return SAC(
        "MlpPolicy", envs, learning_starts=warm_up, train_freq=16, gradient_steps=-1, seed=seed, device="cpu"
    )


def their_speed(threads: int) -> float:
    model = build(0, threads, 0).learn(128)
    began = time.perf_counter()
    model.learn(768, reset_num_timesteps=False)
    return 768 / (time.perf_counter() - began)


def our_speed() -> float:
    with tempfile.TemporaryDirectory() as out:
        return runs.train(Path(out), ENV, "--algo", "sac", "--steps", 896, *runs.sets("sac.warmup_steps=0"))[
            "steps_per_second"
        ]


def main() -> None:
    if sys.argv[1] == "speed":
        rounds = [(our_speed(), their_speed(1), their_speed(2)) for _ in range(3)]
        ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"Rollcast {ours:.0f} steps/s, Stable-Baselines3 {max(theirs):.0f}: {ours / max(theirs):.2f}×")
        return
    for seed in map(int, sys.argv[1:]):
        score = evaluate_policy(build(seed, 1).learn(50_000), make_vec_env(ENV, 1, 1000 + seed), 10)[0]
        print(f"seed {seed}: evaluates at {score:.0f}", flush=True)


if __name__ == "__main__":
    main()
