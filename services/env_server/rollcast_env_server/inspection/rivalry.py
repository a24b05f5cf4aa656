"""Detects two-player, turn-based, zero-sum games, such as chess, for which self-play is the default."""

import contextlib
from collections.abc import Callable

from rollcast_env_server.factory.build import Env
from rollcast_env_server.games.game import Game
from rollcast_proto.packing import uniform_actions
from rollcast_proto.seeding import Purpose, stream
from rollcast_proto.spaces import EnvSpec

MOST_STEPS = 1000


def are_rivals(env: Env, spec: EnvSpec, beat: Callable[[], None]) -> bool:
    """True for two players with turns and masks, unless random play's first rewards do not sum to 0."""
    game, random = env.unwrapped, stream(0, Purpose.PROBE)
    if not (isinstance(game, Game) and spec.turns and len(spec.agents) == 2 and spec.views[0].masked):
        return False
    with contextlib.suppress(Exception):  # training handles env faults
        over = True
        for step in range(MOST_STEPS):
            beat()
            if over:
                env.reset(seed=step)
            actions = {
                name: game.unpack(name, uniform_actions(game.seats[name].spec, random, 1, game.mask(name))[0])
                for name in game.moment.acting
            }
            over = any(env.step(actions)[2:4])
            if game.rewards.any():
                return bool(abs(game.rewards.sum()) <= 1e-6 * abs(game.rewards).max())
    return True
