"""Guesses the padding bounds of sets, graphs and texts from random play, if `env.max_items` is unset."""

import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

from rollcast_env_server.factory.build import Env
from rollcast_env_server.inspection.probing import PROBE_SEED, RandomStep, first_reset, play_randomly
from rollcast_proto.errors import TooManyItems
from rollcast_proto.games import Seat
from rollcast_proto.spaces import EnvSpec

RESETS = 16
STEPS = 1000
MOST_SECONDS = 20.0
MARGIN = 2
LEAST_BOUND = 32


def find_bounds(env: Env, spec: EnvSpec, may_step: bool, beat: Callable[[], None]) -> dict[str, int]:
    """A bound for each padded part, by name. `spec` must have the generous trial bounds."""
    seats = [Seat(spec, kind.agents[0]) for kind in spec.kinds]
    places = [pair for seat in seats for pair in zip(seat.arrays, seat.spec.observation, strict=False)]
    padded = [(place, part) for place, part in places or enumerate(spec.observation) if part.padded]
    most, deadline = dict.fromkeys(spec.item_bounds, 0), time.monotonic() + MOST_SECONDS
    for step in _sample_steps(env, spec, may_step):
        beat()
        for place, part in padded:
            present = step.observation[place] if part.kind == "text" else step.observation[place][..., 0]
            most[part.name] = max(most[part.name], int(np.count_nonzero(present, -1).max()))
        if time.monotonic() > deadline:
            break
    return {name: max(LEAST_BOUND, -(-MARGIN * count // 8) * 8) for name, count in most.items()}


def _sample_steps(env: Env, spec: EnvSpec, may_step: bool) -> Iterator[RandomStep]:
    try:
        for number in range(RESETS):
            yield next(play_randomly(env, spec, first_reset(env, PROBE_SEED - number)))
        yield from itertools.islice(play_randomly(env, spec), STEPS * may_step)
    except TooManyItems:
        raise
    except Exception:  # the inspection that follows reports env faults
        return
