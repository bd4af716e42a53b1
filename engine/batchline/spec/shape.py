"""What a config.json says about a Llama-family decoder. Anything we would run wrongly is refused."""

import json
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from batchline.checks import SettingError, require_choice, require_integer, require_number
from batchline.spec.files import ModelFiles

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Fields that change the computation, with the one value that we implement. They may also be absent.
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
# `dynamic` departs from `default` only past max_position_embeddings, where our context ends.
ROPE_FIELDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    norm_eps: float
    rope: dict[str, Any]
    window: int | None
    tied_head: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool

    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of a layer's four fused matrices."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "output": (self.hidden, self.heads * self.head_dim),
            "gate_up": (2 * self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }

    @property
    def layer_parameters(self) -> int:
        return self.layers * sum(rows * columns for rows, columns in self.layer_matrices().values())

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden * (1 if self.tied_head else 2)

    def kv_bytes_per_token(self, element_bytes: int) -> int:
        """A one-byte cache also keeps a float32 scale for each vector."""
        return (
            2
            * self.layers
            * self.kv_heads
            * (self.head_dim * element_bytes + 4 * (element_bytes == 1))
        )

    def activation_bytes(self, tokens: int, sampling_rows: int, element_bytes: int) -> int:
        """An estimate of a step's peak: the MLP's intermediates, and float32 logits."""
        return (
            tokens * (4 * self.hidden + 3 * self.intermediate) * element_bytes
            + sampling_rows * self.vocab * 8
        )

    def usable_context(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.context:
            raise SettingError(
                f"max_model_len={max_model_len} exceeds the model's context of {self.context}"
            )
        return max_model_len or self.context


def built_in_config(model: str) -> dict[str, Any] | None:
    """Published shapes, so that the simulator and random weights need no download."""
    configs: dict[str, dict[str, Any]] = json.loads(
        files(__package__).joinpath("published.json").read_bytes()
    )
    return configs.get(model)


def load_shape(model: str, prefer_built_in: bool = False) -> ModelShape:
    source = ModelFiles(model)
    config = (built_in_config(model) if prefer_built_in else None) or source.read_json(
        "config.json", required=True
    )
    try:
        return _parse(config)
    except SettingError as error:
        raise source.error(f"config.json: {error}") from None


def _parse(config: dict[str, Any]) -> ModelShape:
    family = config.get("model_type", "")
    if (
        not isinstance(family, str)
        or family not in ARCHITECTURES
        or config.get("architectures") not in (None, [ARCHITECTURES[family]])
    ):
        found = f"model_type={family!r}, architectures={config.get('architectures')}"
        raise SettingError(f"{found} is not supported; we run {', '.join(ARCHITECTURES.values())}")
    for name, supported in ONLY_SUPPORTED.items():
        if config.get(name) not in (None, supported):
            raise SettingError(f"{name}={config[name]!r} is not supported")
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise SettingError("layer_types other than full_attention are not supported")
    if family == "llama" and config.get("sliding_window") is not None:
        raise SettingError("sliding_window is supported for Mistral only")

    def size(name: str, default: int | None = None) -> int:
        value = default if config.get(name) is None else config[name]
        require_integer(name, value)
        return int(value or 0)

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = (
        size("num_key_value_heads", heads),
        size("head_dim", 128 if family == "qwen3" else hidden // heads),
    )
    if heads % kv_heads or head_dim % 2:
        raise SettingError(
            "num_attention_heads must be a multiple of num_key_value_heads, and head_dim even"
        )
    window = config.get("sliding_window", 4096) if family == "mistral" else None
    require_integer("sliding_window", window, optional=True)
    require_number("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0)
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return ModelShape(
        layers=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=size("vocab_size"),
        context=size("max_position_embeddings"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        rope=_parse_rope(config),
        window=window,
        tied_head=bool(config.get("tie_word_embeddings")),
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
    )


def _parse_rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`; earlier releases write `rope_theta` and `rope_scaling`."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(name) or {}
    if not isinstance(given, dict):
        raise SettingError(f"{name} must be an object; got {given!r}")
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
    } | given
    require_choice(f"{name}.rope_type", rope["rope_type"], ROPE_FIELDS)
    for field in ("rope_theta", *ROPE_FIELDS[rope["rope_type"]]):
        require_number(f"{name}.{field}", rope.get(field), 0, above=True)
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise SettingError(
            f"{name}.partial_rotary_factor={rope['partial_rotary_factor']} is not supported"
        )
    return rope
