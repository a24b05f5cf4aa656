"""DeepMind's Atari preprocessing (Mnih et al. 2015), driving the emulator directly for speed."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from rollcast_env_server.factory.traits import Adapter, Traits
from rollcast_proto.config import AtariConfig
from rollcast_proto.errors import missing_extra
from rollcast_proto.spaces import Array

LIFE_LOST = "life_lost"
"""The info key that is true on a step that cost a life. The game goes on; only its end terminates."""

_MOST_NOOPS = 30
_BOOKKEEPING = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def is_raw_atari(env: gym.Env[Any, Any]) -> bool:
    """Whether this is an ALE game with screens and a joystick, which nobody has preprocessed yet."""
    while isinstance(env, _BOOKKEEPING):
        env = env.env
    return (
        type(env).__module__.startswith("ale_py")
        and isinstance(env.action_space, gym.spaces.Discrete)
        and len(env.observation_space.shape or ()) > 1
    )


class AtariGame(Adapter, gym.Wrapper[Array, Any, Any, Any]):
    """No-op starts, fire to serve, frame skip with a maximum over two frames, and small grey frames."""

    def __init__(self, env: gym.Env[Any, Any], config: AtariConfig) -> None:
        try:
            import cv2
        except ImportError:
            raise missing_extra("Atari preprocessing", "atari") from None
        super().__init__(env)
        cv2.setNumThreads(0)
        game: Any = env.unwrapped
        self._cv2 = cv2
        self._config = config
        self._ale = game.ale
        own = round(self._ale.getFloat("repeat_action_probability"), 6)
        self.sticky_actions: float = own if config.sticky_actions is None else config.sticky_actions
        if self.sticky_actions != own:
            self._ale.setFloat("repeat_action_probability", self.sticky_actions)
            game.load_game()
        self._actions = game._action_set
        self._serves = game.get_action_meanings()[1:2] == ["FIRE"] and len(self._actions) > 2
        self._screens = np.zeros((2, *self._ale.getScreenDims()), np.uint8)
        self._lives = 0
        self._unreported = 0.0
        self.observation_space = gym.spaces.Box(0, 255, (config.size, config.size), np.uint8)

    def declare(self, traits: Traits) -> Traits:
        return replace(traits, family="atari", sticky_actions=self.sticky_actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, _MOST_NOOPS + 1)):
            self._ale.act(self._actions[0])
        # Points scored before the agent's first step belong to the game, so that step reports them.
        self._unreported = self._repeat(1) + self._repeat(2) if self._serves else self._repeat(0)
        self._lives = self._ale.lives()
        return self._frame(), {"lives": self._lives}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        ale = self._ale
        reward = self._repeat(action) + self._unreported
        self._unreported = 0.0
        lost = ale.lives() < self._lives
        if lost and self._serves and not ale.game_over():
            reward += self._repeat(1)
        self._lives = ale.lives()
        info = {"lives": self._lives, LIFE_LOST: lost and self._config.life_loss}
        return self._frame(), reward, ale.game_over(with_truncation=False), ale.game_truncated(), info

    def _repeat(self, action: int) -> float:
        ale, joystick, reward = self._ale, self._actions[action], 0.0
        for left in reversed(range(self._config.frame_skip)):
            reward += ale.act(joystick)
            if left < 2:
                ale.getScreenGrayscale(self._screens[left])
        return reward

    def _frame(self) -> Array:
        size = self._config.size
        screen = np.maximum(*self._screens) if self._config.frame_skip > 1 else self._screens[0]
        return self._cv2.resize(screen, (size, size), interpolation=self._cv2.INTER_AREA)


class AtariGames(Adapter, gym.vector.VectorWrapper):
    """ale-py's vector env, set up to give what `AtariGame` gives: single frames, raw scores and lost lives.

    Its envs can be reset and seeded alone, so it is left to the caller to reset them.
    """

    def __init__(self, arguments: dict[str, Any], config: AtariConfig, count: int) -> None:
        """`arguments` combines the id's registered keyword arguments with the user's."""
        from ale_py.vector_env import AtariVectorEnv

        own = arguments.get("repeat_action_probability", 0.0)
        self.sticky_actions: float = own if config.sticky_actions is None else config.sticky_actions
        settings = {
            "num_threads": 1,  # servers share the cores
            "use_fire_reset": True,
            **arguments,
            "repeat_action_probability": self.sticky_actions,
            "frameskip": config.frame_skip,
            "img_height": config.size,
            "img_width": config.size,
            "stack_num": 1,
            "reward_clipping": False,
        }
        super().__init__(AtariVectorEnv(num_envs=count, **settings))
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
        self.single_observation_space = gym.spaces.Box(0, 255, (config.size, config.size), np.uint8)
        self._life_loss = config.life_loss
        self._lives: Array | None = None
        games: Any = self.env
        buttons = [] if games.continuous else [action.name for action in games.ale.get_action_set()]
        self._serves = settings["use_fire_reset"] and buttons[1:2] == ["FIRE"] and len(buttons) > 2
        self._must_serve = np.zeros(count, bool)

    def declare(self, traits: Traits) -> Traits:
        return replace(traits, family="atari", sticky_actions=self.sticky_actions, can_be_seeded_alone=True)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seeds = np.array([-1 if own is None else own for own in seed])
        if self._lives is None:  # its first reset must be of every env
            options = None
        chosen: Any = seeds[options["reset_mask"]] if options else seeds
        frames, info = self.env.reset(seed=chosen, options=options)
        self._lives = info["lives"].copy()
        self._must_serve[options["reset_mask"] if options else slice(None)] = False
        return frames[:, 0], info

    def step(self, actions: Any) -> Any:
        """After a lost life, FIRE replaces the next action, because one env cannot step on its own."""
        actions = np.where(self._must_serve, 1, actions) if self._must_serve.any() else actions
        frames, rewards, terminated, truncated, info = self.env.step(actions)
        lost = info["lives"] < self._lives
        info[LIFE_LOST] = lost & self._life_loss
        self._must_serve = lost & self._serves
        self._lives = info["lives"].copy()
        return frames[:, 0], rewards, terminated, truncated, info
