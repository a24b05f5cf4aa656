"""CartPole without its velocities, which a policy then has to infer from memory."""

import gymnasium as gym


class NoVelocity(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        self.observation_space = gym.spaces.Box(space.low[::2], space.high[::2])

    def observation(self, observation):
        return observation[::2]
