"""An edit to a batch takes effect in a built-in loss, or is refused."""

import pytest
import torch

import rollcast
from rollcast_proto.errors import UsageError
from tests.support.tasks import TASKS

EDITS = {
    "replaced": lambda batch, name: vars(batch).update({name: doubled(getattr(batch, name))}),
    "one part": lambda batch, name: getattr(batch, name).append(2 * getattr(batch, name).pop()),
    "in place": lambda batch, name: getattr(batch, name).mul_(2),
}


def doubled(column):
    return [2 * part for part in column] if isinstance(column, list) else 2 * column


def batch_for(run):
    """The first batch that the run's loss is given, as it is before `evaluate`."""
    batches, algorithm = [], run.algorithm
    algorithm.gradient_step = lambda optimiser, loss, batch, *_, **__: batches.append(batch)
    algorithm.transient = ("gradient_step",)
    while not batches:
        run.update()
    return lambda: batches[0].to(run.device)


@pytest.mark.parametrize(
    ("task", "ignored", "read"),
    [
        ("sac", ("actions", "rewards", "discounts", "features", "values"), ("q_values", "targets")),
        ("crossq", ("actions", "rewards"), ("q_values", "targets")),
        ("dqn", ("actions", "rewards", "discounts", "q_values"), ("values", "targets")),
        ("discrete", ("actions", "features"), ("values", "targets", "advantages", "log_probs")),
    ],
)
def test_an_edit_changes_the_loss_or_is_refused(local, task, ignored, read):
    run = local(*(setting for setting in TASKS[task] if "priority" not in setting))
    algorithm, fresh = run.algorithm, batch_for(run)

    def loss(name, how="replaced", early=False):
        batch = fresh()
        with torch.no_grad():
            if early:
                EDITS[how](batch, name)
            algorithm.evaluate(batch)
            if name and not early:
                EDITS[how](batch, name)
            return algorithm.loss(rollcast.Batch(**vars(batch))).item()

    refused = [(name, how) for name in ignored for how in ("replaced", "in place")]
    for name, how in [*refused, ("observations", "replaced"), ("observations", "one part")]:
        with pytest.raises(UsageError, match=f"batch.{name} was changed .* override `evaluate"):
            loss(name, how)
    assert loss(None) not in [loss("observations", early=True), *map(loss, ("weights", *read))]


class Noisy(rollcast.SAC):
    def loss(self, batch):
        batch.observations = [part + torch.randn_like(part) for part in batch.observations]
        return super().loss(batch)


def test_a_run_that_augments_in_its_loss_is_refused(local):
    with pytest.raises(UsageError, match=r"batch\.observations was changed"):
        local(*TASKS["sac"], f"algo={__name__}:Noisy").finish(3)
