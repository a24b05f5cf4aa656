"""Each feature through the interface that users call, on a small and a large input, beside its best peer.

python -m benchmarks.features [--rounds 3] [FEATURE ...]

A feature has Rollcast's defaults, except where a peer must be given the same work.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import runs, scaling, vector_env
from benchmarks.envs import Free
from benchmarks.speed import cpu_name, module, peer_python, steps_per_second
from benchmarks.workloads import Workload

FREE = "benchmarks.envs:Free"
Contenders = dict[str, Callable[[], float]]
"""By name, what measures a rate. Rollcast is the first."""
Cases = Iterator[tuple[str, Contenders]]


def training(
    folder: Path, updates: int, *arguments: object, peers: list[list[str]] | tuple = ()
) -> Contenders:
    """Steps per second over so many `updates`. The `peers` are commands that mark updates of the same size."""
    command, sizes = runs.command("train", *arguments, "--steps", "1e9", "--out", folder / "run"), []

    def ours() -> float:
        return (
            steps_per_second(command, Workload("", 1, updates, horizon=1), folder, sizes.append) * sizes[-1]
        )

    def best() -> float:
        return max(
            steps_per_second(peer, Workload("", 1, updates, horizon=sizes[-1]), folder) for peer in peers
        )

    return {"rollcast": ours} | ({peers[0][2].rpartition(".")[2].partition("_")[0]: best} if peers else {})


def sb3(*arguments: object) -> list[list[str]]:
    return [module(sys.executable, "peers.sb3_features", *arguments, threads) for threads in (1, 2)]


def memory(folder: Path) -> Cases:
    yield "no core", training(folder, 20, FREE)
    for kind in ("gru", "lstm"):
        for size, updates in ((64, 20), (256, 4)):
            settings = runs.sets(f"policy.recurrent={kind}", f"policy.recurrent_size={size}")
            peers = sb3(kind, size) if kind == "lstm" else ()
            yield f"PPO, {kind} of {size}", training(folder, updates, FREE, *settings, peers=peers)
    settings = runs.sets("algo=sac", "sac.warmup_steps=0", "policy.recurrent=gru")
    yield "SAC, gru of 64", training(folder, 6, "Pendulum-v1", *settings)


def padded(kind: str, folder: Path) -> Cases:
    for size, updates in ((8, 4), (48, 2)):
        yield (
            f"up to {size}",
            training(folder, updates, FREE, *runs.sets(f"env.kwargs.kind={kind}", f"env.kwargs.size={size}")),
        )


def games(folder: Path) -> Cases:
    yield "tic-tac-toe", training(folder, 6, "pettingzoo.classic.tictactoe_v3:env")
    yield (
        "simple_spread of 6",
        training(folder, 3, "mpe2.simple_spread_v4:parallel_env", *runs.sets("env.kwargs.N=6")),
    )


def pictures(folder: Path) -> Cases:
    """DQN as Stable-Baselines3 has it."""
    settings = [
        "algo=dqn",
        "env.count=8",
        "rollout.horizon=16",
        "env.kwargs.kind=picture",
        "policy.layer_norm=false",
    ]
    own = "warmup_steps=0 batch=32 updates_per_step=0.25 double=false dueling=false n_step=1 buffer=10000"
    settings += [f"dqn.{setting}" for setting in own.split()]
    for side in (64, 128):
        yield (
            f"DQN, {side}×{side}",
            training(
                folder, 2, FREE, *runs.sets(*settings, f"env.kwargs.size={side}"), peers=sb3("dqn", side)
            ),
        )


def offline(folder: Path) -> Cases:
    """Gradient steps per second, with batches of 256 and two hidden layers."""
    random, rows = np.random.default_rng(0), 20_000
    for inputs, outputs, width in ((17, 6, 128), (376, 17, 256)):
        file, last = folder / f"{inputs}.npz", np.arange(rows) % 500 == 499
        np.savez(
            file,
            observations=random.standard_normal((rows, inputs), np.float32),
            actions=random.uniform(-1, 1, (rows, outputs)).astype(np.float32),
            rewards=random.standard_normal(rows, np.float32),
            terminations=last,
            truncations=np.zeros(rows, bool),
        )
        for algo, updates in (("bc", 12), ("iql", 6)):
            peers = [
                module(peer_python("d3rlpy"), "peers.d3rlpy", algo, file, width, threads)
                for threads in (1, 2)
            ]
            settings = runs.sets(f"algo={algo}", f"{algo}.batch=256", f"policy.hidden=[{width},{width}]")
            yield (
                f"{algo}, {inputs} numbers",
                training(folder, updates, "--data", file, *settings, peers=peers),
            )


def rate(count: int, work: Callable[[], object], calls: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        work()
    return count * calls / (time.perf_counter() - began)


def playing(folder: Path) -> Cases:
    """Calls of `Agent.act` beside `predict`, and episodes of `evaluate` beside `evaluate_policy`, per second."""
    import gymnasium as gym
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    import rollcast

    torch.set_num_threads(1)
    pictured = FREE, {"kind": "picture", "size": 84}, Free("picture", 84), "CnnPolicy"
    for name, kwargs, env, network in (("Pendulum-v1", {}, gym.make("Pendulum-v1"), "MlpPolicy"), pictured):
        agent, model = (
            rollcast.Agent.new(name, {"env": {"kwargs": kwargs}}),
            PPO(network, env, 1e-3, 64, device="cpu"),
        )
        agent.save(file := folder / f"{network}.safetensors")
        seen, label = env.reset(seed=0)[0], "84×84 pictures" if kwargs else name
        acts = {"rollcast": partial(agent.act, seen), "sb3": partial(model.predict, seen, deterministic=True)}
        for act in acts.values():
            act()
        yield f"act, {label}", {who: partial(rate, 1, act, 1000) for who, act in acts.items()}
        plays = {
            "rollcast": partial(rollcast.evaluate, file, episodes=100),
            "sb3": partial(evaluate_policy, model, model.get_env(), 100),
        }
        yield f"evaluate, {label}", {who: partial(rate, 100, play) for who, play in plays.items()}


def vector(folder: Path) -> Cases:
    vector_env.main()
    yield from ()


def start(folder: Path) -> Cases:
    scaling.start(folder)
    yield from ()


FEATURES = {own.__name__: own for own in (memory, games, pictures, offline, playing, vector, start)}
FEATURES |= {"sets": partial(padded, "items"), "graphs": partial(padded, "graph")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", default=list(FEATURES), help=", ".join(FEATURES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(cpu_name())
    for feature in options.features:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(runs.ROOT):
            for case, contenders in FEATURES[feature](Path(folder)):
                rounds = [[measure() for measure in contenders.values()] for _ in range(options.rounds)]
                ours, *peers = map(statistics.median, zip(*rounds, strict=True))
                beside = "".join(
                    f"   {who} {own:,.0f}/s: {ours / own:.2f}×"
                    for who, own in zip([*contenders][1:], peers, strict=True)
                )
                print(f"{feature:<10}{case:<28}{ours:>9,.0f}/s{beside}", flush=True)


if __name__ == "__main__":
    main()
