"""Kill and pause every service at random, and check that the run ends as an undisturbed one does.

python -m benchmarks.chaos [--faults 200] [--seed 0]
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import runs
from rollcast_runtime.files import read_json

ROLES = ("learner", "env-server", "inference")
PEER_TIMEOUT = 2.0

# Each task's share of the faults, and its arguments. Every run has at least as many updates as faults.
TASKS = {
    "CartPole-v1": (
        0.45,
        ["--steps", "200k", *runs.sets("env.group_size=4", "ppo.epochs=2", "rollout.lag=1")],
    ),
    "Hopper-v5": (
        0.4,
        ["--steps", "80k", *runs.sets("env.group_size=4", "rollout.horizon=32", "ppo.epochs=2")],
    ),
    "BreakoutNoFrameskip-v4": (
        0.15,
        [
            "--steps",
            "5k",
            *runs.sets("env.count=4", "rollout.horizon=16", "ppo.epochs=1"),
        ],
    ),
}


def train_in_chaos(
    out: Path,
    arguments: Sequence[object],
    updates: int,
    faults: int,
    seed: int,
    longest_pause: float = 1.0,
    own_inference: bool = False,
) -> collections.Counter[tuple[str, str]]:
    """Train, with `faults` spread over the first `updates` updates. Counts those that hit, by role and kind."""
    chance, hits = random.Random(seed), collections.Counter()
    layout = [
        "--env-servers",
        2,
        "--peer-timeout",
        PEER_TIMEOUT,
        *([] if own_inference else ["--inference-servers", 2]),
    ]
    layout += runs.sets("checkpoint.every_seconds=0.1")
    kinds = list(itertools.islice(itertools.cycle(itertools.product(("kill", "pause"), ROLES)), faults))
    kinds[0] = ("kill while saving", "learner")
    chance.shuffle(kinds)
    log = out.with_suffix(".log")
    launcher = runs.start("train", *arguments, *layout, "--out", out, log=log)

    def until(condition, what, every=0.002):
        runs.wait_for(lambda: launcher.poll() is not None or condition(), what, 300, every)

    try:
        for moment, (kind, role) in zip(
            sorted(chance.choices(range(1, updates), k=faults)), kinds, strict=True
        ):
            until(lambda moment=moment: runs.updates(out) >= moment, f"update {moment}")
            time.sleep(chance.uniform(0, 0.03))  # anywhere in acting, training or logging
            if kind == "kill while saving":
                until((out / "checkpoints/.draft").exists, "a checkpoint to be begun", every=0.0002)
            victim = chance.choice(runs.services(out, role))["pid"]
            pause = longest_pause * chance.random() ** 3
            if launcher.poll() is not None:
                break
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, signal.SIGSTOP if kind == "pause" else signal.SIGKILL)
                hits[role, kind] += 1
                if kind == "pause":
                    time.sleep(pause)
                    os.kill(victim, signal.SIGCONT)
                else:
                    until(
                        lambda victim=victim: victim not in [s["pid"] for s in runs.services(out)],
                        "a restart",
                    )
        if launcher.wait(600):
            raise RuntimeError(f"the run ended with status {launcher.returncode}:\n{log.read_text()}")
    finally:
        launcher.kill()
        launcher.wait()
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longest-pause", type=float, default=8.0, help="seconds")
    parser.add_argument("--own-inference", action="store_true", help="instead of the inference service")
    options = parser.parse_args()
    for env, (share, arguments) in TASKS.items():
        with tempfile.TemporaryDirectory() as scratch:
            calm, rough = Path(scratch, "calm"), Path(scratch, "rough")
            updates = runs.train(calm, env, *arguments)["updates"]
            faults = round(options.faults * share)
            hits = train_in_chaos(
                rough,
                [env, *arguments],
                updates * 3 // 4,
                faults,
                options.seed,
                options.longest_pause,
                options.own_inference,
            )
            summary, same = read_json(rough / "summary.json"), runs.outcome(calm) == runs.outcome(rough)
            print(
                f"{env}: {hits.total()} faults, {summary['recoveries']} recoveries, same: {same}, {dict(hits)}",
                flush=True,
            )
            if not (same and summary["exact"]):
                raise SystemExit(f"the disturbed run differs: {summary}")


if __name__ == "__main__":
    main()
