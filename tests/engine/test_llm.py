import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

import batchline_kernels
from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime.attention import FlashAttention
from batchline.runtime.backends import check_flash
from batchline.runtime.decode_graphs import DecodeGraphs
from batchline.runtime.kv_cache import GIB, Memory, size_pool
from batchline.runtime.sampler import sample
from batchline.scheduling import Request
from batchline.spec.shape import load_shape
from batchline_kernels import flash_api
from support.tiny_models import random_prompts

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
PROMPTS = random_prompts(5, 30, 17, 1, 30)


def generate(model, params=GREEDY, prompts=PROMPTS, **settings):
    llm = model if isinstance(model, LLM) else LLM(model, **{"backend": "cpu"} | settings)
    return [output.token_ids for output in llm.generate(prompts, params)]


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": "static", "max_num_seqs": 3},
        {"policy": "static", "chunk_size": 7, "num_blocks": 5},
        {"policy": "dynamic", "pad_batches": False},
        {"prefill_first": True, "chunk_size": 9},
        {"prefix_caching": True, "block_size": 2, "num_blocks": 30},
        {"kv_admission": "reserve", "num_blocks": 4},
        {"num_blocks": 13, "block_size": 4},
    ],
    ids=str,
)
def test_scheduling_changes_no_token_greedy_or_sampled(tiny_model, settings):
    params = [
        replace(GREEDY, max_tokens=3 + 2 * index, temperature=index % 2, seed=index)
        for index in range(10)
    ]
    assert generate(tiny_model, params, PROMPTS * 2, **settings) == generate(
        tiny_model, params, PROMPTS * 2
    )


def test_a_bad_request_is_rejected_alone(tiny_model):
    llm = LLM(tiny_model, backend="cpu", num_blocks=4, max_model_len=100)
    bad = {
        "empty": "",
        "is empty": [],
        "token id 257": [1, 257],
        "token id -1": [-1],
        "context of 100": [1] * 100,
    }
    bad |= {"pool's 64": [1] * 65, "list of token ids": [1.5], "Unicode": "\ud800"}
    *rejected, served = llm.generate([*bad.values(), PROMPTS[0]], GREEDY)
    for cause, output in zip(bad, rejected, strict=True):
        assert output.finish_reason == "rejected" and cause in output.error
    assert [served.token_ids] == generate(tiny_model, prompts=PROMPTS[:1])


def test_unknown_and_bad_settings_are_refused(tiny_model):
    with pytest.raises(TypeError, match="blok_size"):
        LLM(tiny_model, blok_size=4)
    for name, value in (
        ("block_size", 0),
        ("chunk_size", 1.5),
        ("policy", "fifo"),
        ("policy", "no.Such"),
        ("max_model_len", 9999),
    ):
        with pytest.raises(SettingError, match=name):
            LLM(tiny_model, **{name: value})
    for name, value in (
        ("max_tokens", 0),
        ("temperature", math.nan),
        ("top_p", 0),
        ("top_k", 0),
        ("stop", [""]),
    ):
        with pytest.raises(SettingError, match=name):
            SamplingParams(**{name: value})


def test_finish_reasons(tiny_model):
    llm = LLM(tiny_model, backend="cpu", max_model_len=12)
    (full,) = llm.generate(PROMPTS[:1], replace(GREEDY, max_tokens=99))
    assert (len(full.token_ids), full.finish_reason) == (7, "length")
    (stopped,) = llm.generate(PROMPTS[:1], replace(GREEDY, stop_token_ids=[full.token_ids[2]]))
    assert (stopped.token_ids, stopped.finish_reason) == (full.token_ids[:3], "stop")


def test_a_stop_string_ends_the_text_before_it(tiny_model):
    llm, params = LLM(tiny_model, backend="cpu"), replace(GREEDY, max_tokens=60)
    text = llm.generate("hello", params)[0].text
    stop = next(text[at : at + 3] for at in range(4, len(text)) if text[at : at + 3].isascii())
    (output,) = llm.generate("hello", replace(params, stop=stop))
    assert (output.text, output.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("policy", ["continuous", "static"])
def test_driving_the_loop_by_hand(tiny_model, policy):
    llm = LLM(tiny_model, backend="cpu", policy=policy)
    kept, dropped = (
        llm.add_request("hello", GREEDY),
        llm.add_request("other", replace(GREEDY, max_tokens=99)),
    )
    outputs = [output for _ in range(10) for output in llm.step()]
    assert llm.abort(dropped).finish_reason == "aborted" and llm.abort(dropped) is None
    outputs = [output for output in outputs + llm.step() if output.request_id == kept]
    assert not llm.has_unfinished_requests() and len(outputs) == (
        8 if policy == "continuous" else 1
    )
    assert (
        "".join(output.new_text for output in outputs)
        == outputs[-1].text
        == llm.generate("hello", GREEDY)[0].text
    )
    assert llm.engine.scheduler.pool.num_free == llm.executor.num_blocks


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25 / 0.365, 0.09 / 0.365, 0.0225 / 0.365, 0.0025 / 0.365]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.85}, [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
    ],
    ids=str,
)
def test_sampled_frequencies(params, expected):
    requests = [Request(index, [0], SamplingParams(**params)) for index in range(3000)]
    counts = Counter(
        sample(torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(3000, 4), requests, 0)
    )
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.025)
    assert all(expected[token] for token in counts)


def test_logprobs_are_the_models_own_with_alternatives():
    request = Request(0, [0], SamplingParams(temperature=0.1, top_k=1, logprobs=2))
    sample(torch.tensor([[0.2, 0.5, 0.3]]).log(), [request], 0)
    assert request.logprobs == [pytest.approx({1: math.log(0.5), 2: math.log(0.3)})]


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
def test_a_quantised_cache_is_close_and_the_same_on_every_backend(tiny_model, kv_dtype):
    def first_logprob(**settings):
        (output,) = LLM(tiny_model, dtype="float32", **settings).generate(
            PROMPTS[1:2], replace(GREEDY, max_tokens=2, logprobs=0)
        )
        return max(output.logprobs[0].values())

    quantised = first_logprob(kv_dtype=kv_dtype, backend="cpu")
    assert 1e-5 < abs(quantised - first_logprob(backend="cpu")) < 0.3
    for settings in (
        {"backend": "reference"},
        {"backend": "triton"},
        {"backend": "cpu", "chunk_size": 7},
    ):
        assert first_logprob(kv_dtype=kv_dtype, **settings) == pytest.approx(quantised, abs=1e-3)


def test_pool_sizes():
    shape = load_shape("meta-llama/Llama-3.1-8B", prefer_built_in=True)

    def pool_gib(is_gpu, free=79, **settings):
        return (
            size_pool(
                EngineConfig(**settings),
                shape,
                torch.bfloat16,
                Memory(free * GIB, 80 * GIB, is_gpu),
            )
            * 2
            / 1024
        )

    assert pool_gib(False) == 1
    assert pool_gib(True) == pytest.approx(79 - 8 - 14.96, abs=0.1)
    assert pool_gib(True, gpu_memory_fraction=0.5) == pytest.approx(79 - 40 - 14.96, abs=0.1)
    with pytest.raises(
        SettingError,
        match=r"num_blocks=51200 .* weights 14.96 GiB.* KV pool 100.00 GiB, with 79.00 GiB",
    ):
        pool_gib(True, num_blocks=51200)
    with pytest.raises(SettingError, match="do not fit"):
        pool_gib(False, free=8)


def test_the_flash_adapter_when_handed_our_flash_api(tiny_model):
    llm = LLM(tiny_model, backend="triton", dtype="float32", chunk_size=20, cuda_graphs=False)
    decoder = llm.executor.decoder
    decoder.backend = decoder.backend._replace(
        attention=FlashAttention(batchline_kernels, None, flash_api)
    )
    assert generate(llm, replace(GREEDY, max_tokens=3)) == generate(
        tiny_model, replace(GREEDY, max_tokens=3)
    )


@pytest.mark.parametrize(
    ("has_gpu", "block_size", "message"), [(False, 256, "CUDA GPU"), (True, 16, "multiple of 256")]
)
def test_flash_says_what_it_needs(has_gpu, block_size, message):
    with pytest.raises(SettingError, match=f"backend=flash needs .*{message}"):
        check_flash(EngineConfig(block_size=block_size), torch.bfloat16, has_gpu)


class TestDecodeGraphs:
    """The padded path, with a stand-in for capture: like a graph, it sees only the static buffers."""

    params = tuple(replace(GREEDY, max_tokens=count) for count in (2, 6, 5, 3, 4))

    def with_graphs(self, model, capture, backend="cpu"):
        llm = LLM(model, backend=backend, dtype="float32", max_num_seqs=6, cuda_graphs=False)
        llm.executor.graphs = DecodeGraphs(llm.executor.decoder, 6, 8, capture)
        return llm

    @pytest.mark.parametrize("backend", ["cpu", "triton"])
    def test_padded_buckets_give_eagers_tokens(self, tiny_model, backend):
        captured = []
        llm = self.with_graphs(
            tiny_model, lambda forward: captured.append(len(forward())) or forward, backend
        )
        assert generate(llm, self.params) == generate(tiny_model, self.params)
        assert captured == [6, 4, 2, 1] and llm.executor.graphs.enabled

    def test_warm_up_captures_every_bucket_and_harms_no_result(self, tiny_model):
        captured = []
        llm = self.with_graphs(tiny_model, lambda forward: captured.append(forward) or forward)
        llm.executor.warm_up()
        assert len(captured) == 4 and generate(llm, self.params) == generate(
            tiny_model, self.params
        )

    @pytest.mark.parametrize(
        "capture",
        [lambda forward: lambda: -forward(), lambda _: torch.ones(2) @ torch.ones(3)],
        ids=["mismatch", "error"],
    )
    def test_a_bad_graph_warns_and_falls_back(self, tiny_model, capture):
        with pytest.warns(UserWarning, match="CUDA graphs are off"):
            assert generate(self.with_graphs(tiny_model, capture), self.params) == generate(
                tiny_model, self.params
            )


@pytest.mark.parametrize("enabled", [False, True])
def test_profiler_ranges_are_opt_in(tiny_model, enabled):
    llm = LLM(tiny_model, backend="cpu", profiler_ranges=enabled)
    with torch.profiler.profile() as profile:
        generate(llm)
    ranges = {event.name for event in profile.events() if event.name.startswith("batchline.")}
    assert ranges == ({"batchline.plan", "batchline.run", "batchline.commit"} if enabled else set())


def test_chunking_bounds_peak_activation_memory(tiny_model):
    def peak(chunk_size):
        llm = LLM(tiny_model, backend="cpu", chunk_size=chunk_size, measure_activations=True)
        llm.add_request([1] * 1024)
        return llm.engine.step().peak_activation_bytes

    assert peak(None) / peak(128) == pytest.approx(8, rel=0.1)
