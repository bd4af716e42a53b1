"""A user's kernel file as a backend. What it cannot do becomes an error about the setting."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

import batchline_kernels
from batchline.checks import SettingError
from batchline.model.decoder import Decoder
from batchline.runtime.backends.base import Backend, Forward, PagedLayer, Supports
from batchline.runtime.kv_cache import QUANTISED_DTYPES, CacheWriter, KvCache
from batchline.spec.layers import AttentionSpec
from batchline.spec.model import ModelSpec
from batchline_kernels import reference
from batchline_kernels.kernel_file import Declined, KernelFile, KernelFileError
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.cases import make_case

TRIAL_PARENTS = (-1, 0, 0)  # a trial call has this many tokens, which fork if drafts do


class FileBackend(Backend):
    """Runs the functions that the file defines, and leaves all else to the default backend.

    With a `score_mod`, the attention that the file leaves goes to the kernels that can take it.
    """

    supports = Supports(cascade=False, latent=False)

    def __init__(self, default: Backend) -> None:
        config = default.config
        super().__init__(config, default.device, default.dtype)
        self.name = config.backend
        self.operations = default.operations
        self._default = default
        try:
            self._file = KernelFile(config.backend, interpret=not self.on_gpu)
        except KernelFileError as error:
            raise SettingError(f"backend={error}") from error
        unused = "ragged_prefill" if self.routing.prompts_read_cache else None
        self.score_mod = self._file.score_mod
        names = [*self._file.functions, *(KERNELS if self.score_mod else ())]
        self._in_use = [name for name in dict.fromkeys(names) if name != unused]
        if not self._in_use:
            raise SettingError(
                f"backend={config.backend} would never run: it defines only ragged_prefill, "
                f"and with kv_dtype={config.kv_dtype} prompts go to chunked_prefill"
            )
        others = default.kernels
        if self.score_mod and config.tensor_parallel > 1:
            raise SettingError(
                f"backend={config.backend}: score_mod does not work with tensor_parallel, "
                "since each rank counts its heads from 0"
            )
        if self._file.score_mod_is_triton:
            others = batchline_kernels
        elif self.score_mod:
            others = reference
            self.supports = self.supports._replace(decode_graphs=False)
        self.kernels = self._file.over(others)
        for name in self._file.functions:
            function = _naming_the_setting(self._file)(getattr(self.kernels, name))
            setattr(self.kernels, name, function)

    @property
    def uses_triton(self) -> bool:  # type: ignore[override]
        return self._file.uses_triton or self._file.score_mod_is_triton

    def writer(self, cache: KvCache, heads: int) -> CacheWriter:
        if "write_kv" in self._file.functions:
            return super().writer(cache, heads)
        return self._default.writer(cache, heads)

    def fuse(self, decoder: Decoder, layers: Sequence[PagedLayer]) -> Forward | None:
        return self._default.fuse(decoder, layers)

    def check_model(self, spec: ModelSpec) -> None:
        """Make one small call of each function for each kind of layer."""
        super().check_model(spec)
        for attention in dict.fromkeys(layer.attention for layer in spec.layers):
            for name in self._in_use:
                try:
                    self._try(name, attention)
                except Exception as error:
                    if name in self._file.functions:
                        raise
                    raise SettingError(
                        f"backend={self.name}: score_mod raised {error!r} in {name}"
                    ) from error

    def _try(self, name: str, attention: AttentionSpec) -> None:
        tokens = len(TRIAL_PARENTS)
        options: Any = {"window": attention.window}
        if attention.sinks:
            options["sinks"] = torch.zeros(attention.heads, device=self.device)
        if name == "chunked_prefill" and self.config.drafts_trees:
            options["parents"] = torch.tensor(TRIAL_PARENTS, dtype=torch.int32, device=self.device)
        if self.score_mod and name != "write_kv":
            options["score_mod"] = self.score_mod
        case = make_case(
            kernel="chunked_prefill" if name == "write_kv" else name,
            kv_lens=[tokens],
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            dim=attention.head_dim,
            block_size=self.config.block_size,
            dtype=self.dtype,
            kv_dtype=QUANTISED_DTYPES.get(self.config.kv_dtype),
            device=str(self.device),
            **options,
        )
        if name == "paged_decode" and self.config.is_sparse and attention.window is None:
            nothing = case.q.new_full((1, attention.kv_heads, 1), -1, dtype=torch.int32)
            sparse: Any = case.call(self.kernels, selected_blocks=nothing)
            dense: Any = case.call(self.kernels)
            if torch.equal(sparse, dense):  # as `**options` lets it
                raise SettingError(
                    f"backend={self.name}: paged_decode ignores selected_blocks, which sparse needs"
                )
        if name != "write_kv":
            case.run(self.kernels)
            return
        cache = KvCache(case.k, case.v, case.options.get("k_scale"), case.options.get("v_scale"))
        rows = case.q[:, : attention.kv_heads]
        slots = torch.arange(tokens, dtype=torch.int32, device=self.device)
        cache.write(self.kernels, k=rows, v=rows, slots=slots)


@contextmanager
def _naming_the_setting(file: KernelFile) -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        raise SettingError(
            f"backend={file.path}: {declined.function} declines a call that this model and "
            f"these settings need: {declined.reason}"
        ) from declined
