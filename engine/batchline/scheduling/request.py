from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from batchline.sampling_params import SamplingParams


@dataclass(slots=True, eq=False)
class Request:
    """There are no prefill and decode phases: `num_computed` chases `num_tokens`."""

    id: int
    prompt: Sequence[int]
    params: SamplingParams
    arrival: float = 0.0
    stops_at: Callable[[int], bool] | None = None  # is handed each sampled token, once

    output: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(
        default_factory=list
    )  # per token: it, then the alternatives
    token_times: "array[float]" = field(
        default_factory=lambda: array("d")
    )  # when each was released
    finish_reason: str | None = None  # stop, length, kv_exhausted, aborted or rejected
    error: str | None = None
    first_scheduled: float | None = None
    preemptions: int = 0

    num_tokens: int = field(init=False)  # prompt and output
    num_computed: int = 0  # tokens whose keys and values are in `blocks`
    most_computed: int = 0  # before any preemption; computing these again is waste
    blocks: tuple[int, ...] = ()
    block_hashes: list[bytes] = field(default_factory=list)
    filler_due: int = 0  # padding still to compute
    filler_done: int = 0  # padding that stands after the real tokens

    def __post_init__(self) -> None:
        self.num_tokens = len(self.prompt)

    def tokens(self, start: int, end: int) -> list[int]:
        boundary = len(self.prompt)
        generated = self.output[max(0, start - boundary) : max(0, end - boundary)]
        return [*self.prompt[start:end], *generated] if start < boundary else generated

    @property
    def is_decoding(self) -> bool:
        """All that is left to compute is the newest sampled token."""
        return bool(self.output) and self.num_tokens - self.num_computed == 1
