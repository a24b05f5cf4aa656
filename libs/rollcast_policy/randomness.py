"""Seeding and restoring the global generators of torch, NumPy and Python, which users' code may use."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch


def seed_globals(source: np.random.Generator) -> None:
    seed = int(source.integers(2**63))
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def borrowed_globals(source: np.random.Generator) -> Iterator[None]:
    """Seed the global generators within the block. Restore them after, for other code in the process."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        seed_globals(source)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


@contextlib.contextmanager
def watching_globals() -> Iterator[Callable[[], bool]]:
    """Yield a function, to be called once, that tells whether the block has used a global generator."""

    def draws() -> tuple[float, ...]:
        on_gpu = torch.rand((), device="cuda").item() if torch.cuda.is_initialized() else 0.0
        return on_gpu, torch.rand(()).item(), np.random.random(), random.random()

    with borrowed_globals(np.random.default_rng(0)):
        untouched = draws()
        seed_globals(np.random.default_rng(0))
        yield lambda: draws() != untouched
