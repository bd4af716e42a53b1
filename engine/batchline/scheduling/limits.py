"""How long a request may grow, and how much of that it reserves when it is admitted."""

from dataclasses import dataclass

from batchline.checks import SettingError
from batchline.scheduling.request import Request


@dataclass(frozen=True)
class LengthLimits:
    context: int  # the model's, or max_model_len
    capacity: int  # tokens that the whole KV pool holds
    kv_admission: str

    def __post_init__(self) -> None:
        if self.kv_admission == "reserve_max" and self.context > self.capacity:
            raise SettingError(
                f"kv_admission=reserve_max needs {self.context} tokens for one request, but the "
                f"pool holds {self.capacity}: raise num_blocks or lower max_model_len"
            )

    def rejection(self, length: int) -> str | None:
        """Why a prompt of this length could never run."""
        if length == 0:
            return "the prompt is empty"
        if length >= self.context:
            return f"the prompt's {length} tokens leave no room in the context of {self.context}"
        if length > self.capacity:
            return f"the prompt's {length} tokens exceed the KV pool's {self.capacity}"
        return None

    def reservation(self, tokens: int, tokens_left: int) -> int:
        """In tokens. Even paging takes the whole prompt, or admission and preemption can cycle."""
        wanted = {"paged": tokens, "reserve": tokens + tokens_left, "reserve_max": self.context}
        return min(wanted[self.kv_admission], self.context, self.capacity)

    def longest(self, request: Request) -> int:
        """The length at which it must end. Its last token is never computed, so needs no slot."""
        return min(len(request.prompt) + request.params.max_tokens, self.context, self.capacity + 1)

    def finish_at_limit(self, request: Request) -> None:
        if len(request.output) == request.params.max_tokens or request.num_tokens == self.context:
            request.finish_reason = "length"
        else:
            request.finish_reason = "kv_exhausted"
            request.error = f"the request outgrew the whole KV pool of {self.capacity} tokens"
