"""Replacing, moving and reading files that another process may have open."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import structlog

from rollcast_runtime import system

log = structlog.get_logger()
T = TypeVar("T")

PATIENCE_SECONDS = 600.0
MOMENT_SECONDS = 0.1
_REMINDER_SECONDS = 2.0


def patiently(path: Path, action: Callable[[], T], seconds: float = PATIENCE_SECONDS) -> T:
    """Retry `action` for `seconds` while a reader on Windows, such as a virus scanner, locks `path`."""
    began, remind_after = time.monotonic(), _REMINDER_SECONDS
    while True:
        try:
            return action()
        except PermissionError:
            waited = time.monotonic() - began
            if not system.OPEN_FILES_BLOCK or waited > seconds:
                raise
        if waited > remind_after:
            remind_after *= 4
            log.warning(
                f"waiting for another program to close {path}", giving_up_in=f"{seconds - waited:.0f}s"
            )
        time.sleep(min(0.002 + waited / 10, 0.5))


def move(source: Path, target: Path, seconds: float = PATIENCE_SECONDS) -> None:
    patiently(target, lambda: source.replace(target), seconds)


def open_to_append(path: Path) -> BinaryIO:
    return patiently(path, lambda: path.open("a+b"))


def remove_file(path: Path) -> None:
    patiently(path, lambda: path.unlink(missing_ok=True))


def replace_file(
    path: Path, data: bytes, *, durable: bool = True, private: bool = False, urgent: bool = True
) -> None:
    """Replace a file atomically. With `durable`, the new content also survives a power cut.

    Only its owner can read a `private` file. Without `urgent`, this raises PermissionError almost at once if
    a reader on Windows locks the file.
    """
    with _draft_of(path, private) as draft:
        with draft.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                system.sync_file(file.fileno())
        move(draft, path, PATIENCE_SECONDS if urgent else MOMENT_SECONDS)
    if durable:
        system.sync_folder(path.parent)


@contextlib.contextmanager
def _draft_of(path: Path, private: bool) -> Iterator[Path]:
    """A temporary file. A private one gets a private folder, whose permissions it inherits on Windows."""
    draft = path.with_name(f".{path.name}.draft")
    with contextlib.ExitStack() as stack:
        if private:
            draft = draft.with_suffix(".private") / draft.name
            draft.parent.mkdir(0o700, exist_ok=True)
            stack.callback(draft.parent.rmdir)
        stack.callback(remove_file, draft)
        remove_file(draft)
        draft.touch(0o600 if private else 0o666)
        yield draft


def write_json(path: Path, value: Any, *, durable: bool = True, private: bool = False) -> None:
    """Write JSON with `replace_file`. A write that is not `durable` is also not `urgent`."""
    data = json.dumps(value, indent=2).encode() + b"\n"
    replace_file(path, data, durable=durable, private=private, urgent=durable)


def read_json(path: Path) -> Any:
    """Read JSON, or return None if the file is missing or unreadable."""
    try:
        return json.loads(patiently(path, path.read_bytes, MOMENT_SECONDS))
    except (OSError, ValueError):
        return None
