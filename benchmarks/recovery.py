"""What failures cost: the pause after an env server dies, and a checkpoint's time as the buffer fills.

python -m benchmarks.recovery
"""

import os
import random
import signal
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

from benchmarks import runs
from rollcast.run_settings import resolve_for_env
from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.storage.checkpoints import Checkpoints, RunState
from rollcast_learner.storage.provenance import Provenance
from rollcast_runtime.files import read_json
from rollcast_runtime.runfolder import RunFolder

KILLS = 5


def steps_taken(service: dict) -> float:
    with urllib.request.urlopen(f"http://{service['http']}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("rollcast_env_steps_total"))


def failover(out: Path) -> None:
    """From SIGKILL to the first new step of the spare, which must build its envs and replay them first."""
    two_groups = runs.sets("env.count=16", "env.group_size=8", "steps=1e9")
    launcher = runs.start("train", "HalfCheetah-v5", *two_groups, "--env-servers", 3, "--out", out)

    def ready() -> dict[int, bool] | None:
        """Whether each env server holds a group, once all three have joined."""
        servers = (read_json(out / "status.json") or {}).get("env_servers", [])
        holding = {int(server["name"].rpartition(":")[2]): bool(server["groups"]) for server in servers}
        return (
            holding
            if holding.keys() == {s["pid"] for s in runs.services(out, "env-server")}
            and sum(holding.values()) == 2
            else None
        )

    try:
        pauses, chance = [], random.Random(0)
        for _ in range(KILLS):
            runs.wait_for(ready, "two holders and a spare")
            goal = runs.updates(out) + chance.randint(5, 8)
            runs.wait_for(lambda goal=goal: runs.updates(out) >= goal, "some updates")
            holding = runs.wait_for(ready, "two holders and a spare")
            [spare] = [service for service in runs.services(out, "env-server") if not holding[service["pid"]]]
            before, killed = steps_taken(spare), time.monotonic()
            os.kill(next(pid for pid, holds in holding.items() if holds), signal.SIGKILL)
            runs.wait_for(lambda spare=spare, before=before: steps_taken(spare) > before, "the spare to step")
            pauses.append(time.monotonic() - killed)
        print(
            f"failover on HalfCheetah-v5: median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s"
        )
    finally:
        launcher.terminate()
        launcher.wait()


def checkpoint_time(folder: Path) -> None:
    """A buffer of a million rows of HalfCheetah's size, saved after each 10,000."""
    config, spec = resolve_for_env({"env": {"id": "HalfCheetah-v5"}, "algo": "sac"}, cuda=False)
    buffer = ReplayBuffer(config, spec, 1_000_000, "sac.buffer")
    state = RunState(config=config, provenance=Provenance(), device="", origin="", started=0)
    folder.mkdir()
    checkpoints, rows, times = (
        Checkpoints(RunFolder(folder)),
        np.random.default_rng(0).random((10_000, 41), "f"),
        [],
    )
    for state.version in range(120):
        numbers = buffer.written + np.arange(len(rows))
        frames = {"seen": numbers[:, None], "reached": numbers[:, None], "frame_numbers": numbers}
        steps = {"actions": rows[:, 17:23], "rewards": rows[:, 23], "terminated": rows[:, 24] < 0}
        places = {"place": buffer.written + np.arange(len(rows)), "age": np.zeros(len(rows), np.int32)}
        buffer.load(frames | steps | places | {"frames0": rows[:, :17]})
        began = time.perf_counter()
        checkpoints.draft(state, {"weights": rows}, {"": buffer})
        checkpoints.commit(state.steps, state)
        times.append(1000 * (time.perf_counter() - began))
    for label, first in (("under 10% full", 0), ("half full", 45), ("full", 110)):
        print(f"a checkpoint with the buffer {label}: {statistics.median(times[first : first + 10]):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        failover(Path(name, "run"))
        checkpoint_time(Path(name, "checkpoints"))
