"""The settings that move as a run goes on, as a function of the horizon alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollcast_config.algorithms import algorithm_class, tables_of
from rollcast_config.tables import AlgorithmSettings, Linear
from rollcast_proto.config import Config


class Timeline:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._schedules = dict(_schedules(config))

    def values_at(self, horizon: int) -> dict[str, float]:
        """By key, every setting that differs from the config's, or may."""
        done = 1 - self._config.remaining_share(horizon)
        return {key: schedule.at(done) for key, schedule in self._schedules.items()}


def _schedules(config: Config) -> Iterator[tuple[str, Linear]]:
    for name in tables_of(algorithm_class(config.algo)):
        for key, value in getattr(config, name):
            if isinstance(value, Linear):
                yield f"{name}.{key}", value


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """`config` with these settings of its algorithm replaced, unchecked."""
    tables: dict[str, AlgorithmSettings] = {}
    for key, value in values.items():
        name, _, field = key.partition(".")
        tables[name] = tables.get(name, getattr(config, name)).model_copy(update={field: value})
    return config.model_copy(update=tables) if tables else config
