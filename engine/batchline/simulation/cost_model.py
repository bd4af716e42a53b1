"""The time of a step, from its real composition, and the KV capacity that the weights leave."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from batchline.checks import SettingError, require_choice, require_integer, require_number
from batchline.config import EngineConfig
from batchline.scheduling.plan import Span
from batchline.simulation import operators
from batchline.simulation.hardware import Hardware, Overhead
from batchline.spec.shape import ModelShape

GIB = 2**30
RUNTIME_BYTES = GIB  # an allowance for the CUDA context, graphs and communication buffers
UNCHUNKED_TOKENS = 8192  # the step that activation memory is set aside for when chunking is off


class StepCost(NamedTuple):
    seconds: float
    useful_flops: float  # of the whole model, leaving out padding and recomputation
    bytes_read: float  # weights and KV, on one GPU


class CostModel:
    """Models one GPU of a tensor-parallel group; the others do the same at the same time."""

    def __init__(
        self,
        shape: ModelShape,
        hardware: Hardware,
        overhead: Overhead,
        tensor_parallel: int = 1,
        weight_dtype: str = "bf16",
        kv_dtype: str = "auto",
    ) -> None:
        require_integer("tensor_parallel", tensor_parallel)
        require_number("tensor_parallel", tensor_parallel, 1, 8)
        require_choice("weight_dtype", weight_dtype, ("bf16", "fp8"))
        self.shape, self.hardware, self.gpus = shape, hardware, tensor_parallel
        self.overhead = overhead
        if shape.heads % self.gpus or max(shape.kv_heads, self.gpus) % min(
            shape.kv_heads, self.gpus
        ):
            raise SettingError(
                f"tensor_parallel={self.gpus} does not divide {shape.heads}:{shape.kv_heads} heads"
            )
        curves = hardware.operators
        self._all_reduce = curves.get(f"all_reduce_{1 << (self.gpus - 1).bit_length()}")
        if self.gpus > 1 and self._all_reduce is None:
            raise SettingError(
                f"tensor_parallel={self.gpus}: the {hardware.name} profile has no all-reduce timings"
            )

        def curve(name: str, quantised: bool) -> operators.Roofline:
            return curves.get(f"{name}_fp8", curves[name]) if quantised else curves[name]

        self._gemm = curve("gemm", weight_dtype == "fp8")
        self._prefill = curve("prefill_attention", kv_dtype != "auto")
        self._decode = curve("decode_attention", kv_dtype != "auto")
        self._mixed_decode = curves.get("decode_attention_mixed", self._decode)
        self.peak_flops = (
            hardware.peak_flops.get(weight_dtype, hardware.peak_flops["bf16"]) * self.gpus
        )
        self._weight_bytes = 1 if weight_dtype == "fp8" else hardware.element_bytes
        kv_bytes = hardware.element_bytes if kv_dtype == "auto" else 1
        self._heads = operators.Heads(
            shape.heads // self.gpus, max(1, shape.kv_heads // self.gpus), shape.head_dim, kv_bytes
        )
        self._shard = replace(
            shape,
            heads=self._heads.query,
            kv_heads=self._heads.kv,
            intermediate=math.ceil(shape.intermediate / self.gpus),
            vocab=math.ceil(shape.vocab / self.gpus),
        )
        self._layer_bytes = self._shard.layer_parameters * self._weight_bytes
        self._head_bytes = self._shard.vocab * shape.hidden * hardware.element_bytes
        self._kv_bytes_per_token = self._shard.kv_bytes_per_token(kv_bytes)
        self._token_flops, self._head_flops = (
            2 * shape.layer_parameters,
            2 * shape.vocab * shape.hidden,
        )
        self._pair_flops = 4 * shape.layers * shape.heads * shape.head_dim
        self._dense_seconds, self._head_seconds = cache(self._dense), cache(self._head)

    def size_pool(self, config: EngineConfig) -> int:
        element_bytes = self.hardware.element_bytes
        weights = self._layer_bytes + self._shard.embedding_parameters * element_bytes
        tokens = config.chunk_size or UNCHUNKED_TOKENS
        working = RUNTIME_BYTES + self._shard.activation_bytes(tokens, config.slots, element_bytes)
        usable = self.hardware.memory_bytes * (
            1 if config.num_blocks else config.gpu_memory_fraction
        )
        block_bytes = config.block_size * self._kv_bytes_per_token
        fitting = int((usable - weights - working) // block_bytes)
        if fitting < (wanted := config.num_blocks or 1):
            raise SettingError(
                f"the model does not fit hardware={self.hardware.name} at tensor_parallel={self.gpus}: each GPU "
                f"needs {weights / GIB:.1f} GiB of weights, {working / GIB:.1f} GiB to work in and "
                f"{wanted * block_bytes / GIB:.1f} GiB for num_blocks={wanted}, and has {usable / GIB:.1f} GiB"
            )
        return config.num_blocks or fitting

    def step(self, spans: Sequence[Span]) -> StepCost:
        window = self.shape.window or math.inf
        decodes = queries = samples = useful_tokens = 0
        decode_keys = keys = pairs = useful_pairs = longest = 0.0
        for _, start, length, _, sampled, filler, recomputed in spans:
            if length == 1:
                seen = start + 1 if start < window else window
                decodes += 1
                decode_keys += seen
            else:
                seen = _visible_pairs(start + length, window) - _visible_pairs(start, window)
                context = min(start, window) + length
                queries, keys, pairs, longest = (
                    queries + length,
                    keys + context,
                    pairs + seen,
                    max(longest, context),
                )
            useful = length - filler - recomputed
            useful_tokens += useful
            useful_pairs += seen * useful / length
            samples += sampled

        layer = self._dense_seconds(decodes + queries)
        if queries:
            layer += self._prefill.time(
                operators.prefill_attention(self._heads, queries, keys, pairs, longest)
            )
        if decodes:
            curve = self._mixed_decode if queries else self._decode
            layer += curve.time(operators.decode_attention(self._heads, decodes, decode_keys))
        seconds = self.shape.layers * layer + (self._head_seconds(samples) if samples else 0.0)
        return StepCost(
            seconds + self.overhead.per_step + self.overhead.per_sequence * len(spans),
            useful_tokens * self._token_flops
            + useful_pairs * self._pair_flops
            + samples * self._head_flops,
            self._layer_bytes
            + (samples > 0) * self._head_bytes
            + (keys + decode_keys) * self._kv_bytes_per_token,
        )

    def _dense(self, tokens: int) -> float:
        """Everything in one layer but attention."""
        shard, hardware = self._shard, self.hardware
        seconds = sum(
            self._gemm.time(
                operators.gemm(tokens, *matrix, self._weight_bytes, hardware.gemm_row_tile)
            )
            for matrix in shard.layer_matrices().values()
        )
        rotated = (shard.heads + shard.kv_heads) * shard.head_dim
        kernels = operators.elementwise(
            tokens, shard.hidden, shard.intermediate, rotated, hardware.element_bytes
        )
        if shard.qk_norm:  # one norm for q and one for k
            kernels += [operators.Work(tokens * rotated * hardware.element_bytes)] * 2
        seconds += sum(map(hardware.operators["elementwise"].time, kernels))
        return seconds + 2 * self._exchange(tokens * shard.hidden)

    def _head(self, rows: int) -> float:
        """The LM head stays unquantised, and its shards' logits are gathered."""
        hardware, vocab = self.hardware, self._shard.vocab
        work = operators.gemm(
            rows, vocab, self.shape.hidden, hardware.element_bytes, hardware.gemm_row_tile
        )
        return hardware.operators["gemm"].time(work) + self._exchange(rows * self.shape.vocab / 2)

    def _exchange(self, elements: float) -> float:
        """An all-reduce; a gather moves half as much."""
        if self._all_reduce is None:
            return 0.0
        return self._all_reduce.time(operators.all_reduce(elements * self.hardware.element_bytes))


def _visible_pairs(tokens: int, window: float) -> float:
    ramp = min(tokens, window)
    return ramp * (ramp + 1) / 2 + (tokens - ramp) * ramp
