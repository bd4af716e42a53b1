"""A backend's interface: what it supports, what it prepares once a step, and each layer's call.

The defaults call the public kernel functions, so a subclass needs only a name and `kernels`.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.model.decoder import Decoder
from batchline.model.operations import Operations
from batchline.runtime.batch import Batch, Group
from batchline.runtime.kv_cache import CacheWriter, KvCache, LatentCache, TwoPassWriter
from batchline.runtime.stream import Routing
from batchline.sparse.selector import Selector
from batchline.spec.layers import LatentAttentionSpec
from batchline.spec.model import ModelSpec
from batchline_kernels.cascade import cascade_decode
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.layer_reference import Rotation
from batchline_kernels.options import LatentOptions, Options, PagedOptions, ScoreMod

Forward = Callable[[Batch], Tensor]
LatentCall = Callable[[Tensor, Tensor, LatentCache], None]  # takes `out`, `q` and a layer's cache


class Supports(NamedTuple):
    """What a backend can do. A setting or a layer that needs more is refused."""

    options: frozenset[str] = frozenset({"window", "sinks", "k_scale", "v_scale"})
    gpu: bool = True
    trees: bool = True  # it takes a group's `parents`
    cascade: bool = True
    latent: bool = True  # multi-head latent attention
    sparse: bool = True  # its decodes take `selected_blocks`
    mixed_kernel: bool = False
    decode_graphs: bool = True  # a CUDA graph can hold its decodes
    all_graphs: bool = False  # and its prefills and cascades, as they need no lengths on the host


class Backend:
    """Runs a model's attention, cache writes and other operations on one device."""

    name: str
    kernels: ModuleType  # with the public functions, as `batchline_kernels.reference` has them
    supports = Supports()
    uses_triton = False
    score_mod: ScoreMod | None = None  # for every attention call

    def __init__(self, config: EngineConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self.operations = Operations()
        self.routing = Routing(
            prompts_read_cache=config.kv_dtype != "auto", only_outputs_decode=config.is_sparse
        )

    def start(self) -> None:
        """Set this process up for the kernels, or raise if the machine cannot run them."""

    def check_settings(self) -> None:
        """Refuse a setting that needs something outside `supports`."""
        config = self.config
        wanted = {
            "mixed_kernel": (config.mixed_kernel, "mixed_kernel needs backend=triton"),
            "cascade": (config.cascade, "cascade needs backend=triton, cpu or reference"),
            "sparse": (config.is_sparse, "sparse needs backend=triton, cpu or reference"),
            "trees": (config.drafts_trees, f"draft_branches={config.draft_branches} needs trees"),
        }
        for feature, (is_wanted, need) in wanted.items():
            if is_wanted and not getattr(self.supports, feature):
                raise SettingError(f"{need}: backend={self.name} lacks {feature}")

    def check_model(self, spec: ModelSpec) -> None:
        """Refuse, before the weights load, a rank's share of a model that the kernels decline."""
        if spec.latent_attention and not self.supports.latent:
            raise SettingError(
                f"backend={self.name} lacks latent attention, which the model needs; "
                "use backend=triton, cpu or reference"
            )
        if spec.latent_attention and self.config.cascade:
            raise SettingError("cascade does not work with latent attention, which the model has")

    def prepare(self, layer: "PagedLayer", batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Any:
        """Return what `attend` needs for every layer like this one. It runs once a step."""

    def attend(
        self, layer: "PagedLayer", batch: Batch, prepared: Any, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """Return one layer's attention for the whole batch. The cache already holds k and v."""
        kernels: Any = self.kernels
        cache = layer.cache
        options: Any = layer.options
        selection = layer.selection(batch, q)
        parts: list[Tensor] = []
        if batch.decodes and (cascade := batch.cascade_for(layer.window)):
            queries = q[batch.decodes.rows]
            parts.append(cascade_decode(kernels, queries, cache.k, cache.v, cascade, **options))
        elif group := batch.decodes:
            paged = layer.paged_arguments(q, group)
            hints = selection or {"host_kv_lens": group.host_kv_lens}
            parts.append(kernels.paged_decode(*paged, **hints, **options))
        if group := batch.prompts:  # never with a quantised cache, so the options hold no scales
            ragged = (q[group.rows], k[group.rows], v[group.rows], group.cu_seqlens_q)
            parts.append(kernels.ragged_prefill(*ragged, **options))
        if group := batch.chunks:
            chunks = (*layer.paged_arguments(q, group), group.cu_seqlens_q)
            parts.append(kernels.chunked_prefill(*chunks, parents=group.parents, **options))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def prepare_latent(
        self, spec: LatentAttentionSpec, cache: LatentCache, group: Group, q: Tensor, packed: bool
    ) -> LatentCall:
        """Return the call that puts a group's absorbed attention in its rows. It runs once a step.

        Unless the group is `packed`, each of its sequences has one token.
        """

        def call(out: Tensor, q: Tensor, cache: LatentCache) -> None:
            out[group.rows] = self.kernels.latent_decode(
                q=q[group.rows],
                kv_cache=cache.kv,
                block_table=group.block_table,
                kv_lens=group.kv_lens,
                value_dim=spec.kv_rank,
                **latent_options(spec, cache, group, packed),
            )

        return call

    def writer(self, cache: KvCache, heads: int) -> CacheWriter:
        """Return the cache writer of a layer that has this many query heads."""
        return TwoPassWriter(self.operations, self.kernels, cache, heads)

    def fuse(self, decoder: Decoder, layers: Sequence[Any]) -> Forward | None:
        """Return a faster equivalent of running the decoder layer by layer, if there is one.

        Each of `layers` is a `PagedLayer` or a `PagedLatentLayer`.
        """
        return None

    def max_width_split_batch(self, spec: ModelSpec) -> int:
        """Return the most decodes whose KV splits follow the table's width, not the lengths."""
        return 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def gpu_stand_in(self) -> str | None:
        """Return what runs the Triton kernels on the CPU, if anything does."""
        if self.device.type != "cpu" or not self.uses_triton:
            return None
        return "emulator" if emulated_arch() else "interpreter"

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.on_gpu else "the CPU"

    def describe(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        where = f"the {emulated_arch()} emulator" if emulated_arch() else "Triton's interpreter"
        note = f", in {where}: times are not kernel speeds" if self.gpu_stand_in else ""
        return f"backend={self.name} on {self.device_name}, {dtype}{note}"


def latent_options(
    spec: LatentAttentionSpec, cache: LatentCache, group: Group, packed: bool
) -> LatentOptions:
    return LatentOptions(
        scale=spec.scale or spec.head_dim**-0.5,
        kv_scale=cache.scale,
        cu_seqlens_q=group.cu_seqlens_q if packed else None,
        parents=group.parents,
    )


class PagedLayer:
    """One layer's KV cache and attention options, bound to the backend that runs them."""

    def __init__(
        self,
        backend: Backend,
        cache: KvCache,
        heads: int,
        options: Options,
        layer_group: int = 0,
        selector: Selector | None = None,
    ) -> None:
        self.options = cast(PagedOptions, {**options, **cache.scales})
        if missing := sorted(self.options.keys() - backend.supports.options):
            raise SettingError(f"this backend lacks {', '.join(missing)}, which the model needs")
        if backend.score_mod:
            self.options["score_mod"] = backend.score_mod
        self.backend = backend
        self.selector = selector
        self.cache = cache
        self.heads = heads
        self.layer_group = layer_group
        self.window = options.get("window")
        self.writer = backend.writer(cache, heads)
        # Layers that agree in this share what a step prepares.
        self._kind = (heads, cache.shapes, self.window, *self.options)

    def forward(self, batch: Batch, qkv: Tensor, rotation: Rotation) -> Tensor:
        """Rotate and cache the layer's fused projection, and return its attention."""
        if self.layer_group:
            batch = batch.later_layer_groups[self.layer_group - 1]
        qk = self.writer(qkv, rotation, batch.slots)
        return self.attention(batch, *self.cache.split(qk, qkv, self.heads))

    def attention(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._kind not in batch.prepared:
            batch.prepared[self._kind] = self.backend.prepare(self, batch, q, k, v)
        return self.backend.attend(self, batch, batch.prepared[self._kind], q, k, v)

    def selection(self, batch: Batch, q: Tensor) -> dict[str, Any]:
        """Return the option that makes the decodes sparse, if any. Call it once in every step."""
        selected = self.selector.select(batch, q) if self.selector else None
        return {} if selected is None else {"selected_blocks": selected}

    def paged_arguments(
        self, q: Tensor, group: Group
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the arguments with which every paged kernel begins."""
        return q[group.rows], self.cache.k, self.cache.v, group.block_table, group.kv_lens
