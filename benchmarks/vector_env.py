"""`rollcast.VectorEnv` beside Gymnasium's vector envs: 64 envs, random actions, no policy.

python -m benchmarks.vector_env
"""

import statistics
import time
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection

import gymnasium as gym

import rollcast

ENVS, ROUNDS, STEPS = 64, 21, 60


def speed(envs: gym.vector.VectorEnv) -> float:
    actions = [envs.action_space.sample() for _ in range(STEPS)]
    began = time.perf_counter()
    for action in actions:
        envs.step(action)
    return STEPS * ENVS / (time.perf_counter() - began)


def step_half(env: str, pipe: Connection) -> None:
    """Half of the envs, running free. The slower of two such halves bounds what two servers can do."""
    envs = gym.make_vec(env, ENVS // 2, "sync", disable_env_checker=True)
    envs.reset(seed=0)
    while pipe.recv():
        pipe.send(speed(envs))


def bound(pipes: list[Connection]) -> float:
    for pipe in pipes:
        pipe.send(True)
    return min(pipe.recv() for pipe in pipes)


def main() -> None:
    for env, mode in (("CartPole-v1", "async"), ("HalfCheetah-v5", "sync")):
        pipes, far_ends = map(list, zip(Pipe(), Pipe(), strict=True))
        for pipe in far_ends:
            Process(target=step_half, args=(env, pipe), daemon=True).start()
        theirs = gym.make_vec(env, ENVS, mode, disable_env_checker=True)
        with rollcast.VectorEnv(env, ENVS, servers=2) as ours:
            for envs in (ours, theirs):
                envs.reset(seed=0)
            rounds = [(speed(ours), speed(theirs), bound(pipes)) for _ in range(ROUNDS)]
        theirs.close()
        own, peer, most = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{env}: VectorEnv {own:,.0f} steps/s, {type(theirs).__name__} {peer:,.0f}: {own / peer:.2f}×; "
            f"two processes with no messages {most:,.0f}: {most / peer:.2f}×"
        )


if __name__ == "__main__":
    main()
