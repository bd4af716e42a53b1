"""OpenAI's response bodies, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator

from batchline.llm import RequestOutput
from batchline.serving.errors import ApiError, JsonObject
from batchline.serving.requests import StreamOptions


class Reply:
    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        prefix = "chatcmpl" if chat else "cmpl"
        self._head: JsonObject = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, output: RequestOutput) -> JsonObject:
        if self._chat:
            message: JsonObject = {"role": "assistant", "content": output.text}
            body = self._body("chat.completion", {"message": message}, output)
        else:
            body = self._body("text_completion", {"text": output.text}, output)
        return body | {"usage": _usage(output)}

    async def events(
        self,
        outputs: AsyncIterator[RequestOutput],
        options: StreamOptions,
    ) -> AsyncIterator[str]:
        sent: str | None = None
        try:
            async for output in outputs:
                body = self._chunk(output, sent)
                sent = output.text
                if options.include_usage:
                    body["usage"] = _usage(output) if options.continuous_usage_stats else None
                yield _event(body)
            if options.include_usage:
                yield _event(body | {"choices": [], "usage": _usage(output)})
        except ApiError as error:
            yield _event(error.body())
        yield "data: [DONE]\n\n"

    def _chunk(self, output: RequestOutput, sent: str | None) -> JsonObject:
        text = output.text[len(sent or "") :]
        if not self._chat:
            return self._body("text_completion", {"text": text}, output)
        delta: JsonObject = {"content": text}
        if sent is None:  # the role goes with the first token, so that clients time a real one
            delta = {"role": "assistant", **delta}
        return self._body("chat.completion.chunk", {"delta": delta}, output)

    def _body(self, kind: str, content: JsonObject, output: RequestOutput) -> JsonObject:
        choice: JsonObject = {
            "index": 0,
            **content,
            "logprobs": None,
            "finish_reason": _finish_reason(output),
        }
        return self._head | {"object": kind, "choices": [choice]}


def _usage(output: RequestOutput) -> JsonObject:
    prompt = len(output.prompt_token_ids)
    completion = len(output.token_ids)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _finish_reason(output: RequestOutput) -> str | None:
    if output.finish_reason == "rejected":
        raise ApiError(400, output.error or "rejected")
    return output.finish_reason if output.finish_reason in (None, "stop") else "length"


def _event(content: JsonObject) -> str:
    return f"data: {json.dumps(content)}\n\n"
