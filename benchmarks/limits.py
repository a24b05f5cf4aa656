"""`limits` beside the best fixed penalty that keeps them.

python -m benchmarks.limits [ENV...] [--algos ppo sac] [--seeds 3]

Each figure is the last policy's mean over 200 greedy episodes. The fixed penalties are a grid, each trained
once with PPO's defaults. One keeps the limits if it is within a tenth of each, as a run with `limits` must be.
"""

import argparse
import itertools
import tempfile

import rollcast

# For each env and cost, the limit and the penalties that are tried.
TASKS = {
    "Delivery": {"cost": (10, [1.0, 1.2, 1.4, 1.7, 2.2])},
    "Trawler": {"risk": (0.015, [3.0e5, 3.4e5, 3.8e5, 4.3e5, 5.0e5])},
    "Circuit": {"off_track": (8, [5, 8, 13]), "joules": (20_000, [0.015, 0.02, 0.026])},
}
STEPS = {"ppo": None, "sac": "30k"}


def result(name, algo, seed, limits, penalties=None):
    """The return, and each cost as a share of its limit."""
    config = {"env": {"kwargs": {"name": name, "penalties": penalties or {}}}, "eval": {"every_steps": 0}}
    config |= {} if penalties else {"limits": limits}
    with tempfile.TemporaryDirectory() as out:
        options = {"algo": algo, "seed": seed, "steps": STEPS.get(algo), "debug": True, "progress": False}
        rollcast.train("benchmarks.limit_envs:make", config=config, out=out, **options)
        scores = rollcast.evaluate(out, episodes=200, config={"limits": limits})
    costs = {key: own["estimate"] for key, own in scores.costs.items()}
    earned = scores.mean + sum(price * costs[key] for key, price in (penalties or {}).items())
    return earned, [round(costs[key] / limit, 2) for key, limit in limits.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", default=[*TASKS])
    parser.add_argument("--algos", nargs="*", default=[*STEPS])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name in options.envs:
        limits, best = {key: limit for key, (limit, _) in TASKS[name].items()}, float("-inf")
        for prices in itertools.product(*(prices for _, prices in TASKS[name].values())):
            earned, shares = result(name, "ppo", 0, limits, dict(zip(limits, prices, strict=True)))
            best = max(best, earned) if max(shares) <= 1.1 else best
            print(f"{name:<9} penalty {prices}: return {earned:.4g}, costs {shares}", flush=True)
        for algo, seed in itertools.product(options.algos, range(options.seeds)):
            earned, shares = result(name, algo, seed, limits)
            print(
                f"{name:<9} {algo} seed {seed}: return {earned:.4g}, {earned / best:.0%} of the best, costs {shares}",
                flush=True,
            )


if __name__ == "__main__":
    main()
