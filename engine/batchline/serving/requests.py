"""OpenAI's request bodies. An option that we do not implement is refused unless it asks for nothing."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from batchline.checks import SettingError
from batchline.llm import LLM
from batchline.sampling_params import SamplingParams
from batchline.serving.errors import ApiError

MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), 1),
    **dict.fromkeys(
        ("frequency_penalty", "presence_penalty", "min_p", "min_tokens", "top_logprobs"), 0
    ),
    **dict.fromkeys(("echo", "logprobs", "store"), False),
    **{
        "suffix": "",
        "logit_bias": {},
        "tools": [],
        "tool_choice": "none",
        "response_format": {"type": "text"},
    },
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Strict):
    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 turn it off
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # a label, with no effect on the result

    def prepare(self, llm: LLM) -> tuple[list[int], SamplingParams]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            raise ApiError(
                400,
                f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters",
                "stop",
            )
        try:
            tokens = llm.check_prompt(self._prompt(llm))
            room = llm.executor.max_model_len - len(tokens)
            asked = (
                self.max_tokens
                if self.max_completion_tokens is None
                else self.max_completion_tokens
            )
            if asked is not None and asked > room:
                message = f"{len(tokens)} prompt tokens and {asked} more exceed the context of {llm.executor.max_model_len}"
                raise ApiError(400, message, "max_tokens", "context_length_exceeded")
            return tokens, SamplingParams(
                max_tokens=self._default_max_tokens(room) if asked is None else asked,
                top_k=None if self.top_k in (0, -1) else self.top_k,
                **self.model_dump(
                    include={"temperature", "top_p", "seed", "stop", "stop_token_ids", "ignore_eos"}
                ),
            )
        except SettingError as error:
            raise ApiError(400, str(error)) from None

    def _prompt(self, llm: LLM) -> str | list[int]:
        raise NotImplementedError

    def _default_max_tokens(self, room: int) -> int:
        return room


class Completion(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]

    def _prompt(self, llm: LLM) -> str | list[int]:
        prompt: Any = self.prompt
        if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
            prompt = [prompt]
        if len(prompt) > 1:
            raise ApiError(
                400,
                "several prompts in one request are not supported: send each on its own",
                "prompt",
            )
        single: str | list[int] = prompt[0]
        return single

    def _default_max_tokens(self, room: int) -> int:
        return min(16, room)


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | str
    name: str | None = None


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]

    def _prompt(self, llm: LLM) -> list[int]:
        turns = [
            message.model_dump(include={"name"}, exclude_none=True)
            | {
                "role": "system" if message.role == "developer" else message.role,
                "content": message.content
                if isinstance(message.content, str)
                else "\n".join(p.text for p in message.content),
            }
            for message in self.messages
        ]
        return llm.require_tokenizer().encode_chat(turns)


Body = TypeVar("Body", bound=Generation)


def parse_body(kind: type[Body], raw: bytes) -> Body:
    try:
        fields = json.loads(
            raw, object_hook=lambda fields: {key: x for key, x in fields.items() if x is not None}
        )
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    for name, neutral in NEUTRAL_VALUES.items():
        value = fields.pop(name, neutral)
        if value != neutral or isinstance(value, bool) != isinstance(
            neutral, bool
        ):  # logprobs=0 asks for them
            raise ApiError(
                400, f"{name} is not supported, other than as {json.dumps(neutral)}", name
            )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(
            str(part) for part in first["loc"] if "[" not in str(part) and part != "str"
        )
        cause = (
            "this option is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        )
        raise ApiError(400, f"{path}: {cause}", path) from None
