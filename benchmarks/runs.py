"""Starting `rollcast` commands, and reading what a run writes. The tests use this too."""

import contextlib
import csv
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from rollcast_runtime.address import LOOPBACK, Address
from rollcast_runtime.files import read_json

T = TypeVar("T")
ROOT = Path(__file__).parent.parent


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "rollcast", *map(str, arguments)]


def sets(*assignments: str) -> list[str]:
    return [word for assignment in assignments for word in ("--set", assignment)]


def start(*arguments: object, log: Path | str = os.devnull, **options: Any) -> subprocess.Popen[bytes]:
    with Path(log).open("ab") as output:
        return subprocess.Popen(command(*arguments), stdout=output, stderr=output, **options)


def train(out: Path, *arguments: object) -> dict[str, Any]:
    """Train to the end, and give the summary."""
    done = subprocess.run(command("train", *arguments, "--out", out), capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"training ended with status {done.returncode}:\n{done.stderr}")
    return read_json(out / "summary.json")


def rows(path: Path) -> list[dict[str, str]]:
    """The whole rows of one of a run's CSV files."""
    lines = path.read_text("utf-8").splitlines(keepends=True) if path.exists() else []
    return list(csv.DictReader(line for line in lines if line.endswith("\n") and not line.startswith("#")))


def updates(out: Path) -> int:
    path = out / "progress.csv"
    return max(0, path.read_bytes().count(b"\n") - 1) if path.exists() else 0


def services(out: Path, role: str | None = None) -> list[dict[str, Any]]:
    return [entry for entry in read_json(out / "services.json") or [] if role in (None, entry["role"])]


def outcome(out: Path) -> tuple[str, list[tuple[str, str]]]:
    """What must not depend on servers or on faults: the weights, and every episode's score and length."""
    episodes = [(row["r"], row["l"]) for row in rows(out / "monitor.csv")]
    return read_json(out / "summary.json")["weights_sha256"], episodes


@contextlib.contextmanager
def reserved_port() -> Iterator[Address]:
    """A free port for a service that is started by hand. On Linux it stays ours while that restarts."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        address = Address(*holder.getsockname())
        if sys.platform != "linux":
            holder.close()
        yield address


def wait_for(condition: Callable[[], T], what: str, seconds: float = 120, every: float = 0.02) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(every)
    return value
