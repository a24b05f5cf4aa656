"""Scaling over env servers, uneven steps, growth with size, the network's delay and bytes, start-up, and DQN's memory.

python -m benchmarks.scaling servers|uneven|growth|memory|delay|link|wire|start|buffer
"""

import contextlib
import statistics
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
from rollcast_proto import codec
from rollcast_proto.messages import Message
from rollcast_runtime.files import read_json
from rollcast_runtime.keys import generate_key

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


def peak_memory(out: Path, *arguments: object) -> dict[str, str]:
    """Train, and give each role's highest resident size in MB, and how much of it is that process's alone."""
    launcher, peaks = runs.start("train", *arguments, "--out", out), {}
    while launcher.poll() is None:
        for service in runs.services(out):
            with contextlib.suppress(psutil.Error):
                memory = psutil.Process(service["pid"]).memory_full_info()
                peaks[service["role"]] = max(peaks.get(service["role"], (0, 0)), (memory.rss, memory.uss))
        time.sleep(0.25)
    assert launcher.returncode == 0
    return {role: f"{rss / 1e6:.0f} ({own / 1e6:.0f} its own)" for role, (rss, own) in peaks.items()}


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


def memory(folder: Path) -> None:
    """The robot's 93 observations, 12 actions and 17 other bytes a step, against all processes' peak."""

    def peak(count: int, *more: str) -> int:
        steps = f"steps={8 * 24 * count}"
        settings = runs.sets("env.vector=true", f"env.count={count}", "rollout.horizon=24", steps, *more)
        out = tempfile.mkdtemp(dir=folder)
        launcher, most = runs.start("train", "benchmarks.robot:Robot", *settings, "--out", out), 0
        while launcher.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = psutil.Process(launcher.pid).children(recursive=True)
                most = max(most, sum(process.memory_full_info().pss for process in family))
            time.sleep(0.2)
        assert launcher.returncode == 0
        return most

    arrays = 16_384 * (25 * 4 * 93 + 24 * (4 * 12 + 17))
    for setting in ("env.exclusive=false", "env.exclusive=true"):
        beyond = peak(16_384, setting, "ppo.epochs=1") - peak(16, setting)
        print(
            f"{setting}: {beyond / 1e6:.0f} MB beyond 16 envs, {beyond / arrays:.1f} × a horizon's {arrays / 1e6:.0f}"
        )


def speed_over_links(folder: Path, round_trip_ms: float, own_inference: bool, *arguments: object) -> float:
    """Three env servers behind a slow link each, with keys. The learner and any replica share a fast one."""
    scratch = Path(tempfile.mkdtemp(dir=folder))
    generate_key(key := scratch / "run.key")
    joining = ["--learner", "learner:5555", "--key", key]
    with Hosts(scratch) as hosts:
        hosts.add("learner")
        if not own_inference:
            hosts.add("inference")
            hosts.start("inference", runs.command("inference", *joining))
        for name in ("server0", "server1", "server2"):
            hosts.add(name, round_trip_ms / 2)
            hosts.start(name, runs.command("env-server", *joining, *["--own-inference"] * own_inference))
        flags = ["--bind", "0.0.0.0:5555", "--key", key, "--expect-env-servers", 3, "--linger", 0]
        learner = hosts.start(
            "learner", runs.command("learner", *arguments, *flags, "--out", scratch / "run")
        )
        assert learner.wait(300) == 0
    return read_json(scratch / "run/summary.json")["steps_per_second"]


def delay(folder: Path) -> None:
    """With the inference service, at lag 0."""
    for round_trip in (0, 1, 20):
        for count, size in ((48, 8), (768, 32)):
            settings = [
                f"env.count={count}",
                f"env.group_size={size}",
                "rollout.horizon=32",
                f"steps={count * 32 * 7}",
            ]
            settings += ["ppo.epochs=4", f"ppo.minibatch={count * 8}"]
            speed = speed_over_links(folder, round_trip, False, "CartPole-v1", *runs.sets(*settings))
            print(
                f"{round_trip} ms added to a round trip, {count} envs in groups of {size}: {speed:,.0f} steps/s",
                flush=True,
            )


def link(folder: Path) -> None:
    """With servers that host their own replicas, at lag 1, and envs that take 1 ms a step."""
    settings = [
        "env.count=48",
        "rollout.lag=1",
        "steps=40k",
        "env.kwargs.least=0.001",
        "env.kwargs.most=0.001",
    ]
    near, far = (speed_over_links(folder, ms, True, SLEEPY, *runs.sets(*settings)) for ms in (0, 20))
    print(
        f"{near:,.0f} steps/s, and {far:,.0f} with 20 ms added to a round trip: it costs {1 - far / near:.1%}"
    )


def wire(folder: Path) -> None:
    """The bytes of an Atari step between hosts, and on loopback, where nothing is compressed."""
    from tests.support.inprocess import LocalRun

    for game in ("Pong", "Breakout", "MsPacman", "Seaquest"):
        run = LocalRun(
            tempfile.mkdtemp(dir=folder),
            f"{game}NoFrameskip-v4",
            "env.count=4",
            "env.group_size=4",
            "ppo.epochs=1",
        )
        for _ in range(5):  # past the opening, in which little moves
            run.update()
        fragments = run.collect()
        asked, steps = run.groups[0].exchange.request(), run.config.horizon_steps

        def size(message: Message, compress: bool) -> int:
            return sum(map(len, codec.encode(message, compress)))

        sizes = [(size(fragments[0], on) / steps, size(asked, on) / 4) for on in (False, True)]
        (plain, plain_asked), (small, small_asked) = sizes
        print(
            f"{game}: to the learner {small:,.0f} for {plain:,.0f} bytes, "
            f"to a replica {small_asked:,.0f} for {plain_asked:,.0f}: 1/{sum(sizes[0]) / sum(sizes[1]):.1f} in all"
        )
        run.close()


def start(folder: Path) -> None:
    """From the command to the first update's row, with the defaults."""
    for env in ("CartPole-v1", "Hopper-v5"):
        seconds = []
        for _ in range(5):
            out, began = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
            launcher = runs.start("train", env, "--out", out)
            runs.wait_for(partial(runs.updates, out), "the first update")
            seconds.append(time.perf_counter() - began)
            launcher.terminate()
            launcher.wait()
        print(f"{env}: {statistics.median(seconds):.2f} s to the first update")


def buffer(folder: Path) -> None:
    """The learner's memory for each Atari step, while DQN's preset fills its buffer."""
    # Memory is mapped in pages of 2 MB, so it takes many steps to measure. The warm-up makes them quickly.
    settings = runs.sets("algo=dqn", "dqn.warmup_steps=100k", "checkpoint.every_seconds=10")
    launcher = runs.start("train", "BreakoutNoFrameskip-v4", *settings, "--out", folder / "run")
    marks = []
    for updates in (200, 780):
        runs.wait_for(
            lambda updates=updates: runs.updates(folder / "run") >= updates, "the buffer to fill", 600
        )
        learner = psutil.Process(runs.services(folder / "run", "learner")[0]["pid"])
        marks.append((int(runs.rows(folder / "run/progress.csv")[-1]["steps"]), learner.memory_info().rss))
    launcher.terminate()
    launcher.wait()
    (first, before), (last, after) = marks
    each = (after - before) / (last - first)
    print(f"{each:,.0f} bytes a step, so {(after + each * (1e6 - last)) / 1e9:.2f} GB at a million steps")


if __name__ == "__main__":
    benchmarks = {
        function.__name__: function
        for function in (servers, uneven, growth, memory, delay, link, wire, start, buffer)
    }
    with tempfile.TemporaryDirectory() as name:
        benchmarks[sys.argv[1]](Path(name))
