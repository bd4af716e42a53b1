"""OpenAI's response bodies, whole or as server-sent events."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator

from pydantic import JsonValue

from batchline.llm import LLM, RequestOutput
from batchline.serving.choices import ChatChoice, Choice, CompletionChoice
from batchline.serving.errors import ApiError, JsonObject
from batchline.serving.requests import Chat, Completion

PADDED_TO = 64  # characters, under `include_obfuscation`

Outputs = AsyncIterator[tuple[int, RequestOutput]]  # each with its prompt's index


class Reply:
    def __init__(self, body: Completion | Chat, llm: LLM) -> None:
        self._options = body.stream_options
        self._choices: list[Choice]
        if isinstance(body, Chat):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
            self._choices = [ChatChoice(body.stream)]
        else:
            prefix = "cmpl"
            kind = "text_completion"
            tokenizer = llm.require_tokenizer()
            self._choices = [CompletionChoice(i, body, tokenizer) for i in range(len(body.prompts))]
        # These spell out token after token, which would hold up the event loop.
        self._costly = isinstance(body, Completion) and (body.echo or body.logprobs is not None)
        self._head: JsonObject = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": llm.model,
        }

    async def whole(self, outputs: Outputs) -> JsonObject:
        last = {index: output async for index, output in outputs}
        choices: list[JsonValue] = [
            await self._advance(index, last[index]) for index in sorted(last)
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def events(self, outputs: Outputs) -> AsyncIterator[str]:
        options = self._options
        try:
            async for index, output in outputs:
                chunk: JsonObject = {**self._head, "choices": [await self._advance(index, output)]}
                if options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                yield _event(_padded(chunk) if options.include_obfuscation else chunk)
            if options.include_usage:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    async def _advance(self, index: int, output: RequestOutput) -> JsonObject:
        advance = self._choices[index].advance
        return await asyncio.to_thread(advance, output) if self._costly else advance(output)

    def _usage(self) -> JsonObject:
        outputs = [choice.sent for choice in self._choices if choice.sent]
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = sum(len(output.token_ids) for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }


def _padded(chunk: JsonObject) -> JsonObject:
    """So that a chunk's size does not give away the length of its token."""
    missing = -len(json.dumps(chunk)) % PADDED_TO
    return chunk | {"obfuscation": secrets.token_urlsafe(missing)[:missing]}


def _event(content: JsonObject) -> str:
    return f"data: {json.dumps(content)}\n\n"
