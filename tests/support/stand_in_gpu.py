"""A GPU that is not there, strict where a real one is. Its tensors are CPU tensors that say "cuda".

Values are real, and kernels run in Triton's interpreter. A graph records its operations with their
arguments, and a replay runs no Python of the engine's. A download that does not block holds
nonsense until it has been waited for. Streams are only names, so races between them do not show.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

CUDA = torch.device("cuda", 0)
FREE_BYTES = 2**26
PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
READS_VALUES = {"tolist", "__repr__", "__format__"}  # without an operation that would show it
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
aten = torch.ops.aten


class DeviceFault(AssertionError):
    """It is no RuntimeError, which the engine would answer by turning its graphs off."""


def place_of(tensor):
    """Return "device", "pinned" or "host". Views share it, since it is kept on the storage."""
    return getattr(tensor.untyped_storage(), "place", "host")


def _put(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


def _tensors(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class Stream:
    def wait_stream(self, other):
        pass


class Graph:
    def __init__(self, gpu):
        self._gpu = gpu
        self.stream = None
        self.calls = None  # a list, from the start of its capture until it is destroyed
        gpu.graphs.add(self)

    def replay(self):
        if self.calls is None:
            raise DeviceFault("a graph was replayed after it was destroyed")
        self._gpu.replays += 1
        with torch._C.DisableTorchFunction():
            for call, results in self.calls:
                for result, fresh in zip(results, _tensors(call()), strict=True):
                    if result.data_ptr() != fresh.data_ptr():
                        result.copy_(fresh)

    def reset(self):
        self.calls = None


class Event:
    def __init__(self, gpu):
        self._gpu = gpu
        self._downloads = []

    def record(self):
        self._downloads = list(self._gpu.downloads)

    def synchronize(self):
        self._gpu.wait("Event.synchronize", self._downloads)


class StandInGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.graphs = WeakSet()
        self.stream = Stream()
        self.capturing = None
        self.downloads = []  # under way
        self.kernels = set()  # the names of those that were launched
        self.replays = 0

    def live_graphs(self):
        return [graph for graph in self.graphs if graph.calls is not None]

    def wait(self, cause, downloads=None):
        if self.capturing:
            raise DeviceFault(f"a wait inside a capture: {cause}")
        for finish in list(self.downloads) if downloads is None else downloads:
            if finish in self.downloads:
                self.downloads.remove(finish)
                with torch._C.DisableTorchFunction(), torch.inference_mode():
                    finish()

    @contextmanager
    def on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    @contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        """As PyTorch's does, it stays on its stream when a capture fails."""
        self.wait("another capture")
        before, self.stream = self.stream, stream
        graph.stream = stream
        graph.calls = []
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None
        self.stream = before

    def launch(self, run, kernel, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            if any(place_of(each) != "device" for each in _tensors(args, kwargs)):
                raise DeviceFault(f"mixed devices: {kernel.__name__} was given a host tensor")
            self.kernels.add(kernel.__name__)
            call = partial(run, kernel, *args, **kwargs)
            if self.capturing:
                self.capturing.calls.append((call, []))
            else:
                call()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "__get__":
            name = function.__self__.__name__
            if name in PROPERTIES and place_of(args[0]) == "device":
                return PROPERTIES[name]
            return function(*args)
        if name in ("to", "cpu", "cuda"):
            return self._to(name, *args, **kwargs)
        if name == "pin_memory":
            return _put(args[0].clone(), "pinned")
        if kwargs.pop("pin_memory", False):
            return _put(function(*args, **kwargs), "pinned")
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                return self._upload(function(*args, **kwargs), non_blocking=False)
            return self._on_device(function, args, kwargs)

        inputs = _tensors(args, kwargs)
        if kwargs.get("device") or all(place_of(each) != "device" for each in inputs):
            return function(*args, **kwargs)
        self._check(name, args, inputs)
        return self._on_device(function, args, kwargs)

    def _check(self, name, args, inputs):
        """A host tensor of no dimensions counts as a number, unless it is written to."""
        if name in ("numpy", "__array__"):
            raise DeviceFault("mixed devices: NumPy was given a device tensor")
        from_host = [each for each in inputs if place_of(each) != "device"]
        is_written = name.endswith("_") and not name.startswith("__")
        if any(each.ndim or (is_written and each is args[0]) for each in from_host):
            raise DeviceFault(f"mixed devices: {name} was given host and device tensors")
        if name in READS_VALUES:
            self.wait(name)
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list) for index in indices):
                self.wait("a list as an index, which is an unpinned copy")

    def _on_device(self, function, args, kwargs):
        with Waits(self) if self.capturing else nullcontext():
            result = function(*args, **kwargs)
        results = [_put(each, "device") for each in _tensors(result)]
        if self.capturing:
            self.capturing.calls.append((partial(function, *args, **kwargs), results))
        return result

    def _to(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            args = (name, *args)
        if args and isinstance(args[0], Tensor):
            args = (CUDA if place_of(args[0]) == "device" else "cpu", args[0].dtype)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        cast = {"dtype": dtype or tensor.dtype, "copy": copy}
        if place_of(tensor) != "device":
            tensor = tensor.to(**cast)
            return self._upload(tensor, non_blocking) if _is_cuda(device) else tensor
        if device is None or _is_cuda(device):
            return self._on_device(Tensor.to, (tensor,), cast)
        return self._download(tensor.to(cast["dtype"], copy=True), non_blocking)

    def _upload(self, tensor, non_blocking):
        if place_of(tensor) != "pinned" or not non_blocking:
            self.wait("a copy that blocks, or is not pinned")
        return self._on_device(Tensor.clone, (tensor,), {})

    def _download(self, values, non_blocking):
        if self.capturing or not non_blocking:
            self.wait("a copy to the host")
            return values
        arriving = torch.full_like(values, 99)
        self.downloads.append(partial(arriving.copy_, values))
        return _put(arriving, "pinned")


class Waits(TorchDispatchMode):
    """Finds the operations whose result, or its shape, the host must read from the device."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # so that a wait within a composite operation shows
            result = operation.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if operation is aten.index.Tensor:
            waits = any(index.dtype == torch.bool for index in _tensors(args[1]))
        else:
            waits = WAITING_TAGS & set(operation.tags) and kwargs.get("output_size") is None
        if waits:
            self._gpu.wait(operation.name())
        return operation(*args, **kwargs)


@contextmanager
def stand_in_gpu():
    gpu = StandInGpu()
    run = InterpretedFunction.run
    allocated = {"allocated_bytes": {"all": {"peak": 3, "current": 1}}}
    cuda = {
        "is_available": lambda: True,
        "set_device": lambda index: None,
        "get_device_name": lambda device=None: "a stand-in GPU",
        "get_device_capability": lambda: (9, 0),
        "empty_cache": lambda: None,
        "mem_get_info": lambda device: (FREE_BYTES, FREE_BYTES),
        "reset_peak_memory_stats": lambda device: None,
        "memory_stats_as_nested_dict": lambda device: allocated,
        "nvtx": SimpleNamespace(range=nullcontext),
        "synchronize": lambda: gpu.wait("synchronize"),
        "Event": partial(Event, gpu),
        "Stream": Stream,
        "current_stream": lambda: gpu.stream,
        "stream": gpu.on_stream,
        "graph_pool_handle": object,
        "CUDAGraph": partial(Graph, gpu),
        "graph": gpu.capture,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **cuda))
        stack.enter_context(
            patch.object(InterpretedFunction, "run", lambda *a, **k: gpu.launch(run, *a, **k))
        )
        yield stack.enter_context(gpu)
