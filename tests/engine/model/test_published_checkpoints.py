"""Configs and weights in the forms that publishers save them, against transformers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.model.loader import Loader
from batchline.model.operations import Operations
from batchline.spec.config_json import ACTIVATIONS
from batchline.spec.loading import load_spec
from support.generation import generate
from support.tiny_models import (
    YARN,
    oracle,
    random_prompts,
    rewrite_config,
    rewrite_tensors,
    save_tiny_model,
)

FULL = "full_attention"
SLIDING = "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 6}
BY_LAYER = {"sliding_window": 6, "layer_types": [FULL, SLIDING]}
NULL_FACTOR = {"rope_scaling": YARN | {"factor": None}}
# The family, what its config.json says, and the windows that this means.
CONFIGS = {
    "qwen2-window-on-no-layer": ("qwen2", QWEN_WINDOW | {"max_window_layers": 2}, [None, None]),
    "qwen2-upper-layers": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1}, [None, 6]),
    "qwen2-window-off": ("qwen2", {"sliding_window": 6, "max_window_layers": 0}, [None, None]),
    "qwen3-layer-types": ("qwen3", QWEN_WINDOW | {"layer_types": [SLIDING, FULL]}, [6, None]),
    "mistral-all-full": ("mistral", {"sliding_window": 6, "layer_types": [FULL] * 2}, [None, None]),
    "mistral-mixed": ("mistral", {"sliding_window": 6, "layer_types": [FULL, SLIDING]}, [None, 6]),
    "mistral-null-types": ("mistral", {"sliding_window": 6, "layer_types": None}, [6, 6]),
    "ministral": ("ministral", {"sliding_window": 6, "layer_types": [SLIDING, FULL]}, [6, None]),
    "original-context-on-top": ("llama", {"rope_scaling": LLAMA3, ORIGINAL: 32}, [None, None]),
    "original-context-twice": (
        "llama",
        {"rope_scaling": LLAMA3 | {ORIGINAL: 2048}, ORIGINAL: 32},
        [None, None],
    ),
    "original-context-absent": ("llama", {"rope_scaling": LLAMA3}, [None, None]),
    "llama3-no-blend": (
        "llama",
        {"rope_scaling": LLAMA3 | {"low_freq_factor": 8.0, ORIGINAL: 256}},
        [None, None],
    ),
    "yarn-null-factor": ("qwen3", NULL_FACTOR, [None, None]),
    "yarn-null-factor-context-on-top": ("llama", NULL_FACTOR | {ORIGINAL: 64}, [None, None]),
    "yarn-other-nulls": (
        "qwen2",
        {"rope_scaling": YARN | dict.fromkeys(["beta_fast", "attention_factor", "truncate"])},
        [None, None],
    ),
    "mixtral-reads-no-types": ("mixtral", BY_LAYER, [6, 6]),
    "mixtral-all-full": ("mixtral", BY_LAYER | {"layer_types": [FULL] * 2}, [6, 6]),
    "qwen3-moe-reads-no-types": ("qwen3_moe", QWEN_WINDOW | BY_LAYER, [6, 6]),
    "llama-has-no-window": ("llama", QWEN_WINDOW | BY_LAYER, [None, None]),
    "gpt-oss-nulls": (
        "gpt_oss",
        {"layer_types": None, "rope_parameters": None, "hidden_act": "gelu"},
        [6, None],
    ),
    "swish": ("llama", {"hidden_act": "swish"}, [None, None]),
    "gelu-experts": ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, [None, None]),
    "old-class-name": ("llama", {"architectures": ["LLaMAForCausalLM"]}, [None, None]),
}


def assert_equals_transformers(folder, backend="reference"):
    prompts = random_prompts(29)
    ((tokens, logprobs),) = oracle(folder, prompts, 4)
    llm = LLM(folder, backend=backend, dtype="float32", block_size=5, chunk_size=24)
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(prompts, params)
    assert output.token_ids == tokens
    ours = [step[token] for step, token in zip(output.logprobs, tokens, strict=True)]
    assert ours == pytest.approx(logprobs, abs=5e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_means_what_it_does_to_transformers(name, tmp_path):
    family, fields, windows = CONFIGS[name]
    folder = save_tiny_model(tmp_path, family)
    rewrite_config(folder, without=["layer_types", "rope_parameters"], **fields)
    assert_equals_transformers(folder)
    spec = load_spec(str(folder))
    assert [layer.attention.window for layer in spec.layers] == windows
    assert load_spec(str(folder), prefer_built_in=True) == spec


@pytest.mark.parametrize("family", ["llama", "mistral", "ministral", "qwen2", "qwen3"])
@pytest.mark.parametrize("fields", [{}, {"use_sliding_window": True}])
def test_the_simulator_fills_in_transformers_defaults(family, fields, tmp_path):
    sizes = {
        "model_type": family,
        "hidden_size": 1024,
        "intermediate_size": 64,
        "num_attention_heads": 64,
        "num_hidden_layers": 30,
        "vocab_size": 99,
        "max_position_embeddings": 9999,
    }
    path = tmp_path / "config.json"
    path.write_text(json.dumps(sizes if family == "llama" else sizes | fields))
    assert load_spec(str(path), prefer_built_in=True) == load_spec(str(path))


def test_a_checkpoint_may_leave_out_any_field_that_transformers_has_a_default_for(tmp_path):
    folder = save_tiny_model(tmp_path)
    rewrite_config(folder, without=["max_position_embeddings", "rms_norm_eps", "hidden_act"])
    assert_equals_transformers(folder)


@pytest.mark.parametrize("stored", ["only the head", "both alike", "both unlike"])
def test_a_tied_matrix_is_read_under_either_name(stored, tmp_path):
    folder = save_tiny_model(tmp_path, tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    matrix = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = matrix.flip(0) if stored == "both unlike" else matrix.clone()
    if stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    assert_equals_transformers(folder)


def test_an_index_without_its_map_is_refused_by_name(tmp_path):
    folder = save_tiny_model(tmp_path, shard_size="100KB")
    (folder / "model.safetensors.index.json").write_text('{"metadata": {}}')
    with pytest.raises(SettingError, match=r"index\.json: .*weight_map"):
        LLM(folder)


def test_a_backend_that_fuses_silu_still_runs_another_activation(tmp_path):
    assert_equals_transformers(save_tiny_model(tmp_path, hidden_act="relu2"), backend="cpu")


def test_a_qwen3_moe_may_have_no_experts(tmp_path):
    assert_equals_transformers(save_tiny_model(tmp_path, "qwen3_moe", num_experts=0))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_may_be_saved_fused(family, tmp_path):
    folder = save_tiny_model(tmp_path, family, fused=True)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")
    assert_equals_transformers(folder)


@pytest.mark.parametrize(
    ("family", "pattern", "replacement"),
    [
        ("qwen2", r"^model\.", ""),  # saved from the base model
        ("mixtral", r"^model\.", ""),
        ("llama", "^", "model."),  # saved from a wrapper
        ("mixtral", "block_sparse_moe", "mlp"),
    ],
)
def test_tensors_are_found_under_their_other_names(family, pattern, replacement, tmp_path):
    folder = save_tiny_model(tmp_path, family)
    rewrite_tensors(
        folder / "model.safetensors",
        lambda tensors: {re.sub(pattern, replacement, name): x for name, x in tensors.items()},
    )
    assert_equals_transformers(folder)


def test_parts_that_the_config_leaves_out_are_ignored_aloud(tmp_path, caplog):
    folder = save_tiny_model(tmp_path, num_hidden_layers=3)
    rewrite_config(folder, num_hidden_layers=2)
    rewrite_tensors(folder / "model.safetensors", lambda old: old | {"v_head.bias": torch.ones(1)})
    assert_equals_transformers(folder)
    assert "no place for 10 of its tensors" in caplog.text


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_pickled_weights_are_read(shard_size, tmp_path):
    folder = save_tiny_model(tmp_path, shard_size=shard_size)
    for file in list(folder.glob("model*.safetensors*")):
        target = folder / f"pytorch_{file.name}".replace("safetensors", "bin")
        if file.suffix == ".json":
            old_names = r"model(-[-\w]+)\.safetensors"
            target.write_text(re.sub(old_names, r"pytorch_model\1.bin", file.read_text()))
        else:
            torch.save(load_file(file), target)
        file.unlink()
    assert_equals_transformers(folder)


def test_a_pickle_of_anything_but_tensors_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path)
    (folder / "model.safetensors").unlink()
    torch.save({"model": torch.nn.Linear(1, 1)}, folder / "pytorch_model.bin")
    with pytest.raises(SettingError, match=r"pytorch_model\.bin cannot be read: UnpicklingError"):
        LLM(folder)


def test_the_config_may_name_the_file_of_weights(tmp_path):
    folder = save_tiny_model(tmp_path)
    (folder / "tuned.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    rewrite_tensors(folder / "model.safetensors", lambda old: {n: -x for n, x in old.items()})
    rewrite_config(folder, transformers_weights="tuned.safetensors")
    assert_equals_transformers(folder)


@pytest.mark.parametrize("stale_in", [0, -1])
def test_the_index_decides_between_two_copies_of_a_tensor(stale_in, tmp_path):
    folder = save_tiny_model(tmp_path, shard_size="100KB")
    expected = generate(folder)
    shards = sorted(folder.glob("*.safetensors"))
    stale = {name: -tensor for name, tensor in load_file(shards[1]).items()}
    rewrite_tensors(shards[stale_in], lambda tensors: tensors | stale)
    assert generate(folder) == expected


def test_an_index_may_not_point_outside_the_folder(tmp_path):
    save_tiny_model(tmp_path / "other")
    folder = save_tiny_model(tmp_path / "model", shard_size="100KB")
    index = {"weight_map": {"lm_head.weight": "../other/model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SettingError, match="outside its folder"):
        LLM(folder)


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"silu", "swish"}))
def test_each_activation_is_that_of_transformers(name):
    from transformers.activations import ACT2FN

    x = torch.linspace(-6, 6, 101)
    loader = Loader(weights=None, operations=Operations(), device=x.device, dtype=x.dtype)
    gated = loader.gate(name)(torch.cat([x, torch.ones_like(x)], -1))
    torch.testing.assert_close(gated, ACT2FN[name](x))
