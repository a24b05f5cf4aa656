"""Estimates from logged data against the returns that the envs really give.

python -m benchmarks.estimates [ENV...] [--fqe] [--seed 0] [--out runs/estimates]

For each env, PPO is trained briefly. An early policy, with its noise, logs about 20,000 steps. The policies
that are judged are that one and two later ones, all greedy, and what iql learns from the log itself. An
error is a share of the larger of the logged and the true return. --fqe adds d3rlpy's fitted Q evaluation.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollcast
from benchmarks import runs
from benchmarks.everyday_envs import ENVS
from benchmarks.speed import module, peer_python
from rollcast.estimates.estimate import Estimator
from rollcast_env_server.factory.masks import mask_reader

NAMES = [
    *("Thermostat", "Warehouse", "Pipe", "Follower", "Greenhouse", "Pricing", "Pendulum-v1"),
    *("Battery", "Maintenance", "Dispatch", "Credit", "CartPole-v1"),
]
LOGGED_STEPS, PLAYED_STEPS, AT_ONCE = 20_000, 100_000, 100
CHECKPOINTS = {"logging": 6_000, "later": 12_000, "last": 48_000}


def make(name):
    return ENVS[name]() if name in ENVS else gym.make(name)


def play(name, agent, least_steps, sample, seed):
    """Whole episodes, each a list of steps."""
    envs, episodes = [make(name) for _ in range(AT_ONCE)], []
    agent.seed(seed)
    while sum(map(len, episodes)) < least_steps:
        live = {env: (*env.reset(seed=seed + len(episodes) + n), []) for n, env in enumerate(envs)}
        episodes += [steps for *_, steps in live.values()]
        while live:
            masks = (
                [mask_reader(env)(info) for env, (_, info, _) in live.items()] if agent.spec.masked else None
            )
            actions, _ = agent.act_batch([seen for seen, *_ in live.values()], mask=masks, sample=sample)
            for n, (env, (seen, _, steps)) in enumerate(list(live.items())):
                reached, reward, terminated, truncated, info = env.step(actions[n])
                steps.append(
                    (seen, actions[n], reward, terminated, truncated, *(masks[n : n + 1] if masks else ()))
                )
                live[env] = reached, info, steps
                if terminated or truncated:
                    del live[env]
    return episodes


def prepare(name, folder, seed):
    """The log, and each policy with its true return."""
    if not (folder / "truth.json").exists():
        env = (
            "benchmarks.estimates:make",
            "--seed",
            seed,
            *runs.sets(f"env.kwargs.name={name}", "eval.episodes=1"),
        )
        runs.train(folder / "ppo", *env, "--debug", *runs.sets("steps=48000", "eval.every_steps=6000"))
        for kind, steps in CHECKPOINTS.items():
            rollcast.load(folder / "ppo", steps).save(folder / f"{kind}.safetensors")
        logged = play(name, rollcast.load(folder / "logging.safetensors"), LOGGED_STEPS, True, seed * 10**6)
        names = "observations", "actions", "rewards", "terminations", "truncations", "action_masks"
        columns = zip(*(step for episode in logged for step in episode), strict=True)
        np.savez(folder / "log.npz", **dict(zip(names, columns, strict=False)))
        runs.train(
            folder / "iql", *env, "--debug", "--algo", "iql", "--data", folder / "log.npz", "--steps", 3000
        )
        rollcast.load(folder / "iql").save(folder / "iql.safetensors")
        truth = {}
        for kind in (*CHECKPOINTS, "iql"):
            played = play(name, rollcast.load(folder / f"{kind}.safetensors"), PLAYED_STEPS, False, 10**8)
            truth[kind] = statistics.fmean(sum(step[2] for step in episode) for episode in played)
        (folder / "truth.json").write_text(json.dumps(truth))
    return json.loads((folder / "truth.json").read_text())


def fitted_q(folder, kind, agent):
    log = np.load(folder / "log.npz")
    actions, _ = agent.act_batch(log["observations"], mask=log.get("action_masks"))
    np.save(folder / "actions.npy", actions)
    command = module(peer_python("d3rlpy"), "peers.d3rlpy_fqe", folder / "log.npz", folder / "actions.npy")
    return float(subprocess.run(command, capture_output=True, check=True, cwd=runs.ROOT).stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("envs", nargs="*", default=NAMES)
    parser.add_argument("--fqe", nargs="*", metavar="POLICY", help="for these policies, or for all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/estimates"))
    options = parser.parse_args()
    rows = []
    for name in options.envs:
        folder, estimator = options.out.absolute() / f"{name}-{options.seed}", None
        for kind, truth in prepare(name, folder, options.seed).items():
            agent = rollcast.load(folder / f"{kind}.safetensors")
            estimator = estimator or Estimator(agent, str(folder / "log.npz"), agent.config, 0)
            found = estimator(agent)
            size, (low, high) = max(abs(truth), abs(found.logged)), found.interval
            row = {
                "covered": low <= truth <= high,
                "error": abs(found.estimate - truth) / size,
                "found": found,
            }
            row["gain"] = (truth - found.logged) / abs(found.logged)
            if options.fqe is not None and kind in (options.fqe or [kind]):
                row["fqe"] = abs(fitted_q(folder, kind, agent) - truth) / size
            rows.append(row)
            print(
                f"{name:<12} {kind:<8} logged {found.logged:>10.4g}  true {truth:>10.4g}  estimate {found.estimate:>10.4g} "
                f"± {(high - low) / 2:<9.3g} outside {found.outside:>4.0%}  {found.verdict:<8}"
                + f"d3rlpy's error {row.get('fqe', 0):.1%}" * ("fqe" in row)
                + " MISSED" * (not row["covered"]),
                flush=True,
            )
    summarise(rows)


def summarise(rows) -> None:
    gains = [row["found"].verdict for row in rows if row["gain"] >= 0.2]
    wrong = [row for row in rows if row["found"].verdict == ("worse" if row["gain"] > 0 else "better")]
    print(f"covered {sum(row['covered'] for row in rows)} of {len(rows)}; wrong verdicts {len(wrong)}")
    print(f"better for {gains.count('better')} of {len(gains)} gains of a fifth or more")
    compared = [row for row in rows if "fqe" in row]
    for label, errors in {
        "error": [row["error"] for row in rows],
        "error beside d3rlpy": [row["error"] for row in compared],
        "d3rlpy's error": [row["fqe"] for row in compared],
    }.items():
        if errors:
            print(f"{label}: median {statistics.median(errors):.1%}, mean {statistics.fmean(errors):.1%}")


if __name__ == "__main__":
    main()
