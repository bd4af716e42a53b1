"""OpenAI's response bodies, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from batchline.llm import RequestOutput
from batchline.serving.errors import ApiError
from batchline.serving.requests import StreamOptions


def _usage(output: RequestOutput) -> dict[str, int]:
    prompt, completion = len(output.prompt_token_ids), len(output.token_ids)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _finish_reason(output: RequestOutput) -> str | None:
    if output.finish_reason == "rejected":
        raise ApiError(400, output.error or "rejected")
    return output.finish_reason if output.finish_reason in (None, "stop") else "length"


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


class Reply:
    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def _body(
        self, streamed: bool, content: dict[str, Any], finish_reason: str | None
    ) -> dict[str, Any]:
        kind = (
            "text_completion"
            if not self._chat
            else "chat.completion.chunk"
            if streamed
            else "chat.completion"
        )
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"object": kind, "choices": [choice]}

    def whole(self, output: RequestOutput) -> dict[str, Any]:
        content = (
            {"message": {"role": "assistant", "content": output.text}}
            if self._chat
            else {"text": output.text}
        )
        return self._body(False, content, _finish_reason(output)) | {"usage": _usage(output)}

    async def events(
        self, outputs: AsyncIterator[RequestOutput], options: StreamOptions
    ) -> AsyncIterator[str]:
        sent, role = (
            0,
            {"role": "assistant"},
        )  # the role goes with the first token, so clients time a real one
        try:
            async for output in outputs:
                text, sent = output.text[sent:], len(output.text)
                body = self._body(
                    True,
                    {"delta": role | {"content": text}} if self._chat else {"text": text},
                    _finish_reason(output),
                )
                role = {}
                if options.include_usage:
                    body["usage"] = _usage(output) if options.continuous_usage_stats else None
                yield _event(body)
            if options.include_usage:
                yield _event(body | {"choices": [], "usage": _usage(output)})
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"
