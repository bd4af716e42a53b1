"""A drain that is cut short tells every client, and logs no traceback."""

import json
import logging
import socket
import time

import openai
import pytest

from support.servers import ENDLESS, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.mark.parametrize(("drain_s", "signals"), [(0, 1), (1, 1), (300, 2)])
def test_every_open_request_ends_with_an_error(tiny_model, caplog, monkeypatch, drain_s, signals):
    with serving(tiny_model, drain_s=drain_s, max_num_seqs=1) as server:
        monkeypatch.setattr(logging.getLogger("uvicorn"), "propagate", True)
        submit = server.llm.executor.submit
        server.llm.executor.submit = lambda plan: time.sleep(0.02) or submit(plan)
        running = server.complete(stream=True, **ENDLESS)
        next(running)
        queued = server.complete(stream=True, **ENDLESS)
        unstreamed = server.send("/v1/completions", {"prompt": "x"})
        half_sent = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        half_sent.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        server.wait_for("requests_waiting", 2)
        for _ in range(signals):
            server.signal()
        for stream in (running, queued):
            with pytest.raises(openai.APIError, match="the server shut down"):
                list(stream)
        response = unstreamed.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (503, "server_shutdown")
        with half_sent:
            assert half_sent.recv(100) == b""
    assert [record.getMessage() for record in caplog.records] == [
        "The drain is over: ending 4 requests"
    ]
