"""Standard output and error, which may be shared with a noisy simulator, or lose their reader."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rollcast_proto.secrets import scrubbed
from rollcast_runtime import system


def use_utf8() -> None:
    """Print in UTF-8 whatever the locale. Call this only in Rollcast's own processes."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def scrub_output(*streams: TextIO) -> None:
    """Redact secrets from what Python prints, by default anywhere. Call this only in Rollcast's processes."""
    for stream in streams or (sys.stdout, sys.stderr):
        _scrubbing(stream)


def _scrubbing(stream: TextIO) -> TextIO:
    def scrub_and_write(text: str) -> int:
        type(stream).write(stream, scrubbed(text))
        return len(text)

    if isinstance(stream, io.TextIOBase):
        stream.write = scrub_and_write  # type: ignore[method-assign]
    return stream


def write_line(stream: TextIO, text: str) -> None:
    with discarding_if_closed(stream):
        stream.write(f"{scrubbed(text)}\n")
        stream.flush()


@contextlib.contextmanager
def discarding_if_closed(stream: TextIO) -> Iterator[None]:
    """If the terminal or the pipe behind `stream` has closed, discard its output from now on."""
    try:
        yield
    except OSError:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def reserve_stdout() -> TextIO:
    """Return standard output for a command's result, and send all other printing to standard error."""
    sys.stdout.flush()
    reserved = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8", errors="backslashreplace")
    system.redirect(1, 2)
    scrub_output()  # on Windows, that has opened a new stream
    return _scrubbing(reserved)
