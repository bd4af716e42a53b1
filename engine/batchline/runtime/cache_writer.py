"""From a layer's fused projection to attention's inputs: rotate Q and K, and cache K and V."""

from typing import NamedTuple, Protocol

from torch import Tensor

from batchline.model.operations import Operations
from batchline.runtime.kernels import Kernels
from batchline.runtime.kv_cache import LayerCache
from batchline_kernels.layer_reference import Rotation


class CacheWriter(Protocol):
    def __call__(self, qkv: Tensor, rotation: Rotation, slots: Tensor) -> Tensor:
        """The rotated queries and keys: (tokens, heads + KV heads, head size)."""


class TwoPassWriter(NamedTuple):
    """For backends that have no fused kernel."""

    operations: Operations
    kernels: Kernels
    cache: LayerCache
    heads: int

    def __call__(self, qkv: Tensor, rotation: Rotation, slots: Tensor) -> Tensor:
        rotated = self.heads + self.cache.k.shape[2]
        qk = self.operations.rotate(qkv, rotated, rotation)
        self.kernels.write_kv(
            k=qk[:, self.heads :],
            v=qkv[:, rotated:],
            k_cache=self.cache.k,
            v_cache=self.cache.v,
            slots=slots,
            k_scale=self.cache.k_scale,
            v_scale=self.cache.v_scale,
        )
        return qk
