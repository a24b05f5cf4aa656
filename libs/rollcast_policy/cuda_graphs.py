"""CUDA graphs, which launch all of a function's kernels at once, and the streams that they need."""

import contextlib
import gc
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import structlog
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

log = structlog.get_logger()

_WARM_UP_CALLS = 2
"""CUDA libraries initialise themselves in their first calls, which a graph cannot capture."""
_STREAM_POOL_SIZE = 32

_owners: defaultdict[int, dict[torch.cuda.Stream, weakref.ref[Any]]] = defaultdict(dict)
"""For each GPU, the streams that have been used, each with its latest owner."""


def own_stream(owner: object) -> torch.cuda.Stream | None:
    """Return a stream that is reserved for as long as `owner` lives, or None if all are taken.

    Torch cycles through a small pool of streams, each with one cuBLAS workspace. Two graphs from one stream
    would share that workspace, and destroying either would free it (pytorch#193402).
    """
    gc.collect()  # dead graphs release their streams, and freeing one during a capture would break it
    owners = _owners[torch.cuda.current_device()]
    released = [stream for stream, last in owners.items() if last() is None]
    for stream in released or (torch.cuda.Stream() for _ in range(_STREAM_POOL_SIZE)):
        if released or stream not in owners:
            owners[stream] = weakref.ref(owner)
            return stream
    return None


def captured(function: Callable[[], None], changes: Sequence[Tensor] = ()) -> Callable[[], None]:
    """Capture `function` as a CUDA graph, and return its replay, or `function` itself if that fails.

    Capturing runs the function a few times. The tensors that it `changes` are restored afterwards.
    """
    graph = torch.cuda.CUDAGraph()
    if (stream := own_stream(graph)) is None:
        log.info("a step runs without a CUDA graph", because="every stream has a graph already")
        return function
    scattering = _ScatterByIndex() if _scatter_waits() else contextlib.nullcontext()  # type: ignore[no-untyped-call]
    saved = [tensor.clone() for tensor in changes]
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream), scattering:
            for _ in range(_WARM_UP_CALLS):
                function()
            _run_without_sync(function)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                function()
    except RuntimeError as error:  # if the function itself is at fault, it will raise again
        log.info("a step runs without a CUDA graph", because=str(error).partition("\n")[0])
        return function
    finally:
        torch.cuda.synchronize()
        for tensor, before in zip(changes, saved, strict=True):
            tensor.copy_(before)
    return _Replay(graph, function)


class _Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, function: Callable[[], None]) -> None:
        self._graph = graph
        self._function = function  # keeps alive the memory that the graph reads

    def __call__(self) -> None:
        self._graph.replay()


def _run_without_sync(function: Callable[[], object]) -> None:
    """Raise if `function` synchronises, as `item()` does. A capture that fails so is hard to undo."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        function()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _scatter_waits() -> bool:
    """Whether a deterministic `scatter_add` uploads its strides, as in older torch, and breaks a capture."""
    index = torch.zeros(2, 2, dtype=torch.int64, device="cuda")
    try:
        _run_without_sync(lambda: index.float().scatter_add(1, index, index.float()))
    except RuntimeError:
        return True
    return False


class _ScatterByIndex(TorchDispatchMode):
    """Computes `scatter_add`, which is also the gradient of `gather`, with no upload."""

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_place = kernel is torch.ops.aten.scatter_add_.default
        if not in_place and kernel is not torch.ops.aten.scatter_add.default:
            return kernel(*args, **kwargs or {})
        target, dim, index, source = args
        ranges = [torch.arange(size, device=index.device) for size in index.shape]
        places = list(torch.meshgrid(ranges, indexing="ij"))
        places[dim] = index
        values = source[tuple(map(slice, index.shape))]
        return (target if in_place else target.clone()).index_put_(places, values, accumulate=True)
