"""CartPole or Pendulum without its velocities, which a recurrent policy has to infer."""

import gymnasium as gym


class NoVelocity(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        self.positions = [0, 1] if space.shape == (3,) else [0, 2]  # Pendulum's, or CartPole's
        self.observation_space = gym.spaces.Box(space.low[self.positions], space.high[self.positions])

    def observation(self, observation):
        return observation[self.positions]
