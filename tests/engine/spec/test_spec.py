import json
from pathlib import Path

import pytest

from batchline.checks import SettingError
from batchline.spec.loading import load_spec
from batchline.spec.model import shard


def billions(spec):
    return (spec.layer_parameters + spec.embedding_parameters) / 1e9


def mixtral():
    return load_spec("mistralai/Mixtral-8x7B-v0.1", prefer_built_in=True)


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("meta-llama/Llama-3.1-8B", 8.03),
        ("meta-llama/Llama-3.2-1B", 1.24),
        ("meta-llama/Llama-3.1-70B", 70.55),
        ("Qwen/Qwen3-32B", 32.76),
        ("mistralai/Mistral-7B-v0.1", 7.24),
        ("Qwen/Qwen3-30B-A3B", 30.53),
        ("openai/gpt-oss-20b", 20.91),
        ("deepseek-ai/DeepSeek-V3", 671.03),
        ("google/gemma-4-26B-A4B", 25.247),  # 25.233, and the five K projections that serve as V
    ],
)
def test_built_in_models_have_the_published_parameter_counts(model, published):
    assert billions(load_spec(model, prefer_built_in=True)) == pytest.approx(published, abs=0.006)


def test_the_built_in_default_model_is_the_hubs():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert load_spec(model, prefer_built_in=True) == load_spec(model)


@pytest.mark.parametrize(
    "model",
    [
        "mistralai/Mixtral-8x7B-v0.1",
        "Qwen/Qwen3-30B-A3B",
        "openai/gpt-oss-20b",
        "deepseek-ai/DeepSeek-V3",
        "google/gemma-4-26B-A4B",
    ],
)
def test_built_in_expert_models_are_the_published_ones(model, public_data):
    published = str(public_data / f"configs/{model.split('/')[1]}.json")
    assert load_spec(model, prefer_built_in=True) == load_spec(published)
    assert load_spec(published, prefer_built_in=True) == load_spec(published)


@pytest.mark.parametrize(
    ("name", "size"),
    [("Qwen3-235B-A22B-FP8", 235.1), ("MiniMax-M2.5", 228.7), ("Kimi-K2-Instruct", 1026.4)],
)
def test_block_scaled_checkpoints_parse(name, size, public_data):
    spec = load_spec(str(public_data / f"configs/{name}.json"), prefer_built_in=True)
    assert billions(spec) == pytest.approx(size, abs=0.06)
    assert (spec.quantisation, spec.scale_block) == ("fp8", (128, 128))


@pytest.mark.parametrize(
    ("family", "missing"),
    [
        ("deepseek_v32", "sparse attention"),
        ("gemma2", "soft-capped attention"),
        ("qwen2_moe", "a gate on the shared expert"),
        ("gpt2", "learned positions.*LayerNorm"),
    ],
)
def test_an_unknown_family_is_refused_with_what_is_missing(tmp_path, family, missing):
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(tmp_path)
    with pytest.raises(SettingError, match=f"{family}.*Missing: a parser.*{missing}"):
        load_spec(str(tmp_path))


def test_expert_layers_give_mixtrals_parameter_count_and_shard_evenly():
    assert billions(mixtral()) == pytest.approx(46.70, abs=0.006)
    assert 8 * billions(shard(mixtral(), 8)) == pytest.approx(46.70, abs=0.02)  # routers are whole


def test_kv_heads_are_copied_when_ranks_outnumber_them():
    spec = load_spec("meta-llama/Llama-3.1-8B", prefer_built_in=True)
    attention = shard(spec, 16).layers[0].attention
    assert (attention.heads, attention.kv_heads) == (2, 1)
    with pytest.raises(SettingError, match="tensor_parallel=3 does not divide 32:8 heads"):
        shard(spec, 3)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("model_type", "gpt2"),
        ("architectures", ["LlamaForSequenceClassification"]),
        ("hidden_act", "prelu"),
        ("rope_scaling", {"rope_type": "longrope", "factor": 4}),
        ("rope_scaling", {"rope_type": "yarn"}),
        ("rope_scaling", {"rope_type": "yarn", "factor": 4, "mscale": "high"}),
        ("rope_scaling", {"rope_type": "llama3", "factor": 4}),
        ("partial_rotary_factor", 0.5),
        ("quantization_config", {"quant_method": "awq"}),
        ("per_layer_config", {"1": {"intermediate_size": 8}}),
        ("layer_types", ["chunked_attention"] * 2),
        ("rope_parameters", {"full_attention": {"rope_theta": 5.0}}),
        ("auto_map", {"AutoConfig": "own.Config"}),
        ("hidden_size", None),
        ("num_hidden_layers", 10**12),
    ],
)
@pytest.mark.parametrize("as_written", [False, True])
def test_an_unsupported_config_is_refused_by_name(tiny_model, tmp_path, field, value, as_written):
    config = json.loads(Path(tiny_model, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    with pytest.raises(SettingError, match=f"config.json: .*{field}"):
        load_spec(str(tmp_path), prefer_built_in=as_written)
