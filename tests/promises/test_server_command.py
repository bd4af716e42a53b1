"""The installed server, started with every released flag and asked on every released route."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

EVERY_FLAG = """
    --host 127.0.0.1 --port 0 --max-queue 4 --max-body-bytes 5000 --drain-timeout 5
    --block-size 8 --chunk-size 32 --max-num-seqs 2 --num-blocks 64 --max-model-len 256
    --policy dynamic --kv-admission reserve --prefix-caching --prefill-first --no-pad-batches
    --stream-early --batch-timeout-ms 1 --backend reference --dtype float32 --kv-dtype auto
    --gpu-memory-fraction 0.5 --no-random-weights --no-cuda-graphs --profiler-ranges
    --no-measure-activations --seed 1 --api-key from-the-flag
""".split()
EVERY_OPTION = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 4,
    "seed": 1,
    "stop": ["never said"],
    "stop_token_ids": [1000],
    "ignore_eos": True,
    "n": 1,
}
METRICS = """
    requests_waiting requests_running requests_finished_total kv_blocks kv_blocks_in_use
    ttft_seconds itl_seconds
""".split()


@pytest.fixture
def process(tiny_model):
    command = [
        Path(sys.executable).with_name("batchline-serve"),
        "--model",
        tiny_model,
        *EVERY_FLAG,
    ]
    environment = os.environ | {"BATCHLINE_API_KEY": "from-the-environment"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        yield server
        server.kill()


def fetch(address, route, body=None, key="from-the-flag", once_begun=lambda: None):
    assert address.startswith("127.0.0.1:")
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request(
            method="GET" if body is None else "POST",
            url=route,
            body=body and json.dumps(body),
            headers={"Authorization": f"Bearer {key}"},
        )
        response = connection.getresponse()
        once_begun()
        return response.status, response.read().decode()


def test_every_route_answers_and_sigterm_drains(process, tiny_model):
    address = process.stdout.readline().rpartition("http://")[2].strip()
    assert fetch(address, "/health")[0] == 200
    assert json.loads(fetch(address, "/v1/models")[1])["data"][0]["id"] == tiny_model
    assert fetch(address, "/v1/models", key="from-the-environment")[0] == 401
    assert fetch(address, "/v1/completions", {"prompt": "x" * 6000})[0] == 413

    completion = {"model": tiny_model, "prompt": [1, 2], "max_tokens": 3} | EVERY_OPTION
    answer = json.loads(fetch(address, "/v1/completions", completion)[1])
    assert answer["usage"]["completion_tokens"] == 3
    assert answer["choices"][0]["finish_reason"] == "length"

    chat = EVERY_OPTION | {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}],
        "max_completion_tokens": 4,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    }
    *events, done = fetch(address, "/v1/chat/completions", chat)[1].strip().split("\n\n")
    assert done == "data: [DONE]"
    assert json.loads(events[-1].removeprefix("data: "))["usage"]["completion_tokens"] == 4

    metrics = fetch(address, "/metrics")[1]
    assert [name for name in METRICS if f"\nbatchline_{name}" not in metrics] == []

    long_chat = chat | {"max_completion_tokens": 200}
    _, streamed = fetch(address, "/v1/chat/completions", long_chat, once_begun=process.terminate)
    assert '"completion_tokens": 200' in streamed
    assert process.wait(60) == 0
