from dataclasses import replace

import pytest
import torch

from batchline import LLM
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime import executor
from batchline.runtime.backends import check_flash, choose_backend, with_flash
from batchline.runtime.flash_attention import FlashAttention
from batchline.runtime.kv_cache import LayerCache
from batchline_kernels import flash_api, reference
from batchline_kernels.verification.tracer import trace_launches
from support.generation import GREEDY, PROMPTS, generate
from support.tiny_models import save_tiny_model

KEYS = torch.zeros(1, 16, 1, 16)


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
def test_a_quantised_cache_is_close_and_the_same_on_every_backend(tiny_model, kv_dtype):
    def first_logprob(**settings):
        llm = LLM(tiny_model, dtype="float32", **settings)
        (output,) = llm.generate(PROMPTS[1:2], replace(GREEDY, max_tokens=2, logprobs=0))
        return max(output.logprobs[0].values())

    quantised = pytest.approx(first_logprob(kv_dtype=kv_dtype, backend="cpu"), abs=1e-3)
    assert 1e-5 < abs(quantised.expected - first_logprob(backend="cpu")) < 0.3
    assert first_logprob(kv_dtype=kv_dtype, backend="reference") == quantised
    assert first_logprob(kv_dtype=kv_dtype, backend="triton") == quantised
    assert first_logprob(kv_dtype=kv_dtype, backend="cpu", chunk_size=7) == quantised


def test_the_flash_adapter_when_handed_our_flash_api(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, "mistral", sliding_window=6)
    params = replace(GREEDY, max_tokens=3)
    expected = generate(model, params)
    monkeypatch.setattr(
        executor,
        "choose_backend",
        lambda config: with_flash(choose_backend(config), flash_api),
    )
    llm = LLM(model, backend="triton", dtype="float32", chunk_size=20, cuda_graphs=False)
    assert isinstance(llm.executor.model.attentions[0], FlashAttention)
    assert generate(llm, params) == expected


@pytest.mark.parametrize(
    ("has_gpu", "block_size", "message"),
    [(False, 256, "CUDA GPU"), (True, 16, "multiple of 256")],
)
def test_flash_says_what_it_needs(has_gpu, block_size, message):
    with pytest.raises(SettingError, match=f"backend=flash needs .*{message}"):
        check_flash(EngineConfig(block_size=block_size), torch.bfloat16, has_gpu)


@pytest.mark.parametrize(
    ("cache", "options", "missing"),
    [
        (LayerCache(KEYS, KEYS), {"window": 4, "sinks": torch.ones(1)}, "sinks"),
        (LayerCache(KEYS, KEYS, KEYS[..., 0], KEYS[..., 0]), {}, "k_scale, v_scale"),
    ],
)
def test_flash_refuses_an_option_that_it_would_drop(cache, options, missing):
    with pytest.raises(SettingError, match=f"lacks {missing},"):
        FlashAttention(flash_api, reference, cache, options)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_one_launch_for_a_mixed_step_gives_the_same_tokens(tiny_model, kv_dtype):
    settings = {"dtype": "float32", "chunk_size": 20, "kv_dtype": kv_dtype}
    params = replace(GREEDY, max_tokens=3)
    with trace_launches(checks=False) as trace:
        tokens = generate(tiny_model, params, backend="triton", mixed_kernel=True, **settings)
    assert tokens == generate(tiny_model, params, **settings)
    if not torch.cuda.is_available():
        assert "mixed_attention_kernel" in {launch.kernel for launch in trace.launches}


def test_one_launch_needs_the_triton_backend():
    with pytest.raises(SettingError, match="mixed_kernel needs backend=triton"):
        choose_backend(EngineConfig(backend="cpu", mixed_kernel=True))


def test_an_option_that_no_backend_lists_is_refused():
    backend = choose_backend(EngineConfig(backend="reference"))
    with pytest.raises(SettingError, match="lacks softcap,"):
        backend.attention(LayerCache(KEYS, KEYS), {"softcap": 30.0})
