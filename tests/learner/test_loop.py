"""The training loop on a source of experience that is neither workers nor envs."""

import numpy as np
import pytest

from rollcast_learner.data.horizon import Horizon
from rollcast_learner.loop import Source, Writer, train
from tests.support.tasks import TASKS


class Recorded(Source):
    def __init__(self, horizons):
        super().__init__()
        self.horizons, self.published = iter(horizons), []

    def start(self, state):
        raise NotImplementedError

    def next(self):
        return next(self.horizons, None)

    def publish(self, weights):
        self.published += list(weights)


def recording(run, updates):
    horizons = []
    for _ in range(updates):
        fragments = run.collect()
        horizons.append(Horizon.from_parts(*Horizon(run.config, run.spec, fragments).parts()))
        run.update(fragments)
    return horizons


@pytest.mark.parametrize("name", ["recurrent", "sac"])
def test_recorded_horizons_give_the_weights_that_they_gave_live(local, name):
    live, again = local(*TASKS[name]), local(*TASKS[name])
    source = Recorded(recording(live, 3))
    assert len(list(train(again.state, source, Writer()))) == 3
    assert source.published == [1, 2, 3]
    assert np.array_equal(again.state.versions[3], live.state.versions[3])


def test_an_update_is_recorded_although_its_weights_cannot_be_published(local):
    run = local(*TASKS["discrete"])
    run.publish = lambda weights, publish=run.publish: 1 / 0 if max(weights) else publish(weights)
    with pytest.raises(ZeroDivisionError):
        run.stop(3)
    assert run.folder.checkpoints()[-1].name == f"step-{128:012d}"
