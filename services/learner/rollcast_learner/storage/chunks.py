"""Immutable files that checkpoints share: replay buffer rows, past versions for self-play, frozen weights.

checkpoints/replay/<first>-<end>-<hash>.safetensors
"""

import contextlib
import hashlib
import re
from collections.abc import Collection

from pydantic import BaseModel

from rollcast_learner.data.replay import ReplayBuffer
from rollcast_learner.storage.arrays import pack
from rollcast_runtime.files import replace_file
from rollcast_runtime.runfolder import RunFolder
from rollcast_runtime.system import link_file

_CHUNK_NAME = re.compile(r"\d{12}-\d{12}-[0-9a-f]{12}\.safetensors")


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Chunk(BaseModel):
    first: int
    end: int
    sha256: str
    policy: str = ""  # in a game of several policies, the prefix of the one whose rows it holds

    @property
    def name(self) -> str:
        return f"{self.first:012d}-{self.end:012d}-{self.sha256[:12]}.safetensors"


class PastVersion(Chunk):
    """A file with the weights of version `first`, for self-play."""

    rating: float


class ChunkStore:
    def __init__(self, run: RunFolder) -> None:
        self.folder = run / "checkpoints" / "replay"

    def write(self, data: bytes, first: int = 0, end: int = 0, policy: str = "") -> Chunk:
        """Store a new chunk, which is kept for as long as a checkpoint names it."""
        chunk = Chunk(first=first, end=end, sha256=sha256(data), policy=policy)
        self.folder.mkdir(parents=True, exist_ok=True)
        replace_file(self.folder / chunk.name, data)
        return chunk

    def write_buffer(self, policy: str, buffer: ReplayBuffer, chunks: list[Chunk]) -> list[Chunk]:
        """Store the rows that `chunks` lack, and return all the chunks that the buffer needs."""
        kept = [chunk for chunk in chunks if chunk.policy == policy and chunk.end > buffer.oldest]
        for first, stretch in buffer.stretches(kept[-1].end if kept else buffer.oldest):
            kept.append(self.write(pack(stretch), first, first + len(stretch["seen"]), policy))
        return kept

    def read(self, chunk: Chunk) -> bytes:
        return (self.folder / chunk.name).read_bytes()

    def is_intact(self, chunk: Chunk) -> bool:
        return (self.folder / chunk.name).is_file() and sha256(self.read(chunk)) == chunk.sha256

    def copy_from(self, source: "ChunkStore", chunk: Chunk, link: bool) -> None:
        self.folder.mkdir(exist_ok=True)
        if link:
            link_file(source.folder / chunk.name, self.folder / chunk.name)
        else:
            replace_file(self.folder / chunk.name, source.read(chunk))

    def remove_all_but(self, names: Collection[str]) -> None:
        for file in self.folder.iterdir():
            if _CHUNK_NAME.fullmatch(file.name) and file.name not in names:
                with contextlib.suppress(PermissionError):
                    file.unlink()
