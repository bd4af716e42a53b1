"""The settings that the scheduler reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchline.checks import (
    SettingError,
    make_fields_plain,
    require_choice,
    require_flags,
    require_integer,
    require_number,
)
from batchline.scheduling.plan import Lookahead

KV_ADMISSIONS = ("paged", "reserve", "reserve_max")


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    block_size: int = 16
    chunk_size: int | None = 256
    max_num_seqs: int = 16
    policy: str | type = "continuous"
    policy_args: Mapping[str, Any] = field(default_factory=dict, hash=False)
    kv_admission: str = "paged"
    prefix_caching: bool = False
    prefill_first: bool = False
    # These three apply to policies that run whole batches.
    pad_batches: bool = True
    stream_early: bool = False
    batch_timeout_ms: float = 50.0

    def __post_init__(self) -> None:
        make_fields_plain(self)
        require_integer("block_size", self.block_size)
        require_integer("chunk_size", self.chunk_size, optional=True)
        require_integer("max_num_seqs", self.max_num_seqs)
        if not isinstance(self.policy_args, Mapping):
            raise SettingError(f"policy_args must map names to values; got {self.policy_args!r}")
        require_choice("kv_admission", self.kv_admission, KV_ADMISSIONS)
        require_flags(self, "prefix_caching", "prefill_first", "pad_batches", "stream_early")
        require_number("batch_timeout_ms", self.batch_timeout_ms, 0)

    @property
    def max_lookahead(self) -> Lookahead | None:
        """Return the most lookahead slots that a request may get in a step, if it speculates."""
        return None

    @property
    def slots(self) -> int:
        """Return how many requests may run: at most a step's tokens, so that each progresses."""
        return min(self.max_num_seqs, self.chunk_size or self.max_num_seqs)
