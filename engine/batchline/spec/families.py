"""One parser for each family of models: from its config.json to layer specs.

A parser gets the file either as written or as transformers completes it, and must give the same
spec for both. So it repeats transformers' default for each field that published files leave out.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from batchline.checks import SettingError, require_integer
from batchline.spec.config_json import (
    ACTIVATIONS,
    FULL,
    NO_EXPERTS,
    ONLY_SUPPORTED,
    SLIDING,
    ConfigJson,
)
from batchline.spec.layers import AttentionSpec, ClampedGate, DenseMlpSpec, LayerSpec
from batchline.spec.model import ModelSpec

# A field that is set, and what that calls for.
SIGNS = {
    "kv_lora_rank": "latent attention",
    "index_topk": "sparse attention",
    "attention_chunk_size": "chunked attention",
    "linear_conv_kernel_dim": "linear attention",
    "mamba_d_state": "state-space layers",
    "ssm_state_size": "state-space layers",
    "state_size": "state-space layers",
    "n_shared_experts": "shared experts",
    "shared_expert_intermediate_size": "shared experts",
    "shared_intermediate_size": "shared experts",
    "n_group": "routing by groups of experts",
    "attn_logit_softcapping": "soft-capped attention in a layer spec",
    "final_logit_softcapping": "soft-capped logits",
    "query_pre_attn_scalar": "an attention scale of its own",
    "rope_local_base_freq": "rotary embeddings that differ by layer",
    "no_rope_layers": "layers without a rotary embedding",
    "rotary_dim": "a partial rotary embedding",
    "n_positions": "learned positions",
    "layer_norm_eps": "LayerNorm",
    "layer_norm_epsilon": "LayerNorm",
    "vision_config": "image input",
    "audio_config": "audio input",
    "is_encoder_decoder": "an encoder",
}
# A field, the values that we have, and what any other is called.
CHOICES = {
    "hidden_act": (ACTIVATIONS, "the activation"),
    "hidden_activation": (ACTIVATIONS, "the activation"),
    "activation_function": (ACTIVATIONS, "the activation"),
    "scoring_func": (("softmax",), "routing by"),
    "partial_rotary_factor": ((1,), "a rotary embedding on a share of"),
}


def _llama(config: ConfigJson) -> ModelSpec:
    bias = config.flag("attention_bias")
    attention = replace(config.attention(), qkv_bias=bias, output_bias=bias)
    mlp = replace(config.mlp(), bias=config.flag("mlp_bias"))
    return config.model_of(LayerSpec(attention, mlp), config.same_window(None))


def _mistral(config: ConfigJson) -> ModelSpec:
    attention = config.attention(default_kv_heads=8)
    mlp = config.mlp()
    windows = config.windows(config.sliding_window(default=4096))
    return config.model_of(LayerSpec(attention, mlp), windows)


def _qwen2(config: ConfigJson) -> ModelSpec:
    attention = replace(config.attention(default_kv_heads=32), qkv_bias=True)
    mlp = config.mlp()
    return config.model_of(LayerSpec(attention, mlp), _qwen_windows(config))


def _qwen3(config: ConfigJson) -> ModelSpec:
    attention = _qwen3_attention(config, default_kv_heads=32, default_head_dim=128)
    mlp = config.mlp()
    return config.model_of(LayerSpec(attention, mlp), _qwen_windows(config))


def _qwen3_attention(config: ConfigJson, **defaults: int) -> AttentionSpec:
    bias = config.flag("attention_bias")
    return replace(config.attention(**defaults), qk_norm=True, qkv_bias=bias, output_bias=bias)


def _qwen_windows(config: ConfigJson) -> list[int | None]:
    if not config.flag("use_sliding_window"):
        return config.windows(None)
    full_layers = config.fields.get("max_window_layers", 28)  # despite its name
    require_integer("max_window_layers", full_layers, 0)
    return config.windows(config.sliding_window(default=4096), first_sliding=full_layers)


def _mixtral(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)
    attention = config.attention(default_kv_heads=8)
    mlp = config.experts(config.mlp())
    windows = config.same_window(config.sliding_window(default=None))
    return config.model_of(LayerSpec(attention, mlp), windows)


def _qwen3_moe(config: ConfigJson) -> ModelSpec:
    attention = _qwen3_attention(config, default_kv_heads=4)
    window = config.sliding_window(default=4096) if config.flag("use_sliding_window") else None
    windows = config.same_window(window)
    if config.fields.get("num_local_experts", config.fields.get("num_experts")) == 0:
        return config.model_of(LayerSpec(attention, config.mlp()), windows)
    expert = config.mlp(width="moe_intermediate_size")
    mlp = replace(config.experts(expert), normalise=config.flag("norm_topk_prob"))
    model = config.model_of(LayerSpec(attention, mlp), windows)

    dense_layers = config.fields.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list):
        raise SettingError(f"mlp_only_layers must be a list; got {dense_layers!r}")
    step = config.size("decoder_sparse_step", default=1)
    layers = list(model.layers)
    for index, layer in enumerate(layers):
        if index in dense_layers or (index + 1) % step:
            layers[index] = replace(layer, mlp=config.mlp())
    return replace(model, layers=tuple(layers))


def _gpt_oss(config: ConfigJson) -> ModelSpec:
    count = config.size("num_hidden_layers")
    nullable = ("layer_types", "rope_parameters")  # their null means the default
    stated = {
        name: value
        for name, value in config.fields.items()
        if value is not None or name not in nullable
    }
    config = ConfigJson(stated).with_defaults(
        attention_bias=True,
        layer_types=[FULL if index % 2 else SLIDING for index in range(count)],
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        swiglu_alpha=1.702,
        swiglu_limit=7.0,
    )
    bias = config.flag("attention_bias")
    attention = replace(
        config.attention(default_kv_heads=8, default_head_dim=64),
        sinks=True,
        qkv_bias=bias,
        output_bias=bias,
    )
    mlp = replace(
        config.experts(DenseMlpSpec(intermediate=config.size("intermediate_size"), bias=True)),
        router_bias=True,
        clamped_gate=ClampedGate(config.number("swiglu_alpha"), config.number("swiglu_limit")),
        interleaved=True,
    )
    windows = config.windows(config.sliding_window(default=128))
    return config.model_of(LayerSpec(attention, mlp), windows)


def _minimax_m2(config: ConfigJson) -> ModelSpec:
    """Parse it as a Qwen3-MoE, which has the same cost."""
    attention = _qwen3_attention(config, default_kv_heads=8, default_head_dim=128)
    mlp = config.experts(config.mlp())
    return config.model_of(LayerSpec(attention, mlp), config.windows(None))


DENSE = ONLY_SUPPORTED | NO_EXPERTS


class Family(NamedTuple):
    model_type: str
    architecture: str
    parse: Callable[[ConfigJson], ModelSpec]
    only_supported: Mapping[str, object] = DENSE
    runtime_lacks: str | None = None  # for a family that only the simulator takes

    def spec_of(self, config: ConfigJson) -> ModelSpec:
        return replace(self.parse(config), runtime_lacks=self.runtime_lacks)


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _llama),
    Family("mistral", "MistralForCausalLM", _mistral),
    Family("ministral", "MinistralForCausalLM", _mistral),  # a Mistral with `layer_types`
    Family("qwen2", "Qwen2ForCausalLM", _qwen2),
    Family("qwen3", "Qwen3ForCausalLM", _qwen3),
    Family("mixtral", "MixtralForCausalLM", _mixtral, ONLY_SUPPORTED),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3_moe, ONLY_SUPPORTED),
    Family("gpt_oss", "GptOssForCausalLM", _gpt_oss, ONLY_SUPPORTED),
    Family(
        model_type="minimax_m2",
        architecture="MiniMaxM2ForCausalLM",
        parse=_minimax_m2,
        only_supported={"shared_intermediate_size": 0},
        runtime_lacks="sigmoid routing, a partial rotary embedding and a norm across heads",
    ),
)


def family_of(config: ConfigJson) -> Family:
    """Return the config's family, or refuse a model that we would run wrongly."""
    model_type = config.fields.get("model_type", "")
    architectures = config.fields.get("architectures")
    for family in FAMILIES:
        if model_type == family.model_type and _generates_text(architectures):
            config.refuse_unsupported(family.only_supported)
            return family
    missing = ", ".join(["a parser for the family", *missing_features(config.fields)])
    supported = ", ".join(family.architecture for family in FAMILIES if not family.runtime_lacks)
    raise SettingError(
        f"{model_type=}, {architectures=} is not supported. Missing: {missing}. "
        f"We run {supported}; docs/own-model.md shows how to add a family"
    )


def _generates_text(architectures: object) -> bool:
    """Return whether the head gives a next token, which `model_type` alone does not say."""
    names = architectures if isinstance(architectures, list) else [architectures]
    return not architectures or any(str(name).endswith(("ForCausalLM", "Model")) for name in names)


def missing_features(fields: Mapping[str, Any]) -> list[str]:
    """Return what an unknown family needs and we lack, as far as its config.json tells."""
    if isinstance(text_fields := fields.get("text_config"), dict):
        fields = {**fields, **text_fields}
    found = [f"{feature} ({name})" for name, feature in SIGNS.items() if fields.get(name)]
    for name, (supported, feature) in CHOICES.items():
        if fields.get(name) not in (None, *supported):
            found.append(f"{feature} {fields[name]!r:.40} ({name})")
    return found
