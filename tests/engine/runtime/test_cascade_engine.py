"""`cascade=true` through the engine. The thresholds are lowered, so that short prompts will do."""

from dataclasses import replace

import pytest
import torch

from batchline import LLM
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.scheduling import shared_prefixes
from batchline_kernels.verification.tracer import trace_launches
from support.generation import GREEDY, generate
from support.tiny_models import oracle, random_prompts, save_tiny_model

FIRST, SECOND, *OWN = random_prompts(32, 16, 3, 9, 1, 20, 5, 21)
# Two groups whose members are not adjacent, and a sequence that shares nothing.
PROMPTS = [FIRST + OWN[0], SECOND + OWN[1], FIRST + OWN[2], OWN[3], SECOND + OWN[4], FIRST + OWN[5]]
PARAMS = replace(GREEDY, max_tokens=4, logprobs=0)
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
SETTINGS = {"dtype": "float32", "prefix_caching": True, "num_blocks": 64, "max_model_len": 128}


@pytest.fixture(autouse=True)
def short_prefixes_pay(monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_SHARED_KEYS", 16)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_KEYS_ON_CPU", 16)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_BYTES_ON_GPU", 0)


def cached_llm(model, **settings):
    llm = LLM(model, **SETTINGS | {"cascade": True, "cuda_graphs": False} | settings)
    generate(llm, replace(GREEDY, max_tokens=1), [[*FIRST, 0], [*SECOND, 0]])
    return llm


def watch_cascades(llm, change=lambda cascade: None):
    """Return a list that collects the prefix lengths of each step that has a cascade."""
    seen = []
    build = llm.executor.batches.build

    def watched(*arguments):
        batch = build(*arguments)
        if batch.cascade:
            seen.append(sorted(batch.cascade.prefix_lens.tolist()))
            change(batch.cascade)
        return batch

    llm.executor.batches.build = watched
    return seen


def logprobs(llm, prompts=PROMPTS):
    outputs = llm.generate(prompts, PARAMS)
    pairs = [zip(each.token_ids, each.logprobs, strict=True) for each in outputs]
    return torch.tensor([[step[token] for token, step in each] for each in pairs])


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_it_gives_the_logprobs_of_transformers(tiny_model, backend):
    llm = cached_llm(tiny_model, backend=backend, chunk_size=40)
    seen = watch_cascades(llm)
    expected = torch.tensor([scores for _, scores in oracle(tiny_model, PROMPTS, 4)])
    torch.testing.assert_close(logprobs(llm), expected, atol=1e-4, rtol=0)
    assert [16, 32] in seen


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_backend_really_attends_through_the_cascade(tiny_model, backend):
    llm = cached_llm(tiny_model, backend=backend)
    right = logprobs(llm)
    watch_cascades(llm, change=lambda cascade: cascade.prefix_lens.sub_(8))
    assert not torch.allclose(logprobs(llm), right, atol=1e-2)


@pytest.mark.parametrize(
    ("family", "overrides", "settings"),
    [
        ("llama", {}, {"kv_dtype": "int8"}),
        ("llama", {}, {"overlap": True, "block_size": 4}),
        ("mistral", {"sliding_window": 37}, {}),  # members outgrow it, one by one
        ("qwen2", MIXED_WINDOWS | {"num_hidden_layers": 3, "max_window_layers": 2}, {}),
        ("gpt_oss", {}, {}),
        ("llama", {}, {"speculation": "ngram", "draft_branches": 2}),
    ],
    ids=["int8", "overlap", "one window", "two groups without a window", "sinks", "speculation"],
)
def test_it_changes_no_result(tmp_path, family, overrides, settings):
    model = save_tiny_model(tmp_path, family, **overrides)
    llm = cached_llm(model, backend="cpu", **settings)
    seen = watch_cascades(llm)
    plain = cached_llm(model, backend="cpu", cascade=False, **settings)
    torch.testing.assert_close(logprobs(llm), logprobs(plain), atol=1e-3, rtol=0)
    assert seen


def test_more_members_than_the_cpu_kernels_take_as_a_short_chunk(tiny_model):
    prompts = [[*FIRST, token] for token in range(19)]
    llm = cached_llm(tiny_model, backend="cpu", max_num_seqs=19)
    seen = watch_cascades(llm)
    plain = cached_llm(tiny_model, backend="cpu", max_num_seqs=19, cascade=False)
    torch.testing.assert_close(logprobs(llm, prompts), logprobs(plain, prompts), atol=1e-4, rtol=0)
    assert [32] in seen


def test_steps_with_a_cascade_have_graphs_of_their_own(tmp_path):
    model = save_tiny_model(tmp_path, "qwen2", num_key_value_heads=1, **MIXED_WINDOWS)
    llm = cached_llm(model, backend="triton", chunk_size=32, max_num_seqs=6)
    graphs = llm.executor.use_graphs(lambda forward: forward)
    with trace_launches(checks=False):
        found = logprobs(llm)
    plain = cached_llm(model, backend="cpu", cascade=False)
    torch.testing.assert_close(found, logprobs(plain), atol=1e-4, rtol=0)
    assert graphs.enabled
    kinds = {(shape.prefills, shape.cascade) for shape in graphs._replays}
    assert kinds >= {(True, True), (False, True), (True, False)}


def test_it_is_off_by_default(tiny_model):
    llm = LLM(tiny_model, **SETTINGS)
    generate(llm, prompts=PROMPTS)
    seen = watch_cascades(llm)
    generate(llm, prompts=PROMPTS)
    assert not seen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixed_kernel": True}, "cascade and mixed_kernel"),
        ({"cascade": "yes"}, "cascade must be"),
    ],
)
def test_what_it_cannot_run_with_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        EngineConfig(**{"cascade": True} | settings)
