"""Writing output files. An existing file is overwritten only if it has the same format."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from rollcast_proto.errors import UsageError

_SIGNATURES = {
    ".safetensors": rb'.{8}\{"__metadata__":\{.*"origin":',
    ".onnx": rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]",
    ".png": rb"\x89PNG",
    ".svg": rb".*<svg",
    ".c": rb"/\* Written by Rollcast",
    ".html": rb'<!doctype html>.{0,200}<meta name="generator" content="Rollcast">',
    ".pdf": rb"%PDF",
    ".jpg": rb"\xff\xd8",
    ".jpeg": rb"\xff\xd8",
    ".eps": rb"%!PS",
    ".ps": rb"%!PS",
    ".webp": rb"RIFF.{4}WEBP",
    ".gif": rb"GIF8",
    ".mp4": rb".{4}ftyp",
}
_READ_BYTES = 1 << 22


def require_replaceable(path: Path, kind: str) -> None:
    """Refuse an existing file unless its content has the format `kind`, which is a suffix such as `.png`."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        beginning = file.read(_READ_BYTES)
    if beginning and not re.match(_SIGNATURES.get(kind.lower(), b"(?!)"), beginning, re.DOTALL):
        raise UsageError(
            f"{path} exists, and is not a {kind} file that this would write. Choose another name."
        )


@contextlib.contextmanager
def writing(path: Path, kind: str) -> Iterator[None]:
    """A context for writing `path`. It creates the folder, and turns a failure into a UsageError."""
    require_replaceable(path, kind)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}.") from None
