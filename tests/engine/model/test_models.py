"""The decoder against transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchline import LLM, SamplingParams
from batchline.checks import SettingError
from batchline.spec.files import ModelFiles
from batchline.spec.loading import built_in_config
from support.tiny_models import oracle, random_prompts, rewrite_config, save_tiny_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALL_LAYERS = 30
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama2-linear-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "llama2-dynamic-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
    ),
    "llama3-tied-sharded": (
        "llama",
        {
            "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0},
            "tie_word_embeddings": True,
            "shard_size": "100KB",
        },
    ),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 50}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def assert_equal_to(expected, llm, prompts, count):
    params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=0)
    for output, (tokens, logprobs) in zip(llm.generate(prompts, params), expected, strict=True):
        assert output.token_ids == tokens[:count]
        ours = [step[token] for step, token in zip(output.logprobs, tokens, strict=False)]
        assert ours == pytest.approx(logprobs[:count], abs=5e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_equals_transformers(name, tmp_path):
    family, overrides = FAMILIES[name]
    folder = save_tiny_model(tmp_path, family, **overrides)
    prompts = random_prompts(3, 41, 12)
    assert (folder / "model.safetensors.index.json").exists() == ("sharded" in name)
    expected = oracle(folder, prompts, 6)
    for backend in ("cpu", "reference", "triton"):
        llm = LLM(folder, backend=backend, dtype="float32", block_size=5, chunk_size=24)
        assert_equal_to(expected, llm, prompts, 2 if backend == "triton" else 6)


@pytest.fixture(scope="module")
def real_model(tmp_path_factory):
    """Return a function from a depth to the real model's first layers, prompts and its oracle."""
    from transformers import AutoTokenizer

    texts = [
        "The capital of France is",
        "A ferry that waits until every seat is taken uses its fuel well, but",
        "1, 2, 3,",
    ]
    prompts = AutoTokenizer.from_pretrained(REAL_MODEL)(texts).input_ids
    files = ModelFiles(REAL_MODEL)

    @cache
    def first_layers(layers):
        folder = tmp_path_factory.mktemp("real")
        shutil.copyfile(files.require("config.json"), folder / "config.json")
        (folder / "model.safetensors").symlink_to(files.require("model.safetensors"))
        rewrite_config(folder, num_hidden_layers=layers)
        return folder, prompts, oracle(folder, prompts, 10)

    return first_layers


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("layers", "block_size", "chunk_size", "num_blocks"),
    [(3, 16, None, None), (3, 1, 7, None), (ALL_LAYERS, 4, 16, 9), (3, 24, 64, None)],
)
def test_the_real_model_equals_transformers(
    real_model, backend, layers, block_size, chunk_size, num_blocks, monkeypatch
):
    folder, prompts, expected = real_model(layers)
    sizes = {"block_size": block_size, "chunk_size": chunk_size, "num_blocks": num_blocks}
    llm = LLM(folder, backend=backend, dtype="float32", **sizes)
    plans = record_plans(llm, monkeypatch)
    assert_equal_to(expected, llm, prompts, 10)
    assert any(plan.load.preemptions for plan in plans) == (num_blocks is not None)


@pytest.mark.parametrize("layers", [3, pytest.param(ALL_LAYERS, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("block_size", "chunk_size", "num_blocks"), [(3, 9, 5), (16, None, None)])
def test_the_real_model_on_triton_equals_transformers(
    real_model, layers, block_size, chunk_size, num_blocks, monkeypatch
):
    folder, prompts, expected = real_model(layers)
    sizes = {"block_size": block_size, "chunk_size": chunk_size, "num_blocks": num_blocks}
    llm = LLM(folder, backend="triton", dtype="float32", **sizes)
    plans = record_plans(llm, monkeypatch)
    assert_equal_to(expected[::2], llm, prompts[::2], 3)
    assert any(plan.load.preemptions for plan in plans) == (num_blocks is not None)


def record_plans(llm, monkeypatch):
    plans = []
    submit = llm.executor.submit

    def recording_submit(plan):
        plans.append(plan)
        return submit(plan)

    monkeypatch.setattr(llm.executor, "submit", recording_submit)
    return plans


def test_the_real_chat_template_and_eos_equal_transformers():
    from transformers import AutoTokenizer

    messages = [
        {"role": "user", "content": "What is the capital of France? Answer in one sentence."}
    ]
    output = LLM(REAL_MODEL).chat(messages, SamplingParams(max_tokens=40, temperature=0))
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert output.prompt_token_ids == expected["input_ids"]
    assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
    assert "Paris" in output.text and output.finish_reason == "stop"


def test_random_weights_need_only_a_config(tmp_path):
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 99}
    path = tmp_path / "shape.json"
    path.write_text(json.dumps(built_in_config("Qwen/Qwen3-32B").fields | small), "utf-16")

    def generate(prompt, seed):
        llm = LLM(path, random_weights=True, seed=seed)
        return llm.generate([prompt], SamplingParams(temperature=0))[0]

    tokens = generate([1, 2], seed=0).token_ids
    assert generate([1, 2], seed=0).token_ids == tokens
    assert generate([1, 2], seed=1).token_ids != tokens
    assert "token ids only" in generate("text", seed=0).error


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: tensors | {"model.layers.0.self_attn.sinks": torch.ones(4)},
            "sinks, which this architecture does not use",
        ),
        (
            lambda tensors: {name: x for name, x in tensors.items() if name != "lm_head.weight"},
            "no tensor lm_head.weight",
        ),
        (lambda tensors: tensors | {"model.norm.weight": torch.ones(3)}, r"has shape \(3,\)"),
    ],
)
def test_a_checkpoint_that_does_not_match_is_refused(tiny_model, tmp_path, change, message):
    shutil.copytree(tiny_model, tmp_path / "m")
    save_file(
        change(load_file(f"{tiny_model}/model.safetensors")), tmp_path / "m/model.safetensors"
    )
    with pytest.raises(SettingError, match=message):
        LLM(tmp_path / "m")
