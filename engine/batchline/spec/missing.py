"""What a model of an unknown family needs and we lack, as far as its config.json tells."""

from collections.abc import Mapping
from typing import Any

from batchline.spec.config_json import ACTIVATIONS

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


def missing_features(fields: Mapping[str, Any]) -> list[str]:
    if isinstance(text_fields := fields.get("text_config"), dict):
        fields = {**fields, **text_fields}
    found = [f"{feature} ({name})" for name, feature in SIGNS.items() if fields.get(name)]
    for name, (supported, feature) in CHOICES.items():
        if fields.get(name) not in (None, *supported):
            found.append(f"{feature} {fields[name]!r:.40} ({name})")
    return found
