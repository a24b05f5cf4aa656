"""Replicas on a GPU."""

import numpy as np
import pytest

from tests.inference.test_inference import answers, require_rows_alone
from tests.support.tasks import TASKS, mostly_long

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.long
@pytest.mark.parametrize("name", mostly_long(["standard_image", "recurrent", "oac"], "recurrent"))
@pytest.mark.exact
def test_company_order_and_lanes_change_no_bit(local, name):
    require_rows_alone(local, name, "cuda")


@pytest.mark.parametrize("name", ["continuous", "image", "recurrent", "oac"])
def test_a_gpu_answers_as_a_cpu_does(local, name):
    run = local(*TASKS[name])
    run.update()
    requests = [group.exchange.request() for group in run.groups]
    cpu, cuda = (np.concatenate(answers(run, requests, device, 1)) for device in ("cpu", "cuda"))
    assert cuda == pytest.approx(cpu, abs=1e-3)
