"""A row's answer depends on nothing but its request."""

import numpy as np
import pytest
import torch

from rollcast_inference.batching import Batcher, Waiting
from rollcast_inference.engine import Engine
from tests.support.tasks import TASKS


def answers(run, requests, device, lanes):
    engine, batcher = Engine(run.start, torch.device(device), lanes), Batcher(run.config.inference.slots)
    engine.load(run.trainer.weights()[run.trainer.state.version])
    for request in requests:
        batcher.add(Waiting(b"", request, 0))
    replies = sorted(
        (reply for batch in engine.drain(batcher) for _, reply in batch), key=lambda reply: reply.group
    )
    return [
        np.column_stack([r.actions, r.log_probs, r.values, *([] if r.state is None else [r.state])])
        for r in replies
    ]


@pytest.mark.parametrize("name", ["continuous", "image", "standard_image", "recurrent", "oac"])
def test_company_order_and_lanes_change_no_bit(local, name):
    require_rows_alone(local, name, "cpu")


def require_rows_alone(local, name, device):
    run = local(*TASKS[name], "env.count=15", "inference.slots=3", device=device)
    run.update()
    requests = [group.request() for group in run.groups]
    alone = [answers(run, [request], device, 1)[0] for request in requests]
    assert all(map(np.array_equal, answers(run, requests[::-1], device, 2), alone))


def test_a_request_waits_for_its_version_and_a_batch_waits_for_nothing(local):
    run, batcher = local(*TASKS["discrete"]), Batcher(4)
    for group, version in zip(run.groups, (1, 0, 0, 2), strict=True):
        batcher.add(Waiting(b"", group.request().model_copy(update={"version": version}), 0))
    taken = [[waiting.request.group for waiting in batcher.take(loaded)] for loaded in ([0], [0], [0, 1])]
    assert taken == [[1, 2], [], [0]] and len(batcher) == 1
