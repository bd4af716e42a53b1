"""Runs the app under uvicorn, which on SIGTERM stops accepting and waits for open requests."""

import socket
from types import FrameType

import uvicorn

from batchline.checks import SettingError
from batchline.serving.app import create_app
from batchline.serving.async_engine import AsyncEngine
from batchline.serving.errors import JsonObject


def bind(host: str, port: int) -> socket.socket:
    """Not yet listening. A taken port is reported before the model loads."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise SettingError(
            f"--host {host} --port {port} cannot be bound: {error.strerror}"
        ) from None
    return listener


class Server(uvicorn.Server):
    def __init__(
        self,
        engine: AsyncEngine,
        api_key: str | None,
        max_body_bytes: int,
        drain_timeout_s: int,
        defaults: JsonObject | None = None,
    ) -> None:
        config = uvicorn.Config(
            create_app(engine, api_key, max_body_bytes, defaults),
            lifespan="off",
            log_level="warning",
            timeout_graceful_shutdown=drain_timeout_s,
        )
        super().__init__(config)
        self.engine = engine

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.start()
        try:
            await super().serve(sockets)
        finally:
            self.engine.stop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.engine.draining = True  # the end of the input, for a policy that wants full batches
        self.force_exit = self.should_exit  # a second signal does not wait
        self.should_exit = True
