"""A row's answer depends on nothing but its request. The CUDA cases run where there is a GPU."""

import numpy as np
import pytest
import torch

from benchmarks import runs
from rollcast_inference.batching import Batcher, Waiting
from rollcast_inference.engine import Engine
from tests.support.inprocess import LocalRun
from tests.support.tasks import TASKS, arguments

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", ["continuous", "image", "standard_image", "recurrent", "oac"])
def test_company_order_and_lanes_change_no_bit(local, name, device):
    run = local(*TASKS[name], "env.count=15", "inference.slots=3", device=device)
    run.update()
    requests = [group.request() for group in run.groups]
    alone = [answers(run, [request], device, 1)[0] for request in requests]
    assert all(map(np.array_equal, answers(run, requests[::-1], device, 2), alone))


@needs_gpu
@pytest.mark.parametrize("name", ["continuous", "image", "standard_image", "recurrent", "oac"])
def test_a_gpu_answers_as_a_cpu_does(local, name):
    run = local(*TASKS[name], device="cuda")
    run.update()
    requests = [group.request() for group in run.groups]
    cpu, cuda = (np.concatenate(answers(run, requests, device, 1)) for device in ("cpu", "cuda"))
    assert cuda == pytest.approx(cpu, abs=0.02)


def test_a_request_waits_for_its_version_and_a_batch_waits_for_nothing(local):
    run, batcher = local(*TASKS["discrete"]), Batcher(4)
    for group, version in zip(run.groups, (1, 0, 0, 2), strict=True):
        batcher.add(Waiting(b"", group.request().model_copy(update={"version": version}), 0))
    taken = [[waiting.request.group for waiting in batcher.take(loaded)] for loaded in ([0], [0], [0, 1])]
    assert taken == [[1, 2], [], [0]] and len(batcher) == 1


@needs_gpu
@pytest.mark.parametrize("name", ["continuous", "image", "standard_image", "recurrent", "oac"])
def test_same_weights_on_cuda_through_a_resume_and_on_more_servers(tmp_path, name):
    settings = ("steps=1024", "inference.slots=4")
    for updates in (3, None):
        LocalRun(tmp_path / "local", *TASKS[name], *settings, device="cuda").finish(updates)
    runs.train(
        tmp_path / "run",
        *arguments(name, *settings),
        "--device",
        "cuda",
        "--env-servers",
        4,
        "--inference-servers",
        2,
    )
    assert runs.outcome(tmp_path / "run") == runs.outcome(tmp_path / "local")
