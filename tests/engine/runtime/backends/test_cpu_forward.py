"""The CPU backend's one-call forward pass, against the plain path on the same kernels."""

import pytest
import torch

from batchline import LLM, SamplingParams
from batchline_kernels.cpu import machine, program
from support.tiny_models import random_prompts, save_tiny_model

GREEDY = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True)
# With chunks of 64 these give whole prompts, long and short later chunks, and decodes beside them.
PROMPTS = random_prompts(3, 135, 20, 1)
DENSE_DEEPSEEK = {"family": "deepseek_v3", "first_k_dense_replace": 2}
MODELS = {
    "llama": {"family": "llama", "mlp_bias": True},
    "widths that are no whole panel": {"hidden_size": 40, "intermediate_size": 53},
    "qk norm": {"family": "qwen3"},
    "experts, sinks and two tables": {"family": "gpt_oss"},
    "heads with no fast path": {"head_dim": 24},
    "post norms and GELU": {"family": "gemma3_text"},
    "latent attention": DENSE_DEEPSEEK,
    "latent attention with whole queries": DENSE_DEEPSEEK | {"q_lora_rank": None},
}


def both_paths(model, prompts=PROMPTS, params=GREEDY, **settings):
    """Return each step's batch, and the hidden states of the plain path and of the fused one."""
    llm = LLM(model, backend="cpu", chunk_size=64, num_blocks=64, **settings)
    paged = llm.executor.model
    fused = paged.fused
    steps = []

    def run_both(batch):
        paged.fused = None
        plain = paged.forward(batch)
        paged.fused = run_both
        for layer in paged.layers:  # so that the fused pass must write this step's keys itself
            slots = (batch, *batch.later_layer_groups)[layer.layer_group].slots
            for cache in layer.cache[: len(layer.cache) // 2]:  # the rest are scales
                cache.view(torch.uint8).flatten(0, 1)[slots] = 0
        steps.append((batch, plain, fused(batch)))
        return steps[-1][-1]

    paged.fused = run_both
    llm.generate(prompts, params)
    assert len(steps) > 3
    return steps


def assert_same_bits(steps):
    for _, plain, fused in steps:
        assert torch.equal(plain, fused)


@pytest.mark.filterwarnings("ignore:.*no fast path for head sizes")
@pytest.mark.parametrize("name", MODELS)
def test_float32_gives_the_plain_paths_bits(name, tmp_path):
    assert_same_bits(both_paths(save_tiny_model(tmp_path, **MODELS[name])))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemma4_text", {"hidden_size": 40}),
        ("gemma4_text", {"enable_moe_block": False}),
        ("deepseek_v3", {"hidden_size": 40, "moe_intermediate_size": 21}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    ],
    ids=str,
)
def test_recorded_experts_and_normed_values_differ_only_by_rounding(family, fields, tmp_path):
    model = save_tiny_model(tmp_path, family, **fields)
    for _, plain, fused in both_paths(model):
        torch.testing.assert_close(fused, plain, atol=1e-4, rtol=0)


def test_a_quantised_cache(tiny_model):
    assert_same_bits(both_paths(tiny_model, kv_dtype="int8"))


def test_a_quantised_latent_cache_and_trees(tmp_path):
    model = save_tiny_model(tmp_path, **DENSE_DEEPSEEK)
    drafting = {"speculation": "draft", "draft_model": model, "draft_branches": 2}
    assert_same_bits(both_paths(model, kv_dtype="int8", **drafting))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_matmuls_that_are_pytorchs(family, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "IS_X86", False)
    assert_same_bits(both_paths(save_tiny_model(tmp_path, family)))


def test_trees_beside_decodes(tiny_model):
    drafting = {"speculation": "draft", "draft_model": tiny_model, "draft_branches": 2}
    params = [SamplingParams(max_tokens=count, temperature=0) for count in (12, 7, 2, 9)]
    steps = both_paths(tiny_model, params=params, **drafting)
    trees = [
        batch.chunks for batch, *_ in steps if batch.chunks and batch.chunks.parents is not None
    ]
    assert any(group.rows.start for group in trees)
    assert_same_bits(steps)


@pytest.mark.parametrize("name", ["llama", "experts, sinks and two tables"])
def test_bfloat16_is_no_further_from_float32_than_the_plain_path(name, tmp_path):
    model = save_tiny_model(tmp_path, **MODELS[name])
    prompts = random_prompts(*range(10, 34))
    first_token = SamplingParams(max_tokens=1)  # so that both dtypes see the same tokens
    exact = torch.cat([plain for _, plain, _ in both_paths(model, prompts, first_token)])
    _, plain, fused = zip(*both_paths(model, prompts, first_token, dtype="bfloat16"), strict=True)
    plain_error, fused_error = ((torch.cat(each) - exact).abs().median() for each in (plain, fused))
    assert 0 < fused_error <= plain_error < 0.05


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text", "deepseek_v3"])
def test_a_step_is_one_call_for_the_layers_and_one_for_the_head(family, tmp_path, monkeypatch):
    if family != "llama" and not machine.IS_X86:
        pytest.skip("PyTorch's matmuls run between the calls")
    prompts = (
        random_prompts(1, 1) if family == "deepseek_v3" else PROMPTS
    )  # Python expands a prompt
    llm = LLM(save_tiny_model(tmp_path, family), backend="cpu", num_blocks=64)
    launches = []
    launch = program.run_tasks
    monkeypatch.setattr(program, "run_tasks", lambda *words: launches.append(launch(*words)))
    llm.generate(prompts, GREEDY)
    assert len(launches) == (2 if machine.IS_X86 else 9) * GREEDY.max_tokens
