"""Rollcast: distributed reinforcement learning that ends in the same weights on any number of servers.

Names are imported on first use, so that commands and env servers start without importing torch.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

from rollcast import algorithms as algorithms  # importing it registers their short names

_MODULES = {
    name.name: str(line.module)
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom) and line.module != __name__
    for name in line.names
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "sb3":
        return importlib.import_module("rollcast.sb3")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("rollcast")
    if name not in _MODULES:
        raise AttributeError(f"module 'rollcast' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
