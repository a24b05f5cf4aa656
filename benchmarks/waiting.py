"""Envs that wait: how busy they are kept, and the speed beside the peers.

python -m benchmarks.waiting [busy] [peers] [--rounds 3]

The waits are lognormal with σ = 1.2, and the horizon is 64. `busy` reads the envs' own logs, so that only the
wait itself counts. Sample Factory needs root, for a network namespace.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import runs
from benchmarks.speed import cpu_name, isolated, module, report, running, steps_per_second
from benchmarks.waiting_envs import busy_envs
from benchmarks.workloads import WORKLOADS

HORIZON = 64
CASES = [(16, 0, 0.02, 20), (256, 2, 0.05, 8), (1000, 4, 0.1, 10)]
"""Envs, lag, the mean wait, and updates."""


def busy(kind: str, envs: int, lag: int, mean: float, updates: int, folder: Path) -> str:
    """From the end of the first update until the first env could be done with the run."""
    out, log = folder / f"{kind}-{envs}", folder / f"{kind}-{envs}.waits"
    settings = [f"rollout.horizon={HORIZON}", f"env.kwargs.mean={mean}", f"env.kwargs.log={log}"]
    settings += [f"env.count={envs}", f"rollout.lag={lag}"] if lag else []
    command = runs.command("train", f"benchmarks.waiting_envs:{kind}", *runs.sets(*settings), "--out", out)
    command += ["--steps", str(updates * envs * HORIZON), *(["--env-servers", "1"] if envs >= 1000 else [])]
    ends, memory = [], 0
    with running(command, folder / "log") as process:
        while process.poll() is None:
            if runs.updates(out) > len(ends):
                ends.append(time.time())
                if len(ends) == updates - lag - 1:
                    family = [launcher := psutil.Process(process.pid), *launcher.children(recursive=True)]
                    memory = sum(member.memory_full_info().pss for member in family)
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, (folder / "log").read_text())
    share = busy_envs(str(log), ends[0], ends[updates - lag - 2]) / envs
    return f"{kind:<8}{envs:>5} envs of {mean * 1000:>3.0f} ms, lag {lag}: {share:.1%} busy, {memory / 1e6:,.0f} MB"


def peers(rounds: int, folder: Path) -> None:
    work = WORKLOADS["waiting"]
    with contextlib.ExitStack() as stack:
        contenders = {
            f"rollcast, lag {lag}": runs.command(
                "train", work.env, *runs.sets(*work.settings(lag)), "--out", folder / "run"
            )
            for lag in (0, 2)
        }
        contenders["sb3, subproc"] = module(sys.executable, "peers.sb3", "waiting", 1, "subproc", "cpu")
        contenders["sample-factory"] = isolated("sample-factory", "waiting", folder, stack)
        speeds = {label: [] for label in contenders}
        for _ in range(rounds):
            for label, command in contenders.items():
                timed = replace(work, updates=1) if "sb3" in label else work  # which is slow, and steady
                speeds[label].append(steps_per_second(command, timed, folder))
    report("waiting", speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["busy", "peers"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        for case in CASES if "busy" in options.parts else ():
            for kind in ("Waits", "Awaits"):
                print(busy(kind, *case, Path(folder)), flush=True)
        if "peers" in options.parts:
            peers(options.rounds, Path(folder))


if __name__ == "__main__":
    main()
