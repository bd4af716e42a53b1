"""The HTTP routes."""

import asyncio
import hmac
import json
import time
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from batchline.serving.async_engine import AsyncEngine, Ticket
from batchline.serving.errors import ApiError
from batchline.serving.requests import Chat, Completion, Generation, parse_body
from batchline.serving.responses import Reply


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(
        json.dumps(content),
        status,
        {"Retry-After": "1"} if status == 429 else None,
        "application/json",
    )


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    if not isinstance(error, ApiError):
        error = ApiError(500, f"{type(error).__name__}: {error}")
    return _json(error.body(), error.status)


async def _read_body(request: Request, limit: int) -> bytes:
    too_large, body = ApiError(413, f"the body may hold at most {limit:,} bytes"), bytearray()
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    return bytes(body)


def create_app(engine: AsyncEngine, api_key: str | None, max_body_bytes: int) -> FastAPI:
    model, started, watchers = engine.llm.model, int(time.time()), set[asyncio.Task[None]]()

    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def abort_on_disconnect(request: Request, ticket: Ticket) -> None:
        """A request that is queued, or not streamed, sends nothing that could fail and reveal a disconnect."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        engine.abort(ticket)

    async def generate(request: Request, kind: type[Generation]) -> Response:
        authorise(request)
        body = parse_body(kind, await _read_body(request, max_body_bytes))
        if body.model not in (None, model):
            raise ApiError(
                404,
                f"model {body.model!r} is not served here; {model!r} is",
                "model",
                "model_not_found",
            )
        engine.check_room()  # before the work of tokenising
        ticket = engine.submit(*await asyncio.to_thread(body.prepare, engine.llm))
        watchers.add(watcher := asyncio.create_task(abort_on_disconnect(request, ticket)))
        watcher.add_done_callback(watchers.discard)
        reply, outputs = Reply(model, chat=kind is Chat), engine.outputs(ticket)
        if body.stream:
            events = reply.events(outputs, body.stream_options)
            return StreamingResponse(
                events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
            )
        async for output in outputs:
            last = output
        return _json(reply.whole(last))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, Completion)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, Chat)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        authorise(request)
        entry = {"id": model, "object": "model", "created": started, "owned_by": "batchline"}
        return _json(
            {
                "object": "list",
                "data": [entry | {"max_model_len": engine.llm.executor.max_model_len}],
            }
        )

    @app.get("/health")
    async def health() -> Response:
        return _json(engine.failure.body(), 503) if engine.failure else _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
