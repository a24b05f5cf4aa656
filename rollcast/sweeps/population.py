"""Population-based training (Jaderberg et al. 2017), made of forks and logged changes.

Each member of each generation is a trial, whose run is a fork of one in the generation before. The trials
follow from the seed and the scores in population.json, so a resumed sweep makes the same choices.
"""

import contextlib
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.run_settings import resolve_for_env
from rollcast.sweeps.trials import Trial, Varied, is_whole
from rollcast_config.changes import changeable_keys, checked_value
from rollcast_config.settings import check_settings, merge, unflatten
from rollcast_proto.config import Settings
from rollcast_proto.errors import UsageError
from rollcast_runtime.files import read_json, write_json

MIN_FACTOR, MAX_FACTOR = 1.2, 2.5
MIN_UPDATES = 2
"""The shortest generation. At lag 1, a change applies only from the second update."""


class Population:
    def __init__(self, folder: Path, settings: Settings, varied: Varied, size: int, generations: int) -> None:
        self._folder = folder
        self._seed = settings.get("seed", 0)
        drawn = {
            key: _spread(space, size, self._random(0, place))
            for place, (key, space) in enumerate(varied.items())
        }
        first = [{key: values[member] for key, values in drawn.items()} for member in range(size)]
        self._config = resolve_for_env(check_settings(merge(settings, unflatten(first[0]))), cuda=False)[0]
        self._changeable = [key for key in varied if key in changeable_keys(self._config)]
        if not self._changeable or "steps" in varied:
            raise UsageError(
                "--population needs the same steps for all, and --vary for a setting that can change in "
                f"mid-run: {', '.join(changeable_keys(self._config))}."
            )
        self._count = max(1, min(generations, self._config.horizons // MIN_UPDATES))
        self._scores: dict[str, float | None] = read_json(folder / "population.json") or {}
        self._generations = [
            [
                Trial(member, values, [self._seed + member], None, self._end(0))
                for member, values in enumerate(first)
            ]
        ]

    def __iter__(self) -> Iterator[Trial | None]:
        while True:
            members = self._generations[-1]
            yield from [trial for trial in members if str(trial.number) not in self._scores]
            while any(str(trial.number) not in self._scores for trial in members):
                yield None
            if all(self._score(trial) == -math.inf for trial in members):
                return
            for parent in self._generations[-2] if len(self._generations) > 1 else ():
                with contextlib.suppress(FileNotFoundError):  # its forks have copies of its logs
                    shutil.rmtree(self._folder / parent.run_name(parent.seeds[0]))
            if len(self._generations) == self._count:
                return
            self._generations.append(self._offspring(members))

    def so_far(self) -> list[Trial]:
        return [trial for members in self._generations for trial in members]

    def finish(self, trial: Trial, scores: list[float | None], pruned: bool) -> None:
        self._scores[str(trial.number)] = scores[0]
        write_json(self._folder / "population.json", self._scores)

    def lineage(self) -> list[Trial]:
        """The winner's ancestors, oldest first, and then the winner."""
        line = [max(self._generations[-1], key=self._score)]
        while parent := line[0].parent:
            line.insert(0, parent)
        return line

    def _offspring(self, members: list[Trial]) -> list[Trial]:
        """The better half continues unchanged. The others become perturbed copies of the best quarter."""
        generation, size = len(self._generations), len(members)
        random = self._random(generation)
        ranked = sorted((t for t in members if self._score(t) > -math.inf), key=self._score, reverse=True)
        kept, best = ranked[: math.ceil(size / 2)], ranked[: math.ceil(size / 4)]
        offspring = []
        for place in range(size):
            parent = kept[place] if place < len(kept) else best[random.integers(len(best))]
            moved = self._changeable if place >= len(kept) else []
            values = parent.values | {key: self._perturbed(key, parent.values[key], random) for key in moved}
            offspring.append(
                Trial(generation * size + place, values, parent.seeds, parent, self._end(generation))
            )
        return offspring

    def _perturbed(self, key: str, value: Any, random: np.random.Generator) -> Any:
        """Scale a value at random. For one that cannot exceed 1, such as a discount, scale 1 − value."""
        factor = math.exp(random.choice([-1, 1]) * random.uniform(math.log(MIN_FACTOR), math.log(MAX_FACTOR)))
        if not isinstance(value, int | float):
            return value
        near_one = value > 0.5 and not self._allows(key, 1.001)
        moved = float(f"{1 - (1 - value) * factor if near_one else value * factor:.4g}")
        return moved if self._allows(key, moved) else value

    def _allows(self, key: str, value: float) -> bool:
        try:
            checked_value(self._config, key, value)
        except UsageError:
            return False
        return True

    def _end(self, generation: int) -> int | None:
        if generation == self._count - 1:
            return None
        return (generation + 1) * self._config.horizons // self._count * self._config.horizon_steps

    def _score(self, trial: Trial) -> float:
        score = self._scores[str(trial.number)]
        return -math.inf if score is None or math.isnan(score) else score

    def _random(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *purpose])


def _spread(space: Any, size: int, random: np.random.Generator) -> list[Any]:
    """Values that cover a list or a range evenly, in a random order."""
    if isinstance(space, list):
        return [space[place % len(space)] for place in random.permutation(max(size, len(space)))[:size]]
    even = (np.geomspace if space.get("log") else np.linspace)(space["low"], space["high"], size)
    values = random.permutation(even).tolist()
    return [round(value) if is_whole(space) else float(f"{value:.4g}") for value in values]
