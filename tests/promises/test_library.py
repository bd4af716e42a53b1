"""A program written against the released Python interface: every name and keyword in its docs."""

import math

import pytest
import torch

import batchline_kernels
import batchline_kernels.cpu
import batchline_kernels.reference
from batchline import LLM, SamplingParams
from batchline.scheduling import Policy, Queue, Request
from batchline_kernels import flash_api

EVERY_SETTING = {
    "block_size": 8,
    "chunk_size": 32,
    "max_num_seqs": 4,
    "num_blocks": 64,
    "max_model_len": 128,
    "policy": "continuous",
    "kv_admission": "reserve",
    "prefix_caching": True,
    "prefill_first": True,
    "pad_batches": False,
    "stream_early": True,
    "batch_timeout_ms": 5,
    "backend": "cpu",
    "dtype": "float32",
    "kv_dtype": "int8",
    "gpu_memory_fraction": 0.5,
    "random_weights": False,
    "cuda_graphs": False,
    "profiler_ranges": True,
    "measure_activations": False,
    "seed": 3,
}
GREEDY = SamplingParams(max_tokens=3, temperature=0.0, ignore_eos=True)


def test_llm_takes_every_setting_and_sampling_parameter(tiny_model):
    llm = LLM(model=tiny_model, **EVERY_SETTING)
    params = SamplingParams(
        max_tokens=4,
        temperature=0.7,
        top_k=5,
        top_p=0.9,
        seed=1,
        logprobs=2,
        stop=["never said"],
        stop_token_ids=[1000],
        ignore_eos=True,
    )
    first, second = llm.generate(prompts=["hi", [1, 2, 3]], params=[params, GREEDY])
    assert (first.request_id, second.request_id) == (0, 1)
    assert list(second.prompt_token_ids) == [1, 2, 3]
    assert (len(first.token_ids), first.finish_reason, first.error) == (4, "length", None)
    assert first.text.endswith(first.new_text)
    for token, logprobs in zip(first.token_ids, first.logprobs, strict=True):
        assert logprobs[token] < 0
        assert len(logprobs) in (2, 3)
    reply = llm.chat(messages=[{"role": "user", "content": "hi"}], params=GREEDY)
    assert len(reply.token_ids) == 3


@pytest.mark.parametrize("name", EVERY_SETTING)
def test_a_bad_setting_raises_a_value_error_that_names_it(name, tiny_model):
    with pytest.raises(ValueError, match=name):
        LLM(tiny_model, **{name: "bad"})


def test_stepping_by_hand_reaches_every_finish_reason(tiny_model):
    llm = LLM(tiny_model, backend="cpu", block_size=4, num_blocks=4)
    first_token = llm.generate([[5]], GREEDY)[0].token_ids[0]
    endless = SamplingParams(max_tokens=99, ignore_eos=True)
    stopping = SamplingParams(temperature=0, stop_token_ids=[first_token])
    expected = {
        llm.add_request(prompt=[5], params=GREEDY): "length",
        llm.add_request([5], stopping): "stop",
        llm.add_request([5], endless): "kv_exhausted",
        llm.add_request([]): "rejected",
    }
    assert llm.abort(request_id=llm.add_request([5])).finish_reason == "aborted"
    reasons = {}
    while llm.has_unfinished_requests():
        reasons |= {out.request_id: out.finish_reason for out in llm.step(more_arrivals=False)}
    assert reasons == expected


def test_a_policy_sees_the_released_fields(tiny_model):
    queues = []

    class Pairs(Policy):
        whole_batches = True

        def priority(self, request: Request) -> float:
            assert request.arrival > 0
            return len(request.prompt) + request.params.max_tokens

        def admission_time(self, queue: Queue) -> float:
            queues.append(
                (len(queue.first.prompt), queue.waiting, queue.running, queue.more_arrivals)
            )
            return -math.inf if queue.waiting >= self.config.max_num_seqs else math.inf

    llm = LLM(tiny_model, backend="cpu", policy=Pairs, max_num_seqs=2)
    llm.add_request([1, 2, 3], GREEDY)
    assert llm.step(more_arrivals=True) == []
    llm.add_request([1], GREEDY)
    outputs = [llm.step() for _ in range(3)]
    assert [len(step) for step in outputs] == [0, 0, 2]
    assert {(3, 1, 0, True), (1, 2, 0, False)} <= set(queues)


def indices(*values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def call_every_kernel(kernels, device):
    torch.manual_seed(0)
    q, k, v = (torch.randn(6, heads, 16).to(device) for heads in (4, 2, 2))
    caches = {
        name: torch.zeros(2, 4, 2, 16, dtype=torch.int8, device=device)
        for name in ("k_cache", "v_cache")
    }
    scales = {name: torch.zeros(2, 4, 2, device=device) for name in ("k_scale", "v_scale")}
    options = {
        "scale": 0.3,
        "causal": False,
        "window": 4,
        "lookahead": 1,
        "softcap": 5.0,
        "alibi_slopes": torch.rand(4).to(device),
        "sinks": torch.randn(4).to(device),
        "return_lse": True,
        "check": True,
    }
    offsets = indices(0, 6, device=device)
    paged = {"block_table": indices([0, 1], device=device), "kv_lens": indices(6, device=device)}
    kernels.write_kv(k=k, v=v, slots=torch.arange(6, device=device), check=True, **caches, **scales)
    results = [
        kernels.ragged_prefill(
            q=q, k=k, v=v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options
        ),
        kernels.chunked_prefill(q=q, cu_seqlens_q=offsets, **caches, **paged, **scales, **options),
        kernels.paged_decode(
            q=q[5:],
            num_splits=2,
            host_kv_lens=[6],
            batch_invariant=False,
            **caches,
            **paged,
            **scales,
            **options,
        ),
    ]
    return [(out.cpu(), lse.cpu()) for out, lse in results]


@pytest.mark.filterwarnings("ignore:.*reference")
@pytest.mark.parametrize(
    "kernels", [batchline_kernels, batchline_kernels.cpu], ids=["triton", "cpu"]
)
def test_the_kernels_take_every_argument_by_name(kernels, device):
    results = call_every_kernel(kernels, "cpu" if kernels is batchline_kernels.cpu else device)
    expected = call_every_kernel(batchline_kernels.reference, "cpu")
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    assert [lse.shape for _, lse in results] == [(4, 6), (4, 6), (4, 1)]


def test_flash_attns_two_functions_take_their_arguments_in_order(device):
    torch.manual_seed(0)
    q, k, v = (torch.randn(6, heads, 16, device=device) for heads in (4, 2, 2))
    offsets = indices(0, 6, device=device)
    expected = batchline_kernels.reference.ragged_prefill(q, k, v, offsets, scale=0.3, window=3)
    mask = (0.3, True, (2, 0), 0.0)  # softmax_scale, causal, window_size, softcap
    packed = flash_api.flash_attn_varlen_func(
        q, k, v, offsets, offsets, 6, 6, 0.0, *mask, None, False, False, None
    )
    caches = torch.zeros(2, 1, 8, 2, 16, device=device)
    layout = (None, None, 0, indices(0, device=device), None, None)  # rotary_cos to block_table
    appended = flash_api.flash_attn_with_kvcache(
        q[None], *caches, k[None], v[None], *layout, *mask, True, None, 0, False
    )
    torch.testing.assert_close(packed, expected)
    torch.testing.assert_close(appended[0], expected)
