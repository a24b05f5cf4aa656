"""Steps per second beside the peers, as medians of several rounds.

python -m benchmarks.speed [--workloads cartpole cheetah pong recurrent sac] [--rounds 3]
                           [--peers sb3-subproc sample-factory rllib limit]
"""

import argparse
import contextlib
import importlib.resources
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import runs
from benchmarks.hosts import Hosts
from benchmarks.turns import Contender, updates_per_second
from benchmarks.workloads import MARK, WORKLOADS

PEERS = {
    "sample-factory": [
        "sample-factory==2.1.1",
        "mujoco<3.4",
        "imageio",
        "ale-py==0.8.1",
        "shimmy==1.3.0",
        "setuptools<80",
    ],
    "rllib": ["ray[rllib]==2.61.0", "gymnasium[mujoco]", "ale-py", "opencv-python-headless"],
}
LIMIT = "the two-core limit"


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


def commands(
    name: str, peers: list[str], folder: Path, stack: contextlib.ExitStack
) -> Iterator[tuple[str, list[str]]]:
    work = WORKLOADS[name]
    for lag in (0, 1):
        label = f"rollcast, lag {lag}"
        flags = ["--out", folder / label, "--peer-timeout", 3600]  # pauses are no deaths
        yield label, runs.command("train", work.env, *runs.sets(*work.settings(lag)), *flags)
    for threads, vector in [
        (1, "dummy"),
        (2, "dummy"),
        *([(2, "subproc")] if "sb3-subproc" in peers else []),
    ]:
        yield f"sb3, {threads} threads, {vector}", module(sys.executable, "peers.sb3", name, threads, vector)
    if work.lstm or work.algo != "ppo":
        return
    if "limit" in peers:
        yield LIMIT, module(sys.executable, "limit", name)
    for peer in PEERS.keys() & peers:
        hosts = stack.enter_context(Hosts(folder))  # Ray looks for outside addresses as it starts
        hosts.add(peer)
        roms = importlib.resources.files("ale_py") / "roms"  # older releases of ale-py come without
        command = module(peer_python(peer), f"peers.{peer.replace('-', '_')}", name)
        yield peer, hosts.command(peer, ["env", f"ALE_PY_ROM_DIR={roms}", f"TMPDIR={folder}", *command])


def measure(name: str, peers: list[str], rounds: int) -> dict[str, list[float]]:
    """Each contender's steps per second in each round."""
    work, contenders = WORKLOADS[name], {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        for label, command in commands(name, peers, Path(scratch), stack):
            log = Path(scratch, f"{label}.log")
            with log.open("wb") as output:
                process = subprocess.Popen(command, stdout=output, stderr=output, cwd=runs.ROOT)
            ours = label.startswith("rollcast")
            count = partial(runs.updates, Path(scratch, label)) if ours else partial(_marks, log)
            contenders[label] = contender = Contender(process, count, log.read_text)
            stack.callback(contender.close)
            contender.warm_up()
        rates = [updates_per_second(contenders, work.turns) for _ in range(rounds)]
    # The limit's work is timed on one core.
    return {
        label: [rate[label] * work.horizon_steps * (2 if label == LIMIT else 1) for rate in rates]
        for label in contenders
    }


def _marks(log: Path) -> int:
    return log.read_bytes().count(MARK.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["cartpole", "cheetah", "pong"])
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "sb3-subproc", "limit"], default=["limit"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.workloads:
        speeds = measure(name, options.peers, options.rounds)
        best = max(statistics.median(own) for label, own in speeds.items() if label.startswith("sb3"))
        for label, own in speeds.items():
            median, each = statistics.median(own), " ".join(f"{speed:,.0f}" for speed in own)
            print(
                f"{name:<10}{label:<26}{median:>9,.0f} steps/s {median / best:>6.2f}×   ({each})", flush=True
            )


if __name__ == "__main__":
    main()
