"""Wall-clock time to a score, start-up included: the presets, and Stable-Baselines3 with Zoo's tuned settings.

python -m benchmarks.time_to_score [ENV...] [--seeds 3] [--threads 1] [--most-ratio R]

A score is reached when the mean of the last 100 training episodes is. The runs go one after another, and each is
timed from its command to its exit. One that never gets there counts as infinitely slow.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import runs

SCORES = {"CartPole-v1": 475, "LunarLander-v3": 200, "Hopper-v5": 2000}


def seconds_to_score(
    label: str, command: list[str], score: float, most_seconds: float | None = None
) -> float:
    """The command prints its `steps` and its `mean_return` as JSON."""
    began = time.monotonic()
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=most_seconds)
    except subprocess.TimeoutExpired:
        print(f"{label}: not there after {most_seconds:.1f} s", flush=True)
        return math.inf
    seconds, end = time.monotonic() - began, json.loads(done.stdout)
    print(f"{label}: {end['mean_return']:,.0f} at {end['steps']:,} steps, in {seconds:.1f} s", flush=True)
    return seconds if end["mean_return"] >= score else math.inf


def rollcast(env: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        command = runs.command("train", env, "--seed", seed, "--stop-at", SCORES[env], "--out", scratch)
        return seconds_to_score(f"{env}, Rollcast, seed {seed}", command, SCORES[env])


def zoo(env: str, seed: int, threads: int, most_seconds: float | None) -> float:
    command = [sys.executable, "-m", "benchmarks.peers.zoo", *map(str, (env, seed, threads, SCORES[env]))]
    return seconds_to_score(f"{env}, Stable-Baselines3, seed {seed}", command, SCORES[env], most_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"all unless set: {', '.join(SCORES)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="Stable-Baselines3's")
    parser.add_argument("--most-ratio", type=float, help="stop the peer at so many times Rollcast's median")
    options = parser.parse_args()
    for env in options.envs or SCORES:
        ours = statistics.median(rollcast(env, seed) for seed in range(options.seeds))
        most = options.most_ratio * ours if options.most_ratio and math.isfinite(ours) else None
        theirs = statistics.median(zoo(env, seed, options.threads, most) for seed in range(options.seeds))
        over = "over " if most and math.isinf(theirs) else ""
        theirs = min(theirs, most or math.inf)
        print(
            f"{env}: medians of {ours:.1f} s and {over}{theirs:.1f} s, {over}{theirs / ours:.1f}×\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
