"""Clients that stall are bounded in number and in time, and lock nobody out."""

import json
import select
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from batchline.serving.connections import ClientLimits
from support.servers import serving

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n"
PATIENCE_S = 30
LONG_REPLY = {"prompt": [[1] * 1000] * 2, "echo": True, "logprobs": 20, "max_tokens": 0}


@pytest.fixture
def connect():
    with ExitStack() as sockets:

        def connect(server, sent=b""):
            client = sockets.enter_context(socket.socket())
            client.settimeout(PATIENCE_S)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", server.port))
            client.sendall(sent)
            return client

        yield connect


@pytest.fixture(scope="module")
def impatient(tiny_model):
    with serving(tiny_model, max_body_bytes=2**18, limits=ClientLimits(timeout_s=1)) as server:
        yield server


def post(body, length=None):
    return HEAD + b"Content-Length: %d\r\n\r\n" % (length or len(body)) + body


def until_closed(client):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := client.recv(2**16):
            received += chunk
    return received


def closed(clients):
    return select.select(clients, [], [], 0)[0]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_client_that_stalls_anywhere_is_dropped(impatient, connect):
    whole = b'{"prompt": "a"}'
    replies = {
        b"": b"",
        HEAD: b"",
        post(b" " * 200_000, length=200_001): b"HTTP/1.1 408",
        post(whole, length=99): b"HTTP/1.1 408",
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n": b"HTTP/1.1 408",
        post(b"{", length=10**9): b"HTTP/1.1 413",
        b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n" + HEAD: b"HTTP/1.1 200",
    }
    answered = impatient.metric("ttft_seconds_count")
    clients = [connect(impatient, sent) for sent in replies]
    assert [until_closed(client)[:12] for client in clients] == list(replies.values())
    assert impatient.metric("ttft_seconds_count") == answered


@pytest.mark.parametrize("start", [HEAD + b"Name: ", post(b"", 9999), post(b"", 10**9)])
def test_a_drip_earns_no_time(impatient, connect, start):
    client = connect(impatient, start)
    with pytest.raises(ConnectionError):
        wait_until(lambda: client.sendall(b"a"))


def test_a_steady_upload_and_a_slow_engine_may_outlast_the_timeout(impatient, monkeypatch):
    def body():
        for _ in range(15):
            time.sleep(0.1)
            yield b" " * 8192
        yield b'{"prompt": "a", "max_tokens": 1}'

    submit = impatient.llm.executor.submit
    monkeypatch.setattr(
        impatient.llm.executor, "submit", lambda plan: time.sleep(1.5) or submit(plan)
    )
    assert impatient.fetch("/v1/completions", body())[0] == 200


@pytest.mark.parametrize(
    "limits", [ClientLimits(timeout_s=1), ClientLimits(timeout_s=600, buffered_bytes=2**16)]
)
def test_a_reply_that_is_never_read_is_dropped(tiny_model, connect, limits):
    with serving(tiny_model, limits=limits) as server:
        client = connect(server, post(json.dumps(LONG_REPLY | {"stream": True}).encode()))
        wait_until(lambda: server.connections)
        wait_until(lambda: not server.connections)
        received = until_closed(client)
        assert received.startswith(b"HTTP/1.1 200") and b"[DONE]" not in received
        status, text = server.fetch("/v1/completions", LONG_REPLY)
        assert status == 200 and len(json.loads(text)["choices"]) == 2


def test_stalled_uploads_make_way_for_one_that_moves(tiny_model, connect):
    limits = ClientLimits(timeout_s=600, buffered_bytes=2**20)
    with serving(tiny_model, max_body_bytes=2**18, limits=limits) as server:
        stalled = [connect(server, post(b" " * 250_000, length=250_001)) for _ in range(12)]
        wait_until(lambda: len(closed(stalled)) == 8)  # four fit
        body = b" " * 250_000 + b'{"prompt": "a", "max_tokens": 1}'
        assert server.fetch("/v1/completions", body)[0] == 200
        assert until_closed(stalled[0]).startswith(b"HTTP/1.1 429")
        for client in stalled:
            client.close()


def test_idle_connections_make_way_and_running_requests_do_not(tiny_model, connect):
    limits = ClientLimits(timeout_s=600, spare_connections=4)
    with serving(tiny_model, max_num_seqs=2, max_queue=0, policy="static", limits=limits) as server:
        body = {"prompt": "a", "max_tokens": 1}
        waiting = server.send("/v1/completions", body)  # for a second request, to fill its batch
        server.wait_for("requests_waiting", 1)
        idle = [connect(server) for _ in range(20)]
        wait_until(lambda: len(closed(idle)) == 15)
        assert server.fetch("/v1/completions", body)[0] == waiting.getresponse().status == 200
