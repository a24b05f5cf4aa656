"""Gives an env its own stream of each global random generator that it uses, so that it can be replayed."""

import itertools
import random
import re
import sys
import zlib
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np

from rollcast_runtime.source_files import source_files


class _Generator(NamedTuple):
    label: str
    take: Callable[[], Any]  # the current stream
    put: Callable[[Any], Any]
    seeded: Callable[[int], Any]  # a new stream
    digest: Callable[[Any], int]
    mention: re.Pattern[bytes]  # in source code that may draw from it


def _torch() -> Any:
    return sys.modules["torch"]


def _numpy_digest(bits: Any) -> int:
    state = bits.state["state"]
    return zlib.crc32(b"".join(np.asarray(value).tobytes() for value in state.values()))


class _TorchStream(NamedTuple):
    """The states of torch's CPU generator and, once CUDA has started, of each GPU's generator."""

    cpu: Any
    gpus: list[tuple[int, int]]  # a seed, and an offset that counts the draws


def _take_torch() -> _TorchStream:
    gpus = _torch().cuda.default_generators
    return _TorchStream(_torch().get_rng_state(), [(gpu.initial_seed(), gpu.get_offset()) for gpu in gpus])


def _put_torch(stream: _TorchStream) -> None:
    _torch().set_rng_state(stream.cpu)
    states = stream.gpus or itertools.repeat((_torch().initial_seed(), 0))
    for gpu, (seed, offset) in zip(_torch().cuda.default_generators, states, strict=False):
        gpu.manual_seed(seed).set_offset(offset)


def _seed_future_gpus() -> None:
    """Queue a seed in case the env starts CUDA. This is too slow to do at every step."""
    if "torch" in sys.modules and not _torch().cuda.is_initialized():
        _torch().cuda.manual_seed_all(_torch().initial_seed())


GENERATORS = {
    "numpy": _Generator(
        "NumPy's",
        np.random.mtrand.get_bit_generator,
        np.random.mtrand.set_bit_generator,
        np.random.MT19937,
        _numpy_digest,
        re.compile(
            rb"\b(np|numpy)\.random\b(?!\.(default_rng|[A-Z]))|from numpy import .*\brandom\b|\.rvs\("
        ),
    ),
    "python": _Generator(
        "Python's",
        random.getstate,
        random.setstate,
        lambda seed: random.Random(seed).getstate(),
        hash,
        re.compile(
            rb"(?ms)^\s*(from random import|import ([\w.]+, *)*random( as |\b.*?(?<![\w.])random\.[a-z]))"
        ),
    ),
    "torch": _Generator(
        "torch's",
        _take_torch,
        _put_torch,
        lambda seed: _TorchStream(_torch().Generator().manual_seed(seed).get_state(), []),
        lambda stream: zlib.crc32(stream.cpu.numpy()) + sum(offset for _, offset in stream.gpus),
        re.compile(rb"\btorch\.(rand|normal|bernoulli|multinomial|distributions|manual_seed)"),
    ),
}


def _loaded(names: Collection[str]) -> dict[str, _Generator]:
    return {name: GENERATORS[name] for name in names if name != "torch" or "torch" in sys.modules}


def mentioned() -> set[str]:
    """The generators that the user's source mentions, since it may draw too rarely for a probe to see."""
    texts = source_files.python_texts()
    return {name for name, generator in GENERATORS.items() if any(map(generator.mention.search, texts))}


class StrayDraws:
    """Notices draws from the global generators themselves, by code that has no stream of its own."""

    def __init__(self) -> None:
        self._digests: dict[str, int] = {}
        self.since_last()

    def since_last(self) -> set[str]:
        before = self._digests
        self._digests = {name: own.digest(own.take()) for name, own in _loaded(GENERATORS).items()}
        return {name for name, digest in before.items() if digest != self._digests[name]}


def notes_on_draws(names: Collection[str]) -> list[str]:
    return [
        f"an env drew from {GENERATORS[name].label} global generator, which its first steps did not use. "
        f'To give each env its own stream, add "{name}" to env.generators in a new run. '
        "That does not cover threads that the env starts"
        for name in sorted(names)
    ]


class OwnStreams:
    """Inside `with`, the named global generators draw from these streams and from no other."""

    current: ClassVar["OwnStreams | None"] = None

    def __init__(self, names: Collection[str], seed: int) -> None:
        self.names = names
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._streams: dict[str, Any] = {}

    def drawn_from(self) -> set[str]:
        """The generators that have been used since the seeding."""
        return {
            name
            for name, stream in self._streams.items()
            if GENERATORS[name].digest(stream) != GENERATORS[name].digest(GENERATORS[name].seeded(self._seed))
        }

    def __enter__(self) -> None:
        OwnStreams.current = self
        self._outside = []
        for name, generator in _loaded(self.names).items():
            self._outside.append((name, generator, generator.take()))
            generator.put(self._streams[name] if name in self._streams else generator.seeded(self._seed))
        self._seeded_gpus = "torch" in self.names and "torch" not in self._streams
        if self._seeded_gpus:
            _seed_future_gpus()

    def __exit__(self, *exception: object) -> None:
        OwnStreams.current = None
        for name, generator, outside in self._outside:
            self._streams[name] = generator.take()
            generator.put(outside)
        if self._seeded_gpus:
            _seed_future_gpus()


class _InOwnStreams:
    env: Any
    own_streams: OwnStreams

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if seed is not None and not isinstance(seed, list):  # a list seeds only some of a vector env
            self.own_streams.seed(seed)
        with self.own_streams:
            return self.env.reset(seed=seed, **({} if options is None else {"options": options}))

    def step(self, action: Any) -> Any:
        with self.own_streams:
            return self.env.step(action)


class WithOwnStreams(_InOwnStreams, gym.Wrapper[Any, Any, Any, Any]):
    pass


class VectorWithOwnStreams(_InOwnStreams, gym.vector.VectorWrapper):
    pass
