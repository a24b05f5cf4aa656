"""Scaling over env servers, uneven steps, growth with size, and the network's delay.

python -m benchmarks.scaling servers|uneven|growth|delay
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil

from benchmarks import runs
from benchmarks.envs import Sleepy
from benchmarks.hosts import Hosts
from rollcast_runtime.keys import generate_key
from rollcast_runtime.runfolder import read_json

SLEEPY = f"{runs.ROOT}/benchmarks/envs.py:Sleepy"
SERVERS = 32


def sleepy_speed(folder: Path, servers: int, per_server: int, horizon: int, **timing: float) -> float:
    """Two groups a server, at lag 1, with PPO training on every step."""
    count = servers * per_server
    settings = [
        f"env.count={count}",
        f"env.group_size={per_server // 2}",
        f"rollout.horizon={horizon}",
        "rollout.lag=1",
    ]
    settings += [f"steps={count * horizon * 8}", "ppo.epochs=4", f"ppo.minibatch={count * horizon // 4}"]
    settings += [f"env.kwargs.{name}={value}" for name, value in timing.items()]
    out = Path(tempfile.mkdtemp(dir=folder))
    return runs.train(out, SLEEPY, "--env-servers", servers, *runs.sets(*settings))["steps_per_second"]


def servers(folder: Path) -> None:
    one, many = (sleepy_speed(folder, count, 4, 32) for count in (1, SERVERS))
    print(f"1 server {one:,.1f} steps/s, {SERVERS} servers {many:,.0f}: {many / one / SERVERS:.1%} of linear")


def uneven(folder: Path) -> None:
    for timing in ({"least": 0.002, "most": 0.02}, {"least": 0.005, "most": 0.05, "rare": 0.1}):
        ours = sleepy_speed(folder, SERVERS, 4, 32, **timing)
        envs = gym.vector.AsyncVectorEnv([partial(Sleepy, **timing)] * SERVERS)
        envs.reset(seed=0)
        began = time.perf_counter()
        for _ in range(100):
            envs.step(envs.action_space.sample())
        theirs = 100 * SERVERS / (time.perf_counter() - began)
        envs.close()
        print(
            f"{timing}: {ours:,.0f} steps/s, AsyncVectorEnv with no training {theirs:,.0f}: {ours / theirs:.2f}×"
        )


def peak_memory(out: Path, *arguments: object) -> dict[str, float]:
    """Train, and give each role's highest resident size in MB."""
    launcher, peaks = runs.start("train", *arguments, "--out", out), {}
    while launcher.poll() is None:
        for service in runs.services(out):
            try:
                size = psutil.Process(service["pid"]).memory_info().rss / 1e6
            except psutil.NoSuchProcess:
                continue
            peaks[service["role"]] = max(peaks.get(service["role"], 0), round(size))
        time.sleep(0.05)
    assert launcher.returncode == 0
    return peaks


def growth(folder: Path) -> None:
    for count, horizon, updates in ((64, 128, 10), (640, 128, 5), (64, 1280, 5), (64, 128, 100)):
        out = folder / f"{count}-{horizon}-{updates}"
        settings = runs.sets(
            f"env.count={count}", f"rollout.horizon={horizon}", "ppo.epochs=4", "ppo.minibatch=2048"
        )
        peaks = peak_memory(out, "CartPole-v1", "--steps", count * horizon * updates, *settings)
        seconds = count * horizon / read_json(out / "summary.json")["steps_per_second"]
        print(
            f"{count} envs × {horizon}, {updates} updates: {seconds:.2f} s an update, peak MB {peaks}",
            flush=True,
        )


def delay(folder: Path) -> None:
    """Three env servers behind a slow link each, with keys. The learner and the replica share a fast one."""
    generate_key(key := folder / "run.key")
    for round_trip in (0, 1, 20):
        for count, size in ((48, 8), (768, 32)):
            (scratch := folder / f"{round_trip}-{count}").mkdir()
            settings = [
                f"env.count={count}",
                f"env.group_size={size}",
                "rollout.horizon=32",
                f"steps={count * 32 * 7}",
            ]
            settings += ["ppo.epochs=4", f"ppo.minibatch={count * 8}"]
            with Hosts(scratch) as hosts:
                hosts.add("learner")
                for name, role in (
                    ("inference", "inference"),
                    *((f"server{n}", "env-server") for n in range(3)),
                ):
                    hosts.add(name, round_trip / 2 * (role == "env-server"))
                    hosts.start(name, runs.command(role, "--learner", "learner:5555", "--key", key))
                flags = ["--bind", "0.0.0.0:5555", "--key", key, "--expect-env-servers", 3, "--linger", 0]
                flags += ["--out", scratch / "run", *runs.sets(*settings)]
                learner = hosts.start("learner", runs.command("learner", "CartPole-v1", *flags))
                assert learner.wait(300) == 0
            speed = read_json(scratch / "run/summary.json")["steps_per_second"]
            print(
                f"{round_trip} ms added to a round trip, {count} envs in groups of {size}: {speed:,.0f} steps/s",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {"servers": servers, "uneven": uneven, "growth": growth, "delay": delay}[sys.argv[1]](Path(name))
