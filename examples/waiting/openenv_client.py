"""A session on an OpenEnv server, over its WebSocket. It needs `pip install openenv`.

python examples/waiting/openenv_server.py &
rollcast train examples/waiting/openenv_client.py:Session --steps 50k --set env.count=64 --set rollout.lag=2

For another server, change the spaces and the two lines that translate to and from its JSON.
"""

import os

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # OpenEnv imports Gradio

import gymnasium as gym
import numpy as np
from openenv.core.generic_client import GenericEnvClient


class Session(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, url="http://127.0.0.1:8001"):
        self.client = GenericEnvClient(base_url=url)  # it connects with its first message

    async def reset(self, *, seed=None, options=None):
        return self.observe(await self.client.reset(seed=seed)), {}

    async def step(self, action):
        result = await self.client.step({"direction": int(action)})
        truncated = result.observation["out_of_time"]  # OpenEnv itself has only `done`
        return self.observe(result), result.reward, result.done and not truncated, truncated, {}

    def observe(self, result):
        return np.array(result.observation["values"], np.float32)

    async def close(self):
        await self.client.close()
