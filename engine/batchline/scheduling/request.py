from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from batchline.sampling_params import SamplingParams
from batchline.scheduling.plan import UNKNOWN, Span

FinishReason = Literal["stop", "length", "kv_exhausted", "aborted", "rejected"]


@dataclass(slots=True, eq=False)
class Request:
    """There are no prefill and decode phases: two counts chase `num_tokens`.

    Planning moves `num_scheduled` on. Committing moves `num_computed` after it.
    """

    id: int  # unique among a scheduler's requests
    prompt: Sequence[int]
    params: SamplingParams
    arrival: float = 0.0
    stops_at: Callable[[int], bool] | None = None  # is handed each new token, once

    # What has happened. No executor writes here: results arrive through `Scheduler.commit`.
    prompt_length: int = field(init=False)
    num_tokens: int = field(init=False)  # prompt and output
    num_computed: int = 0  # tokens whose keys and values are in `blocks`
    misplaced: int = 0  # right guesses that its last step left to be computed again
    output: list[int] = field(default_factory=list)
    logprobs: list[Mapping[int, float]] = field(default_factory=list)
    prompt_logprobs: list[Mapping[int, float]] = field(default_factory=list)  # from token 1 on
    token_times: "array[float]" = field(default_factory=lambda: array("d"))  # of their release
    finish_reason: FinishReason | None = None
    error: str | None = None

    # What the scheduler has set aside for it.
    num_scheduled: int = 0  # those computed, and those in plans that are not yet committed
    priority: float = 0.0  # when it last joined the queue
    longest: int = 0  # the length at which it must end
    blocks: tuple[int, ...] = ()
    num_slots: int = 0  # the tokens that `blocks` reach
    block_hashes: list[bytes] = field(default_factory=list)
    first_scheduled: float | None = None
    cached_tokens: int = 0  # what the prefix cache gave it when it was last seated
    preemptions: int = 0
    most_computed: int = 0  # before any preemption; computing these again is waste

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt)
        self.num_tokens = self.prompt_length

    @property
    def is_decoding(self) -> bool:
        """All that is left to schedule is what its last step gave it."""
        return self.num_scheduled >= max(self.prompt_length, self.num_tokens - 1 - self.misplaced)

    @property
    def is_scoring(self) -> bool:
        """Some prompt token still lacks the log-probability that was asked for."""
        asked = self.params.prompt_logprobs is not None
        return asked and len(self.prompt_logprobs) < self.prompt_length - 1

    @property
    def tokens_left(self) -> int:
        return self.params.max_tokens - len(self.output)

    def tokens(self, start: int, end: int) -> tuple[int, ...]:
        prompt_length = self.prompt_length
        if start >= prompt_length:
            return tuple(self.output[start - prompt_length : end - prompt_length])
        return (*self.prompt[start:end], *self.output[: max(0, end - prompt_length)])

    def schedule(self, count: int) -> Span:
        """The span of its next `count` tokens, for which it must already have blocks."""
        start = self.num_scheduled
        end = start + count
        recomputed = min(count, self.most_computed - start) if start < self.most_computed else 0
        self.num_scheduled = end
        return Span(
            request_id=self.id,
            tokens=self.tokens(start, end) if end <= self.num_tokens else (UNKNOWN,) * count,
            positions=range(start, end),
            start=start,
            blocks=self.blocks,
            sample_at=count - 1 if count and end >= self.num_tokens else None,
            params=self.params,
            prompt_length=self.prompt_length,
            useful=count - recomputed,
            recomputed=recomputed,
            targets=tuple(self.prompt[start + 1 : end + 1]) if self.is_scoring else (),
        )

    def schedule_decode(self) -> Span | None:
        """`schedule(1)`, if that is of its newest output and needs no block. Most spans are."""
        start = self.num_scheduled
        if start >= self.num_slots or start < self.most_computed:
            return None
        if self.num_tokens <= start < self.longest - 1:  # a step in flight samples it
            token = UNKNOWN
        elif start == self.num_tokens - 1 and self.output:
            token = self.output[-1]
        else:
            return None
        self.num_scheduled = start + 1
        fields = (
            self.id,
            (token,),
            range(start, start + 1),
            start,
            self.blocks,
            0,  # sample_at
            self.params,
            self.prompt_length,
            1,  # useful
            0,  # recomputed
            (),  # targets
            None,  # guesses
        )
        return tuple.__new__(Span, fields)  # a third of the cost of Span(...)

    def roll_back(self) -> None:
        """Forget whatever was scheduled and not committed."""
        self.num_scheduled = self.num_computed

    def start_over(self) -> None:
        """After its scheduler was reset. It keeps the tokens that were released, and no block."""
        released = len(self.token_times)
        if released < len(self.output) and self.finish_reason != "aborted":
            self.finish_reason = None
            self.error = None
            del self.output[released:]
        del self.logprobs[len(self.output) :]
        self.num_tokens = self.prompt_length + len(self.output)
        self.num_computed = 0
        self.num_scheduled = 0
        self.blocks = ()
        self.num_slots = 0
        self.block_hashes.clear()

    def release_tokens(self, now: float) -> None:
        held_back = len(self.output) - len(self.token_times)
        if held_back == 1:
            self.token_times.append(now)
        else:
            self.token_times.extend([now] * held_back)
