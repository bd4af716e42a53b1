import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from batchline import LLM
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.runtime import backends
from batchline.runtime.backends import choose_backend
from batchline.runtime.backends.base import PagedLayer
from batchline.runtime.backends.flash_backend import FlashBackend
from batchline.runtime.kv_cache import KvCache
from batchline.spec.loading import load_spec
from batchline.spec.model import shard
from batchline_kernels import flash_api
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.tracer import trace_launches
from support.generation import GREEDY, PROMPTS, generate
from support.tiny_models import ONE_KV_HEAD, save_tiny_model

KEYS = torch.zeros(1, 16, 1, 16)
NEW_BACKEND = """
from batchline.runtime.backends.triton_backend import TritonBackend


class CountingBackend(TritonBackend):
    name = "counting"
    prepared = 0

    def prepare_chunked_prefill(self, *arguments, **options):
        self.prepared += 1
        return super().prepare_chunked_prefill(*arguments, **options)


BACKEND = CountingBackend
"""


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("narrow"), num_hidden_layers=1, **ONE_KV_HEAD)


def flash_backend(device="cpu", **settings):
    return FlashBackend(EngineConfig(**settings), torch.device(device), torch.bfloat16)


def test_a_new_backend_is_one_file_and_prepares_once_a_step(tiny_model, tmp_path, request):
    with pytest.raises(SettingError, match=r"one of auto, cpu, flash, .*reference, triton, or"):
        EngineConfig(backend="counting")
    (tmp_path / "counting_backend.py").write_text(NEW_BACKEND)
    backends.__path__.append(str(tmp_path))  # as if the file were in that package's folder
    request.addfinalizer(backends.__path__.pop)

    llm = LLM(tiny_model, backend="counting", dtype="float32", chunk_size=6, cuda_graphs=False)
    call = (replace(GREEDY, max_tokens=1), PROMPTS[2:3])
    assert generate(llm, *call) == generate(tiny_model, *call)
    assert llm.executor.backend.prepared == 2  # for two later chunks, whatever the layers
    assert llm.executor.backend.describe().startswith("backend=counting on ")


def test_a_backend_on_triton_says_when_that_is_not_installed(monkeypatch):
    monkeypatch.delitem(sys.modules, "batchline.runtime.backends.triton_backend")
    monkeypatch.delitem(sys.modules, "batchline_kernels.gpu.attention.cascade")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(SettingError, match="backend=triton needs Triton"):
        choose_backend(EngineConfig(backend="triton"))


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
    model = save_tiny_model(tmp_path, "mistral", sliding_window=6, num_hidden_layers=1)
    params = replace(GREEDY, max_tokens=3)
    expected = generate(model, params)
    monkeypatch.setitem(sys.modules, "flash_attn", flash_api)
    monkeypatch.setattr(FlashBackend, "start", lambda backend: None)
    llm = LLM(model, backend="flash", dtype="float32", chunk_size=20, cuda_graphs=False)
    assert generate(llm, params) == expected
    assert vars(llm.executor.backend)["flash"] is flash_api  # so it was called


@pytest.mark.parametrize(
    ("device", "block_size", "message"),
    [("cpu", 256, "CUDA GPU"), ("cuda", 16, "multiple of 256")],
)
def test_flash_says_what_it_needs(device, block_size, message):
    with pytest.raises(SettingError, match=f"backend=flash needs .*{message}"):
        flash_backend(device, block_size=block_size).start()


@pytest.mark.parametrize(
    ("ranks", "sms", "batch"), [(1, 132, 26), (1, 80, 15), (4, 132, 105), (1, 4, 0)]
)
def test_flash_splits_until_four_fifths_of_its_programs_are_taken(ranks, sms, batch, monkeypatch):
    properties = SimpleNamespace(multi_processor_count=sms)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    spec = shard(load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True), ranks)  # 8 KV heads
    assert flash_backend().max_width_split_batch(spec) == batch


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cascade": True}, "cascade needs backend=triton, cpu or reference"),
        ({"mixed_kernel": True}, "mixed_kernel needs backend=triton"),
        ({"speculation": "ngram", "draft_branches": 2}, "draft_branches=2 needs trees"),
    ],
)
def test_flash_refuses_a_setting_that_it_lacks(settings, message):
    with pytest.raises(SettingError, match=f"{message}: backend=flash lacks"):
        flash_backend(**settings).check_settings()


@pytest.mark.parametrize(
    ("cache", "options", "missing"),
    [
        (KvCache(KEYS, KEYS), {"window": 4, "sinks": torch.ones(1)}, "sinks"),
        (KvCache(KEYS, KEYS, KEYS[..., 0], KEYS[..., 0]), {}, "k_scale, v_scale"),
    ],
)
def test_flash_refuses_an_option_that_it_would_drop(cache, options, missing):
    with pytest.raises(SettingError, match=f"lacks {missing},"):
        PagedLayer(flash_backend(), cache, heads=1, options=options)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_one_launch_for_a_mixed_step_gives_the_same_tokens(narrow_model, kv_dtype):
    settings = {"dtype": "float32", "chunk_size": 20, "kv_dtype": kv_dtype}
    params = replace(GREEDY, max_tokens=3)
    with trace_launches(checks=False) as trace:
        tokens = generate(narrow_model, params, backend="triton", mixed_kernel=True, **settings)
    assert tokens == generate(narrow_model, params, **settings)
    if not torch.cuda.is_available():
        launches = Counter(launch.kernel.removesuffix("_kernel") for launch in trace.launches)
        assert sum(launches[kernel] for kernel in KERNELS) == launches["rotate_and_store"] > 0


def test_one_launch_needs_the_triton_backend():
    with pytest.raises(SettingError, match="mixed_kernel needs backend=triton"):
        choose_backend(EngineConfig(backend="cpu", mixed_kernel=True))


def test_an_option_that_no_backend_lists_is_refused():
    backend = choose_backend(EngineConfig(backend="reference"))
    with pytest.raises(SettingError, match="lacks softcap,"):
        PagedLayer(backend, KvCache(KEYS, KEYS), heads=1, options={"softcap": 30.0})
