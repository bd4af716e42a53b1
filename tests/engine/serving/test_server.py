"""The real server on loopback, driven by the openai client."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from batchline import LLM
from batchline.serving.async_engine import AsyncEngine
from support.servers import ENDLESS, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, on /v1/completions


@pytest.fixture
def server(tiny_model):
    with serving(tiny_model) as running:
        yield running


def test_streamed_text_equals_unstreamed_with_multibyte_characters():
    with serving("HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        options = {"prompt": "猫🙂犬🙃 " * 4, "max_tokens": 16, "temperature": 0}
        whole = server.complete(**options).choices[0].text
        pieces = [chunk.choices[0].text for chunk in server.complete(**options, stream=True)]
    assert "".join(pieces) == whole and "🙃" in whole and "\ufffd" not in whole


def test_chat_with_parts_seeds_usage_and_finish_reasons(server):
    options = {"max_completion_tokens": 40, "seed": 3, "extra_body": {"ignore_eos": True}}
    whole = server.chat("a\nb", **options)
    parts = [{"type": "text", "text": text} for text in "ab"]
    *chunks, last = server.chat(
        parts, stream=True, stream_options={"include_usage": True}, **options
    )
    text = whole.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["length"]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == len("<user>a\nb\n<assistant>")
    assert whole.usage.completion_tokens == 40
    assert server.chat("a\nb", **options | {"seed": 4}).choices[0].message.content != text
    stop = next(char for char in text[5:] if char.isascii())
    stopped = server.chat("a\nb", stop=[stop], **options).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(stop)[0], "stop")
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.metric("ttft_seconds_count") == 4
    assert server.metric("itl_seconds_count") >= 3 * 39


def test_a_request_streams_while_a_long_one_runs_and_is_not_read(server):
    with server.complete(stream=True, **ENDLESS) as long:
        next(long)
        assert list(server.complete(max_tokens=3, stream=True))[-1].choices[0].finish_reason
        assert server.metric("requests_running") == 1
    server.wait_for('requests_finished_total{reason="aborted"}', 1)


def test_a_reader_that_reads_nothing_stalls_no_engine(server):
    body = {"prompt": "x", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    connection = server.send("/v1/completions", body)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    server.wait_for('requests_finished_total{reason="length"}', 1)
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_a_running_or_a_queued_request(tiny_model, stream):
    # The dynamic policy sends nothing until the end.
    with serving(tiny_model, max_num_seqs=1, policy="dynamic") as server:
        body = {"prompt": "x", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
        running = server.send("/v1/completions", body)
        server.wait_for("requests_running", 1)
        queued = server.send("/v1/completions", body)
        server.wait_for("requests_waiting", 1)
        queued.close(), running.close()
        server.wait_for('requests_finished_total{reason="aborted"}', 2)
        assert server.metric("kv_blocks_in_use") == 0


def test_overlap_serves_the_same_text_and_ends_with_nothing_in_flight(tiny_model):
    options = ENDLESS | {"max_tokens": 20}
    with serving(tiny_model) as server:
        expected = server.complete("hello", **options).choices[0].text
    with serving(tiny_model, overlap=True) as server:
        with server.complete("other", stream=True, **ENDLESS) as endless:
            next(endless)
            assert server.complete("hello", **options).choices[0].text == expected
        server.wait_for('requests_finished_total{reason="aborted"}', 1)
        assert server.metric("kv_blocks_in_use") == 0
        assert not server.llm.engine.has_work()


def test_200_requests_from_32_clients_of_which_a_third_disconnect(tiny_model):
    with serving(tiny_model, num_blocks=300, block_size=16) as server:

        def client(index):
            stays = index % 3 != 0
            options = ENDLESS | ({"max_tokens": 20} if stays else {})
            with server.complete(f"prompt {index % 5}", stream=True, **options) as stream:
                if stays:
                    return "".join(chunk.choices[0].text for chunk in stream)
                next(stream)
                return None

        with ThreadPoolExecutor(32) as clients:
            texts = list(clients.map(client, range(200)))
        server.wait_for('requests_finished_total{reason="aborted"}', 67)
        assert server.metric('requests_finished_total{reason="length"}') == 133
        assert server.metric("kv_blocks_in_use") == 0
        alone = [
            server.complete(f"prompt {index}", **ENDLESS | {"max_tokens": 20}).choices[0].text
            for index in range(5)
        ]
    assert texts == [alone[index % 5] if index % 3 else None for index in range(200)]


def test_bad_requests_get_openais_error_shape(server):
    chat = {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
        ]
    }
    cases = [
        ("/v1/chat/completions", chat, 400, "messages.0.content"),
        ("/v1/chat/completions", {"messages": []}, 400, "messages"),
    ]
    cases += [("/v1/completions", raw, 400, "JSON") for raw in (b"{", b"[1]", b"\xff", b"[" * 9000)]
    options = {
        "n": 2,
        "logprobs": 21,
        "frequency_penalty": 1,
        "best_guess": 1,
        "max_tokens": 0,
        "temperature": -1,
        "seed": "x",
        "stop": ["a"] * 17,
    }
    cases += [
        ("/v1/completions", {"prompt": "x", name: value}, 400, name)
        for name, value in options.items()
    ]
    prompts = {
        "empty": "",
        "vocabulary": [999],
        "context": "x" * 4096,
        "prompts": ["a"] * 1000,
        "Unicode|string": "\ud800",
    }
    cases += [
        ("/v1/completions", {"prompt": prompt, "stream": True}, 400, cause)
        for cause, prompt in prompts.items()
    ]
    cases += [
        ("/v1/completions", {"prompt": "x", "max_tokens": 4096}, 400, "context"),
        ("/v1/completions", {"prompt": "x", "model": "other"}, 404, "not served"),
        ("/v1/nothing", {}, 404, "Not Found"),
        ("/v1/completions", {"prompt": "x" * 20_000}, 413, "20,000 bytes"),
        ("/v1/completions", iter([b"x" * 20_001]), 413, "20,000 bytes"),
    ]
    for path, body, expected, causes in cases:
        status, text = server.fetch(path, body)
        error = json.loads(text)["error"]
        assert status == expected, (body, error)
        assert any(cause in error["message"] for cause in causes.split("|")), (body, error)
        assert error.keys() == {"message", "type", "param", "code"}
    neutral = {"prompt": ["x"], "n": 1, "logprobs": None, "presence_penalty": 0.0}
    assert server.fetch("/v1/completions", neutral)[0] == 200


def test_a_full_queue_gets_429(tiny_model):
    with serving(tiny_model, max_num_seqs=1, max_queue=1) as server:
        with (
            server.complete(stream=True, **ENDLESS),
            server.complete(stream=True, **ENDLESS),
            pytest.raises(openai.RateLimitError),
        ):
            server.complete()
        server.wait_for('requests_finished_total{reason="aborted"}', 2)
        assert server.complete(max_tokens=1).usage.completion_tokens == 1


def test_the_api_key_guards_everything_under_v1(tiny_model):
    with serving(tiny_model, api_key="secret") as server:
        assert server.complete(max_tokens=1).choices
        statuses = [server.fetch(path)[0] for path in ("/v1/models", "/health", "/metrics")]
        assert statuses == [401, 200, 200]
        assert server.fetch(f"/v1/models/{server.model}")[0] == 401
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").completions.create(
                model=server.model, prompt="x"
            )


def test_an_engine_failure_ends_open_streams_and_fails_health(server):
    stream = server.complete(stream=True, **ENDLESS)
    next(stream)
    server.llm.executor.submit = lambda plan: 1 / 0
    with pytest.raises(openai.APIError, match="the engine failed: ZeroDivisionError"):
        list(stream)
    assert server.fetch("/health")[0] == 503
    assert server.fetch("/v1/completions", {"prompt": "x"})[0] == 503


def test_the_model_loads_on_the_thread_that_steps_it(tiny_model):
    threads = []

    def load():
        threads.append(threading.current_thread())
        llm = LLM(tiny_model)
        llm.executor.warm_up = lambda: threads.append(threading.current_thread())
        return llm

    engine = AsyncEngine(load, 1)
    engine.warm_up()
    engine.stop()
    assert threads[0] is threads[1] is not threading.current_thread()
