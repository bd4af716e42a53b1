"""Runs plans on a real model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from batchline.config import EngineConfig
from batchline.engine import Executed
from batchline.model.decoder import Decoder
from batchline.model.weights import Checkpoint, RandomWeights
from batchline.runtime.activation_memory import with_peak_bytes
from batchline.runtime.backends import choose_backend
from batchline.runtime.batch import build_batch
from batchline.runtime.decode_graphs import CudaCapture, DecodeGraphs
from batchline.runtime.kv_cache import allocate_cache, read_memory, size_pool
from batchline.runtime.sampler import sample
from batchline.sampling_params import SamplingParams
from batchline.scheduling.plan import Plan, Span
from batchline.scheduling.request import Request
from batchline.spec.files import ModelFiles
from batchline.spec.shape import load_shape


class ModelExecutor:
    def __init__(self, model: str, config: EngineConfig) -> None:
        self.config = config
        self.shape = shape = load_shape(model, prefer_built_in=config.random_weights)
        self.backend = backend = choose_backend(config, shape)
        self.max_model_len = shape.usable_context(config.max_model_len)
        self.num_blocks = size_pool(config, shape, backend.dtype, read_memory(backend.device))
        weights = (
            RandomWeights(config.seed, backend.dtype, backend.device)
            if config.random_weights
            else Checkpoint(ModelFiles(model))
        )
        cache = allocate_cache(config, shape, self.num_blocks, backend.dtype, backend.device)
        self.decoder = Decoder(shape, weights, backend, cache)
        self.graphs: DecodeGraphs | None = None
        if config.cuda_graphs and backend.device.type == "cuda" and backend.name != "reference":
            width = min(self.num_blocks, -(-self.max_model_len // config.block_size))
            self.graphs = DecodeGraphs(self.decoder, config.slots, width, CudaCapture())

    def run(self, plan: Plan) -> Executed:
        if self.config.measure_activations or self.backend.device.type == "cuda":
            return Executed(*with_peak_bytes(lambda: self._run(plan), self.backend.device))
        return Executed(self._run(plan))

    @torch.inference_mode()
    def _run(self, plan: Plan) -> list[int]:
        batch = build_batch(
            plan.spans, self.config.block_size, self.backend.device, self.config.kv_dtype != "auto"
        )
        hidden = (self.graphs or self.decoder).forward(batch)
        requests = [span.request for span in plan.spans if span.samples]
        if requests:
            return sample(self.decoder.head(hidden), requests, self.config.seed)
        if self.backend.device.type == "cuda":
            torch.cuda.synchronize()  # with no token to read, this step's time would count towards the next
        return []

    @contextmanager
    def label(self, name: str) -> Iterator[None]:
        """With `profiler_ranges`, a named range for torch.profiler and, through NVTX, Nsight Systems."""
        with ExitStack() as ranges:
            if self.config.profiler_ranges:
                ranges.enter_context(torch.profiler.record_function(name))
                if self.backend.device.type == "cuda":
                    ranges.enter_context(torch.cuda.nvtx.range(name))
            yield

    def warm_up(self) -> None:
        """Compile every kernel and capture every graph, before any request holds a block."""
        if self.backend.interpreted:
            return
        block_size = self.config.block_size

        def span(start: int, length: int) -> Span:
            request = Request(0, [0] * (start + length), SamplingParams(temperature=0))
            return Span(
                request, start, length, (0,) * -(-(start + length) // block_size), samples=True
            )

        # The first step fills block 0, which then stands for every block of the later ones.
        steps = [
            [span(0, max(2, block_size))],
            [span(block_size, 16)],
            [span(min(600, self.max_model_len - 1), 1)],
        ]
        steps += [[span(1, 1)] * size for size in (self.graphs.buckets if self.graphs else (1, 2))]
        for spans in steps:
            self.run(Plan(tuple(spans)))
