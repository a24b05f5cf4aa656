"""A run's wall time and speed."""

import time
from collections import deque

from rollcast_learner.storage.checkpoints import RunState


class Clock:
    """Speed leaves out each life's first two updates, which hold its start-up."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._marks = deque([time.monotonic()], maxlen=10)

    @property
    def steps_per_second(self) -> float:
        state = self._state
        steps, seconds = (
            (state.timed_steps, state.timed_seconds) if state.timed_steps else (state.steps, state.seconds)
        )
        return steps / seconds if seconds else 0.0

    def update_done(self) -> float:
        """Gives the speed over the last few updates."""
        state, marks, now = self._state, self._marks, time.monotonic()
        state.seconds += now - marks[-1]
        if len(marks) > 2:
            state.timed_steps += state.config.horizon_steps
            state.timed_seconds += now - marks[-1]
        marks.append(now)
        return state.config.horizon_steps * (len(marks) - 1) / (now - marks[0])
