"""The fields of a config.json that families share. Anything we would run wrongly is refused."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from batchline.checks import SettingError, require_choice, require_integer, require_number
from batchline.spec.layers import AttentionSpec, LayerSpec, RotarySpec
from batchline.spec.model import ModelSpec

# Fields that change the computation, with the one value that we implement. They may be absent.
ONLY_SUPPORTED = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "is_causal": True,
    "quantization_config": None,
    "auto_map": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "num_local_experts": None,
    "num_experts": None,
}
MOST_LAYERS = 10_000
FULL = "full_attention"
SLIDING = "sliding_attention"
ORIGINAL_CONTEXT = "original_max_position_embeddings"
ROPE_FIELDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT),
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

    def refuse_unsupported(self, only_supported: Mapping[str, object]) -> None:
        for name, supported in only_supported.items():
            if self.fields.get(name) not in (None, supported):
                raise SettingError(f"{name}={self.fields[name]!r} is not supported")
        if self.fields.get("num_hidden_layers") is not None:
            require_number("num_hidden_layers", self.size("num_hidden_layers"), 1, MOST_LAYERS)
        self.rope_fields()

    def sliding_window(self, default: int) -> int | None:
        window: int | None = self.fields.get("sliding_window", default)
        require_integer("sliding_window", window, optional=True)
        return window

    def windows(self, window: int | None, first_sliding: int = 0) -> list[int | None]:
        """Each layer's window. Without `layer_types`, layers slide from `first_sliding` on."""
        count = self.size("num_hidden_layers")
        kinds = self.fields.get("layer_types")
        if not kinds:
            return [window if index >= first_sliding else None for index in range(count)]
        if not isinstance(kinds, list) or any(kind not in (FULL, SLIDING) for kind in kinds):
            raise SettingError(f"layer_types must be a list of {FULL} and {SLIDING}")
        if SLIDING in kinds and window is None:
            raise SettingError(f"layer_types has {SLIDING}, but the model has no sliding window")
        if len(set(kinds)) == 1:  # so a shape's depth can be edited alone
            kinds = kinds[:1] * count
        if len(kinds) != count:
            raise SettingError(f"layer_types has {len(kinds)} entries for {count} layers")
        return [window if kind == SLIDING else None for kind in kinds]

    def attention(
        self,
        default_kv_heads: int | None = None,
        default_head_dim: int | None = None,
    ) -> AttentionSpec:
        """Plain causal attention, for a family to add to."""
        hidden = self.size("hidden_size")
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", default=heads)
        is_absent = "num_key_value_heads" not in self.fields  # null means one for each head
        if is_absent and default_kv_heads and heads % default_kv_heads == 0:
            kv_heads = default_kv_heads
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

    def model_of(self, layer: LayerSpec, windows: Sequence[int | None]) -> ModelSpec:
        """A model with a copy of `layer` for each of `windows`."""
        norm_eps = self.fields.get("rms_norm_eps", 1e-6)
        require_number("rms_norm_eps", norm_eps, 0)
        layer_with = {
            window: replace(layer, attention=replace(layer.attention, window=window))
            for window in set(windows)
        }
        return ModelSpec(
            layers=tuple(layer_with[window] for window in windows),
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
        if FULL in given or SLIDING in given:
            raise SettingError(f"{name} that differ by layer type are not supported")
        rope = {
            "rope_theta": self.fields.get("rope_theta", 10000.0),
            "rope_type": given.get("type", "default"),
            **given,
        }
        require_choice(f"{name}.rope_type", rope["rope_type"], ROPE_FIELDS)
        if ORIGINAL_CONTEXT in ROPE_FIELDS[rope["rope_type"]]:
            # As in transformers: the top level wins, and the whole context is the last resort.
            inner = rope.get(ORIGINAL_CONTEXT, self.fields.get("max_position_embeddings"))
            rope[ORIGINAL_CONTEXT] = self.fields.get(ORIGINAL_CONTEXT, inner)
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
                original_context=rope[ORIGINAL_CONTEXT],
            )
        # `dynamic` departs from this only past max_position_embeddings, where our context ends.
        return RotarySpec(theta=rope["rope_theta"])
