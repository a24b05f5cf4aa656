"""`rollcast serve --learn` from 50 callers, whose rewards come late, out of order or never.

python -m benchmarks.live [linear] [curved] [cartpole] [--algo ppo] [--decisions 30000] [--set KEY=VALUE ...]

Each caller waits 50 ms between requests. A reward comes within 200 ms, or one time in twenty never. On the
bandits, Vowpal Wabbit gets the same contexts and noise, and each reward after as many decisions as Rollcast did.
"""

import argparse
import asyncio
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import aiohttp
import gymnasium as gym
import numpy as np

import rollcast
from benchmarks import runs
from benchmarks.speed import module, peer_python

CALLERS, PAUSE, MOST_DELAY, LOST_SHARE, REWARD_WAIT = 50, 0.05, 0.2, 0.05, 1.0
ARMS, FEATURES = 4, 6


class Spaces(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (FEATURES,)), gym.spaces.Discrete(ARMS)

    def reset(self, *, seed=None, options=None):
        return np.zeros(FEATURES, np.float32), {}


def bandit(kind, count, seed):
    """The contexts, each arm's mean reward, and the noise."""
    random = np.random.default_rng(seed)
    contexts, weights = (
        random.normal(size=(count, FEATURES)),
        random.normal(size=(2, FEATURES, ARMS)) / FEATURES**0.5,
    )
    means = (
        contexts @ weights[0]
        if kind == "linear"
        else np.tanh(contexts @ weights[0] * (contexts @ weights[1]))
    )
    return contexts, means, random.normal(0, 0.5, count)


class Traffic:
    def __init__(self, http, address, count, seed):
        self._http, self._address, self._random = http, address, np.random.default_rng(seed)
        self.numbers, self.decided, self.seconds, self.sending = iter(range(count)), 0, [], set()
        self.told_at = {}  # by decision, after how many decisions its reward came, and whether it was the default

    async def post(self, path, **fields):
        async with self._http.post(f"http://{self._address}{path}", json=fields) as response:
            answer = await response.json()
            assert response.ok or (path, response.status) == ("/reward", 409), answer
            return answer

    async def act(self, number, **fields):
        await asyncio.sleep(self._random.uniform(0, 2 * PAUSE))
        began = time.perf_counter()
        answer = await self.post("/act", id=number, **fields)
        self.seconds.append(time.perf_counter() - began)
        self.decided += 1
        return answer["action"]

    def reward(self, number, **fields):
        async def send():
            is_lost = self._random.random() < LOST_SHARE
            await asyncio.sleep(REWARD_WAIT if is_lost else self._random.uniform(0, MOST_DELAY))
            self.told_at[number] = self.decided, is_lost
            if not is_lost:
                await self.post("/reward", id=number, **fields)

        self.sending.add(task := asyncio.create_task(send()))
        task.add_done_callback(self.sending.discard)


async def play(task, address, count, seed, folder):
    async with aiohttp.ClientSession() as http:
        traffic, actions, returns = Traffic(http, address, count, seed), np.zeros(count, int), []
        contexts, means, noise = bandit(task, count, seed)

        async def pull():
            for number in traffic.numbers:
                actions[number] = arm = await traffic.act(number, observation=contexts[number].tolist())
                traffic.reward(number, reward=means[number, arm] + noise[number])

        async def balance(caller):
            env, steps = gym.make("CartPole-v1"), 0
            seen, _ = env.reset(seed=caller)
            for number in traffic.numbers:
                action = await traffic.act(number, observation=seen.tolist(), session=caller, reset=not steps)
                seen, reward, terminated, truncated, _ = env.step(action)
                traffic.reward(number, reward=reward, terminated=terminated, truncated=truncated)
                steps += 1
                if terminated or truncated:
                    returns.append(steps)
                    seen, steps = env.reset()[0], 0

        await asyncio.gather(*(balance(n) if task == "cartpole" else pull() for n in range(CALLERS)))
        await asyncio.gather(*traffic.sending)
    median, slowest = 1000 * np.quantile(traffic.seconds, [0.5, 0.99])
    print(f"{task}: callers waited {median:.1f} ms, and {slowest:.1f} ms at the 99th percentile")
    if task == "cartpole":
        return print(
            f"  the first 50 episodes lasted {np.mean(returns[:50]):.0f} steps, and the last 50 {np.mean(returns[-50:]):.0f}"
        )
    regrets = means.max(1) - means[np.arange(count), actions]
    print(
        f"  Rollcast's regret is {regrets.sum():,.0f}, by fifths",
        [round(own.sum()) for own in np.array_split(regrets, 5)],
    )
    told = np.array([traffic.told_at[number] for number in range(count)])
    np.savez(folder / "stream.npz", contexts=contexts, means=means, noise=noise, told=told)


def has_started(server, log):
    return server.poll() is not None or "serving" in log.read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["linear", "curved", "cartpole"])
    parser.add_argument("--algo", default="ppo")
    parser.add_argument("--decisions", type=int, default=30_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="*", default=[])
    options = parser.parse_args()
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as scratch, runs.reserved_port() as address:
            folder, env = Path(scratch), "CartPole-v1" if task == "cartpole" else "benchmarks.live:Spaces"
            rollcast.Agent.new(env, {"algo": options.algo}).save(file := folder / "untrained.safetensors")
            flags = "--learn", folder / "run", "--reward-wait", REWARD_WAIT, *runs.sets(*options.set)
            server = runs.start("serve", file, "--http", address, *flags, log=folder / "log")
            try:
                runs.wait_for(partial(has_started, server, folder / "log"), "the server")
                assert server.poll() is None, (folder / "log").read_text()
                asyncio.run(play(task, address, options.decisions, options.seed, folder))
            finally:
                server.terminate()
                server.wait()
            print(
                f"  the learner had trained on {runs.read_json(folder / 'run/summary.json')['steps']:,} steps",
                flush=True,
            )
            if task == "cartpole":
                print(f"  its greedy policy scores {rollcast.evaluate(folder / 'run', env=env).mean:.0f}")
            else:
                subprocess.run(
                    module(peer_python("vw"), "peers.vw", folder / "stream.npz"), cwd=runs.ROOT, check=True
                )


if __name__ == "__main__":
    main()
