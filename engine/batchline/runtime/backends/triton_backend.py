"""The backend on our Triton kernels. A step's first layer checks and plans; the rest launch."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

import batchline_kernels
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.model.operations import GroupedLinear, Operations
from batchline.runtime.backends.base import (
    Backend,
    LatentCall,
    PagedLayer,
    Supports,
    latent_options,
)
from batchline.runtime.batch import Batch, Group
from batchline.runtime.kv_cache import CacheWriter, KvCache, LatentCache
from batchline.spec.layers import LatentAttentionSpec
from batchline_kernels.gpu.attention.cascade import prepare_cascade
from batchline_kernels.gpu.attention.chunked_prefill import prepare_chunked_prefill
from batchline_kernels.gpu.attention.latent_decode import prepare_latent_decode
from batchline_kernels.gpu.attention.paged_decode import prepare_paged_decode
from batchline_kernels.gpu.attention.ragged_prefill import prepare_ragged_prefill
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.gpu.interpreter import use_interpreter
from batchline_kernels.gpu.layers.add_and_norm import add_and_norm
from batchline_kernels.gpu.layers.grouped_matmul import grouped_matmul
from batchline_kernels.gpu.layers.rotate_and_store import RotateAndStore
from batchline_kernels.gpu.layers.silu_and_multiply import silu_and_multiply
from batchline_kernels.gpu.tiles import ROW_TILE_ELEMENTS

INTERPRETED_TILE_ELEMENTS = 2**16  # of the fused kernels: the interpreter's cost is per program


class TritonBackend(Backend):
    """A subclass may replace either of the two prefill kernels, by its prepare function."""

    name = "triton"
    kernels = batchline_kernels
    supports = Supports(mixed_kernel=True, all_graphs=True)
    uses_triton = True
    prepare_ragged_prefill = staticmethod(prepare_ragged_prefill)
    prepare_chunked_prefill = staticmethod(prepare_chunked_prefill)

    def __init__(self, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, device, dtype)
        interpreted = self.gpu_stand_in == "interpreter"
        self._tile_elements = INTERPRETED_TILE_ELEMENTS if interpreted else ROW_TILE_ELEMENTS
        self.operations = TritonOperations(self._tile_elements)
        self.routing = self.routing._replace(
            prompts_join_chunks=True, one_launch=config.mixed_kernel
        )

    def start(self) -> None:
        logger = logging.getLogger("batchline")
        if arch := emulated_arch():
            logger.warning(f"backend={self.name} is emulating {arch}, at seconds per token")
        elif not self.on_gpu:
            logger.warning(f"backend={self.name} found no GPU: interpreting, at seconds per token")
            use_interpreter()
        lacks_fp8 = torch.cuda.get_device_capability() < (8, 9) if self.on_gpu else arch == "sm_80"
        if self.config.kv_dtype == "fp8" and lacks_fp8:
            raise SettingError("kv_dtype=fp8 needs an sm_89 GPU or later; use kv_dtype=int8")

    def writer(self, cache: KvCache, heads: int) -> CacheWriter:
        return RotateAndStore(*cache, heads, self._tile_elements)

    def prepare(self, layer: PagedLayer, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Any:
        """Return a prepared call for each group, and whether its keys are in the cache.

        Offsets count from the stream's first row, so that no layer has to slice a tensor.
        """
        cache = layer.cache
        options: Any = layer.options
        calls = []
        # Decodes go first: under a graph their spare rows are the chunks', which overwrite them.
        if batch.decodes and (cascade := batch.cascade_for(layer.window)):
            queries = q[: len(cascade.tail_lens)]
            calls.append((prepare_cascade(queries, cache.k, cache.v, cascade, **options), True))
        elif (group := batch.decodes) and not layer.selector:  # or each layer prepares its own
            hinted = options | {"host_kv_lens": group.host_kv_lens}
            calls.append((prepare_paged_decode(*layer.paged_arguments(q, group), hinted), True))
        if group := batch.prompts:
            offsets = group.cu_seqlens_q + group.rows.start
            ragged = (q[group.rows], k[group.rows], v[group.rows], offsets, offsets)
            calls.append((self.prepare_ragged_prefill(*ragged, options), False))
        if group := batch.chunks or batch.mixed:
            call = self.prepare_chunked_prefill(
                *layer.paged_arguments(q, group),
                group.cu_seqlens_q,
                options | {"parents": group.parents},
                first_row=group.rows.start,
                mixed=group is batch.mixed,
            )
            calls.append((call, True))
        return calls

    def attend(
        self, layer: PagedLayer, batch: Batch, prepared: Any, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        sinks = layer.options.get("sinks")
        if layer.selector and (selection := layer.selection(batch, q)) and batch.decodes:
            options: Any = {**layer.options, **selection}
            sparse = prepare_paged_decode(*layer.paged_arguments(q, batch.decodes), options)
            sparse(out, q, *layer.cache, sinks=sinks)
        for call, reads_cache in prepared:
            call(out, q, *(layer.cache if reads_cache else (k, v)), sinks=sinks)
        return out

    def prepare_latent(
        self, spec: LatentAttentionSpec, cache: LatentCache, group: Group, q: Tensor, packed: bool
    ) -> LatentCall:
        prepared = prepare_latent_decode(
            q=q[group.rows],
            kv_cache=cache.kv,
            block_table=group.block_table,
            kv_lens=group.kv_lens,
            value_dim=spec.kv_rank,
            options=latent_options(spec, cache, group, packed),
            first_row=group.rows.start,
        )
        return lambda out, q, cache: prepared(out, q, cache.kv, k_scale=cache.scale)


class TritonOperations(Operations):
    """The decoder's operations as fused kernels. Dense matrix products stay with PyTorch."""

    def __init__(self, tile_elements: int) -> None:
        self._tile_elements = tile_elements

    def grouped_linear(self, weights: Tensor, biases: Tensor | None) -> GroupedLinear:
        return partial(grouped_matmul, weights=weights, biases=biases)

    def add_and_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        return add_and_norm(residual, update, weight, eps, self._tile_elements)

    def gate(self, gate_up: Tensor, activation: str = "silu") -> Tensor:
        return silu_and_multiply(gate_up, self._tile_elements, gelu=activation != "silu")


BACKEND = TritonBackend
