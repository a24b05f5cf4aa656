"""Starting from data, teachers and clones, on the defaults. Runs resume, so this can be stopped and started again.

python -m benchmarks.data [PART...] [--seeds N] [--only TEXT] [--out runs/data]
"""

import argparse
import os
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollcast
from benchmarks import runs
from benchmarks.data_envs import Corridor, log_of, swing_up

EPISODES = 30
EXPERTS = {"Hopper-v5": 1_000_000, "LunarLander-v3": 500_000}
SCRIPTS = {
    ("Pendulum-v1", "good"): swing_up,
    ("Pendulum-v1", "mediocre"): partial(swing_up, gain=0.4),
    ("CartPole-v1", "good"): lambda x: int(x @ [0.05, 0.15, 1, 0.3] > 0),
    ("CartPole-v1", "mediocre"): lambda x: int(x[3] > 0),
}


def train(name, env, **settings):
    return rollcast.train(env, out=name, debug=True, progress=False, **settings).path


def score(run, **options):
    return round(rollcast.evaluate(run, episodes=EPISODES, seed=1000, **options).mean, 1)


def curve(run):
    return {int(row["steps"]): float(row["mean_return"]) for row in runs.rows(run / "eval.csv")}


def expert(env):
    every = EXPERTS[env] // 40
    return train(
        f"{env}-expert", env, steps=EXPERTS[env], config={"eval": {"every_steps": every, "episodes": 3}}
    )


def recorded(name, run, **options):
    import minari

    if name not in minari.list_local_datasets():
        rollcast.record(run, name, **options)
    return minari.load_dataset(name)


def offline(algo, env, data, seed):
    name = f"{data.id}-{algo}-{seed}"
    return score(train(name, env, algo=algo, data=data.id, seed=seed, config={"eval": {"every_steps": 0}}))


def cloning(seeds, wanted):
    for env in filter(wanted, EXPERTS):
        data = recorded(f"{env[:-3]}-expert-v0", run := expert(env), episodes=100)
        print(f"{env}: the expert {score(run)}, bc {[offline('bc', env, data, seed) for seed in seeds]}")


def iql(seeds, wanted):
    """Medium data is sampled from the first policy that is a third of the way to the expert's score.

    Mixed data has those episodes, as many of the first policy that was saved, and a fifth as many of the expert.
    """
    import minari

    for env in filter(wanted, EXPERTS):
        scores = curve(run := expert(env))
        first, best = min(scores), max(scores.values())
        at = next(steps for steps, own in scores.items() if own > (2 * scores[first] + best) / 3)
        sets = {
            kind: recorded(f"{env[:-3]}-{kind}-v0", run, at=own, episodes=episodes, sample=True)
            for kind, own, episodes in (("medium", at, 200), ("early", first, 200), ("late", "last", 40))
        }
        if (name := f"{env[:-3]}-mixed-v0") not in minari.list_local_datasets():
            minari.combine_datasets(list(sets.values()), name)
        for data in (sets["medium"], minari.load_dataset(name)):
            mean = np.mean([episode.rewards.sum() for episode in data])
            found = {algo: [offline(algo, env, data, seed) for seed in seeds] for algo in ("bc", "iql")}
            print(f"{data.id}: {data.total_steps} steps with a mean of {mean:.0f}, {found}")


def fine_tuning(seeds, wanted):
    for (env, kind), script in SCRIPTS.items():
        np.savez(data := f"{env}-{kind}.npz", **log_of(gym.make(env), script, 50))
        clone = train(f"{env}-{kind}", env, algo="bc", data=data, steps=5000)
        for algo in ("ppo", "sac" if env == "Pendulum-v1" else "dqn"):
            for seed in seeds if wanted(name := f"{env}-{kind}-{algo}") else ():
                settings = {"steps": 50_000, "seed": seed, "eval": {"every_steps": 5000}}
                scores = list(
                    curve(train(f"{name}-{seed}", env, algo=algo, init_from=clone, config=settings)).values()
                )
                start = rollcast.evaluate(clone, seed=seed).mean  # the same episodes
                print(
                    f"{name}, seed {seed}: from {start:.0f}, least {min(scores):.0f}, last {scores[-1]:.0f}"
                )


def demonstrations(seeds, wanted):
    for algo, discrete, steps in (
        ("ppo", 0, 50_000),
        ("ppo", 1, 50_000),
        ("sac", 0, 10_000),
        ("dqn", 1, 20_000),
    ):
        if not wanted(name := f"corridor-{algo}-{'discrete' if discrete else 'box'}"):
            continue
        made = Corridor(discrete)
        np.savez(data := f"{name}.npz", **log_of(made, made.script, 20, noise=0.1))
        settings = {"algo": algo, "steps": steps, "config": {"env": {"kwargs": {"discrete": discrete}}}}
        for label, own in (("alone", None), ("shown", data)):
            found = (
                train(
                    f"{name}-{label}-{seed}", "benchmarks.data_envs:Corridor", data=own, seed=seed, **settings
                )
                for seed in seeds
            )
            print(f"{name} {label}: {[rollcast.evaluate(run, episodes=100).mean for run in found]}")


def distilling(seeds, wanted):
    """A student either has a noisy reading of the velocities that its teacher sees, or a memory."""
    for env in ("CartPole-v1", "Pendulum-v1"):
        for form in filter(lambda form, env=env: wanted(f"{env}-{form}"), ("sensor", "gru")):
            own = {"env": {"kwargs": {"name": env, "sensor": form == "sensor"}}}
            teacher = train(
                f"{env}-{form}-teacher", "benchmarks.data_envs:privileged", config=own, steps=200_000
            )
            own["policy"] = {"critic_only": "velocity", "recurrent": "gru" if form == "gru" else "none"}
            students = (
                train(
                    f"{env}-{form}-{seed}",
                    "benchmarks.data_envs:privileged",
                    algo="distil",
                    teacher=teacher,
                    config=own,
                    seed=seed,
                )
                for seed in seeds
            )
            print(f"{env}, {form}: the teacher {score(teacher)}, students {list(map(score, students))}")


PARTS = {part.__name__: part for part in (cloning, iql, fine_tuning, demonstrations, distilling)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"all unless set: {', '.join(PARTS)}")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the cases whose names have this")
    parser.add_argument("--out", type=Path, default=Path("runs/data"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.chdir(options.out)
    os.environ["MINARI_DATASETS_PATH"] = str(Path("minari").absolute())
    warnings.filterwarnings("ignore", module="minari")
    for part in options.parts or PARTS:
        PARTS[part](range(options.seeds), lambda name: options.only in name)


if __name__ == "__main__":
    main()
