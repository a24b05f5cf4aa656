"""Choosing a device, and making its arithmetic deterministic."""

import contextlib
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import structlog
import torch
import torch.utils.deterministic

from rollcast_policy.compiler.graph import RUNTIME_VERSION
from rollcast_proto.errors import UsageError

log = structlog.get_logger()

_UNREPEATABLE = r"(\S+).* does not have a deterministic implementation"

unrepeatable_kernels: set[str] = set()
"""The nondeterministic GPU kernels that this process has run."""


def choose_device(name: str, place: int = 0) -> torch.device:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`. Without an N, the GPU's index is `place`."""
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if name == "auto":
            return torch.device("cpu")
        cause = "no GPU is visible" if torch.backends.cuda.is_built() else "this torch is built without CUDA"
        raise UsageError(f"--device {name} needs a GPU, but {cause}. Use --device cpu, or auto.")
    number, count = int(name.partition(":")[2] or place), torch.cuda.device_count()
    if number >= count:
        raise UsageError(
            f"this process needs the GPU numbered {number}, but it sees only {count}. "
            "Each learner needs one of its own, so start fewer, or use --device cpu."
        )
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    device = torch.device("cuda", number)
    if error := _gpu_error(device):
        if "busy or unavailable" in error:  # a CPU fallback would differ from the other processes
            raise UsageError(
                f"another process holds the GPU, which seems to be in exclusive mode: {error}\n"
                "The learner and each replica are processes of their own. Give each a GPU, "
                "start NVIDIA's MPS, have the compute mode set to DEFAULT, or use --device cpu."
            )
        if name != "auto":
            raise UsageError(
                f"the GPU cannot run this torch: {error}\n"
                "Install a build of torch that suits the card and its driver, or use --device cpu."
            )
        log.warning("using the CPU, since the GPU cannot run this torch", because=error)
        return torch.device("cpu")
    _make_deterministic()
    return device


def work_on(device: torch.device) -> None:
    """Prepare the calling thread to compute on `device`."""
    torch.set_num_threads(1)  # more threads would change the bits
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextlib.contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Allow TF32 within the block only, since an inference replica may share the process."""
    if not allowed:
        yield
        return
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    before = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = True
    try:
        yield
    finally:
        for backend, value in zip(backends, before, strict=True):
            backend.allow_tf32 = value


def usable_gpus() -> int:
    return torch.cuda.device_count() if choose_device("auto").type == "cuda" else 0


def describe_device(device: torch.device) -> str:
    """Describe the hardware and library versions that could change the bits of a result."""
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    if sys.platform != "linux":
        hardware += f" on {platform.system()}"
    return f"{hardware}, torch {torch.__version__}, NumPy {np.__version__}, ONNX Runtime {RUNTIME_VERSION}"


def _gpu_error(device: torch.device) -> str | None:
    """Return the error from a small computation, if any. Torch lists even an unsupported GPU as available."""
    try:
        torch.cuda.set_device(device)
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def _make_deterministic() -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    # With TF32, cuDNN would train an LSTM with a ten-bit mantissa, while acting uses full float32.
    torch.backends.cudnn.allow_tf32 = False
    # Under `warn_only`, these three attention backends use their faster, nondeterministic kernels.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    show = warnings.showwarning

    def collect(message: Warning | str, *details: Any, **more: Any) -> None:
        if found := re.match(_UNREPEATABLE, str(message)):
            unrepeatable_kernels.add(found[1])
        else:
            show(message, *details, **more)

    warnings.showwarning = collect
    warnings.filterwarnings("always", _UNREPEATABLE)
