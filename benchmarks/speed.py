"""Steps per second beside the peers: medians of whole runs, one after another, in interleaved rounds.

python -m benchmarks.speed [--workloads cartpole native cheetah pong small sac dqn robot own recurrent spread]
                           [--peers sbx rejax limit lag-1 sb3-subproc sample-factory rllib] [--rounds 3]
                           [--busy cartpole cheetah pong] [--device cpu|cuda]

`robot` stands beside rsl_rl, and `own` beside itself at other group sizes.
The workloads after --busy are run again with a process beside each contender that never sleeps.
"""

import argparse
import contextlib
import importlib.resources
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import runs
from benchmarks.hosts import Hosts
from benchmarks.workloads import MARK, WARM_UPDATES, WORKLOADS, Workload

PEERS = {
    "sbx": ["sbx-rl==0.28.0", "gymnasium[mujoco]"],
    "d3rlpy": ["d3rlpy==2.8.1"],
    "vw": ["vowpalwabbit==9.11.9", "numpy"],
    "ray-serve": ["ray[serve]==2.61.0", "onnxruntime"],
    "rejax": ["rejax==0.1.3", "gymnax==0.0.9", "six"],
    "sample-factory": [
        "sample-factory==2.1.1",
        "mujoco<3.4",
        "imageio",
        "ale-py==0.8.1",
        "shimmy==1.3.0",
        "setuptools<80",
    ],
    "rllib": ["ray[rllib]==2.61.0", "gymnasium[mujoco]", "ale-py", "opencv-python-headless", "mpe2==1.2.0"],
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
    name: str, peers: list[str], device: str, folder: Path, stack: contextlib.ExitStack
) -> Iterator[tuple[str, list[str]]]:
    work = WORKLOADS[name]

    def rollcast(lag: int, *more: str) -> list[str]:
        settings = runs.sets(*work.settings(lag), *more, *[f"env.kwargs.device={device}"] * work.robot)
        return runs.command("train", work.env, *settings, "--device", device, "--out", folder / "run")

    for lag in (0, 1) if "lag-1" in peers else (0,):
        yield f"rollcast, lag {lag}", rollcast(lag)
    if work.defaults:
        yield from ((f"groups of {size}", rollcast(0, f"env.group_size={size}")) for size in (2, 4, 8, 16))
        return
    if work.robot:
        for threads in (1, 2) if device == "cpu" else (1,):
            yield f"rsl_rl, {threads} threads", module(sys.executable, "peers.rsl_rl", threads, device)
        return
    if work.agents > 1:  # of the peers, RLlib alone trains it
        yield "rllib", isolated("rllib", name, folder, stack)
        return
    layouts = [(1, "dummy"), (2, "dummy")] if device == "cpu" else [(1, "dummy")]
    for threads, vector in layouts + [(2, "subproc")] * ("sb3-subproc" in peers):
        sb3 = module(sys.executable, "peers.sb3", name, threads, vector, device)
        yield f"sb3, {threads} threads, {vector}", sb3
    if work.lstm:
        return
    if "limit" in peers and work.algo != "dqn":
        yield LIMIT, module(sys.executable, "limit", name)
    if work.vector:  # the other peers' figures are those of the same workload with ordinary envs
        if "rejax" in peers:
            yield "rejax", module(peer_python("rejax"), "peers.rejax", name)
        return
    if work.algo == "dqn":
        return
    if "sbx" in peers and not work.atari:
        yield "sbx", module(peer_python("sbx"), "peers.sbx", name)
    for peer in [peer for peer in ("sample-factory", "rllib") if peer in peers and work.algo == "ppo"]:
        yield peer, isolated(peer, name, folder, stack)


def isolated(peer: str, name: str, folder: Path, stack: contextlib.ExitStack) -> list[str]:
    """In a network namespace, since Ray looks for outside addresses as it starts."""
    hosts = stack.enter_context(Hosts(folder))
    hosts.add(peer)
    roms = importlib.resources.files("ale_py") / "roms"  # older releases of ale-py come without
    command = module(peer_python(peer), f"peers.{peer.replace('-', '_')}", name)
    return hosts.command(peer, ["env", f"ALE_PY_ROM_DIR={roms}", f"TMPDIR={folder}", *command])


@contextlib.contextmanager
def running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A process that is killed on the way out, with all that it started."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=runs.ROOT)
    try:
        yield process
    finally:
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        for member in (process, *children):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def steps_per_second(
    command: list[str], work: Workload, folder: Path, tell_size: Callable[[int], None] | None = None
) -> float:
    """One run, with the machine to itself. Each contender notes the end of each update by its own clock.

    `tell_size` is given the steps in one of Rollcast's updates.
    """
    log, out, wanted = folder / "log", folder / "run", WARM_UPDATES + work.updates

    def ends() -> list[float] | None:
        if process.poll() is not None:
            raise RuntimeError(f"{command} ended:\n{log.read_text()[-4000:]}")
        marks = re.findall(rf"{MARK} (\S+)\n", log.read_text(errors="replace"))
        times = marks or [row["seconds"] for row in runs.rows(out / "progress.csv")]
        return [float(time) for time in times] if len(times) >= wanted else None

    with running(command, log) as process:
        times = runs.wait_for(ends, f"update {wanted}", 900, every=0.25)
    # Gymnasium's vector env spends a step on each episode's reset, and those are not counted.
    rows = runs.rows(out / "progress.csv") if work.vector and not work.robot else []
    resets = int(rows[wanted - 1]["episodes"]) - int(rows[WARM_UPDATES - 1]["episodes"]) if rows else 0
    if tell_size:
        tell_size(int(runs.rows(out / "progress.csv")[0]["steps"]))
    shutil.rmtree(out, ignore_errors=True)
    return (work.updates * work.horizon_steps - resets) / (times[wanted - 1] - times[WARM_UPDATES - 1])


def measure(name: str, peers: list[str], rounds: int, device: str, busy: bool) -> dict[str, list[float]]:
    """Each contender's steps per second in each round."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        contenders = dict(commands(name, peers, device, Path(scratch), stack))
        if busy:
            stack.enter_context(running([sys.executable, "-c", "while True: pass"], Path(scratch, "busy")))
        speeds = {label: [] for label in contenders}
        for _ in range(rounds):
            for label, command in contenders.items():
                cores = 2 if label == LIMIT else 1  # the limit's work is timed on one
                speeds[label].append(cores * steps_per_second(command, WORKLOADS[name], Path(scratch)))
    return speeds


def report(title: str, speeds: dict[str, list[float]]) -> None:
    yardsticks = [label for label in speeds if label.startswith(("sb3", "rsl_rl", "groups"))] or ["rllib"]
    best = max(statistics.median(speeds[label]) for label in yardsticks)
    for label, own in speeds.items():
        median, each = statistics.median(own), " ".join(f"{speed:,.0f}" for speed in own)
        print(f"{title:<16}{label:<26}{median:>9,.0f} steps/s {median / best:>6.2f}×   ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    usual = ["cartpole", "native", "cheetah", "pong", "small", "sac", "dqn", "robot", "own"]
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=usual)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PEERS.keys() - {"d3rlpy"}, "sb3-subproc", "limit", "lag-1"],
        default=["sbx", "rejax", "limit"],
    )
    parser.add_argument("--busy", nargs="*", choices=WORKLOADS, default=["cartpole", "cheetah", "pong"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="for Rollcast and Stable-Baselines3")
    options = parser.parse_args()
    print(f"{cpu_name()}, {psutil.cpu_count()} cores")
    for name in options.workloads:
        report(name, measure(name, options.peers, options.rounds, options.device, busy=False))
    for name in options.busy:
        report(f"{name}, busy", measure(name, [], options.rounds, options.device, busy=True))


def cpu_name() -> str:
    fields = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    return f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')})"


if __name__ == "__main__":
    main()
