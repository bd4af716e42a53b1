"""The fields of a config.json that families share. Anything we would run wrongly is refused."""

from collections.abc import Mapping
from typing import Any

from batchline.checks import SettingError, require_choice, require_integer, require_number
from batchline.spec.layers import AttentionSpec, LayerSpec, RotarySpec
from batchline.spec.model import ModelSpec

# Fields that change the computation, with the one value that we implement. They may be absent.
ONLY_SUPPORTED = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_sliding_window": False,
    "is_causal": True,
    "quantization_config": None,
    "auto_map": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "num_local_experts": None,
    "num_experts": None,
}
MOST_LAYERS = 10_000
ROPE_FIELDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class ConfigJson:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields

    def size(self, name: str, default: int | None = None) -> int:
        value = self.fields.get(name)
        if value is None and default is not None:
            return default
        require_integer(name, value)
        return int(self.fields[name])

    def flag(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def refuse_unsupported(self) -> None:
        for name, supported in ONLY_SUPPORTED.items():
            if self.fields.get(name) not in (None, supported):
                raise SettingError(f"{name}={self.fields[name]!r} is not supported")
        if set(self.fields.get("layer_types") or ()) - {"full_attention"}:
            raise SettingError("layer_types other than full_attention are not supported")

    def attention(self, default_head_dim: int | None = None) -> AttentionSpec:
        """Plain causal attention, for a family to add to."""
        hidden = self.size("hidden_size")
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", default=heads)
        head_dim = self.size("head_dim", default=default_head_dim or hidden // heads or None)
        if heads % kv_heads or head_dim % 2:
            raise SettingError(
                "num_attention_heads must be a multiple of num_key_value_heads, and head_dim even"
            )
        return AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rotary=self._rotary(),
        )

    def model_of(self, layer: LayerSpec) -> ModelSpec:
        """A model whose layers are all alike."""
        norm_eps = self.fields.get("rms_norm_eps", 1e-6)
        require_number("rms_norm_eps", norm_eps, 0)
        num_layers = self.size("num_hidden_layers")
        require_number("num_hidden_layers", num_layers, 1, MOST_LAYERS)
        return ModelSpec(
            layers=(layer,) * num_layers,
            hidden=self.size("hidden_size"),
            vocab=self.size("vocab_size"),
            context=self.size("max_position_embeddings"),
            norm_eps=norm_eps,
            tied_head=self.flag("tie_word_embeddings"),
        )

    def rope_fields(self) -> dict[str, Any]:
        """transformers 5 writes `rope_parameters`; older ones `rope_theta` and `rope_scaling`."""
        name = "rope_scaling" if self.fields.get("rope_scaling") else "rope_parameters"
        given = self.fields.get(name) or {}
        if not isinstance(given, dict):
            raise SettingError(f"{name} must be an object; got {given!r}")
        rope = {
            "rope_theta": self.fields.get("rope_theta", 10000.0),
            "rope_type": given.get("type", "default"),
            **given,
        }
        require_choice(f"{name}.rope_type", rope["rope_type"], ROPE_FIELDS)
        for field in ("rope_theta", *ROPE_FIELDS[rope["rope_type"]]):
            require_number(f"{name}.{field}", rope.get(field), 0, above=True)
        if (share := rope.get("partial_rotary_factor", 1.0)) != 1.0:
            raise SettingError(f"{name}.partial_rotary_factor={share} is not supported")
        return rope

    def _rotary(self) -> RotarySpec:
        rope = self.rope_fields()
        if rope["rope_type"] == "linear":
            return RotarySpec(kind="linear", theta=rope["rope_theta"], factor=rope["factor"])
        if rope["rope_type"] == "llama3":
            return RotarySpec(
                kind="llama3",
                theta=rope["rope_theta"],
                factor=rope["factor"],
                low_turns=rope["low_freq_factor"],
                high_turns=rope["high_freq_factor"],
                original_context=rope["original_max_position_embeddings"],
            )
        # `dynamic` departs from this only past max_position_embeddings, where our context ends.
        return RotarySpec(theta=rope["rope_theta"])
