"""These tests run on the stand-in, and under `make gpu-check` on a real GPU."""

import os

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import standin

REAL = torch.cuda.is_available()
ALL_SDP = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]


@pytest.fixture
def gpu():
    """The stand-in, or None on a real GPU."""
    if REAL:
        yield None
        return
    # The last two put back what choosing a GPU changes for the whole process.
    with standin.standing_in() as fake, torch.backends.cudnn.flags(), sdpa_kernel(ALL_SDP):
        yield fake
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def stand_in(gpu):
    if REAL:
        pytest.skip("it looks inside the stand-in")
    return gpu


@pytest.fixture
def gpus_for_processes():
    """The variables that give a command two GPUs, or those that this machine has; and their number."""
    return (dict(os.environ), torch.cuda.device_count()) if REAL else (os.environ | standin.variables(2), 2)
