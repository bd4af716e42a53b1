"""From a request's body to the engine's inputs. Cheap checks come before costly work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from batchline.checks import SettingError
from batchline.llm import LLM
from batchline.sampling_params import SamplingParams
from batchline.serving.errors import ApiError
from batchline.serving.requests import Chat, Completion, Generation

MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_STOP_IDS = 1024
MAX_PROMPT_LOGPROBS = 2**19  # in one reply, alternatives included
COMPLETION_TOKENS = 16  # OpenAI's default
PIECE_CHARACTERS = 8192
TOKENS_PER_CUT = 64  # far more than cutting a word or a special token in two can add


class Job(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    chat: bool = False


def make_jobs(body: Completion | Chat, llm: LLM, most_prompts: int) -> list[Job]:
    """One for each prompt."""
    try:
        params = _shared_params(body)
        if isinstance(body, Chat):
            return [_chat_job(body, params, llm)]
        return _completion_jobs(body, params, llm, most_prompts)
    except SettingError as error:
        raise ApiError(400, str(error)) from None


def _shared_params(body: Generation) -> SamplingParams:
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        message = f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_CHARACTERS} characters"
        raise ApiError(400, message, param="stop")
    if len(body.stop_token_ids) > MAX_STOP_IDS:
        message = f"stop_token_ids takes at most {MAX_STOP_IDS:,} ids"
        raise ApiError(400, message, param="stop_token_ids")
    return SamplingParams(
        temperature=body.temperature,
        top_k=None if body.top_k in (0, -1) else body.top_k,
        top_p=body.top_p,
        seed=body.seed,
        stop=[stop for stop in stops if stop],
        stop_token_ids=body.stop_token_ids,
        ignore_eos=body.ignore_eos,
    )


def _chat_job(body: Chat, params: SamplingParams, llm: LLM) -> Job:
    tokenizer = llm.require_tokenizer()
    text = tokenizer.render_chat([message.for_template() for message in body.messages])
    _refuse_long_text(text, llm)
    prompt = _check(tokenizer.encode(text, add_special_tokens=False), llm)
    context = llm.executor.max_model_len
    max_tokens = _max_tokens(body.tokens_asked, len(prompt), context, default=context)
    return Job(prompt, replace(params, max_tokens=max_tokens), chat=True)


def _completion_jobs(
    body: Completion, params: SamplingParams, llm: LLM, most_prompts: int
) -> list[Job]:
    if len(body.prompts) > most_prompts:
        message = f"prompt holds {len(body.prompts)} prompts; at most {most_prompts} can be open"
        raise ApiError(400, message, param="prompt")
    prompts = [_check(prompt, llm) for prompt in body.prompts]
    params = replace(params, logprobs=body.logprobs)
    if body.echo and body.logprobs is not None:
        _refuse_too_many_logprobs(prompts, body.logprobs)
        params = replace(params, prompt_logprobs=body.logprobs)
    # The engine always samples. The reply leaves that token out.
    asked = 1 if body.only_echoes else body.tokens_asked
    context = llm.executor.max_model_len
    limits = [_max_tokens(asked, len(each), context, default=COMPLETION_TOKENS) for each in prompts]
    return [
        Job(prompt, replace(params, max_tokens=limit))
        for prompt, limit in zip(prompts, limits, strict=True)
    ]


def _check(prompt: str | list[int], llm: LLM) -> list[int]:
    if isinstance(prompt, str):
        _refuse_long_text(prompt, llm)
    elif cause := llm.engine.scheduler.limits.rejection(len(prompt)):
        raise SettingError(cause)
    return llm.check_prompt(prompt)


def _refuse_long_text(text: str, llm: LLM) -> None:
    """Tokenising takes over 100 bytes a character. So count in pieces, and stop at the context."""
    context = llm.executor.max_model_len
    if len(text) <= max(context, PIECE_CHARACTERS):
        return
    tokenizer = llm.require_tokenizer()
    at_least = 0
    for start in range(0, len(text), PIECE_CHARACTERS):
        piece = tokenizer.encode(text[start : start + PIECE_CHARACTERS], add_special_tokens=False)
        at_least += len(piece) - TOKENS_PER_CUT
        if at_least >= context:
            message = f"the prompt's {len(text):,} characters exceed the {context}-token context"
            raise ApiError(400, message, code="context_length_exceeded")


def _refuse_too_many_logprobs(prompts: Sequence[list[int]], alternatives: int) -> None:
    wanted = sum(map(len, prompts)) * (1 + alternatives)
    if wanted > MAX_PROMPT_LOGPROBS:
        message = (
            f"echo with logprobs={alternatives} asks for {wanted:,} log-probabilities, and a reply "
            f"holds at most {MAX_PROMPT_LOGPROBS:,}: send fewer prompts, or lower logprobs"
        )
        raise ApiError(400, message, param="logprobs")


def _max_tokens(asked: int | None, prompt_length: int, context: int, default: int) -> int:
    room = context - prompt_length
    if asked is None:
        return min(default, room)
    if asked > room:
        raise ApiError(
            400,
            f"{prompt_length} prompt tokens and {asked} more exceed the context of {context}",
            param="max_tokens",
            code="context_length_exceeded",
        )
    return asked
