"""The source for offline training. The algorithm samples the dataset itself, so no env is stepped."""

from collections.abc import Callable

from rollcast_config.offline import trains_offline
from rollcast_learner.data.horizon import Horizon
from rollcast_learner.datasets.loading import widened_by_data
from rollcast_learner.run import EnvSource
from rollcast_learner.storage.provenance import Provenance
from rollcast_learner.train_state import TrainState
from rollcast_proto.config import Config, Settings
from rollcast_proto.messages import Report, Weights
from rollcast_runtime.runfolder import RunFolder

Describe = Callable[[Config], Report]
"""Describes the run's env without stepping it. If there is no env, it describes the dataset."""


def source_for(settings: Settings, folder: RunFolder, envs: EnvSource, describe: Describe) -> EnvSource:
    return DataSource(folder, envs, describe) if trains_offline(settings, folder) else envs


class DataSource(EnvSource):
    def __init__(self, folder: RunFolder, host: EnvSource, describe: Describe) -> None:
        """`host` is the source that an online run would use. Here it only reports requests to stop."""
        super().__init__(folder)
        self._host = host
        self._describe = describe

    def inspect(self, config: Config, provenance: Provenance) -> None:
        """Record only the env's spaces, since offline training does not depend on its code."""
        self._host.stand_by(config, provenance)
        if provenance.spec is None:
            report = self._describe(config).model_copy(update={"files": {}, "unrepeatable": None})
            if config.data and not report.spec.agents:
                report.spec = widened_by_data(config, report.spec)
            provenance.admit(report, accept_new_code=False)

    def acts_on_gpu(self) -> bool:
        return False

    def start(self, state: TrainState) -> None:
        self._state = state
        self.points = state.points

    def next(self) -> Horizon | None:
        return None if self._host.is_stopping() else self.one_more()

    def one_more(self) -> Horizon:
        return Horizon.empty(self._state.schema, self._state.version)

    def publish(self, weights: dict[int, Weights]) -> None:
        """An offline run has no replicas to publish to."""
