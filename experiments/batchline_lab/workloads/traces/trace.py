"""What the reader returns."""

from typing import NamedTuple


class TraceRequest(NamedTuple):
    time: float | None  # in seconds; a later turn has its session's
    input_len: int
    output_len: int | None  # None where the trace does not say
    hashes: tuple[int, ...] = ()
    prompt: str | tuple[int, ...] | None = None
    reply: str | None = None  # its token count is the output length
    # For a later turn of the request before: the wait after that one's answer.
    # Its length, hashes and prompt are then only what it adds.
    think_s: float | None = None
    after_s: float = 0.0  # a later turn is not sent sooner than this after its session's first


class Trace(NamedTuple):
    format: str
    requests: list[TraceRequest]  # in order of time, which starts at 0, or is None throughout
    hash_tokens: int
    account: tuple[str, ...] = ()  # of how the file was understood; it quotes nothing from it

    def has_text(self) -> bool:
        return any(isinstance(request.prompt, str) for request in self.requests)
