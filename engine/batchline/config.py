import os
from dataclasses import dataclass
from pathlib import Path

from batchline.checks import (
    SettingError,
    require_choice,
    require_flags,
    require_integer,
    require_number,
)
from batchline.scheduling.config import SchedulerConfig
from batchline.scheduling.plan import Room

BACKENDS = ("auto", "triton", "cpu", "reference", "flash")
DTYPES = ("auto", "float32", "float16", "bfloat16")
KV_DTYPES = ("auto", "fp8", "int8")
SPECULATIONS = ("none", "ngram", "draft")
MOST_RANKS = 64
MOST_DRAFT_TOKENS = 32
MOST_DRAFT_BRANCHES = 16


@dataclass(frozen=True, kw_only=True)
class EngineConfig(SchedulerConfig):
    """Every keyword that `LLM` takes. docs/sweeps.md describes them."""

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
        require_integer("tensor_parallel", self.tensor_parallel)
        require_number("tensor_parallel", self.tensor_parallel, 1, MOST_RANKS)
        self._check_backend()
        object.__setattr__(self, "dtype", str(self.dtype or "auto").removeprefix("torch."))
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("kv_dtype", self.kv_dtype, KV_DTYPES)
        require_number("gpu_memory_fraction", self.gpu_memory_fraction, 0, 1, above=True)
        require_flags(
            self,
            "free_behind_window",
            "random_weights",
            "cuda_graphs",
            "mixed_kernel",
            "cascade",
            "profiler_ranges",
            "measure_activations",
        )
        if not isinstance(self.overlap, bool | None):
            raise SettingError(f"overlap must be true, false or null; got {self.overlap!r}")
        require_integer("seed", self.seed, 0)
        self._check_cascade()
        self._check_speculation()

    @property
    def guess_room(self) -> Room | None:
        if self.speculation == "none":
            return None
        return Room(tokens=self.draft_tokens * self.draft_branches, depth=self.draft_tokens)

    @property
    def drafts_trees(self) -> bool:
        return self.speculation != "none" and self.draft_branches > 1

    @property
    def drafting_model(self) -> str | None:
        """`draft_model` if it is used. A sweep over `speculation` sets it for every point."""
        return self.draft_model if self.speculation == "draft" else None

    @property
    def frees_blocks(self) -> bool:
        """A draft model shares the block tables, and its windows are not the target's."""
        return self.free_behind_window and self.speculation != "draft"

    @property
    def kernel_file(self) -> Path | None:
        return Path(self.backend).expanduser() if self.backend.endswith(".py") else None

    def _check_backend(self) -> None:
        if isinstance(self.backend, os.PathLike):
            object.__setattr__(self, "backend", os.fspath(self.backend))
        if self.backend in BACKENDS:
            return
        if not isinstance(self.backend, str) or self.kernel_file is None:
            raise SettingError(
                f"backend must be one of {', '.join(BACKENDS)}, or a .py file; got {self.backend!r}"
            )
        if not self.kernel_file.is_file():
            raise SettingError(f"backend={self.backend}: there is no such file")

    def _check_cascade(self) -> None:
        if self.cascade and self.mixed_kernel:
            raise SettingError("cascade and mixed_kernel cannot both be on: each takes the decodes")
        if self.cascade and (self.backend == "flash" or self.kernel_file):
            raise SettingError(
                f"cascade needs backend=triton, cpu or reference; got backend={self.backend}"
            )

    def _check_speculation(self) -> None:
        require_choice("speculation", self.speculation, SPECULATIONS)
        require_integer("draft_tokens", self.draft_tokens)
        require_number("draft_tokens", self.draft_tokens, 1, MOST_DRAFT_TOKENS)
        require_integer("draft_branches", self.draft_branches)
        require_number("draft_branches", self.draft_branches, 1, MOST_DRAFT_BRANCHES)
        if isinstance(self.draft_model, os.PathLike):
            object.__setattr__(self, "draft_model", os.fspath(self.draft_model))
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
        """By default only a GPU, real or simulated, overlaps: a CPU is busy while it computes."""
        if self.overlap is None:
            return on_gpu and self.speculation == "none"
        return self.overlap
