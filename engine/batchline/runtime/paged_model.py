"""A decoder joined to its KV cache and to a backend's kernels."""

from functools import partial

from torch import Tensor

from batchline.config import EngineConfig
from batchline.model.decoder import Decoder
from batchline.model.layers import SelfAttention
from batchline.model.loader import Loader
from batchline.model.weights import Weights
from batchline.runtime.backends import Backend
from batchline.runtime.batch import Batch
from batchline.runtime.kv_cache import allocate_cache
from batchline.spec.model import ModelSpec
from batchline_kernels.options import Options


class PagedModel:
    def __init__(
        self,
        *,
        spec: ModelSpec,
        weights: Weights,
        backend: Backend,
        config: EngineConfig,
        num_blocks: int,
    ) -> None:
        loader = Loader(
            weights=weights,
            operations=backend.operations,
            device=backend.device,
            dtype=backend.dtype,
        )
        self.decoder = Decoder(spec, loader)
        self.attentions = []
        for layer in self.decoder.layers:
            cache = allocate_cache(
                spec=layer.attention.spec,
                config=config,
                num_blocks=num_blocks,
                dtype=backend.dtype,
                device=backend.device,
            )
            self.attentions.append(backend.attention(cache, _kernel_options(layer.attention)))

    def forward(self, batch: Batch) -> Tensor:
        """The final hidden state of each row that samples."""
        return self.decoder.forward(
            tokens=batch.tokens,
            positions=batch.positions,
            attends=[partial(attention, batch) for attention in self.attentions],
            wanted_rows=batch.sample_rows,
        )


def _kernel_options(layer: SelfAttention) -> Options:
    """Only those that the layer uses, so that a backend can refuse what it lacks."""
    options = Options()
    if layer.spec.window is not None:
        options["window"] = layer.spec.window
    if layer.sinks is not None:
        options["sinks"] = layer.sinks.float()
    return options
