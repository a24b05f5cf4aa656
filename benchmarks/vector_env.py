"""`rollcast.VectorEnv` beside Gymnasium's vector envs: 64 envs, random actions, no policy.

python -m benchmarks.vector_env
"""

import statistics
import time

import gymnasium as gym

import rollcast

ENVS, ROUNDS = 64, 21


def speed(envs: gym.vector.VectorEnv, steps: int) -> float:
    actions = [envs.action_space.sample() for _ in range(steps)]
    began = time.perf_counter()
    for action in actions:
        envs.step(action)
    return steps * ENVS / (time.perf_counter() - began)


def main() -> None:
    for env, mode, steps in (("CartPole-v1", "async", 60), ("HalfCheetah-v5", "sync", 60)):
        theirs = gym.make_vec(env, ENVS, mode, disable_env_checker=True)
        with rollcast.VectorEnv(env, ENVS, servers=2) as ours:
            for envs in (ours, theirs):
                envs.reset(seed=0)
            rounds = [(speed(ours, steps), speed(theirs, steps)) for _ in range(ROUNDS)]
        theirs.close()
        own, peer = map(statistics.median, zip(*rounds, strict=True))
        print(f"{env}: VectorEnv {own:,.0f} steps/s, {type(theirs).__name__} {peer:,.0f}: {own / peer:.2f}×")


if __name__ == "__main__":
    main()
