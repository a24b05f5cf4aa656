"""An OpenEnv server with a session for each client: CartPole, which takes 5 ms to answer.

python examples/waiting/openenv_server.py [PORT]
"""

import asyncio
import os
import sys

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # OpenEnv imports Gradio

import gymnasium as gym
import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Push(Action):
    direction: int


class Pole(Observation):
    values: list[float]
    out_of_time: bool = False


class CartPole(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        super().__init__()
        self.env = gym.make("CartPole-v1")

    def reset(self, seed=None, episode_id=None, **_):
        return Pole(values=self.env.reset(seed=seed)[0].tolist())

    def step(self, action, timeout_s=None, **_):
        values, reward, fell, out_of_time, _ = self.env.step(action.direction)
        done = fell or out_of_time
        return Pole(values=values.tolist(), reward=reward, done=done, out_of_time=out_of_time and not fell)

    async def step_async(self, action, timeout_s=None, **_):
        await asyncio.sleep(0.005)
        return self.step(action)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    app = create_fastapi_app(CartPole, Push, Pole, max_concurrent_envs=256)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8001, log_level="warning")
