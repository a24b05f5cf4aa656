"""Super Mario Bros, level 1-1: 12 actions, a frame skip of 4, and greyscale 96×96 frames.

It needs gym-super-mario-bros 9.1 (Python 3.13) and OpenCV, but only on the env servers.
"""

import cv2
import gym_super_mario_bros
import gymnasium as gym
import numpy as np
from gym_super_mario_bros.actions import COMPLEX_MOVEMENT
from nes_py.wrappers import JoypadSpace

SKIP, SIZE = 4, 96


class SkipAndShrink(gym.Wrapper):
    """Repeats each action, and converts only the frame that the agent sees."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        screen, info = self.env.reset(seed=seed, options=options)
        return shrink(screen), info

    def step(self, action: int) -> tuple:
        total = 0.0
        for _ in range(SKIP):
            screen, reward, terminated, truncated, info = self.env.step(int(action))
            total += reward
            if terminated or truncated:
                break
        return shrink(screen), total, terminated, truncated, info


def shrink(screen: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(np.ascontiguousarray(screen), cv2.COLOR_RGB2GRAY)
    return cv2.resize(grey, (SIZE, SIZE), interpolation=cv2.INTER_AREA)


def make(level: str = "1-1", render_mode: str | None = None) -> gym.Env:
    cv2.setNumThreads(0)
    game = gym_super_mario_bros.make(f"SuperMarioBros-{level}-v0", render_mode=render_mode)
    return SkipAndShrink(JoypadSpace(game, COMPLEX_MOVEMENT))


if __name__ == "__main__":  # the baseline: how far a random agent gets
    env, ends = make(), []
    env.action_space.seed(0)
    for episode in range(30):
        env.reset(seed=episode)
        for _ in range(600):
            _, _, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated:
                break
        ends.append(info["x_pos"])
    print(f"a random agent's x_pos: {np.mean(ends):.0f} ± {np.std(ends):.0f} over {len(ends)} episodes")
