"""Whether an env mostly waits, and whether its instances can then run on threads."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable

from rollcast_env_server.factory.build import Env
from rollcast_env_server.inspection.probing import Probe, first_reset, kept_state, play_randomly
from rollcast_runtime.pacing import Lap
from rollcast_runtime.variables import changed

_MOST_STEPS = 16
_LOOK_SECONDS = 0.005


def waiting_share(plays: list[list[Lap]]) -> float | None:
    """From the laps of plays with the same seed and actions. None unless the env mostly waits.

    Each step counts with its quickest lap, which leaves out imports and other accidents.
    """
    steps = [Lap(*map(min, zip(*laps, strict=True))) for laps in zip(*filter(None, plays), strict=False)]
    total = Lap(sum(step.waiting for step in steps), sum(step.computing for step in steps))
    return total.waiting / sum(total) if total.mostly_waits(len(steps)) else None


def thread_hazard(
    build: Callable[[], Env],
    played: Env,
    probe: Probe,
    repeats: bool,
    timeout: float,
    beat: Callable[[], None],
) -> str | None:
    """Play two new instances at once, each on a thread, and say what shows that this is not safe.

    `played` is the instance that the `probe` has played. Its classes' and modules' variables are watched
    throughout, since a step may change one and put it back.
    """
    hazards: list[str] = []
    steps = min(len(probe.first), _MOST_STEPS)

    def play(as_probed: bool) -> None:
        try:
            with contextlib.closing(build()) as env:
                if not as_probed:
                    list(itertools.islice(play_randomly(env, probe.spec, first_reset(env, 1), 1), steps))
                elif (difference := probe.difference_of(env, steps)) and repeats:
                    hazards.append(f"beside another instance, one gave {difference}")
        except (Exception, SystemExit) as error:
            hazards.append(f"on a thread it raised {type(error).__name__}: {error}"[:200])

    before = kept_state(played)[1]
    threads = [threading.Thread(target=play, args=(own,), daemon=True) for own in (True, False)]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout
    while any(thread.is_alive() for thread in threads):
        if time.monotonic() > deadline:
            return "it hung on a thread"
        time.sleep(_LOOK_SECONDS)
        beat()
        with contextlib.suppress(RuntimeError):  # a class has gained an attribute meanwhile
            if not hazards and (names := changed(before, kept_state(played)[1])):
                hazards.append(f"its instances share {', '.join(names[:3])}")
    return next(iter(hazards), None)
