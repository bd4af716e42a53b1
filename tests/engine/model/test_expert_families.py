"""Expert models and YaRN against transformers, on tiny random checkpoints."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from batchline import LLM
from batchline.checks import SettingError
from batchline.spec.loading import load_spec
from support.generation import GREEDY, PROMPTS, generate
from support.tiny_models import ONE_KV_HEAD, YARN, oracle, prompt_oracle, save_tiny_model

SHARING = [*PROMPTS, PROMPTS[1][:25] + PROMPTS[0], PROMPTS[1]]
MODELS = {
    "mixtral": ("mixtral", {}),
    "mixtral with a window": ("mixtral", {"sliding_window": 7}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe, normalised": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_moe, every other": ("qwen3_moe", {"decoder_sparse_step": 2, "num_hidden_layers": 3}),
    "gpt_oss": ("gpt_oss", {"num_hidden_layers": 4}),
    "llama with yarn": ("llama", {"rope_parameters": dict(YARN)}),
    "qwen3 with yarn's options": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "qwen2 with yarn's amplitude": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
}


@pytest.mark.filterwarnings("ignore:.*reference")
@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_equal_transformers_through_chunks_sharing_and_preemption(name, tmp_path):
    family, overrides = MODELS[name]
    folder = save_tiny_model(tmp_path, family, **overrides)
    assert load_spec(str(folder), prefer_built_in=True) == load_spec(str(folder))
    params = replace(GREEDY, max_tokens=14, logprobs=0)
    blocks = {"mixtral with a window": 7, "gpt_oss": 10}.get(name, 12)  # few enough to preempt
    llm = LLM(
        folder, backend="cpu", block_size=4, num_blocks=blocks, chunk_size=7, prefix_caching=True
    )
    loads = []
    submit = llm.executor.submit
    llm.executor.submit = lambda plan: loads.append(plan.load) or submit(plan)
    outputs = llm.generate(SHARING, params) + llm.generate(SHARING[-1:] * 2, params)
    texts = [[*output.prompt_token_ids, *output.token_ids[:-1]] for output in outputs]
    for output, scores in zip(outputs, prompt_oracle(folder, texts), strict=True):
        best = scores[-params.max_tokens :].max(-1)
        assert output.token_ids == best.indices.tolist()
        chosen = [
            each[token] for each, token in zip(output.logprobs, output.token_ids, strict=True)
        ]
        assert chosen == pytest.approx(best.values.tolist(), abs=2e-4)
    assert sum(load.preemptions for load in loads) > 0
    assert sum(load.prefix_hit_tokens for load in loads) > 0


@pytest.mark.parametrize(
    ("family", "published_name"),
    [
        ("mixtral", "block_sparse_moe.experts.3.w2.weight"),
        ("qwen3_moe", "mlp.experts.5.gate_proj.weight"),
        ("gpt_oss", "mlp.experts.gate_up_proj_bias"),
    ],
)
def test_the_triton_backend_runs_checkpoints_with_published_names(family, published_name, tmp_path):
    folder = save_tiny_model(tmp_path, family, **ONE_KV_HEAD)
    assert f"model.layers.1.{published_name}" in load_file(folder / "model.safetensors")
    prompts = [PROMPTS[0], PROMPTS[2]]
    expected = [tokens for tokens, _ in oracle(folder, prompts, 2)]
    settings = {"backend": "triton", "dtype": "float32", "chunk_size": 16}
    assert generate(folder, replace(GREEDY, max_tokens=2), prompts, **settings) == expected


@pytest.mark.filterwarnings("ignore:.*reference")
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_a_bare_config_runs_on_random_weights(family, tmp_path):
    config = save_tiny_model(tmp_path / "whole", family) / "config.json"
    bare = config.rename(tmp_path / "shape.json")
    tokens = generate(bare, random_weights=True, dtype="bfloat16")
    assert [len(each) for each in tokens] == [GREEDY.max_tokens] * len(PROMPTS)
    with pytest.raises(SettingError, match="random_weights=true"):
        LLM(bare)


def test_yarn_stretches_the_context(tmp_path):
    folder = save_tiny_model(tmp_path, max_position_embeddings=512, rope_parameters=dict(YARN))
    assert load_spec(str(folder)).context == 4096


def test_a_family_that_is_only_priced_is_refused_with_what_is_missing(public_data):
    for random_weights in (False, True):
        with pytest.raises(SettingError, match="lacks a partial rotary"):
            LLM(public_data / "configs/MiniMax-M2.5.json", random_weights=random_weights)


def test_an_expert_layer_never_waits_for_the_device(tmp_path):
    """A tensor on "meta" has no values, so reading one fails."""
    from unittest.mock import patch

    from batchline.model.experts import ExpertMlp
    from batchline.model.loader import Loader
    from batchline.model.weights import RandomWeights
    from batchline.runtime.backends.triton_backend import TritonOperations
    from batchline_kernels.gpu.layers import grouped_matmul

    spec = load_spec("openai/gpt-oss-20b", prefer_built_in=True)
    meta = torch.device("meta")
    weights = RandomWeights(0, torch.bfloat16, meta)
    operations = TritonOperations(2048)
    loader = Loader(weights=weights, operations=operations, device=meta, dtype=torch.bfloat16)
    layer = ExpertMlp(spec.layers[0].mlp, spec, loader, "layer", norm=None)
    x = torch.empty(50, spec.hidden, dtype=torch.bfloat16, device=meta)
    with patch.object(grouped_matmul, "grouped_matmul_kernel") as kernel:
        assert layer(x).shape == x.shape
    assert kernel.__getitem__.call_count == 2
