"""A user's code never runs inside a running asyncio loop, whether a service's or a notebook's."""

import asyncio
import importlib.util
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollcast
from rollcast_env_server.factory.build import build_env
from rollcast_proto.config import EnvConfig
from tests.support.inprocess import settings_for
from tests.support.tasks import SMALL


def call_a_tool(*_):
    """In both of the usual ways."""
    assert asyncio.run(asyncio.sleep(0, "done")) == "done"
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    asyncio.set_event_loop(None)


class Tool(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        assert threading.current_thread() is threading.main_thread()

    def reset(self, *, seed=None, options=None):
        call_a_tool()
        return np.zeros(2, np.float32), {}

    def step(self, action):
        call_a_tool()
        return np.zeros(2, np.float32), float(action), True, False, {}


def encoder(space):
    call_a_tool()
    return torch.nn.Linear(2, 4)


def in_a_notebook(cell):
    async def kernel():
        loop, result = asyncio.get_running_loop(), cell()
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is asyncio.get_event_loop() is loop
        return result

    return asyncio.run(kernel())


@pytest.mark.parametrize("layout", [{"env_servers": 1, "inference_servers": 1}, {"debug": True}])
def test_envs_networks_and_callbacks_may_run_a_loop_of_their_own(tmp_path, layout):
    settings = settings_for(f"{__name__}:Tool", *SMALL, "steps=128", f"policy.factory={__name__}:encoder")
    callbacks = [call_a_tool, f"{__name__}:call_a_tool"]
    run = in_a_notebook(
        lambda: rollcast.train(config=settings, out=tmp_path, callbacks=callbacks, progress=False, **layout)
    )
    assert run.summary["status"] == "finished" and run.summary["exact"]


class KeepsLoop(Tool):
    def __init__(self):
        self.loop = asyncio.get_event_loop()

    def reset(self, *, seed=None, options=None):
        return self.loop.run_until_complete(asyncio.sleep(0, np.zeros(2, np.float32))), {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


def test_an_env_gets_a_loop_that_is_not_the_notebooks(tmp_path):
    def cell():
        rollcast.Agent.new(f"{__name__}:KeepsLoop").save(tmp_path / "policy.safetensors")
        return rollcast.evaluate(tmp_path / "policy.safetensors", episodes=2)

    assert in_a_notebook(cell).returns == [1, 1]


def test_hosted_envs_may_run_a_loop_of_their_own():
    with rollcast.VectorEnv(Tool, 2, servers=1) as envs:
        envs.reset(seed=0)
        assert envs.step(np.array([0, 1]))[1].tolist() == [0, 1]


class Parks(Tool):
    """Like Playwright's synchronous API, it leaves its loop set as the running one, and needs it again."""

    def __init__(self):
        assert asyncio._get_running_loop() is None
        self.loop = asyncio.new_event_loop()
        self.loop.is_running = lambda: True
        asyncio._set_running_loop(self.loop)

    def reset(self, *, seed=None, options=None):
        assert asyncio.get_running_loop() is self.loop
        return np.zeros(2, np.float32), {}

    def close(self):
        del self.loop.is_running
        self.loop.close()


def test_each_env_alone_sees_the_loop_that_it_leaves_running():
    envs = [build_env(EnvConfig(id=f"{__name__}:Parks"), None) for _ in range(2)]
    for env in envs:
        env.reset()
        call_a_tool()
        env.close()


BROWSER = """
import gymnasium, numpy
drivers = []
class Browser(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Discrete(2)
    def __init__(self, shared):
        self.shared, self.driver = shared, None
    def reset(self, *, seed=None, options=None):
        from PACKAGE.sync_api import sync_playwright
        if self.driver is None:
            drivers.append(drivers[0] if drivers and self.shared else sync_playwright().start())
            self.driver = drivers[-1]
        return numpy.zeros(2, "f"), {}
    def step(self, action):
        self.driver.request.new_context().dispose()
        return numpy.zeros(2, "f"), 1.0, True, False, {}
    def close(self):
        if self.driver and not self.shared:
            self.driver.stop()
"""


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("playwright"), reason="Playwright is not installed")
@pytest.mark.parametrize("shared", [False, True])
def test_envs_in_one_process_may_each_start_playwright_or_share_one(tmp_path, shared):
    # Were the module named in this file, every env that a test builds would be wrapped.
    (file := tmp_path / "browser.py").write_text(BROWSER.replace("PACKAGE", "playwright"))
    small = "env.count=2", "rollout.horizon=8", "ppo.minibatch=16", "steps=16"
    settings = settings_for(f"{file}:Browser", *small, env={"kwargs": {"shared": shared}})
    assert rollcast.train(config=settings, out=tmp_path / "run", env_servers=1).summary["exact"]
