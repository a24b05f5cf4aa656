"""Where things are in a run's folder, and how files there are replaced and locked."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollcast_proto.errors import UsageError

FORMAT = 1
"""The version of checkpoints and policy files. Every later release must open every earlier one."""


def require_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this Rollcast reads up to {FORMAT}. Upgrade it.")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    """A reader sees the old content or the new, never a part. With `durable`, so does a power cut."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    replace_file(path, json.dumps(value, indent=2).encode() + b"\n", durable=durable)


def read_json(path: Path) -> Any:
    """None if the file is missing or unreadable."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def last_policy(self) -> Path:
        return self.path / "policies" / "last.safetensors"

    @property
    def best_policy(self) -> Path:
        return self.path / "policies" / "best.safetensors"

    def policy_at(self, steps: int) -> Path:
        return self.path / "policies" / f"step-{steps:012d}.safetensors"

    def policy_steps(self) -> list[int]:
        """The steps at which policies were saved for evaluation."""
        return sorted(int(file.stem[5:]) for file in self.path.glob("policies/step-[0-9]*.safetensors"))

    def find_policy(self, at: str | int = "last") -> Path:
        """`at` is `last`, `best`, or the steps of a policy that was saved for evaluation."""
        if not self.last_policy.exists():
            raise UsageError(f"{self.path} holds no trained policy. Give the --out folder of a run.")
        if at == "last":
            return self.last_policy
        saved = self.policy_steps()
        if at == "best" and self.best_policy.exists():
            return self.best_policy
        if isinstance(at, int) and (later := [steps for steps in saved if steps >= at]):
            return self.policy_at(later[0])
        known = f"It has `last`, and policies up to {saved[-1]} steps." if saved else "It has only `last`."
        raise UsageError(f"{self.path} has no policy at {at}. {known} Train with eval.every_steps for more.")

    @contextlib.contextmanager
    def lock(self, role: str) -> Iterator[None]:
        """Be the only `role` on this folder. The lock dies with the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / f".{role}.lock").open("a")
        except OSError as error:
            raise UsageError(
                f"cannot write to {self.path}: {error.strerror}. Choose another folder."
            ) from None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"{self.path} is in use by another {role}. Stop that one, or choose another folder."
                ) from None
            yield
