"""The defaults on everyday envs, as shares of each env's simple expert. It also serves for searches.

python -m benchmarks.everyday [ENV...] [--seeds 3] [--algo ppo] [--set KEY=VALUE ...] [--sb3]
                              [--variant rewards|observations|shifted|deadline] [--out runs/everyday]

A score is 1 for the expert and 0 for random play. Where random play is worse than the expert by more than
twice the expert's return, as when it blows up, 0 is put there instead. All play the same episodes.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollcast
from benchmarks import runs
from benchmarks.everyday_envs import ENVS
from rollcast_runtime.machine import usable_cores

PLAYED_STEPS = {
    "Credit": 100_000,
    "Maintenance": 100_000,
    "Follower": 60_000,
    "Pricing": 2_000,
    "Campaign": 100_000,
}
USUAL_STEPS = 10_000
PLAYED_AT_ONCE = 50
VARIANTS = {
    "rewards": {"reward": 1000},
    "observations": {"scale": 1000},
    "shifted": {"shift": 1000},
    "deadline": {"terminates": True},
}


class Variant(gym.Wrapper):
    """An env in other units, or one that `terminates` at its time limit.

    `shift` is in multiples of the first observation's size, so that float32 still holds the differences.
    """

    def __init__(self, env, reward=1, scale=1, shift=0, terminates=False):
        super().__init__(env)
        self._reward, self._scale, self._terminates = reward, scale, terminates
        self._shift = shift * np.abs(env.reset(seed=0)[0]).clip(max=1)

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self._scale * observation + self._shift, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        ends = (terminated or truncated, False) if self._terminates else (terminated, truncated)
        return self._scale * observation + self._shift, self._reward * reward, *ends, info


def make(name, variant=None):
    return Variant(ENVS[name](), **VARIANTS[variant]) if variant else ENVS[name]()


def mean_return(name: str, act: Callable, variant: str | None = None) -> float:
    """`act` takes a list of envs and their observations. Returns are in the env's own units."""
    envs = [make(name, variant) for _ in range(PLAYED_AT_ONCE)]
    returns = []
    for _ in range(_rounds(name)):
        live = {env: env.reset(seed=10**6 + len(returns) + place)[0] for place, env in enumerate(envs)}
        scores = dict.fromkeys(envs, 0.0)
        while live:
            for env, action in zip(
                list(live), act([e.unwrapped for e in live], list(live.values())), strict=True
            ):
                if isinstance(space := env.action_space, gym.spaces.Box):
                    action = np.clip(action, space.low, space.high)
                live[env], reward, terminated, truncated, _ = env.step(action)
                scores[env] += reward
                if terminated or truncated:
                    del live[env]
        returns += scores.values()
    return statistics.fmean(returns) / VARIANTS.get(variant, {}).get("reward", 1)


def _rounds(name: str) -> int:
    length = {"Credit": 1, "Pricing": 1, "Irrigation": 90}.get(name) or ENVS[name].time_limit
    return max(1, round(PLAYED_STEPS.get(name, USUAL_STEPS) / length / PLAYED_AT_ONCE))


def masks_of(envs):
    return [env.action_masks() for env in envs] if hasattr(envs[0], "action_masks") else None


def greedy_return(name: str, agent: rollcast.Agent, variant: str | None = None) -> float:
    return mean_return(name, lambda envs, seen: agent.act_batch(seen, mask=masks_of(envs))[0], variant)


@cache
def yardsticks(name: str) -> tuple[float, float]:
    """The returns of random play and of the expert."""
    random, space = np.random.default_rng(0), ENVS[name].action_space

    def at_random(envs, observations):
        if isinstance(space, gym.spaces.Box):
            return random.uniform(space.low, space.high, (len(envs), *space.shape))
        return (random.random((len(envs), space.n)) * np.array(masks_of(envs) or 1)).argmax(1)

    return mean_return(name, at_random), mean_return(name, lambda envs, _: [env.expert() for env in envs])


def score(name: str, achieved: float) -> float:
    random, expert = yardsticks(name)
    floor = max(random, expert - 2 * abs(expert))
    return (achieved - floor) / (expert - floor)


def rollcast_result(name: str, seed: int, options: argparse.Namespace, out: Path) -> tuple[float, list[str]]:
    """The greedy return, and the kinds of warning at the run's end."""
    settings = [f"env.kwargs.name={name}", *[f"env.kwargs.variant={options.variant}"] * bool(options.variant)]
    flags = ["--algo", options.algo, "--seed", seed, "--env-servers", 1, *runs.sets(*settings, *options.set)]
    try:
        summary = runs.train(out, "benchmarks.everyday:make", *flags)
    except RuntimeError as error:
        return float("nan"), [str(error)[-300:]]
    return greedy_return(name, rollcast.load(out), options.variant), list(summary["health"])


def sb3_result(name: str, seed: int) -> tuple[float, list[str]]:
    command = [sys.executable, "-m", "benchmarks.peers.sb3_everyday", name, str(seed)]
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=runs.ROOT).stdout), []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="ENV", help=f"all unless set: {', '.join(ENVS)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--algo", default="ppo")
    parser.add_argument("--set", nargs="*", default=[])
    parser.add_argument("--sb3", action="store_true", help="train Stable-Baselines3 instead")
    parser.add_argument("--variant", choices=VARIANTS)
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--out", type=Path, help="keep the runs here")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:

        def result(name: str, seed: int) -> tuple[float, list[str]]:
            out = Path(options.out or scratch, f"{name}-{seed}")
            return sb3_result(name, seed) if options.sb3 else rollcast_result(name, seed, options, out)

        begun = {name: [pool.submit(result, name, seed) for seed in seeds] for name in options.envs or ENVS}
        for name, futures in begun.items():
            returns, warnings = zip(*(future.result() for future in futures), strict=True)
            random, expert = yardsticks(name)
            scores = " ".join(f"{score(name, achieved):>9.3g}" for achieved in returns)
            warned = " ".join(sorted({kind for kinds in warnings for kind in kinds}))
            print(
                f"{name:<12} random {random:>10.4g}  expert {expert:>10.4g}  scores {scores}  {warned}",
                flush=True,
            )


if __name__ == "__main__":
    main()
