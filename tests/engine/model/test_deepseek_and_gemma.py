"""DeepSeek-V3, Gemma 3 and Gemma 4 against transformers, on tiny random checkpoints."""

import json
import logging
from dataclasses import replace
from shutil import copytree

import pytest
import torch
from safetensors.torch import load_file

from batchline import LLM
from batchline.checks import SettingError
from batchline.config import EngineConfig
from batchline.model.latent import Expansion
from batchline.runtime import executor, paged_latent
from batchline.runtime.backends.flash_backend import FlashBackend
from batchline.runtime.backends.hopper_backend import HopperBackend
from batchline.scheduling import shared_prefixes
from batchline.scheduling.plan import synthetic_span
from batchline.spec import families
from batchline.spec.files import ModelFiles
from batchline.spec.layers import MAX_EXPANDED_KEYS, LayerSpec
from batchline.spec.loading import load_spec
from batchline.spec.memory import ElementBytes, StepSize, activation_bytes
from batchline.text.generation_config import read_eos_ids
from support.generation import GREEDY, PROMPTS
from support.quantised_models import as_fp8, quantise
from support.sweeps import ROOT
from support.tiny_models import (
    YARN,
    prompt_oracle,
    random_prompts,
    rewrite_config,
    rewrite_tensors,
    save_tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*reference")
SCORED = replace(GREEDY, max_tokens=10, logprobs=0)
(LONG,) = random_prompts(70)
SHARING = [*PROMPTS[:4], LONG, LONG[:33] + PROMPTS[4]]
# DeepSeek's tiny model expands chunks of 25 tokens, so these steps take both of its paths.
TIGHT = {"block_size": 4, "num_blocks": 21, "chunk_size": 32, "prefix_caching": True}
MAIN = ["deepseek_v3", "gemma3_text", "gemma4_text"]
LINEAR = {"rope_type": "linear", "factor": 8.0}
# Two full layers of half the cache each, which share their blocks of one tensor.
HALVES = {"global_head_dim": 16, "num_hidden_layers": 4}
HALVES |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
RELATIVES = {
    "no q_lora_rank": ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
    "biases": ("deepseek_v3", {"attention_bias": True, "rms_norm_eps": 0.01, "v_head_dim": 32}),
    "rotary in halves": ("deepseek_v3", {"rope_interleave": False, "rope_parameters": None}),
    "mscale alone": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 0.7}}),
    "mscale_all_dim alone": ("deepseek_v3", {"rope_parameters": YARN | {"mscale_all_dim": 0.7}}),
    "unequal mscales": (
        "deepseek_v3",
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.7, "beta_fast": 1.0}},
    ),
    "one group": ("deepseek_v3", {"n_group": 1, "topk_group": 1, "n_shared_experts": 2}),
    "no norm_topk_prob": ("deepseek_v3", {"norm_topk_prob": False, "first_k_dense_replace": 0}),
    "no shared expert": ("deepseek_v3", {"n_shared_experts": 0, "kv_lora_rank": 16}),
    "gemma 3, scaled": ("gemma3_text", {"rope_scaling": LINEAR, "final_logit_softcapping": 2.0}),
    "gemma 3, uneven": ("gemma3_text", {"num_hidden_layers": 11, "sliding_window_pattern": 6}),
    "gemma 3, untied": ("gemma3_text", {"tie_word_embeddings": False, "attention_bias": True}),
    "gemma 4, dense": ("gemma4_text", {"enable_moe_block": False, "attention_bias": True}),
    "gemma 4, own values": ("gemma4_text", {"attention_k_eq_v": False, "num_hidden_layers": 6}),
    "gemma 4, odd heads": ("gemma4_text", {"global_head_dim": 48, "final_logit_softcapping": None}),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(family):
        if family not in folders:
            sizes = HALVES if family == "gemma4_text" else {}
            folders[family] = save_tiny_model(tmp_path_factory.mktemp(family), family, **sizes)
        return folders[family]

    return save


def check(llm, folder, prompts=SHARING, params=SCORED):
    """Hold the engine's greedy tokens and their scores to transformers', and return its plans."""
    plans = []
    submit = llm.executor.submit
    llm.executor.submit = lambda plan: plans.append(plan) or submit(plan)
    outputs = llm.generate(prompts, params)
    texts = [[*output.prompt_token_ids, *output.token_ids[:-1]] for output in outputs]
    for output, scores in zip(outputs, prompt_oracle(folder, texts), strict=True):
        best = scores[-params.max_tokens :].max(-1)
        assert output.token_ids == best.indices.tolist()
        chosen = [
            each[token] for each, token in zip(output.logprobs, output.token_ids, strict=True)
        ]
        assert chosen == pytest.approx(best.values.tolist(), abs=3e-4)
    return plans


@pytest.mark.parametrize("backend", ["cpu", slow("reference"), slow("triton")])
@pytest.mark.parametrize("family", MAIN)
def test_tokens_through_chunks_the_prefix_cache_and_preemption(saved, family, backend):
    folder = saved(family)
    assert load_spec(str(folder), prefer_built_in=True) == load_spec(str(folder))
    blocks = 16 if family == "deepseek_v3" else 12  # few enough to preempt
    llm = LLM(folder, backend=backend, dtype="float32", **TIGHT | {"num_blocks": blocks})
    llm.generate([LONG[:12]], replace(GREEDY, max_tokens=1))
    plans = check(llm, folder, [LONG[:50], *random_prompts(3, 4, 5, 6, 7)])
    assert sum(plan.load.preemptions for plan in plans) > 0
    assert sum(plan.load.prefix_hit_tokens for plan in plans) > 0


@pytest.mark.parametrize("name", [slow(name) for name in RELATIVES])
def test_relatives(name, tmp_path):
    family, overrides = RELATIVES[name]
    folder = save_tiny_model(tmp_path, family, **overrides)
    assert load_spec(str(folder), prefer_built_in=True) == load_spec(str(folder))
    check(LLM(folder, backend="cpu", **TIGHT), folder)


@pytest.mark.parametrize("backend", ["cpu", slow("triton")])
@pytest.mark.parametrize("family", MAIN)
def test_a_draft_model_with_trees(saved, family, backend):
    folder = saved(family)
    drafts = {"speculation": "draft", "draft_model": folder, "draft_tokens": 2, "draft_branches": 2}
    llm = LLM(folder, backend=backend, dtype="float32", num_blocks=16, chunk_size=48, **drafts)
    plans = check(llm, folder, [PROMPTS[0], PROMPTS[1]], replace(SCORED, max_tokens=6))
    assert any(span.drafts and len(span.tokens) > 3 for plan in plans for span in plan.spans)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "cpu") for family in MAIN), ("deepseek_v3", "triton"), ("gemma4_text", "triton")],
)
def test_two_ranks(saved, family, backend):
    folder = saved(family)
    settings = TIGHT | {"backend": backend, "dtype": "float32", "speculation": "ngram"}
    with LLM(folder, tensor_parallel=2, **settings) as llm:
        check(llm, folder, [[1, 2, 3] * 3, LONG[:64]], replace(SCORED, max_tokens=4))


@pytest.mark.parametrize("backend", [slow("cpu"), slow("triton")])
@pytest.mark.parametrize("setting", ["bfloat16", "float16", "int8", "fp8"])
@pytest.mark.parametrize("family", MAIN)
def test_narrow_types_stay_near_float32(saved, family, setting, backend):
    folder = saved(family)
    types = {"dtype": setting} if "float" in setting else {"dtype": "float32", "kv_dtype": setting}
    llm = LLM(folder, backend=backend, num_blocks=8, chunk_size=32, **types)
    (output,) = llm.generate([LONG], replace(GREEDY, max_tokens=2, prompt_logprobs=0))
    (scores,) = prompt_oracle(folder, [LONG])
    ours = [each[token] for each, token in zip(output.prompt_logprobs[1:], LONG[1:], strict=True)]
    errors = (torch.tensor(ours) - scores[range(len(LONG) - 1), LONG[1:]]).abs()
    assert errors.median() < {"float16": 0.01, "fp8": 0.2}.get(setting, 0.07)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_a_long_chunk_expands_its_context_in_bounded_slices(saved, kv_dtype, monkeypatch):
    folder = saved("deepseek_v3")
    expanded = []
    expand = Expansion.expand

    def counting(self, entries):
        expanded.append(len(entries))
        return expand(self, entries)

    monkeypatch.setattr(Expansion, "expand", counting)
    monkeypatch.setattr(paged_latent, "MAX_EXPANDED_KEYS", 27)  # no multiple of a block
    settings = {"backend": "reference", "num_blocks": 32, "kv_dtype": kv_dtype}
    prompts = random_prompts(4, 200)
    llm = LLM(folder, chunk_size=30, **settings)
    ours = llm.generate(prompts, SCORED)
    assert max(expanded) <= 30
    assert expanded.count(27) > 20
    assert llm.executor.model.layers[0].cache.kv.shape[1:] == (16, 48 + 16)

    expanded.clear()
    absorbed = LLM(folder, chunk_size=24, **settings).generate(prompts, SCORED)
    assert max(expanded, default=0) <= 24  # only a prompt's first chunk, which has no context
    for one, other in zip(ours, absorbed, strict=True):
        assert one.token_ids == other.token_ids
        assert one.logprobs[-1] == pytest.approx(other.logprobs[-1], abs=0.02)


def test_a_graph_takes_every_step_but_one_that_expands_a_context(saved):
    runner = LLM(saved("deepseek_v3"), backend="triton", num_blocks=8).executor
    shapes = runner.use_graphs(lambda forward: forward).shapes
    for cached, tokens, fits in [(0, 40, True), (40, 24, True), (40, 25, False)]:
        batch = runner.batches.build([synthetic_span(cached, tokens, (0, 1, 2, 3, 4), 0)])
        assert (shapes.fit(batch) is not None) == fits


def test_the_pool_leaves_room_for_one_expanded_slice():
    spec = load_spec("deepseek-ai/DeepSeek-V3", prefer_built_in=True)
    assert spec.kv_bytes_per_token(2) == 61 * 576 * 2
    assert spec.latent_attention.min_expanding_tokens == 171
    sizes = ElementBytes(layer_weights=2, activations=2, cache=2, logit=0)
    none, one_slice, longest = (
        activation_bytes(spec, sizes, StepSize(tokens=512, sampling_rows=1, context=context))
        for context in (0, MAX_EXPANDED_KEYS, spec.context)
    )
    assert one_slice - none >= MAX_EXPANDED_KEYS * 128 * (192 + 128) * 2
    assert longest == one_slice


def test_deepseeks_published_fp8_layout(saved, tmp_path, caplog):
    folder = copytree(saved("deepseek_v3"), tmp_path / "model")
    twin = quantise(folder, "fp8 blocks")
    entries = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    widened, parts = as_fp8(entries, load_file(twin / "model.safetensors")[entries], by_blocks=True)
    rewrite_tensors(twin / "model.safetensors", lambda tensors: tensors | {entries: widened})

    def with_a_predicting_layer(tensors):
        last = {name: each for name, each in tensors.items() if ".layers.1." in name}
        extra = {name.replace(".layers.1.", ".layers.2."): each for name, each in last.items()}
        for name in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head"):
            extra[f"model.layers.2.{name}.weight"] = torch.ones(2)
        return tensors | parts | {name: each.clone() for name, each in extra.items()}

    rewrite_tensors(folder / "model.safetensors", with_a_predicting_layer)
    assert "model.layers.1.mlp.experts.11.up_proj.weight_scale_inv" in load_file(
        folder / "model.safetensors"
    )
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    (folder / "tokenizer_config.json").write_text("{}")
    for model_type in ("deepseek_v3", "kimi_k2"):
        rewrite_config(folder, model_type=model_type, auto_map=own_code, topk_method="noaux_tc")
        with caplog.at_level(logging.WARNING, "batchline"):
            llm = LLM(folder, backend="cpu", **TIGHT)
        assert "no place" not in caplog.text
        check(llm, twin, PROMPTS[:2])


@pytest.mark.parametrize(
    ("family", "prefix"),
    [
        ("gemma3", "language_model.model."),
        ("gemma4", "model.language_model."),
        slow("gemma4_unified", "model.language_model."),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(family, prefix, tmp_path, caplog):
    folder = save_tiny_model(tmp_path, family, eos_token_id=[7, 9], final_logit_softcapping=3.0)
    names = load_file(folder / "model.safetensors")
    assert f"{prefix}layers.0.pre_feedforward_layernorm.weight" in names
    assert any("vision" in name for name in names)
    assert load_spec(str(folder), prefer_built_in=True) == load_spec(str(folder))
    (folder / "generation_config.json").unlink()
    rewrite_config(folder, eos_token_id=[106])
    llm = LLM(folder, backend="cpu", **TIGHT)
    assert "no place" not in caplog.text
    assert {7, 9, 106} <= read_eos_ids(ModelFiles(folder), None)
    check(llm, folder, PROMPTS[:2])


@pytest.mark.parametrize(
    ("config", "billions", "full_rotary"),
    [
        (  # as the 1B's is written
            {"model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912}
            | {"num_attention_heads": 4, "num_key_value_heads": 1, "vocab_size": 262144}
            | {"rope_theta": 1000000, "rope_local_base_freq": 10000, "rope_scaling": None}
            | {"sliding_window": 512, "sliding_window_pattern": 6, "num_hidden_layers": 26},
            1.0,
            ("default", 1e6, 1),
        ),
        (  # and the 4B's, which leaves most to the defaults
            {
                "model_type": "gemma3",
                "architectures": ["Gemma3ForConditionalGeneration"],
                "text_config": {"hidden_size": 2560, "intermediate_size": 10240}
                | {"num_hidden_layers": 34, "rope_scaling": LINEAR, "sliding_window": 1024},
            },
            3.88,
            ("linear", 1e6, 8),
        ),
    ],
)
def test_gemma_3s_short_configs(config, billions, full_rotary, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = load_spec(str(tmp_path), prefer_built_in=True)
    assert spec == load_spec(str(tmp_path))
    assert (spec.layer_parameters + spec.embedding_parameters) / 1e9 == pytest.approx(
        billions, 2e-3
    )
    sliding, full = (layer.attention.rotary for layer in spec.layers[4:6])
    assert (sliding.kind, sliding.theta) == ("default", 1e4)
    assert (full.kind, full.theta, full.factor) == full_rotary


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", 9),
        ("deepseek_v3", "qk_rope_head_dim", 7),
        ("deepseek_v3", "kv_lora_rank", None),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "hidden_size_per_layer_input", 8),
        ("gemma4_text", "num_kv_shared_layers", 2),
        ("gemma4_text", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4_text", "top_k_experts", None),
    ],
)
def test_what_is_left_out_is_refused_by_name(saved, family, field, value, tmp_path):
    config = json.loads((saved(family) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    for as_written in (False, True):
        with pytest.raises(SettingError, match=f"config.json: .*{field}"):
            load_spec(str(tmp_path), prefer_built_in=as_written)


def test_what_cannot_run_them_is_refused_before_the_weights_load(saved, monkeypatch):
    monkeypatch.setattr(executor.ModelExecutor, "_open_weights", lambda _: pytest.fail("loaded"))
    latent = saved("deepseek_v3")
    own_kernel = ROOT / "docs/examples/simple_decode.py"
    with pytest.raises(SettingError, match="cascade does not work with latent attention"):
        LLM(latent, cascade=True)
    with pytest.raises(SettingError, match=r"simple_decode\.py lacks latent attention"):
        LLM(latent, backend=own_kernel)
    with pytest.raises(SettingError, match="cascade does not work with latent attention"):
        LLM(saved("gemma3_text"), cascade=True, speculation="draft", draft_model=latent)
    for kind, model, message in [
        (FlashBackend, "deepseek-ai/DeepSeek-V3", "backend=flash lacks latent attention"),
        (HopperBackend, "deepseek-ai/DeepSeek-V3", "backend=hopper lacks latent attention"),
        (FlashBackend, "google/gemma-4-26B-A4B", "backend=flash needs head sizes up to 256"),
        (HopperBackend, "google/gemma-4-26B-A4B", "backend=hopper needs a head size of 64 or 128"),
    ]:
        backend = kind(EngineConfig(backend=kind.name), torch.device("meta"), torch.bfloat16)
        with pytest.raises(SettingError, match=message):
            backend.check_model(load_spec(model, prefer_built_in=True))


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "cpu", "cascade": True},
        slow({"backend": "triton", "cascade": True}),
        slow({"backend": "triton", "mixed_kernel": True}),
        slow({"backend": ROOT / "docs/examples/simple_decode.py", "free_behind_window": False}),
    ],
    ids=["cascade", "cascade on triton", "mixed_kernel", "a kernel file"],
)
def test_gemma_4_under_other_settings(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "MIN_SHARED_KEYS", 16)
    monkeypatch.setattr(shared_prefixes, "MIN_SAVED_KEYS_ON_CPU", 0)
    is_file = not isinstance(settings["backend"], str)  # that one takes no window
    sizes = HALVES | {"layer_types": ["full_attention"] * 4} if is_file else HALVES
    folder = save_tiny_model(tmp_path, "gemma4_text", **sizes)
    llm = LLM(folder, dtype="float32", num_blocks=16, prefix_caching=True, **settings)
    llm.generate([LONG[:33]], replace(GREEDY, max_tokens=1))
    cascades = []
    forward = llm.executor.model.forward
    llm.executor.model.forward = lambda batch: cascades.append(batch.cascade) or forward(batch)
    check(llm, folder, [LONG[:33], LONG[:32] + PROMPTS[0]], replace(SCORED, max_tokens=3))
    assert any(cascades) == ("cascade" in settings)


def test_another_family_is_only_a_parser(tmp_path, monkeypatch):
    """This is docs/own-model.md's example, and also the only use of a scale with no norm on Q."""

    def _granite(config):
        attention = replace(config.attention(), scale=config.number("attention_multiplier"))
        model = config.model_of(LayerSpec(attention, config.mlp()), config.same_window(None))
        return replace(model, embedding_scale=config.number("embedding_multiplier"))

    only = families.DENSE | {"residual_multiplier": 1, "logits_scaling": 1}
    granite = families.Family("granite", "GraniteForCausalLM", _granite, only)
    monkeypatch.setattr(families, "FAMILIES", (granite,))
    folder = save_tiny_model(
        tmp_path, "granite", attention_multiplier=0.1, embedding_multiplier=3.0
    )
    check(LLM(folder, backend="cpu", **TIGHT), folder, PROMPTS[:2])
