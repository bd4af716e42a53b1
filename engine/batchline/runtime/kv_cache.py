"""One layer's paged KV cache: the tensors that its `CacheSpec` describes, and their writes."""

from collections.abc import Hashable
from types import ModuleType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from batchline.config import EngineConfig
from batchline.model.operations import Operations
from batchline.spec.layers import CacheSpec
from batchline.spec.memory import NO_RULE, ElementBytes, LayerPlace, Memory, RuleBytes, size_pool
from batchline.spec.model import ModelSpec
from batchline_kernels.layer_reference import Rotation, norm_values

QUANTISED_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
BYTES_PER_LOGIT = 52  # the logit, and top-p's sort of the whole vocabulary with int64 indices


class KvCache(NamedTuple):
    """A cache of keys and values, in the order in which the kernels take its tensors."""

    k: Tensor  # (blocks, block size, KV heads, head size)
    v: Tensor
    k_scale: Tensor | None = None  # (blocks, block size, KV heads), if quantised
    v_scale: Tensor | None = None

    @property
    def shapes(self) -> tuple[torch.Size, ...]:
        return self.k.shape, self.v.shape

    @property
    def scales(self) -> dict[str, Tensor | None]:
        """Return the options with which a kernel reads or writes a quantised cache."""
        return {} if self.k_scale is None else {"k_scale": self.k_scale, "v_scale": self.v_scale}

    def split(self, qk: Tensor, qkv: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rotated queries and keys in `qk`, and the values in the fused projection."""
        return qk[:, :heads], qk[:, heads:], qkv[:, qk.shape[1] :]

    def write(self, kernels: ModuleType, k: Tensor, v: Tensor, slots: Tensor) -> None:
        kernels.write_kv(k, v, self.k, self.v, slots, **self.scales)


class LatentCache(NamedTuple):
    """A cache of latent attention's entries."""

    kv: Tensor  # (blocks, block size, entry size)
    scale: Tensor | None = None  # (blocks, block size), if quantised

    def write(self, kernels: ModuleType, entries: Tensor, slots: Tensor) -> None:
        kernels.write_latent(entries, self.kv, slots, kv_scale=self.scale)

    def read(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        entries = self.kv.flatten(0, 1)[slots]
        if self.scale is None:
            return entries
        return entries.float().mul_(self.scale.flatten()[slots, None]).to(dtype)


class CachePool:
    """The tensors of every layer's cache. No kernel reads a slot before it is written."""

    def __init__(
        self, blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._blocks = blocks
        self._block_size = block_size
        self._dtype = dtype
        self._device = device
        self._tensors: dict[Hashable, Tensor] = {}  # each is (blocks, the elements of a block)

    def tensors_of(self, spec: CacheSpec, place: LayerPlace) -> list[Tensor]:
        """Return a layer's tensor for each width, and then their scales if they are quantised."""
        shapes = spec.shapes(self._blocks * place.parts, self._block_size)
        tensors = [
            self._shared((place.tensor, index), shape, self._dtype)
            for index, shape in enumerate(shapes)
        ]
        if self._dtype in QUANTISED_DTYPES.values():
            tensors += [
                self._shared((place.tensor, index, spec), shape[:-1], torch.float32)
                for index, shape in enumerate(shapes)
            ]
        blocks = (self._blocks - 1) * place.parts + 1
        return [tensor.narrow(0, place.part, blocks) for tensor in tensors]

    def zero_first_blocks(self, count: int) -> None:
        for tensor in self._tensors.values():
            tensor[:count].zero_()

    def _shared(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if key not in self._tensors:
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            self._tensors[key] = tensor.view(self._blocks, -1)
        return self._tensors[key].view(shape)


class CacheWriter(Protocol):
    def __call__(self, qkv: Tensor, rotation: Rotation, slots: Tensor) -> Tensor:
        """Cache the keys and values of a fused projection, and return its rotated Q and K heads."""


class TwoPassWriter(NamedTuple):
    """Rotates and then writes, for a backend that has no kernel which does both."""

    operations: Operations
    kernels: ModuleType
    cache: KvCache
    heads: int

    def __call__(self, qkv: Tensor, rotation: Rotation, slots: Tensor) -> Tensor:
        qk = self.operations.rotate(qkv, self.heads + self.cache.k.shape[2], rotation)
        _, k, v = self.cache.split(qk, qkv, self.heads)
        norm_values(v, rotation)
        self.cache.write(self.kernels, k, v, slots)
        return qk


def count_blocks(
    spec: ModelSpec,
    config: EngineConfig,
    dtype: torch.dtype,
    memory: Memory,
    draft: ModelSpec | None = None,
    rule: RuleBytes = NO_RULE,
) -> int:
    """Return the blocks that fit, but by default no more than the running requests could use."""
    context = spec.usable_context(config.max_model_len)
    sizes = ElementBytes(
        layer_weights=dtype.itemsize,
        activations=dtype.itemsize,
        cache=QUANTISED_DTYPES.get(config.kv_dtype, dtype).itemsize,
        logit=BYTES_PER_LOGIT,
        on_cpu=not memory.is_gpu,
    )
    blocks = size_pool(spec, config, sizes, memory, draft, rule)
    if config.num_blocks or config.prefix_caching:
        return blocks
    return min(blocks, config.slots * -(-context // config.block_size))
