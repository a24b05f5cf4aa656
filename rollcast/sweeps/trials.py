"""A sweep's options and trials, and grid search."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from rollcast.flags import Flag, PlainFlag
from rollcast_config.reading import split_assignment
from rollcast_config.settings import flatten, nested, refuse_facts
from rollcast_proto.errors import UsageError
from rollcast_proto.secrets import has_secrets

MAX_TRIALS = 100_000

Varied = dict[str, Any]
"""By key: a list of values, or a range with `low`, `high` and perhaps `log`."""


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """With neither `trials` nor `population`, a sweep tries the whole grid."""

    seeds: Annotated[int, PlainFlag("Seeds per trial, counting up from --seed.", min=1, max=10_000)] = 1
    trials: Annotated[
        int | None, PlainFlag("Search with Optuna for this many trials.", min=1, max=MAX_TRIALS)
    ] = None
    population: Annotated[
        int | None, PlainFlag("Use population-based training, with this many members.", min=2, max=1000)
    ] = None
    generations: Annotated[int, PlainFlag("How often the population is ranked.", min=1, max=1000)] = 10
    jobs: Annotated[int | None, PlainFlag("Parallel runs. Default: 1, or all that fit on Ray.", min=1)] = None
    ray: Annotated[str | None, Flag("Have this Ray cluster train the runs.", "ADDRESS")] = None


@dataclass(frozen=True)
class Trial:
    number: int
    values: dict[str, Any]
    seeds: list[int]  # one run for each, trained in turn
    parent: "Trial | None" = None  # the trial that this one is forked from
    until: int | None = None  # the step at which it stops early

    def run_name(self, seed: int) -> str:
        return f"trial-{self.number:03d}-seed-{seed}"


class Trials(Protocol):
    def __iter__(self) -> Iterator[Trial | None]:
        """The unfinished trials. It yields None while the next trial depends on one that is training."""

    def so_far(self) -> list[Trial]:
        """Every trial that has begun, with all its seeds."""

    def finish(self, trial: Trial, scores: list[float | None], pruned: bool) -> None: ...


def parse_varied(assignments: Iterable[str], search: bool) -> Varied:
    varied = dict(split_assignment(text, "--vary") for text in assignments)
    for key, values in varied.items():
        if key == "seed":
            raise UsageError("seeds are varied by --seeds N, which counts up from --seed.")
        for value in values if isinstance(values, list) else [values]:
            refuse_facts(nested(key, value))
        if has_secrets({key: values}):
            raise UsageError(f"--vary {key} would put a secret into the sweep's results. Give it with --set.")
        if isinstance(values, list) and values:
            continue
        if not _is_range(values):
            raise UsageError(
                f"--vary {key} needs a list, such as [1e-4,3e-4], or with --trials or --population a range, "
                "such as {low=1e-4,high=1e-2,log=true}."
            )
        if not search:
            raise UsageError(
                f"--vary {key} is a range, which only a search can draw from. Add --trials N, or "
                "--population N."
            )
    return varied


def first_env(varied: Varied) -> str | None:
    """The first of the envs that are varied, which stands in for the sweep's ENV."""
    firsts = {key: values[0] for key, values in varied.items() if isinstance(values, list)}
    return dict(flatten(firsts)).get("env.id")


def is_whole(space: Mapping[str, Any]) -> bool:
    """Whether a range yields integers."""
    return isinstance(space["low"], int) and isinstance(space["high"], int)


def _is_range(table: Any) -> bool:
    if not (isinstance(table, Mapping) and {"low", "high"} <= table.keys() <= {"low", "high", "log"}):
        return False
    low, high = table["low"], table["high"]
    return {type(low), type(high)} <= {int, float} and low < high and (low > 0 or not table.get("log"))


class Grid:
    """Grid search. Each seed is yielded as a separate trial, so that seeds can train in parallel."""

    def __init__(self, varied: Varied, seeds: list[int]) -> None:
        if (count := math.prod(map(len, varied.values()))) > MAX_TRIALS:
            raise UsageError(
                f"the grid has {count:,} trials, past {MAX_TRIALS:,}. Vary less, or search with --trials."
            )
        points = (dict(zip(varied, values, strict=True)) for values in itertools.product(*varied.values()))
        self._trials = [Trial(number, values, seeds) for number, values in enumerate(points)]

    def __iter__(self) -> Iterator[Trial]:
        return (Trial(trial.number, trial.values, [seed]) for trial in self._trials for seed in trial.seeds)

    def so_far(self) -> list[Trial]:
        return self._trials

    def finish(self, trial: Trial, scores: list[float | None], pruned: bool) -> None:
        """A grid's next trial does not depend on its last."""
