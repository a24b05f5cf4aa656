"""Wall-clock time to a score, start-up included: the presets, and Stable-Baselines3 with Zoo's tuned settings.

python -m benchmarks.time_to_score [ENV...] [--seeds 3] [--threads 1]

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
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import runs

SCORES = {"CartPole-v1": 475, "LunarLander-v3": 200, "Hopper-v5": 2000}


def rollcast(env: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return runs.train(Path(scratch, "run"), env, "--seed", seed, "--stop-at", SCORES[env])


def zoo(threads: int, env: str, seed: int) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.peers.zoo", *map(str, (env, seed, threads, SCORES[env]))]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def seconds_to_score(name: str, train: Callable[[str, int], dict[str, Any]], env: str, seed: int) -> float:
    began = time.monotonic()
    end = train(env, seed)
    seconds = time.monotonic() - began
    print(
        f"{env}, seed {seed}, {name}: {end['mean_return']:,.0f} at {end['steps']:,} steps, in {seconds:.1f} s",
        flush=True,
    )
    return seconds if end["mean_return"] >= SCORES[env] else math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"all unless set: {', '.join(SCORES)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1, help="Stable-Baselines3's")
    options = parser.parse_args()
    contenders = {"Rollcast": rollcast, "Stable-Baselines3": partial(zoo, options.threads)}
    for env in options.envs or SCORES:
        seconds = [
            [seconds_to_score(name, train, env, seed) for name, train in contenders.items()]
            for seed in range(options.seeds)
        ]
        ours, theirs = map(statistics.median, zip(*seconds, strict=True))
        print(
            f"{env} {SCORES[env]}: medians of {ours:.1f} s and {theirs:.1f} s, {theirs / ours:.1f}×\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
