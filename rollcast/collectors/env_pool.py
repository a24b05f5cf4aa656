"""`EnvPool`: rollouts of several envs for a recurrent agent, as in the Practical RL course."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from rollcast_env_server.factory.build import Env, build_env
from rollcast_proto.config import EnvConfig
from rollcast_proto.packing import pack_reward
from rollcast_proto.spaces import Array


class RecurrentAgent(Protocol):
    def get_initial_state(self, batch_size: int, /) -> Sequence[Any]: ...

    def step(self, state: Any, observations: Any, /) -> tuple[Sequence[Any], Any]: ...

    def sample_actions(self, readout: Any, /) -> Any: ...


class EnvPool:
    """Collects fixed-length rollouts of several envs for a recurrent agent.

    It follows the class from the Practical RL course, and adds env ids and `evaluate`.

    Args:
        agent: An object with `get_initial_state(batch_size)`, `step(state, observations)`, which returns the
            next hidden state and a readout, and `sample_actions(readout)`.
        make_env: A function that makes an env, or an env id.
        n_parallel_games: The number of envs.
    """

    def __init__(
        self, agent: RecurrentAgent, make_env: Callable[[], Env] | str, n_parallel_games: int = 1
    ) -> None:
        self.agent = agent
        self.make_env: Callable[[], Env] = (
            (lambda: build_env(EnvConfig(id=make_env), None)) if isinstance(make_env, str) else make_env
        )
        self.envs = [self.make_env() for _ in range(n_parallel_games)]
        self.prev_observations = [np.array(env.reset()[0]) for env in self.envs]
        self.prev_memory_states = agent.get_initial_state(n_parallel_games)
        """The agent's hidden states, from which the next `interact` starts."""
        self.just_ended = [False] * n_parallel_games

    def interact(self, n_steps: int = 100, verbose: bool = False) -> tuple[Array, Array, Array, Array]:
        """Advance every env `n_steps` − 1 times. With `verbose`, print each reset.

        The time step after an episode's end shows its last observation, has `is_alive` false, and resets that
        env and its hidden state.

        Returns:
            `(observations, actions, rewards, is_alive)`, each `[games, n_steps, …]`. The last column holds
                the observation to bootstrap from, which the next call starts with.
        """
        if n_steps < 1:
            raise ValueError(f"n_steps must be 1 or more, not {n_steps}.")
        games, space = len(self.envs), self.envs[0].action_space
        observations = []
        actions = np.zeros((games, n_steps, *(space.shape or ())), space.dtype)
        rewards, is_alive = np.zeros((games, n_steps)), np.ones((games, n_steps), bool)
        for t in range(n_steps - 1):
            observations.append(np.array(self.prev_observations))
            memory, chosen = self._act(self.prev_memory_states, observations[-1].copy())
            actions[:, t] = chosen.reshape(actions[:, t].shape)
            is_alive[:, t] = np.logical_not(self.just_ended)
            for game, env in enumerate(self.envs):
                if self.just_ended[game]:
                    observation, self.just_ended[game] = env.reset()[0], False
                    memory = self._reset_memory(memory, game)
                    if verbose:
                        print(f"env {game} reloaded")
                else:
                    observation, reward, terminated, truncated, _ = env.step(actions[game, t].copy())
                    rewards[game, t], self.just_ended[game] = pack_reward(reward), terminated or truncated
                self.prev_observations[game] = np.array(observation)
            self.prev_memory_states = memory
        return np.stack([*observations, np.array(self.prev_observations)], 1), actions, rewards, is_alive

    def evaluate(self, n_games: int = 1) -> list[float]:
        """Return the scores of `n_games` whole episodes. They run on a separate env, outside the pool."""
        scores = []
        with contextlib.closing(self.make_env()) as env:
            for _ in range(n_games):
                observation, memory, score, over = env.reset()[0], self.agent.get_initial_state(1), 0.0, False
                while not over:
                    memory, actions = self._act(memory, np.array([observation]))
                    action = actions.reshape(1, *(env.action_space.shape or ()))[0]
                    observation, reward, terminated, truncated, _ = env.step(action)
                    score, over = score + pack_reward(reward), terminated or truncated
                scores.append(score)
        return scores

    def close(self) -> None:
        """Close every env."""
        for env in self.envs:
            env.close()

    def _act(self, memory: Sequence[Any], observations: Array) -> tuple[Sequence[Any], Array]:
        memory, readout = self.agent.step(memory, observations)
        actions = _detached(self.agent.sample_actions(readout))
        memory = [_detached(part) for part in memory]  # or the autograd graph would grow for ever
        return memory, np.asarray(actions.cpu() if hasattr(actions, "cpu") else actions)

    def _reset_memory(self, memory: Sequence[Any], game: int) -> list[Any]:
        """Reset one env's hidden state in a copy, since the agent or the caller may hold the original."""
        copies = [part.clone() if hasattr(part, "clone") else np.array(part) for part in memory]
        for part, initial in zip(copies, self.agent.get_initial_state(1), strict=True):
            part[game] = _detached(initial)[0]
        return copies


def _detached(value: Any) -> Any:
    return value.detach() if hasattr(value, "detach") else value
