"""The time of a step, from its real composition, and the KV capacity that the weights leave."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from batchline.checks import SettingError, require_choice, require_integer, require_number
from batchline.config import EngineConfig
from batchline.scheduling.plan import Span
from batchline.simulation import operators
from batchline.simulation.attention_work import AttentionWork, attention_work
from batchline.simulation.hardware import Hardware, Overhead
from batchline.spec.layers import AttentionSpec, DenseMlpSpec, LayerSpec
from batchline.spec.memory import GIB, ElementBytes, Memory, size_pool
from batchline.spec.model import ModelSpec
from batchline.spec.sharding import shard

RUNTIME_BYTES = GIB  # an allowance for the CUDA context, graphs and communication buffers
BYTES_PER_LOGIT = 8  # two float32 copies. With it the pool is within 10% of a recorded vLLM's


class StepCost(NamedTuple):
    seconds: float  # of the host and the device, one after the other
    host_seconds: float
    useful_flops: float  # of the whole model
    bytes_read: float  # weights and KV, on one GPU


class AlikeLayers(NamedTuple):
    """Layers with one spec cost the same, so they are priced once."""

    number: int
    window: int | None
    heads: operators.Heads
    kv_bytes_per_token: int  # of one layer
    dense_seconds: Callable[[int], float]  # of one layer, by the step's tokens


class CostModel:
    """Models one GPU of a tensor-parallel group; the others do the same at the same time."""

    def __init__(
        self,
        spec: ModelSpec,
        hardware: Hardware,
        overhead: Overhead,
        *,
        tensor_parallel: int = 1,
        weight_dtype: str = "bf16",
        kv_dtype: str = "auto",
    ) -> None:
        require_integer("tensor_parallel", tensor_parallel)
        require_number("tensor_parallel", tensor_parallel, 1, 8)
        require_choice("weight_dtype", weight_dtype, ("bf16", "fp8"))
        self.spec = spec
        self.hardware = hardware
        self.overhead = overhead
        self.gpus = tensor_parallel
        peak_flops = hardware.peak_flops.get(weight_dtype, hardware.peak_flops["bf16"])
        self.peak_flops = peak_flops * self.gpus

        self._shard = shard(spec, self.gpus)
        self._sizes = ElementBytes(
            layer_weights=1 if weight_dtype == "fp8" else hardware.element_bytes,
            activations=hardware.element_bytes,
            cache=hardware.element_bytes if kv_dtype == "auto" else 1,
            logit=BYTES_PER_LOGIT,
        )
        self._all_reduce = hardware.all_reduce(self.gpus)
        self._gemm = hardware.curve("gemm", quantised=weight_dtype == "fp8")
        self._prefill = hardware.curve("prefill_attention", quantised=kv_dtype != "auto")
        self._decode = hardware.curve("decode_attention", quantised=kv_dtype != "auto")
        self._mixed_decode = hardware.operators.get("decode_attention_mixed", self._decode)

        self._layers = [self._alike(*counted) for counted in Counter(self._shard.layers).items()]
        self._head_seconds = cache(self._time_head)
        self._layer_bytes = self._shard.layer_parameters * self._sizes.layer_weights
        self._head_bytes = self._shard.vocab * spec.hidden * hardware.element_bytes
        self._token_flops = 2 * spec.layer_parameters
        self._head_flops = 2 * spec.vocab * spec.hidden

    def count_blocks(self, config: EngineConfig) -> int:
        memory = Memory(
            name=f"each GPU of hardware={self.hardware.name} at tensor_parallel={self.gpus}",
            free=self.hardware.memory_bytes - RUNTIME_BYTES,
            total=self.hardware.memory_bytes,
            is_gpu=True,
        )
        return size_pool(self._shard, config, self._sizes, memory)

    def step(self, spans: Sequence[Span]) -> StepCost:
        seconds = 0.0
        flops: float = sum([span.useful for span in spans]) * self._token_flops
        bytes_read: float = self._layer_bytes
        for layers in self._layers:
            work = attention_work(spans, layers.window)
            pair_flops = 4 * layers.heads.query * self.gpus * layers.heads.dim
            seconds += layers.number * self._time_layer(layers, work)
            flops += layers.number * pair_flops * work.useful_pairs
            bytes_read += layers.number * layers.kv_bytes_per_token * (work.keys + work.decode_keys)
        if samples := sum([span.sample_at is not None for span in spans]):
            seconds += self._head_seconds(samples)
            flops += samples * self._head_flops
            bytes_read += self._head_bytes
        seconds += self.overhead.per_step
        seconds += self.overhead.per_sequence * len(spans)
        host_seconds = self.overhead.per_step + self.overhead.per_sequence * len(spans)
        return StepCost(seconds, host_seconds, flops, bytes_read)

    def _alike(self, layer: LayerSpec, number: int) -> AlikeLayers:
        if not isinstance(layer.mlp, DenseMlpSpec):
            raise SettingError("the model has experts, which the simulator cannot price")
        attention = layer.attention
        return AlikeLayers(
            number=number,
            window=attention.window,
            heads=operators.Heads(
                query=attention.heads,
                kv=attention.kv_heads,
                dim=attention.head_dim,
                kv_bytes=self._sizes.cache,
            ),
            kv_bytes_per_token=attention.kv_bytes_per_token(self._sizes.cache),
            dense_seconds=cache(partial(self._time_dense, attention, layer.mlp)),
        )

    def _time_layer(self, layers: AlikeLayers, work: AttentionWork) -> float:
        seconds = layers.dense_seconds(work.decodes + work.queries)
        if work.queries:
            prefill = operators.prefill_attention(
                layers.heads,
                queries=work.queries,
                keys=work.keys,
                pairs=work.pairs,
                longest=work.longest,
            )
            seconds += self._prefill.time(prefill)
        if work.decodes:
            decode = operators.decode_attention(layers.heads, work.decodes, work.decode_keys)
            seconds += (self._mixed_decode if work.queries else self._decode).time(decode)
        return seconds

    def _time_dense(self, attention: AttentionSpec, mlp: DenseMlpSpec, tokens: int) -> float:
        """Everything in one layer but attention."""
        hidden = self.spec.hidden
        seconds = 0.0
        for matrix in (*attention.matrices(hidden), *mlp.matrices(hidden)):
            work = operators.gemm(
                rows=tokens,
                outputs=matrix.outputs,
                inputs=matrix.inputs,
                weight_bytes=self._sizes.layer_weights,
                row_tile=self.hardware.gemm_row_tile,
            )
            seconds += self._gemm.time(work)

        rotated = (attention.heads + attention.kv_heads) * attention.head_dim
        kernels = operators.elementwise(
            tokens=tokens,
            hidden=hidden,
            intermediate=mlp.intermediate,
            rotated=rotated,
            element_bytes=self._sizes.activations,
        )
        if attention.qk_norm:  # one norm for q and one for k
            kernels += [operators.Work(tokens * rotated * self._sizes.activations)] * 2
        seconds += sum(self.hardware.operators["elementwise"].time(work) for work in kernels)
        return seconds + 2 * self._time_exchange(tokens * hidden)

    def _time_head(self, rows: int) -> float:
        """The LM head stays unquantised, and its shards' logits are gathered."""
        work = operators.gemm(
            rows=rows,
            outputs=self._shard.vocab,
            inputs=self.spec.hidden,
            weight_bytes=self._sizes.activations,
            row_tile=self.hardware.gemm_row_tile,
        )
        gather = self._time_exchange(rows * self.spec.vocab / 2)  # half an all-reduce's traffic
        return self.hardware.operators["gemm"].time(work) + gather

    def _time_exchange(self, elements: float) -> float:
        if self._all_reduce is None:
            return 0.0
        return self._all_reduce.time(operators.all_reduce(elements * self._sizes.activations))
