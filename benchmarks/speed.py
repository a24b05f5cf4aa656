"""Steps per second beside the peers, interleaved, with medians of several rounds.

python -m benchmarks.speed [--workloads cartpole cheetah pong] [--rounds 3]
                           [--peers sb3-subproc sample-factory rllib limit]
"""

import argparse
import importlib.resources
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import runs
from benchmarks.hosts import Hosts
from benchmarks.workloads import HORIZON, WORKLOADS, Workload

PEERS = {
    "sample-factory": ["sample-factory==2.1.1", "mujoco<3.4", "imageio", "ale-py==0.8.1", "setuptools<80"],
    "rllib": ["ray[rllib]==2.61.0", "gymnasium[mujoco]", "ale-py", "opencv-python-headless"],
}


def settings(work: Workload, lag: int) -> list[str]:
    """The workload and nothing more: servers, groups and threads are left to the defaults."""
    return [
        f"steps={work.steps}",
        f"env.count={work.envs}",
        f"rollout.horizon={HORIZON}",
        f"rollout.lag={lag}",
        f"ppo.epochs={work.epochs}",
        f"ppo.minibatch={work.minibatch}",
        f"ppo.normalize_reward={work.normalise}",
        f"policy.normalize_obs={work.normalise}",
        *(["policy.recurrent=lstm", f"policy.recurrent_size={work.lstm}"] if work.lstm else []),
    ]


def rollcast(name: str, lag: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        work = WORKLOADS[name]
        return runs.train(Path(out), work.env, *runs.sets(*settings(work, lag)))["steps_per_second"]


def last_number(command: list[str]) -> float:
    done = subprocess.run(command, capture_output=True, text=True, cwd=runs.ROOT, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return float(done.stdout.split()[-1])


def module(python: Path | str, name: str, *arguments: object) -> list[str]:
    return [str(python), "-m", f"benchmarks.{name}", *map(str, arguments)]


def peer_python(peer: str) -> Path:
    """Each peer gets a virtual environment of its own, from PyPI."""
    folder = runs.ROOT / "benchmarks/.peers" / peer
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "torch==2.13.0", *PEERS[peer]], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def isolated(peer: str, name: str) -> float:
    """In a network namespace, because Ray looks for outside addresses as it starts."""
    command = module(peer_python(peer), f"peers.{peer.replace('-', '_')}", name)
    with tempfile.TemporaryDirectory() as folder, Hosts(Path(folder)) as hosts:
        hosts.add("peer")
        roms = importlib.resources.files("ale_py") / "roms"  # older releases of ale-py come without
        return last_number(hosts.command("peer", ["env", f"ALE_PY_ROM_DIR={roms}", *command]))


def contenders(name: str, peers: list[str]) -> dict[str, Callable[[], float]]:
    found = {f"rollcast, lag {lag}": partial(rollcast, name, lag) for lag in (0, 1)}
    # Stable-Baselines3's best setting is the best median among these.
    layouts = [(1, "dummy"), (2, "dummy"), *([(2, "subproc")] if "sb3-subproc" in peers else [])]
    for threads, vector in layouts:
        found[f"sb3, {threads} threads, {vector}"] = partial(
            last_number, module(sys.executable, "peers.sb3", name, threads, vector)
        )
    found |= {peer: partial(isolated, peer, name) for peer in peers if peer in PEERS}
    if "limit" in peers:
        found["the two-core limit"] = partial(last_number, module(sys.executable, "limit", name))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["cartpole", "cheetah", "pong"])
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "sb3-subproc", "limit"], default=["limit"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.workloads:
        measures = contenders(name, options.peers)
        rounds = [{label: measure() for label, measure in measures.items()} for _ in range(options.rounds)]
        medians = {label: statistics.median(speeds[label] for speeds in rounds) for label in measures}
        best = max(speed for label, speed in medians.items() if label.startswith("sb3"))
        for label, median in medians.items():
            each = " ".join(f"{speeds[label]:,.0f}" for speeds in rounds)
            print(
                f"{name:<10}{label:<26}{median:>9,.0f} steps/s {median / best:>6.2f}×   ({each})", flush=True
            )


if __name__ == "__main__":
    main()
