"""Configs and weights in the forms that publishers save them, against transformers."""

import json

import pytest
from safetensors.torch import load_file, save_file

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.spec.loading import load_config, load_spec
from batchline_lab.sweep.fingerprints import model_fingerprint
from support.tiny_models import oracle, random_prompts, save_tiny_model

FULL = "full_attention"
SLIDING = "sliding_attention"
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 6}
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
}


def rewrite_config(folder, without=(), **fields):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | fields))


def assert_equals_transformers(folder):
    prompts = random_prompts(29)
    ((tokens, logprobs),) = oracle(folder, prompts, 4)
    llm = LLM(folder, backend="reference", dtype="float32", block_size=5, chunk_size=24)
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


def test_each_layout_of_windows_has_its_own_fingerprint(tmp_path):
    folder = save_tiny_model(tmp_path, "mistral", sliding_window=6)

    def fingerprint():
        return model_fingerprint(load_spec(str(folder)), load_config(str(folder)))

    plain = fingerprint()
    layouts = {"6": [SLIDING] * 2, "None": [FULL] * 2, "[6, None]": [SLIDING, FULL]}
    for written, kinds in layouts.items():
        rewrite_config(folder, layer_types=kinds)
        assert fingerprint() == plain.replace("window=6", f"window={written}")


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
