"""Runs plans on a real model."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from batchline.config import EngineConfig
from batchline.engine import Executed
from batchline.model.weights import Checkpoint, RandomWeights, Weights
from batchline.runtime.activation_memory import with_peak_bytes
from batchline.runtime.backends import choose_backend
from batchline.runtime.batch import build_batch
from batchline.runtime.decode_graphs import CudaCapture, DecodeGraphs, GraphShape
from batchline.runtime.flash_attention import largest_split_batch
from batchline.runtime.kv_cache import count_blocks, read_memory
from batchline.runtime.paged_model import PagedModel
from batchline.runtime.sampler import Sampled, sample
from batchline.scheduling.plan import Plan, SpanResult, synthetic_span
from batchline.spec.files import ModelFiles
from batchline.spec.loading import load_spec


@dataclass(frozen=True)
class SubmittedStep:
    plan: Plan
    sampled: Sampled | None
    device: torch.device
    peak_activation_bytes: float

    def result(self) -> Executed:
        if self.sampled is None and self.device.type == "cuda":
            torch.cuda.synchronize()  # with no token to read, its time would go to the next step
        rows = iter(self.sampled.read() if self.sampled else ())
        results = [
            SpanResult() if span.sample_at is None else next(rows) for span in self.plan.spans
        ]
        return Executed(results, self.peak_activation_bytes)


class ModelExecutor:
    def __init__(self, model: str, config: EngineConfig) -> None:
        self.config = config
        self.spec = load_spec(model, prefer_built_in=config.random_weights)
        self.backend = choose_backend(config)
        self.max_model_len = self.spec.usable_context(config.max_model_len)
        memory = read_memory(self.backend.device)
        self.num_blocks = count_blocks(self.spec, config, self.backend.dtype, memory)
        self.model = PagedModel(
            spec=self.spec,
            weights=self._open_weights(model),
            backend=self.backend,
            config=config,
            num_blocks=self.num_blocks,
        )
        self.graphs: DecodeGraphs | None = None
        if config.cuda_graphs and self.backend.on_gpu and self.backend.name != "reference":
            self.graphs = DecodeGraphs(
                forward=self.model.forward,
                device=self.backend.device,
                max_batch=config.slots,
                table_width=min(self.num_blocks, -(-self.max_model_len // config.block_size)),
                capture=CudaCapture(),
                narrow_up_to=self._largest_batch_split_by_width(),
            )

    def submit(self, plan: Plan) -> SubmittedStep:
        """On a GPU this only queues the work. A CPU has done it when this returns."""
        device = self.backend.device
        if self.config.measure_activations or self.backend.on_gpu:
            sampled, peak_bytes = with_peak_bytes(lambda: self._launch(plan), device)
            return SubmittedStep(plan, sampled, device, peak_bytes)
        return SubmittedStep(plan, self._launch(plan), device, math.nan)

    @contextmanager
    def label(self, name: str) -> Iterator[None]:
        """With `profiler_ranges`, a named range for torch.profiler and for Nsight Systems."""
        with ExitStack() as ranges:
            if self.config.profiler_ranges:
                ranges.enter_context(torch.profiler.record_function(name))
                if self.backend.on_gpu:
                    ranges.enter_context(torch.cuda.nvtx.range(name))
            yield

    def warm_up(self) -> None:
        """Compile every kernel and capture every graph, before any request holds a block."""
        if self.backend.interpreted:
            return
        block_size = self.config.block_size

        def run(start: int, length: int, sequences: int = 1) -> None:
            blocks = (0,) * -(-(start + length) // block_size)
            self.submit(Plan((synthetic_span(start, length, blocks),) * sequences)).result()

        # The first step fills block 0, which then stands for every block of the later ones.
        run(start=0, length=max(2, block_size))
        run(start=block_size, length=16)
        run(start=min(600, self.max_model_len - 1), length=1)
        eager_shapes = [GraphShape(rows, table_width=1) for rows in (1, 2)]
        for rows, table_width in self.graphs.warm_up_shapes() if self.graphs else eager_shapes:
            run(start=max(1, (table_width - 1) * block_size), length=1, sequences=rows)

    def _largest_batch_split_by_width(self) -> int:
        """Zero for our own kernels, which split by the true lengths."""
        if self.backend.name != "flash":
            return 0
        kv_heads = min(attention.cache.k.shape[2] for attention in self.model.attentions)
        sms = torch.cuda.get_device_properties(self.backend.device).multi_processor_count
        return largest_split_batch(kv_heads, sms)

    def _open_weights(self, model: str) -> Weights:
        if self.config.random_weights:
            return RandomWeights(self.config.seed, self.backend.dtype, self.backend.device)
        return Checkpoint(ModelFiles(model))

    @torch.inference_mode()
    def _launch(self, plan: Plan) -> Sampled | None:
        batch = build_batch(
            spans=plan.spans,
            block_size=self.config.block_size,
            device=self.backend.device,
            quantised=self.config.kv_dtype != "auto",
        )
        hidden = (self.graphs or self.model).forward(batch)
        sampling = [span for span in plan.spans if span.sample_at is not None]
        if not sampling:
            return None
        return sample(self.model.decoder.head(hidden), sampling, self.config.seed)
