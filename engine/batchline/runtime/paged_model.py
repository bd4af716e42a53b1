"""A decoder joined to its KV cache and to a backend's kernels."""

from functools import partial

from torch import Tensor

from batchline.model.decoder import Decoder
from batchline.model.latent import LatentAttention
from batchline.model.layers import SelfAttention
from batchline.runtime.backends.base import Backend, PagedLayer
from batchline.runtime.batch import Batch
from batchline.runtime.kv_cache import QUANTISED_DTYPES, CachePool, KvCache, LatentCache
from batchline.runtime.paged_latent import PagedLatentLayer
from batchline.sparse.selector import Rules
from batchline.spec.memory import CacheLayout, Table
from batchline_kernels.options import Options


class PagedModel:
    def __init__(
        self,
        decoder: Decoder,
        backend: Backend,
        layout: CacheLayout,
        num_blocks: int,
        rules: Rules | None = None,
    ) -> None:
        self.decoder = decoder
        self._pool = CachePool(
            blocks=num_blocks * len(layout.windows),
            block_size=backend.config.block_size,
            dtype=QUANTISED_DTYPES.get(backend.config.kv_dtype, backend.dtype),
            device=backend.device,
        )
        self.layers: list[PagedLayer | PagedLatentLayer] = []
        for index, (layer, place) in enumerate(zip(decoder.layers, layout.places, strict=True)):
            attention = layer.attention
            tensors = self._pool.tensors_of(attention.spec.cache, place)
            if isinstance(attention, LatentAttention):
                latents = LatentCache(*(tensor.squeeze(2) for tensor in tensors))
                self.layers.append(PagedLatentLayer(backend, latents, attention))
                continue
            cache = KvCache(*tensors)
            paged = PagedLayer(
                backend=backend,
                cache=cache,
                heads=attention.spec.heads,
                options=_kernel_options(attention),
                layer_group=layout.tables.index(Table(place.group, place.parts)),
                selector=rules.selector(index, cache) if rules else None,
            )
            self.layers.append(paged)
        self.fused = backend.fuse(decoder, self.layers)

    def zero_first_blocks(self, count: int) -> None:
        self._pool.zero_first_blocks(count)

    def forward(self, batch: Batch) -> Tensor:
        """Return the final hidden state of each row that samples."""
        if self.fused:
            return self.fused(batch)
        return self.decoder.forward(
            tokens=batch.tokens,
            positions=batch.positions,
            attends=[partial(layer.forward, batch) for layer in self.layers],
            wanted_rows=batch.sample_rows,
        )


def _kernel_options(layer: SelfAttention) -> Options:
    """Return only the options that the layer uses, so that a backend can refuse what it lacks."""
    options = Options()
    if layer.spec.window is not None:
        options["window"] = layer.spec.window
    if layer.sinks is not None:
        options["sinks"] = layer.sinks.float()
    return options
