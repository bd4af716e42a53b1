"""The engine's settings, checked without loading torch."""

import os
import pkgutil
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path

from batchline.checks import (
    SettingError,
    require_choice,
    require_flags,
    require_integer,
    require_number,
)
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.plan import Lookahead

DTYPES = ("auto", "float32", "float16", "bfloat16")
KV_DTYPES = ("auto", "fp8", "int8")
SPECULATIONS = ("none", "ngram", "draft")
MAX_RANKS = 64
MAX_DRAFT_TOKENS = 32
MAX_DRAFT_BRANCHES = 16


def backend_names() -> list[str]:
    """Return the NAME of each `runtime/backends/NAME_backend.py`, without importing any."""
    package = find_spec("batchline.runtime.backends")
    assert package is not None
    modules = [each.name for each in pkgutil.iter_modules(package.submodule_search_locations)]
    return [name.removesuffix("_backend") for name in modules if name.endswith("_backend")]


@dataclass(frozen=True, kw_only=True)
class EngineConfig(SchedulerConfig):
    """Holds every keyword that `LLM` takes. docs/sweeps.md describes them."""

    num_blocks: int | None = None
    max_model_len: int | None = None
    tensor_parallel: int = 1
    backend: str = "auto"
    dtype: str = "auto"
    kv_dtype: str = "auto"
    free_behind_window: bool = True
    gpu_memory_fraction: float = 0.9
    random_weights: bool = False
    cuda_graphs: bool = True
    mixed_kernel: bool = False
    cascade: bool = False
    sparse: str = "none"
    sparse_blocks: int = 64
    overlap: bool | None = None
    speculation: str = "none"
    draft_model: str | None = None
    draft_tokens: int = 4
    draft_branches: int = 1
    profiler_ranges: bool = False
    measure_activations: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("num_blocks", self.num_blocks, optional=True)
        require_integer("max_model_len", self.max_model_len, 2, optional=True)
        require_integer("tensor_parallel", self.tensor_parallel, 1, MAX_RANKS)
        for name in ("backend", "draft_model"):
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        self._check_backend()
        object.__setattr__(self, "dtype", str(self.dtype or "auto").removeprefix("torch."))
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("kv_dtype", self.kv_dtype, KV_DTYPES)
        require_number("gpu_memory_fraction", self.gpu_memory_fraction, 0, 1, above=True)
        require_flags(self, *(each.name for each in fields(EngineConfig) if each.type is bool))
        if not isinstance(self.overlap, bool | None):
            raise SettingError(f"overlap must be true, false or null; got {self.overlap!r}")
        require_integer("seed", self.seed, 0)
        if self.cascade and self.mixed_kernel:
            raise SettingError("cascade and mixed_kernel cannot both be on: each takes the decodes")
        self._check_speculation()
        self._check_sparse()

    @property
    def max_lookahead(self) -> Lookahead | None:
        if self.speculation == "none":
            return None
        return Lookahead(tokens=self.draft_tokens * self.draft_branches, depth=self.draft_tokens)

    @property
    def drafts_trees(self) -> bool:
        return self.speculation != "none" and self.draft_branches > 1

    @property
    def drafting_model(self) -> str | None:
        """Return `draft_model` if it is used. A sweep over `speculation` sets it everywhere."""
        return self.draft_model if self.speculation == "draft" else None

    @property
    def frees_blocks(self) -> bool:
        """Return whether blocks behind a window are freed. A draft model needs them kept."""
        return self.free_behind_window and self.speculation != "draft"

    @property
    def kernel_file(self) -> Path | None:
        return Path(self.backend).expanduser() if self.backend.endswith(".py") else None

    @property
    def is_sparse(self) -> bool:
        return self.sparse != "none"

    @property
    def sparse_file(self) -> Path | None:
        path = self.sparse.rpartition(":")[0]
        return Path(path).expanduser() if path.endswith(".py") else None

    def _check_sparse(self) -> None:
        require_integer("sparse_blocks", self.sparse_blocks, 2)
        if self.sparse not in ("none", "quest"):
            if not isinstance(self.sparse, str) or self.sparse_file is None:
                raise SettingError(
                    f"sparse must be none, quest or file.py:Class; got {self.sparse!r}"
                )
            if not self.sparse_file.is_file():
                raise SettingError(f"sparse={self.sparse}: there is no such file")
        conflicts = {
            "speculation, which verifies its drafts densely": self.speculation != "none",
            "cascade, which reads a shared prefix whole": self.cascade,
            "mixed_kernel, whose decodes read every block": self.mixed_kernel,
        }
        for conflict, is_on in conflicts.items():
            if is_on and self.is_sparse:
                raise SettingError(f"sparse does not work with {conflict}")

    def _check_backend(self) -> None:
        if self.backend == "auto" or self.backend in backend_names():
            return
        if not isinstance(self.backend, str) or self.kernel_file is None:
            names = ", ".join(["auto", *backend_names()])
            raise SettingError(
                f"backend must be one of {names}, or a .py file; got {self.backend!r}"
            )
        if not self.kernel_file.is_file():
            raise SettingError(f"backend={self.backend}: there is no such file")

    def _check_speculation(self) -> None:
        require_choice("speculation", self.speculation, SPECULATIONS)
        require_integer("draft_tokens", self.draft_tokens, 1, MAX_DRAFT_TOKENS)
        require_integer("draft_branches", self.draft_branches, 1, MAX_DRAFT_BRANCHES)
        if not isinstance(self.draft_model, str | None):
            raise SettingError(
                f"draft_model must be a hub id or a folder; got {self.draft_model!r}"
            )
        if self.speculation == "draft" and not self.draft_model:
            raise SettingError("speculation=draft needs draft_model")
        if self.speculation != "none" and self.overlap:
            raise SettingError(
                "speculation does not work with overlap=true: a draft needs the last token"
            )

    def overlaps(self, on_gpu: bool) -> bool:
        """Return whether steps overlap. By default only a GPU's do: a CPU is busy computing."""
        if self.overlap is None:
            return on_gpu and self.speculation == "none"
        return self.overlap
