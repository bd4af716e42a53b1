"""The HTTP routes."""

import asyncio
import hmac
import json
import time
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from batchline.serving.async_engine import AsyncEngine, Ticket
from batchline.serving.errors import ApiError, JsonObject
from batchline.serving.intake import Intake
from batchline.serving.jobs import Job, make_jobs
from batchline.serving.requests import Chat, Completion, parse_body
from batchline.serving.responses import Reply


def _json(content: JsonObject, status: int = 200) -> Response:
    return Response(
        content=json.dumps(content),
        status_code=status,
        headers={"Retry-After": "1"} if status == 429 else None,
        media_type="application/json",
    )


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    if not isinstance(error, ApiError):
        error = ApiError(500, f"{type(error).__name__}: {error}")
    return _json(error.body(), error.status)


async def _read_body(request: Request, limit: int) -> bytes:
    """`connections.py` bounds how long this takes, and what all such bodies hold together."""
    too_large = f"the body may hold at most {limit:,} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise ApiError(413, too_large)
        return bytes(body)
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    finally:
        body.clear()  # an error's traceback keeps this frame until the next collection


def create_app(
    engine: AsyncEngine,
    api_key: str | None,
    max_body_bytes: int,
    defaults: JsonObject | None = None,
) -> FastAPI:
    model = engine.llm.model
    model_entry: JsonObject = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "batchline",
        "max_model_len": engine.llm.executor.max_model_len,
    }
    intake = Intake(most_waiting=engine.most_open)
    watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly

    app = FastAPI(openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    def authorise(request: Request) -> None:
        if not api_key:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def abort_on_disconnect(request: Request, tickets: list[Ticket]) -> None:
        """A request that is queued, or not streamed, sends nothing that would reveal one."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        engine.abort(tickets)

    def require_served(name: str | None) -> None:
        if name not in (None, model):
            message = f"model {name!r} is not served here; {model!r} is"
            raise ApiError(404, message, param="model", code="model_not_found")

    def prepare(kind: type[Completion | Chat], raw: bytes) -> tuple[Completion | Chat, list[Job]]:
        body = parse_body(kind, raw, defaults)
        require_served(body.model)
        return body, make_jobs(body, engine.llm, most_prompts=engine.most_open)

    async def generate(request: Request, kind: type[Completion | Chat]) -> Response:
        authorise(request)
        raw = await _read_body(request, max_body_bytes)
        engine.check_room()  # before the work of parsing and tokenising
        body, jobs = await intake.run(partial(prepare, kind, raw), len(raw))
        reply = Reply(body, engine.llm)
        tickets = engine.submit(jobs)
        watcher = asyncio.create_task(abort_on_disconnect(request, tickets))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.discard)
        outputs = engine.outputs(tickets)
        if body.stream:
            return StreamingResponse(
                reply.events(outputs),
                media_type="text/event-stream",
                headers={"Cache-Control": "no-cache"},
            )
        return _json(await reply.whole(outputs))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, Completion)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, Chat)

    @app.get("/v1/models")
    @app.get("/v1/models/")
    async def list_models(request: Request) -> Response:
        authorise(request)
        return _json({"object": "list", "data": [model_entry]})

    @app.get("/v1/models/{name:path}")  # hub ids and folders hold slashes
    async def retrieve_model(request: Request, name: str) -> Response:
        authorise(request)
        require_served(name)
        return _json(model_entry)

    @app.get("/health")
    async def health() -> Response:
        return _json(engine.failure.body(), 503) if engine.failure else _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
