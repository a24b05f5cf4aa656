"""`rollcast.VectorEnv` and `rollcast.sb3.VecEnv`."""

import asyncio
import copy
import os
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import rollcast
from benchmarks import runs
from rollcast_runtime.keys import generate_key
from tests.support.cluster import alive
from tests.support.envs import OBSERVATIONS, Sampler, env

EVERY_SPACE = spaces.Dict(
    {name: space for name, (space, _) in OBSERVATIONS.items()},
    text=spaces.Text(5),
    sequence=spaces.Sequence(spaces.Discrete(3)),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    one_of=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
    large=spaces.Box(0, 255, (120, 120, 3), np.uint8),
)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("space", [spaces.Discrete(3, start=2), EVERY_SPACE], ids=["plain", "every_space"])
def test_equal_to_sync_vector_env(mode, space):
    def make():
        return Sampler(copy.deepcopy(space), "rgb_array")

    theirs = SyncVectorEnv([make] * 5, autoreset_mode=mode)
    with rollcast.VectorEnv(make, 5, servers=2, autoreset_mode=mode) as ours:

        def both(method, *arguments, **keywords):
            results = [
                getattr(envs, method)(*copy.deepcopy(arguments), **copy.deepcopy(keywords))
                for envs in (ours, theirs)
            ]
            assert data_equivalence(*results, exact=True), method
            return results[1]

        for name in ("observation_space", "action_space", "single_action_space", "metadata", "render_mode"):
            assert getattr(ours, name) == getattr(theirs, name)
        both("reset", seed=3, options={"level": 2})
        theirs.action_space.seed(0)
        for step in range(25):
            _, _, terminated, truncated, _ = both("step", theirs.action_space.sample())
            if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
                both("reset", options={"reset_mask": terminated | truncated})
            if step == 10:
                both("set_attr", "gain", [1.0, 2.0, 3.0, 4.0, 5.0])
                both("reset", seed=[9, None, 8, 7, None], options={"reset_mask": np.arange(5) == 0})
        assert both("call", "scaled", 2, offset=1) == (3, 5, 7, 9, 11)
        both("get_attr", "t")
        both("render")


@pytest.mark.parametrize("mode", AutoresetMode)
def test_numeric_infos_of_mixed_types_and_keys_equal_sync_vector_envs(mode):
    class Numbers(gym.Wrapper):
        def step(self, action):
            *results, _ = super().step(action)
            kind = [np.int32, int, float, np.float32][self.np_random.integers(4)]
            rare = {"rare": 1} if self.np_random.random() < 0.2 else {}
            return *results, {"x": kind(self.np_random.integers(9)), **rare}

    def make():
        return Numbers(gym.make("CartPole-v1"))

    theirs, actions = SyncVectorEnv([make] * 4, autoreset_mode=mode), np.ones(4, int)
    with rollcast.VectorEnv(make, 4, servers=2, autoreset_mode=mode) as ours:
        for envs in (ours, theirs):
            envs.reset(seed=0)
        for _ in range(8 if mode == AutoresetMode.DISABLED else 60):
            assert data_equivalence(ours.step(actions), theirs.step(actions), exact=True)


def test_under_wrappers_and_inside_a_running_event_loop():
    def play(envs):
        envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.wrappers.vector.NormalizeObservation(envs))
        envs.reset(seed=0)
        last = [envs.step(np.ones(4, int)) for _ in range(30)][-1][0]
        envs.close()
        return last.tolist(), list(envs.return_queue)

    async def notebook_cell():
        return play(rollcast.VectorEnv("CartPole-v1", 4, servers=2))

    assert asyncio.run(notebook_cell()) == play(gym.make_vec("CartPole-v1", 4, "sync"))


def test_servers_join_with_a_key(cluster, tmp_path):
    generate_key(key := tmp_path / "run.key")
    servers = [cluster.worker("env-server", "--key", key) for _ in range(2)]
    with rollcast.VectorEnv("CartPole-v1", 3, servers=2, bind=str(cluster.address), key=key) as envs:
        assert np.array_equal(envs.reset(seed=0)[0], gym.make_vec("CartPole-v1", 3, "sync").reset(seed=0)[0])
    assert [server.wait(30) for server in servers] == [0, 0]
    with pytest.raises(rollcast.UsageError, match="--key"):
        rollcast.VectorEnv("CartPole-v1", bind="0.0.0.0:0")


def test_errors_reach_the_caller_and_a_dead_server_never_hangs():
    with pytest.raises(rollcast.UsageError, match="Did you mean"):
        rollcast.VectorEnv("CartPol-v1", 1)
    envs = rollcast.VectorEnv(env("Faulty"), 2, servers=2, fault="raise", at=1)
    envs.reset(seed=0)
    with pytest.raises(rollcast.RollcastError, match=r"(?s)envs.py.*ZeroDivisionError"):
        envs.step([0, 0])
    with pytest.raises(AttributeError):
        envs.get_attr("nonsense")
    os.kill(envs.server_pids[0], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(rollcast.RollcastError, match=r"env server .* (was lost|died)"):
            envs.reset()
    envs.close()
    assert not any(map(alive, envs.server_pids))


def test_a_hung_env_times_out():
    with rollcast.VectorEnv(
        env("Faulty"), 1, config={"env": {"step_timeout": 1}}, fault="hang", at=1
    ) as envs:
        envs.reset(seed=0)
        with pytest.raises(rollcast.RollcastError, match="gave up after 1 s"):
            envs.step([0])
    assert not any(map(alive, envs.server_pids))


@pytest.mark.parametrize("ending", ["pass", "import os; os.kill(os.getpid(), 9)"])
def test_the_interpreters_exit_leaves_no_process(ending):
    script = "import rollcast; envs = rollcast.VectorEnv('CartPole-v1', 2, 2)\n"
    script += f"print(*envs.server_pids, flush=True); {ending}"
    pids = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=60).stdout.split()
    assert len(pids) == 2
    runs.wait_for(lambda: not any(alive(int(pid)) for pid in pids), "the servers to end", 20)


@pytest.mark.long
def test_sb3_sees_what_dummy_vec_env_shows_and_solves_cartpole():
    torch.set_num_threads(1)
    short = {"max_episode_steps": 12}
    ours = rollcast.sb3.VecEnv("CartPole-v1", 3, servers=2, config={"env": short})
    theirs = DummyVecEnv([lambda: gym.make("CartPole-v1", **short)] * 3)
    assert ours.seed(4) == theirs.seed(4) and np.array_equal(ours.reset(), theirs.reset())
    for step in range(40):
        actions = np.array([0, step % 2, 1])
        assert data_equivalence(ours.step(actions), theirs.step(actions), exact=True)
    ours.set_attr("gravity", 1.0, indices=[2])
    assert ours.get_attr("gravity", [2, 0]) == [1.0, 9.8] and not ours.has_attr("nonsense")
    assert ours.env_is_wrapped(gym.wrappers.TimeLimit, 0) == [True] and ours.env_is_wrapped(Monitor, 0) == [
        False
    ]
    ours.close()

    envs = rollcast.sb3.VecEnv("CartPole-v1", 16, servers=1)
    zoo = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    model = PPO("MlpPolicy", envs, lambda left: 1e-3 * left, seed=0, device="cpu", **zoo).learn(50_000)
    assert evaluate_policy(model, envs, 16, warn=False)[0] >= 475
    envs.close()
