"""The learning table, from the presets. Runs resume, so this can be stopped and started again.

python -m benchmarks.learning [TASK...] [--seeds N] [--out runs/learning]
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from benchmarks import runs

HIDES_VELOCITY = '--set env.wrappers=["examples/no_velocity.py:NoVelocity"]'
NO_VELOCITY = f"CartPole-v1 --steps 200k {HIDES_VELOCITY}"
GRU = "--set policy.recurrent=gru"
EVALUATED = "--set eval.every_steps=10k --set eval.episodes=3"
CLASSIC = {"car", "mountain", "cartpole", "acrobot", "pendulum", "no-velocity-gru", "no-velocity-long"}
"""These are evaluated on 100 episodes, as Gymnasium's thresholds are, with or without a lag."""

# Each task's arguments, and how many seeds it gets.
TASKS = {
    "cartpole": ("CartPole-v1", 3),
    "cartpole-lag": ("CartPole-v1 --set rollout.lag=4", 3),
    "acrobot-lag": ("Acrobot-v1 --set rollout.lag=4", 3),
    "pendulum-lag": ("Pendulum-v1 --set rollout.lag=4", 3),
    "mountain": ("MountainCar-v0", 3),
    "repeat-previous": ("popgym:popgym-RepeatPreviousMedium-v0 --set policy.recurrent=long", 3),
    "no-velocity-gru": (f"{NO_VELOCITY} {GRU}", 3),
    "no-velocity-long": (f"{NO_VELOCITY} --set policy.recurrent=long", 3),
    "acrobot": ("Acrobot-v1", 3),
    "pendulum": ("Pendulum-v1", 3),
    "no-velocity": (NO_VELOCITY, 1),
    "no-velocity-lstm": (f"{NO_VELOCITY} --set policy.recurrent=lstm", 1),
    "taxi": ("Taxi-v4", 3),
    "hopper": ("Hopper-v5", 3),
    "cheetah": ("HalfCheetah-v5", 3),
    "ant": ("Ant-v5", 3),
    "lander": ("LunarLander-v3 --steps 1M", 3),
    "pendulum-sac": ("Pendulum-v1 --algo sac --steps 20k", 3),
    "pendulum-oac": ("Pendulum-v1 --algo oac --steps 20k", 3),
    "cheetah-sac": (f"HalfCheetah-v5 --algo sac --steps 50k {EVALUATED}", 1),
    "cheetah-oac": (f"HalfCheetah-v5 --algo oac --steps 50k {EVALUATED}", 1),
    "cheetah-crossq": ("HalfCheetah-v5 --algo crossq --steps 50k", 3),
    "hopper-crossq": ("Hopper-v5 --algo crossq --steps 50k", 3),
    "ant-crossq": ("Ant-v5 --algo crossq --steps 50k", 3),
    "bits": ("examples/bit_flipping.py:BitFlipping --algo dqn --steps 60k", 3),
    "reach": ("gymnasium_robotics:FetchReach-v4 --algo sac --steps 20k", 3),
    "parking": ("highway_env:parking-v0 --algo crossq --steps 50k", 1),
    "no-velocity-dqn": (f"CartPole-v1 --algo dqn --steps 60k {HIDES_VELOCITY}", 1),
    "no-velocity-dqn-gru": (f"CartPole-v1 --algo dqn --steps 60k {HIDES_VELOCITY} {GRU}", 1),
    "no-velocity-sac": (f"Pendulum-v1 --algo sac --steps 15k {HIDES_VELOCITY}", 1),
    "no-velocity-sac-gru": (f"Pendulum-v1 --algo sac --steps 15k {HIDES_VELOCITY} {GRU}", 1),
    "cartpole-dqn": ("CartPole-v1 --algo dqn", 3),
    "acrobot-dqn": ("Acrobot-v1 --algo dqn", 3),
    "lander-dqn": ("LunarLander-v3 --algo dqn --steps 200k", 3),
    "pendulum-td3": ("Pendulum-v1 --algo examples/algorithms/td3.py:TD3 --steps 20k", 3),
    "fetch": ("minigrid:MiniGrid-Fetch-5x5-N2-v0 --steps 500k", 1),
    "car": ("MountainCarContinuous-v0", 3),
    "car-rnd": ("MountainCarContinuous-v0 --algo examples/algorithms/rnd.py:RND", 3),
    "lock": ("examples/curriculum.py:Lock --steps 60k", 3),
    "lock-curriculum": ("--config examples/curriculum.toml", 3),
    "humanoid-oac": ("Humanoid-v5 --algo oac --steps 7k", 1),
    "kung-fu": ("--config examples/kung_fu.toml", 3),
    "breakout": ("BreakoutNoFrameskip-v4 --steps 300k", 1),
    "pong": ("PongNoFrameskip-v4 --steps 3M --stop-at 18", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"all unless set: {', '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, help="in place of each task's own number")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    options = parser.parse_args()
    for task in options.tasks or TASKS:
        line, seeds = TASKS[task]
        results = []
        for seed in range(options.seeds or seeds):
            out = options.out / f"{task}-{seed}"
            summary = runs.train(out, *line.split(), "--seed", seed)
            episodes = 100 if task.removesuffix("-lag") in CLASSIC else 10
            command = runs.command("eval", out, "--json", "--episodes", episodes)
            played = subprocess.run(command, capture_output=True, check=True).stdout
            for warning in summary["health"].values():
                print(f"{task}, seed {seed}: {warning}")
            results.append((summary["mean_return"], json.loads(played)["mean_return"], summary["seconds"]))
        training, evaluation, seconds = (
            [round(value, 1) for value in column] for column in zip(*results, strict=True)
        )
        print(
            f"{task}: training {training}, median {statistics.median(training)}; evaluation {evaluation}; seconds {seconds}",
            flush=True,
        )


if __name__ == "__main__":
    main()
