"""Encodes messages as ZeroMQ frames, and decodes them. Nothing else in Rollcast touches the bytes."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
import zstandard
from pydantic import BaseModel, ValidationError

from rollcast_proto.errors import ProtocolError
from rollcast_proto.messages import MESSAGES, PROTOCOL_VERSION, Message, Record, Refused
from rollcast_proto.spaces import Array

FRAME_BYTES = 1 << 20
"""The maximum size of a frame, which is small enough not to delay heartbeats on a slow link."""
INLINE_BYTES = 1 << 15
MESSAGE_BYTES = 1 << 33

_MIN_COMPRESSED = 1 << 10
_COMPRESSION_LEVEL = 1
_INLINE, _FRAMED, _SPILLED = 1, 2, 3
_DTYPES = tuple(map(np.dtype, "? u1 i1 <u2 <i2 <u4 <i4 <u8 <i8 <f2 <f4 <f8".split()))  # noqa: SIM905
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}

Frame = bytes | memoryview


class VersionMismatch(ProtocolError):
    """The sender speaks another version of the protocol."""


def can_carry(dtype: np.dtype[Any]) -> bool:
    return dtype in _CODES


@functools.lru_cache(maxsize=256)
def _describe(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return struct.pack(f"<BB6x{len(shape)}Q", _CODES[dtype], len(shape), *shape)


@functools.lru_cache(maxsize=256)
def _read_description(description: bytes) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    code, _, *shape = struct.unpack(f"<BB6x{description[1]}Q", description)
    return _DTYPES[code], tuple(shape), math.prod(shape) * _DTYPES[code].itemsize


def _chunks(data: memoryview) -> list[Frame]:
    return [data[first : first + FRAME_BYTES] for first in range(0, len(data), FRAME_BYTES)]


def _compressed(chunk: Frame) -> Frame:
    """Compress a chunk if that shrinks it. The receiver recognises a compressed frame by its length."""
    smaller = zstandard.compress(chunk, _COMPRESSION_LEVEL)
    return smaller if len(smaller) < len(chunk) else chunk


def _chunk_of(frame: Frame, size: int) -> Frame:
    if len(frame) < size and zstandard.frame_content_size(frame) == size:
        frame = zstandard.decompress(frame)
    if len(frame) != size:
        raise ProtocolError("an array's frames do not add up to its size")
    return frame


def encode(message: Message, compress: bool = False) -> list[Frame]:
    """Return the header, and then the chunks of each large array. `compress` compresses images losslessly.

    The chunks are views, so send them before you reuse the arrays.
    """
    frames: list[Frame] = []

    def pack(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            description = _describe(value.dtype, value.shape)
            shrinks = (
                compress and value.dtype == np.uint8 and value.ndim > 2 and value.size >= _MIN_COMPRESSED
            )
            if value.nbytes <= INLINE_BYTES and not shrinks:
                return msgpack.ExtType(_INLINE, description + value.tobytes())
            chunks = _chunks(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            frames.extend(map(_compressed, chunks) if shrinks else chunks)
            return msgpack.ExtType(_FRAMED, description)
        if isinstance(value, Record):
            return value.__dict__
        if isinstance(value, BaseModel):
            return value.model_dump()
        raise TypeError(f"a {type(value).__name__} cannot go on the wire")

    header = msgpack.packb((PROTOCOL_VERSION, type(message).__name__, message.__dict__), default=pack)
    if len(header) <= FRAME_BYTES:
        return [header, *frames]
    pointer = msgpack.packb(msgpack.ExtType(_SPILLED, struct.pack("<Q", len(header))))
    return [pointer, *_chunks(memoryview(header)), *frames]


def decode(frames: Sequence[bytes]) -> Message:
    """Raises ProtocolError, and nothing else, on bad input. The arrays are read-only."""
    if not frames or max(map(len, frames)) > FRAME_BYTES:
        raise ProtocolError(f"a message needs one frame or more, each of at most {FRAME_BYTES} bytes")
    rest = list(frames[:0:-1])

    def take(size: int) -> bytes:
        count = -(-size // FRAME_BYTES)
        if size > MESSAGE_BYTES or count > len(rest):
            raise ProtocolError("the header promises more data than follows it")
        return b"".join(
            [_chunk_of(rest.pop(), min(left, FRAME_BYTES)) for left in range(size, 0, -FRAME_BYTES)]
        )

    def unpack(code: int, data: bytes) -> Array | bytes:
        if code == _SPILLED:
            return take(struct.unpack("<Q", data)[0])
        offset = 8 + 8 * data[1]
        dtype, shape, size = _read_description(data[:offset])
        if code == _INLINE and len(data) == offset + size:
            return np.ndarray(shape, dtype, data, offset)
        if code == _FRAMED and len(data) == offset:
            return np.ndarray(shape, dtype, take(size))
        raise ProtocolError("an array is malformed")

    try:
        header = msgpack.unpackb(frames[0], ext_hook=unpack)
        if isinstance(header, bytes):
            header = msgpack.unpackb(header, ext_hook=unpack)
        version, kind, fields = header
        if type(version) is not int or rest:
            raise ProtocolError("the header has no version, or frames are left over")
        # A refusal keeps its form in every version, so that any peer can be told why.
        if version != PROTOCOL_VERSION and kind != Refused.__name__:
            raise VersionMismatch(f"it speaks protocol {version}, and its peer protocol {PROTOCOL_VERSION}")
        message: Message = MESSAGES[kind].__pydantic_validator__.validate_python(fields)
    except ProtocolError:
        raise
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise ProtocolError(f"{error.title} has a bad field {problem['loc']}: {problem['msg']}") from None
    except Exception as error:  # msgpack, struct, zstd and NumPy each refuse bad bytes in their own ways
        raise ProtocolError(f"unreadable: {type(error).__name__}: {error}"[:200]) from None
    return message
