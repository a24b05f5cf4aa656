"""What a callback that does nothing costs on the cartpole workload.

python -m benchmarks.callbacks [--rounds 9]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import rollcast
from benchmarks import runs
from benchmarks.workloads import WARM_UPDATES, WORKLOADS
from rollcast_config.assignments import parse_assignment
from rollcast_config.settings import merge

WORK = WORKLOADS["cartpole"]
UPDATES = 40


def nothing(update: rollcast.Update) -> None:
    pass


def seconds_an_update(callbacks: list[object]) -> float:
    config = merge(*map(parse_assignment, WORK.settings(lag=0)), {"ppo": {"anneal_lr": False}})
    with tempfile.TemporaryDirectory() as out:
        steps = (WARM_UPDATES + UPDATES) * WORK.horizon_steps
        rollcast.train(WORK.env, config=config, steps=steps, out=out, callbacks=callbacks, progress=False)
        ends = [float(row["seconds"]) for row in runs.rows(Path(out, "progress.csv"))]
    return (ends[-1] - ends[WARM_UPDATES - 1]) / UPDATES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=9)
    kinds = {"none": [], "from Python": [nothing], "from a config": [f"{__file__}:nothing"]}
    times = {name: [] for name in kinds}
    for _ in range(parser.parse_args().rounds):
        for name, callbacks in kinds.items():
            times[name].append(seconds_an_update(callbacks))
    for name, own in times.items():
        cost = statistics.median(own) / statistics.median(times["none"]) - 1
        each = " ".join(f"{1000 * seconds:.0f}" for seconds in own)
        print(f"{name:<16}{1000 * statistics.median(own):6.1f} ms an update, {cost:+.1%}   ({each})")


if __name__ == "__main__":
    main()
