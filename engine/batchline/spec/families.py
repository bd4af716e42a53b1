"""One parser for each family of models: from its config.json to layer specs.

A parser gets the file either as written or as transformers completes it, and must give the same
spec for both. So it repeats transformers' default for each field that published files leave out.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from batchline.checks import SettingError, require_integer, require_number
from batchline.spec.config_json import (
    ACTIVATIONS,
    FULL,
    NO_EXPERTS,
    ONLY_SUPPORTED,
    SLIDING,
    ConfigJson,
    read_rotary,
    rope_fields,
    yarn_gain,
)
from batchline.spec.layers import (
    AttentionSpec,
    ClampedGate,
    DenseMlpSpec,
    ExpertMlpSpec,
    LatentAttentionSpec,
    LayerSpec,
    SigmoidRouting,
)
from batchline.spec.model import ModelSpec

# A field that is set, and what that calls for.
SIGNS = {
    "index_topk": "sparse attention",
    "attention_chunk_size": "chunked attention",
    "linear_conv_kernel_dim": "linear attention",
    "mamba_d_state": "state-space layers",
    "ssm_state_size": "state-space layers",
    "state_size": "state-space layers",
    "shared_expert_intermediate_size": "a gate on the shared expert",
    "attn_logit_softcapping": "soft-capped attention in a layer spec",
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
    "scoring_func": (("softmax", "sigmoid"), "routing by"),
    "partial_rotary_factor": ((1,), "a rotary embedding on a share of"),
}


def _without(fields: Mapping[str, object], name: str) -> dict[str, object]:
    return {other: value for other, value in fields.items() if other != name}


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


def _deepseek_v3(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        q_lora_rank=1536,
        rope_interleave=True,
        first_k_dense_replace=3,
        n_shared_experts=1,
        n_group=8,
        topk_group=4,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
    )
    attention = _latent_attention(config)
    dense = config.mlp()
    expert = config.mlp(width="moe_intermediate_size")
    routed = config.experts(expert, count="n_routed_experts")
    shared_width = config.count("n_shared_experts") * expert.intermediate
    experts = replace(
        routed,
        shared=replace(expert, intermediate=shared_width) if shared_width else None,
        sigmoid=_sigmoid_routing(config, routed.experts, routed.active),
        normalise=config.flag("norm_topk_prob"),
    )
    dense_layers = config.count("first_k_dense_replace")
    indices = range(config.size("num_hidden_layers"))
    mlps = [dense if index < dense_layers else experts for index in indices]
    return config.model([LayerSpec(attention, mlp) for mlp in mlps])


def _latent_attention(config: ConfigJson) -> LatentAttentionSpec:
    rope_dim = config.size("qk_rope_head_dim")
    if rope_dim % 2:
        raise SettingError(f"qk_rope_head_dim must be even; got {rope_dim}")
    head_dim = config.size("qk_nope_head_dim") + rope_dim
    rope = rope_fields(config.fields)
    mscale = 0 if rope["rope_type"] == "default" else rope.get("mscale_all_dim") or 0
    require_number("mscale_all_dim", mscale, 0)
    return LatentAttentionSpec(
        heads=config.size("num_attention_heads"),
        head_dim=head_dim,
        q_rank=config.count("q_lora_rank") or None,
        kv_rank=config.size("kv_lora_rank"),
        rope_dim=rope_dim,
        value_dim=config.size("v_head_dim"),
        rotary=read_rotary(config.fields),
        interleaved=config.flag("rope_interleave"),
        scale=head_dim**-0.5 * yarn_gain(rope, mscale) ** 2,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
    )


def _sigmoid_routing(config: ConfigJson, experts: int, active: int) -> SigmoidRouting:
    groups = config.size("n_group", default=1)
    active_groups = config.size("topk_group", default=groups)
    size, rest = divmod(experts, groups)
    if rest or size < 2 or not active <= active_groups * size <= experts:
        raise SettingError(
            f"n_group={groups} must divide the {experts} experts into groups of two or more, and "
            f"topk_group={active_groups} of those must hold the {active} that a token uses"
        )
    return SigmoidRouting(groups, active_groups, config.number("routed_scaling_factor"))


def _gemma3(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        **GEMMA_DEFAULTS,
        vocab_size=262_208,
        num_hidden_layers=26,
        sliding_window=4096,
        query_pre_attn_scalar=256,
    )
    given = _rope_by_layer_type(config)
    full = {"rope_theta": config.fields.get("rope_theta", 1e6), **given.section(FULL)}
    sliding = {"rope_theta": config.fields.get("rope_local_base_freq", 1e4)}
    ropes = {FULL: full | config.section("rope_scaling"), SLIDING: sliding | given.section(SLIDING)}
    scale = config.number("query_pre_attn_scalar") ** -0.5
    mlp = config.mlp(gate="hidden_activation")
    layers = [
        LayerSpec(_gemma_attention(config, ropes, window, scale), mlp, post_norms=True)
        for window in config.patterned_windows(config.size("sliding_window_pattern", default=6))
    ]
    return replace(_gemma_model(config, layers), norm_offset=1.0)


def _multimodal_gemma3(config: ConfigJson) -> ModelSpec:
    return replace(_gemma3(config), logit_softcap=None)  # transformers' class applies none


def _gemma4(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        **GEMMA_DEFAULTS,
        vocab_size=262_144,
        num_hidden_layers=30,
        sliding_window=512,
        hidden_size_per_layer_input=256,
    )
    for name, feature in GEMMA4_LACKS.items():
        if config.flag(name):
            raise SettingError(f"{feature} ({name}={config.fields[name]!r}) are not supported")
    ropes = _rope_by_layer_type(config).fields or GEMMA4_ROPES
    mlp: DenseMlpSpec | ExpertMlpSpec
    mlp = dense = config.mlp(gate="hidden_activation")
    if config.flag("enable_moe_block"):
        expert = replace(dense, intermediate=config.size("moe_intermediate_size"))
        routed = config.experts(expert, active="top_k_experts")
        mlp = replace(routed, shared=dense, normed_branches=True)

    windows = [*config.patterned_windows(6)[:-1], None]  # the last layer always sees everything
    layers = []
    for window, heads in zip(windows, _gemma4_heads(config, windows), strict=True):
        attention = replace(
            _gemma_attention(config.with_fields(**heads), ropes, window, scale=1.0),
            v_norm=True,
            keys_as_values=config.flag("attention_k_eq_v") and window is None,
        )
        layers.append(LayerSpec(attention, mlp, post_norms=True, output_scalar=True))
    return _gemma_model(config, layers)


def _gemma4_unified(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    return _gemma4(config.with_fields(hidden_size_per_layer_input=0, enable_moe_block=False))


def _gemma4_heads(config: ConfigJson, windows: Sequence[int | None]) -> list[dict[str, Any]]:
    """Return each layer's own head size and KV heads, where they differ from the model's."""
    if "per_layer_config" not in config.fields:  # as published, before transformers rewrites it
        full = {"head_dim": config.size("global_head_dim", default=512)}
        if config.flag("attention_k_eq_v") and config.flag("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.size("num_global_key_value_heads")
        return [{} if window else full for window in windows]
    listed = ConfigJson(config.section("per_layer_config"))
    heads: list[dict[str, Any]] = [{} for _ in windows]
    for key in listed.fields:
        own = listed.section(key)
        is_layer = str(key).isdecimal() and int(key) < len(windows)
        if not is_layer or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise SettingError(f"per_layer_config.{key}={own!r} is not supported")
        heads[int(key)] = own
    return heads


def _rope_by_layer_type(config: ConfigJson) -> ConfigJson:
    given = config.section("rope_parameters")
    if given and given.keys().isdisjoint({FULL, SLIDING}):
        raise SettingError(f"rope_parameters must be given for {FULL} and for {SLIDING}")
    return ConfigJson(given)


def _gemma_attention(
    config: ConfigJson, ropes: Mapping[str, object], window: int | None, scale: float
) -> AttentionSpec:
    kind = SLIDING if window else FULL
    if not ropes.get(kind):
        raise SettingError(f"rope_parameters lacks {kind}")
    own = config.with_fields(rope_parameters=ropes[kind], rope_scaling=None)
    return replace(_qwen3_attention(own), window=window, scale=scale)


def _gemma_model(config: ConfigJson, layers: Sequence[LayerSpec]) -> ModelSpec:
    cap = "final_logit_softcapping"
    return replace(
        config.model(layers),
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_softcap=None if config.fields.get(cap) is None else config.number(cap),
    )


GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
GEMMA4_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
}
GEMMA4_LACKS = {
    "hidden_size_per_layer_input": "per-layer inputs",
    "num_kv_shared_layers": "layers that share another's KV cache",
}

DENSE = ONLY_SUPPORTED | NO_EXPERTS
# DeepSeek's checkpoints name their own code in `auto_map`. transformers has the same model.
DEEPSEEK = _without(ONLY_SUPPORTED, "auto_map") | {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
}
GEMMA3 = _without(ONLY_SUPPORTED, "final_logit_softcapping") | {
    "use_bidirectional_attention": False
}
# Under "vision", only an image's tokens see ahead.
GEMMA4 = _without(GEMMA3, "per_layer_config") | {
    "use_bidirectional_attention": "vision",
    "rope_scaling": None,
}


class Family(NamedTuple):
    model_type: str
    architecture: str
    parse: Callable[[ConfigJson], ModelSpec]
    only_supported: Mapping[str, object] = DENSE
    runtime_lacks: str | None = None  # for a family that only the simulator takes

    @property
    def is_multimodal(self) -> bool:
        return self.architecture.endswith("ForConditionalGeneration")

    def check(self, config: ConfigJson) -> ConfigJson:
        """Refuse what we would run wrongly, and return the text model's config."""
        text = config.text_model() if self.is_multimodal else config
        text.refuse_unsupported(self.only_supported)
        return text

    def spec_of(self, config: ConfigJson) -> ModelSpec:
        return replace(self.parse(self.check(config)), runtime_lacks=self.runtime_lacks)

    def generates_text(self, architectures: object) -> bool:
        """Return whether the head gives a next token, which `model_type` alone does not say."""
        names = architectures if isinstance(architectures, list) else [architectures]
        endings = ("ForCausalLM", "Model", self.architecture)
        return not architectures or any(str(name).endswith(endings) for name in names)


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _llama),
    Family("mistral", "MistralForCausalLM", _mistral),
    Family("ministral", "MinistralForCausalLM", _mistral),  # a Mistral with `layer_types`
    Family("qwen2", "Qwen2ForCausalLM", _qwen2),
    Family("qwen3", "Qwen3ForCausalLM", _qwen3),
    Family("mixtral", "MixtralForCausalLM", _mixtral, ONLY_SUPPORTED),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3_moe, ONLY_SUPPORTED),
    Family("gpt_oss", "GptOssForCausalLM", _gpt_oss, ONLY_SUPPORTED),
    Family("deepseek_v3", "DeepseekV3ForCausalLM", _deepseek_v3, DEEPSEEK),
    Family("kimi_k2", "DeepseekV3ForCausalLM", _deepseek_v3, DEEPSEEK),
    Family("gemma3_text", "Gemma3ForCausalLM", _gemma3, GEMMA3),
    Family("gemma3", "Gemma3ForConditionalGeneration", _multimodal_gemma3, GEMMA3),
    Family("gemma4_text", "Gemma4ForCausalLM", _gemma4, GEMMA4),
    Family("gemma4", "Gemma4ForConditionalGeneration", _gemma4, GEMMA4),
    Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", _gemma4_unified, GEMMA4),
    Family("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", _gemma4_unified, GEMMA4),
    Family(
        model_type="minimax_m2",
        architecture="MiniMaxM2ForCausalLM",
        parse=_minimax_m2,
        only_supported={"shared_intermediate_size": 0},
        runtime_lacks="a partial rotary embedding and a norm across heads",
    ),
)


def family_of(config: ConfigJson) -> Family:
    """Return the config's family, or refuse it with what it seems to need."""
    model_type = config.fields.get("model_type", "")
    architectures = config.fields.get("architectures")
    for family in FAMILIES:
        if model_type == family.model_type and family.generates_text(architectures):
            return family
    missing = ", ".join(["a parser for the family", *missing_features(config.fields)])
    running = [family.architecture for family in FAMILIES if not family.runtime_lacks]
    supported = ", ".join(dict.fromkeys(running))
    raise SettingError(
        f"{model_type=}, {architectures=} is not supported. Missing: {missing}. "
        f"We run {supported}; docs/own-model.md shows how to add a family"
    )


def missing_features(fields: Mapping[str, Any]) -> list[str]:
    """Return what an unknown family needs and we lack, as far as its config.json tells."""
    if isinstance(text_fields := fields.get("text_config"), dict):
        fields = {**fields, **text_fields}
    found = [f"{feature} ({name})" for name, feature in SIGNS.items() if fields.get(name)]
    for name, (supported, feature) in CHOICES.items():
        if fields.get(name) not in (None, *supported):
            found.append(f"{feature} {fields[name]!r:.40} ({name})")
    return found
