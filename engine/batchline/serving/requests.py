"""OpenAI's request bodies. An option that we lack is refused, unless it asks for nothing."""

import json
from typing import Annotated, Literal, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from batchline.checks import SettingError
from batchline.llm import LLM
from batchline.sampling_params import SamplingParams
from batchline.serving.errors import ApiError, JsonObject

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
NEUTRAL_VALUES: JsonObject = {
    "n": 1,
    "best_of": 1,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "min_p": 0,
    "min_tokens": 0,
    "top_logprobs": 0,
    "echo": False,
    "logprobs": False,
    "store": False,
    "suffix": "",
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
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
            message = f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters"
            raise ApiError(400, message, param="stop")
        try:
            tokens = llm.check_prompt(self._prompt(llm))
            params = SamplingParams(
                max_tokens=self._max_tokens(len(tokens), llm.executor.max_model_len),
                temperature=self.temperature,
                top_k=None if self.top_k in (0, -1) else self.top_k,
                top_p=self.top_p,
                seed=self.seed,
                stop=self.stop,
                stop_token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
            )
        except SettingError as error:
            raise ApiError(400, str(error)) from None
        return tokens, params

    def _max_tokens(self, prompt_length: int, context: int) -> int:
        room = context - prompt_length
        asked = self.max_completion_tokens
        if asked is None:
            asked = self.max_tokens
        if asked is None:
            return self._default_max_tokens(room)
        if asked > room:
            raise ApiError(
                400,
                f"{prompt_length} prompt tokens and {asked} more exceed the context of {context}",
                param="max_tokens",
                code="context_length_exceeded",
            )
        return asked

    def _prompt(self, llm: LLM) -> str | list[int]:
        raise NotImplementedError

    def _default_max_tokens(self, room: int) -> int:
        return room


class Completion(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]

    def _prompt(self, llm: LLM) -> str | list[int]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return cast(str | list[int], self.prompt)
        if len(self.prompt) > 1:
            message = "several prompts in one request are not supported: send each on its own"
            raise ApiError(400, message, param="prompt")
        return self.prompt[0]

    def _default_max_tokens(self, room: int) -> int:
        return min(16, room)


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | str
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        content = self.content
        if not isinstance(content, str):
            content = "\n".join(part.text for part in content)
        turn = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return turn if self.name is None else {"name": self.name, **turn}


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1)]

    def _prompt(self, llm: LLM) -> list[int]:
        turns = [message.for_template() for message in self.messages]
        return llm.require_tokenizer().encode_chat(turns)


Body = TypeVar("Body", bound=Generation)


def parse_body(kind: type[Body], raw: bytes, defaults: JsonObject | None = None) -> Body:
    try:
        fields = json.loads(raw, object_hook=_without_nulls)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    for name, neutral in NEUTRAL_VALUES.items():
        value = fields.pop(name, neutral)
        same_kind = isinstance(value, bool) == isinstance(neutral, bool)  # logprobs=0 asks for them
        if value != neutral or not same_kind:
            message = f"{name} is not supported, other than as {json.dumps(neutral)}"
            raise ApiError(400, message, param=name)
    try:
        return kind.model_validate((defaults or {}) | fields)
    except ValidationError as error:
        raise _first_problem(error) from None


def _without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _first_problem(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    # pydantic also names the members of a union, such as `str` and `list[int]`.
    parts = [str(part) for part in first["loc"] if "[" not in str(part) and part != "str"]
    path = ".".join(parts)
    cause = "this option is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    return ApiError(400, f"{path}: {cause}", param=path)
