"""A stand-in for a GPU, so that the CUDA branches run on any machine.

Its tensors are the CPU's, with a mark on their storage. Torch's calls are watched, so that such a tensor
says that it is on "cuda", cannot be mixed with the host's or read by NumPy, and has its copies, waits and
kernels counted. A graph is a list of the kernels that were called while it was captured, bound to the same
memory. As with cuDNN, each move of an LSTM or a GRU gathers its weights in new memory.
Also as on a GPU, there are 32 streams, whose workspace any of their graphs frees as it dies; random numbers
come from a generator of the GPU's own; Adam takes one dtype in a call; and a fork cannot go on with CUDA.
It knows nothing else of cuDNN, and nothing of concurrency, NCCL or speed.
"""

import contextlib
import itertools
import os
import threading
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, distributed
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rollcast_policy import cuda_graphs

_READS_BACK = {
    "item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__",
    "equal", "nonzero", "masked_select", "unique",
}  # fmt: skip
_MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "__getitem__", "__setitem__"}
_UNREPEATABLE = {"_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda"}


def _place(tensor):
    return getattr(tensor.untyped_storage(), "place", "host")


def _put(value, place):
    for tensor in tree_leaves(value):
        if isinstance(tensor, Tensor):
            tensor.untyped_storage().place = place
    return value


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class StandIn(TorchFunctionMode):
    def __init__(self, gpus=1):
        super().__init__()
        self.gpus = gpus
        self.free_bytes = 1 << 34
        self.too_old = False
        self.counts = Counter()  # uploads and downloads with their bytes, syncs, launches and replays
        self.recording = None
        self.syncs_raise = False
        self.current = 0
        self.generator = _Generator()
        self.started_in = None  # the process that first used it
        self.streams = itertools.cycle([mock.Mock(synchronize=self.sync, workspace=0) for _ in range(32)])

    def start(self):
        if self.started_in not in (None, os.getpid()):
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        self.started_in = os.getpid()
        torch.cuda.default_generators = (self.generator,)

    def set_device(self, device):
        self.start()
        self.current = device.index

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        there = [tensor for tensor in tensors if _place(tensor) == "gpu"]
        if name in ("to", "cuda", "cpu") and tensors:
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return _put(args[0].clone(), "pinned")
        if kwargs.pop("pin_memory", False):
            return _put(function(*args, **kwargs), "pinned")
        if _is_cuda(kwargs.get("device")):
            if name in ("tensor", "as_tensor") and not there:
                return self._move("cuda", function(*args, **kwargs | {"device": "cpu"}))
            return self._launch(function, args, kwargs | {"device": "cpu"})
        if not there:
            return function(*args, **kwargs)
        if name == "__get__":
            answers = {"device": torch.device("cuda", self.current), "is_cuda": True, "is_cpu": False}
            if (attribute := function.__self__.__name__) in answers:
                return answers[attribute]
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            return self._move("cpu", args[0].detach()).numpy()
        if name == "copy_" and len(there) == 1:
            self._cross(args[1], args[0], kwargs.get("non_blocking", False))
            return function(*args, **kwargs)
        if name in _READS_BACK or (name == "__getitem__" and any(t.dtype == torch.bool for t in tensors[1:])):
            self.sync()
        if name not in _MAY_MIX and any(_place(tensor) != "gpu" and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return self._launch(function, args, kwargs)

    def sync(self, *_):
        if self.syncs_raise or self.recording is not None:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.counts["syncs"] += 1

    def _launch(self, function, args, kwargs):
        self.start()
        with _Kernels(self):
            return _put(function(*args, **kwargs), "gpu")

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, form = torch._C._nn._parse_to(*args, **kwargs)
        is_there = _place(tensor) == "gpu"
        if args and isinstance(args[0], Tensor):
            goes_there = _place(args[0]) == "gpu"
        else:
            goes_there = name == "cuda" or (
                name == "to" and (is_there if device is None else _is_cuda(device))
            )
        options = {"dtype": dtype, "memory_format": form, "copy": copy or is_there != goes_there}
        if is_there and goes_there:
            return self._launch(Tensor.to, [tensor], options)
        moved = tensor.to(**options)
        if is_there != goes_there:
            self._cross(tensor, _put(moved, "gpu" if goes_there else "host"), non_blocking)
        return moved

    def _cross(self, source, target, non_blocking):
        self.start()
        assert self.recording is None, "a graph would read the host's memory again at each replay"
        if _place(target) == "gpu":
            self.counts.update(uploads=1, uploaded_bytes=target.nbytes)
        else:
            self.counts.update(downloads=1, downloaded_bytes=target.nbytes)
        if not (non_blocking and "pinned" in (_place(source), _place(target))):
            self.sync()

    @contextlib.contextmanager
    def capture(self, graph, stream=None, **_):
        """As on a GPU, what runs in here has no effect until it is replayed."""
        graph.stream, graph.workspace = stream, stream and stream.workspace
        self.recording = graph
        try:
            yield
        finally:
            self.recording = None
            with torch._C.DisableTorchFunction():
                for tensor, before in reversed(graph.overwritten):
                    tensor.data.copy_(before)


class _Generator:
    """A seed and an offset, as CUDA's are. Until it is seeded, it differs from process to process."""

    def __init__(self):
        self.manual_seed(int.from_bytes(os.urandom(7)))

    def manual_seed(self, seed):
        self.state = seed, 0
        return self

    def initial_seed(self):
        return self.state[0]

    def get_offset(self):
        return self.state[1]

    def set_offset(self, offset):
        self.state = self.state[0], offset

    def draw(self, kernel, args, kwargs):
        hosts = torch.get_rng_state()
        torch.default_generator.manual_seed(hash(self.state))
        self.set_offset(self.get_offset() + 4)
        try:
            return kernel(*args, **kwargs)
        finally:
            torch.set_rng_state(hosts)


class _Kernels(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        gpu, graph, kwargs = self._gpu, self._gpu.recording, kwargs or {}
        name = kernel._schema.name.removeprefix("aten::")
        if kernel.is_view or torch.Tag.inplace_view in kernel.tags or name.startswith("empty"):
            return kernel(*args, **kwargs)
        if gpu.too_old:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore.")
        if name in _UNREPEATABLE and torch.are_deterministic_algorithms_enabled():
            text = f"{_UNREPEATABLE[name]} does not have a deterministic implementation, but you set it."
            if not torch.is_deterministic_algorithms_warn_only_enabled():
                raise RuntimeError(text)
            warnings.warn(text, stacklevel=1)
        if name == "_fused_adam_" and len({tensor.dtype for tensor in args[0]}) > 1:
            raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype")
        if graph is None:
            gpu.counts["launches"] += 1
            if torch.Tag.nondeterministic_seeded in kernel.tags:
                return gpu.generator.draw(kernel, args, kwargs)
            return kernel(*args, **kwargs)
        for given, parameter in zip(args, kernel._schema.arguments, strict=False):
            if parameter.alias_info and parameter.alias_info.is_write:
                graph.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(given)]
        result = kernel(*args, **kwargs)
        graph.kernels.append((kernel, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result


class OlderTorch(TorchDispatchMode):
    """Inside it, `scatter_add` waits for an upload."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        if kernel._schema.name.startswith("aten::scatter_add"):
            self._gpu.sync()
        return kernel(*args, **kwargs or {})


class _Graph:
    def __init__(self, gpu):
        self._gpu = gpu
        self.kernels = []
        self.overwritten = []
        self.stream = None

    def __del__(self):
        if self.stream:
            self.stream.workspace += 1

    def replay(self):
        if self.stream and self.stream.workspace != self.workspace:
            raise SystemError("CUDA error: an illegal memory access was encountered")
        self._gpu.counts.update(replays=1, launches=1)
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for kernel, args, kwargs, recorded in self.kernels:
                for old, new in zip(tree_leaves(recorded), tree_leaves(kernel(*args, **kwargs)), strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@torch.no_grad()
def _flatten(cells):
    weights = cells._flat_weights
    if all(weight.is_cuda for weight in weights):
        pieces = torch.cat([weight.flatten() for weight in weights]).split(
            [weight.numel() for weight in weights]
        )
        for weight, piece in zip(weights, pieces, strict=True):
            weight.data = piece.view_as(weight)


@contextlib.contextmanager
def standing_in(gpus=1):
    """In this thread, and in those that start meanwhile, torch sees so many GPUs. Gloo plays NCCL."""
    gpu = StandIn(gpus)
    autocast, is_autocast, run = torch.autocast, torch.is_autocast_enabled, threading.Thread.run
    init_process_group = distributed.init_process_group

    def run_watched(thread):
        with gpu:
            run(thread)

    def with_gloo(backend, device_id, **options):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            init_process_group("gloo", **options)

    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: gpu.started_in is not None,
        "device_count": lambda: gpu.gpus,
        "current_device": lambda: gpu.current,
        "set_device": gpu.set_device,
        "get_device_name": lambda device: "a stand-in GPU",
        "mem_get_info": lambda device: (gpu.free_bytes, gpu.free_bytes),
        "empty_cache": lambda: None,
        "default_generators": (),
        "manual_seed": gpu.generator.manual_seed,
        "manual_seed_all": gpu.generator.manual_seed,
        "get_rng_state": lambda device: gpu.generator.state,
        "set_rng_state": lambda state, device: setattr(gpu.generator, "state", state),
        "synchronize": gpu.sync,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "syncs_raise", mode == "error"),
        "Stream": lambda: next(gpu.streams),
        "current_stream": lambda: mock.Mock(synchronize=gpu.sync),
        "stream": lambda stream: contextlib.nullcontext(),
        "CUDAGraph": lambda: _Graph(gpu),
        "graph": gpu.capture,
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "autocast", lambda kind, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        mock.patch.object(torch, "is_autocast_enabled", lambda kind="cpu": is_autocast("cpu")),
        mock.patch.object(torch.nn.RNNBase, "flatten_parameters", _flatten),
        mock.patch.dict(cuda_graphs._owners, clear=True),
        mock.patch.object(distributed, "init_process_group", with_gloo),
        mock.patch.object(threading.Thread, "run", run_watched),
        gpu,
    ):
        yield gpu


def variables(gpus):
    """With these, every Python that starts has the stand-in."""
    here = Path(__file__).parent
    folders = [here, here.parents[2], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        "PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder),
        "STAND_IN_GPUS": str(gpus),
    }
