"""How much quicker several learners train than one, on the pong workload, by `training_seconds`.

python -m benchmarks.learners [--learners 2] [--rounds 3] [--device cpu]

Each learner has one thread. On a CPU, as many runs that know nothing of each other show what the machine allows.
"""

import argparse
import contextlib
import re
import statistics
import tempfile
import urllib.request
from pathlib import Path

from benchmarks import runs
from benchmarks.speed import running
from benchmarks.workloads import WARM_UPDATES, WORKLOADS

WORK = WORKLOADS["pong"]
STEPS_PER_UPDATE = WORK.epochs * WORK.horizon_steps // WORK.minibatch


def training_seconds(shards: int, learners: int, device: str, side_by_side: int = 1) -> tuple[float, float]:
    """The median of an update, and the bytes that rank 0 sent for each gradient step."""
    settings = runs.sets(*WORK.settings(lag=0), f"learner.shards={shards}", "learner.threads=1")
    layout = ["--learners", learners, "--device", device, *(["--env-servers", 1] if side_by_side > 1 else [])]
    wanted = WARM_UPDATES + 2 * WORK.updates
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        outs = [Path(scratch, str(number)) for number in range(side_by_side)]
        for out in outs:
            command = runs.command("train", WORK.env, *settings, *layout, "--out", out)
            stack.enter_context(running(command, out.with_suffix(".log")))
        runs.wait_for(lambda: min(map(runs.updates, outs)) >= wanted, f"update {wanted}", 600, every=0.25)
        rows = [row for out in outs for row in runs.rows(out / "progress.csv")[WARM_UPDATES:wanted]]
        address = runs.services(outs[0], "learner")[0]["http"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        metrics = dict(
            re.findall(
                r"(?m)^rollcast_(\w+) (\S+)$", opener.open(f"http://{address}/metrics").read().decode()
            )
        )
    sent = float(metrics["gradient_bytes_total"]) / float(metrics["version"]) / STEPS_PER_UPDATE
    return statistics.median(float(row["training_seconds"]) for row in rows), sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--learners", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    count = options.learners
    layouts = {  # shards, learners in a run, and runs
        "one learner, one shard": (1, 1, 1),
        f"one learner, {count} shards": (count, 1, 1),
        f"{count} learners": (count, count, 1),
        **({f"{count} runs side by side": (count, 1, count)} if options.device == "cpu" else {}),
    }
    results = {label: [] for label in layouts}
    for _ in range(options.rounds):
        for label, (shards, learners, side_by_side) in layouts.items():
            seconds, sent = training_seconds(shards, learners, options.device, side_by_side)
            results[label].append((seconds / side_by_side, sent))
    base = statistics.median(seconds for seconds, _ in results[f"one learner, {count} shards"])
    for label, own in results.items():
        median, each = statistics.median(s for s, _ in own), " ".join(f"{s:.3f}" for s, _ in own)
        print(
            f"{label:<24}{median:>7.3f} s an update {base / median:>6.2f}×  {own[0][1]:>11,.0f} bytes a step  ({each})"
        )


if __name__ == "__main__":
    main()
