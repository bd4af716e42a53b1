"""The fields of a config.json that families share. Anything we would run wrongly is refused."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from batchline.checks import SettingError, require_choice, require_integer, require_number
from batchline.spec.layers import AttentionSpec, DenseMlpSpec, ExpertMlpSpec, LayerSpec, RotarySpec
from batchline.spec.model import ModelSpec

# Fields that change the computation, with the one value that we implement. They may be absent.
ONLY_SUPPORTED = {
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "is_causal": True,
    "auto_map": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "per_layer_config": None,
    "configuration_files": None,
}
# Those of transformers that have no weights of their own, and that a decoder might use.
ACTIVATIONS = (
    "silu",
    "swish",
    "gelu",
    "gelu_new",
    "gelu_fast",
    "gelu_pytorch_tanh",
    "relu",
    "relu2",
)
FP8_BLOCK = (128, 128)
NO_EXPERTS = {"num_local_experts": None, "num_experts": None}
MAX_LAYERS = 10_000
FULL = "full_attention"
SLIDING = "sliding_attention"
MAX_EXPERTS = 4096
ORIGINAL_CONTEXT = "original_max_position_embeddings"
ROPE_FIELDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "proportional": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT),
    "yarn": ("factor", "beta_fast", "beta_slow", ORIGINAL_CONTEXT),
}
OUTER_FIELDS = ("tie_word_embeddings", "quantization_config", "auto_map")
YARN_AMPLITUDES = ("attention_factor", "mscale", "mscale_all_dim")


class ConfigJson:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = fields

    def with_defaults(self, **defaults: object) -> "ConfigJson":
        return ConfigJson({**defaults, **self.fields})

    def with_fields(self, **fields: object) -> "ConfigJson":
        return ConfigJson({**self.fields, **fields})

    def section(self, name: str) -> dict[str, Any]:
        """Return a field that is an object, or an empty one if it is absent or null."""
        value = self.fields.get(name)
        if not isinstance(value, dict | None):
            raise SettingError(f"{name} must be an object; got {value!r}")
        return value or {}

    def text_model(self) -> "ConfigJson":
        """Return the text model's part of a multimodal config, with what the top level decides."""
        outer = {name: self.fields[name] for name in OUTER_FIELDS if name in self.fields}
        return ConfigJson({**self.section("text_config"), "tie_word_embeddings": True, **outer})

    def number(self, name: str) -> float:
        require_number(name, self.fields.get(name), 0, above=True)
        return float(self.fields[name])

    def size(self, name: str, default: int | None = None) -> int:
        value = self.fields.get(name)
        if value is None and default is not None:
            return default
        require_integer(name, value)
        return int(self.fields[name])

    def count(self, name: str) -> int:
        """Read a size that may be zero, which null also means."""
        value: int = self.fields.get(name) or 0
        require_integer(name, value, 0)
        return value

    def flag(self, name: str) -> bool:
        return bool(self.fields.get(name))

    def refuse_unsupported(self, only_supported: Mapping[str, object]) -> None:
        for name, supported in only_supported.items():
            if self.fields.get(name) not in (None, supported, {}):
                raise SettingError(f"{name}={self.fields[name]!r} is not supported")
        if self.fields.get("num_hidden_layers") is not None:
            require_integer("num_hidden_layers", self.fields["num_hidden_layers"], 1, MAX_LAYERS)
        # Gemma's parsers read those that differ by layer type, and the others refuse them.
        if self.section("rope_parameters").keys().isdisjoint({FULL, SLIDING}):
            rope_fields({"max_position_embeddings": 1, **self.fields})  # a default may yet fill it
        self._quantisation()

    def sliding_window(self, default: int | None) -> int | None:
        window: int | None = self.fields.get("sliding_window", default)
        require_integer("sliding_window", window, optional=True)
        return window

    def same_window(self, window: int | None) -> list[int | None]:
        """Give `window` to every layer, for a family in which transformers reads no layer types."""
        kinds = self.fields.get("layer_types")
        if isinstance(kinds, list) and (FULL if window else SLIDING) in kinds:
            logging.getLogger("batchline").warning(
                "config.json: layer_types is ignored in a %s, as it is by transformers",
                self.fields["model_type"],
            )
        elif kinds:
            self.windows(window)  # refuses a kind of layer that we lack
        return [window] * self.size("num_hidden_layers")

    def windows(self, window: int | None, first_sliding: int = 0) -> list[int | None]:
        """Return each layer's window. Without `layer_types`, those from `first_sliding` slide."""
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

    def patterned_windows(self, period: int) -> list[int | None]:
        """Return each layer's window. Without `layer_types`, each `period`th layer has none."""
        numbers = range(1, self.size("num_hidden_layers") + 1)
        pattern = [SLIDING if number % period else FULL for number in numbers]
        typed = self.with_fields(layer_types=self.fields.get("layer_types") or pattern)
        return typed.windows(self.sliding_window(default=None))

    def attention(
        self,
        default_kv_heads: int | None = None,
        default_head_dim: int | None = None,
    ) -> AttentionSpec:
        """Read plain causal attention, for a family to add to."""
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
            rotary=read_rotary(self.fields),
        )

    def mlp(self, width: str = "intermediate_size", gate: str = "hidden_act") -> DenseMlpSpec:
        """Read a gated MLP, whose width and activation are in the fields of these names."""
        activation = self.fields.get(gate, "silu")
        require_choice(gate, activation, ACTIVATIONS)
        return DenseMlpSpec(
            intermediate=self.size(width),
            activation="silu" if activation == "swish" else activation,
        )

    def experts(
        self, expert: DenseMlpSpec, count: str = "num_experts", active: str = "num_experts_per_tok"
    ) -> ExpertMlpSpec:
        """Read experts with plain routing, from the fields of these names."""
        if count not in self.fields and "num_local_experts" in self.fields:
            count = "num_local_experts"
        experts = self.size(count)
        if self.fields.get("num_local_experts", experts) != experts:
            raise SettingError(f"{count} and num_local_experts differ")
        require_integer(count, experts, 1, MAX_EXPERTS)
        require_integer(active, self.fields.get(active), 1, experts)
        return ExpertMlpSpec(expert=expert, experts=experts, active=self.size(active))

    def model_of(self, layer: LayerSpec, windows: Sequence[int | None]) -> ModelSpec:
        """Return a model with a copy of `layer` for each of `windows`."""
        layer_with = {
            window: replace(layer, attention=replace(layer.attention, window=window))
            for window in set(windows)
        }
        return self.model([layer_with[window] for window in windows])

    def model(self, layers: Sequence[LayerSpec]) -> ModelSpec:
        norm_eps = self.fields.get("rms_norm_eps", 1e-6)
        require_number("rms_norm_eps", norm_eps, 0)
        return ModelSpec(
            layers=tuple(layers),
            hidden=self.size("hidden_size"),
            vocab=self.size("vocab_size"),
            context=self._context(layers[-1].attention.rotary),
            norm_eps=norm_eps,
            tied_head=self.flag("tie_word_embeddings"),
            quantisation=self._quantisation(),
            scale_block=self._scale_block(),
        )

    def _context(self, rotary: RotarySpec) -> int:
        """Return the context. Qwen's recipe for YaRN adds a factor, and leaves the stated one."""
        stated = self.size("max_position_embeddings")
        stretched = int(rotary.factor * rotary.original_context) if rotary.kind == "yarn" else 0
        return max(stated, stretched)

    def _quantisation(self) -> Literal["fp8", "mxfp4"] | None:
        given = self.fields.get("quantization_config")
        if given is None:
            return None
        method: Any = given.get("quant_method") if isinstance(given, dict) else given
        require_choice("quantization_config.quant_method", method, ("fp8", "mxfp8", "mxfp4"))
        if not isinstance(given, dict):
            raise SettingError(f"quantization_config must be an object; got {given!r}")
        return "mxfp4" if method == "mxfp4" else "fp8"

    def _scale_block(self) -> tuple[int, int] | None:
        name = "quantization_config.weight_block_size"
        if self._quantisation() != "fp8":
            return None
        block = self.fields["quantization_config"].get("weight_block_size", FP8_BLOCK)
        if block is None:  # one scale for each matrix
            return None
        if not isinstance(block, list | tuple) or len(block) != 2:
            raise SettingError(f"{name} must be two integers; got {block!r}")
        rows, columns = block
        require_integer(name, rows)
        require_integer(name, columns)
        return rows, columns


def rope_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rotary fields, from `rope_parameters`, or the older `rope_scaling` and theta."""
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.get(name) or {}
    if not isinstance(given, dict):
        raise SettingError(f"{name} must be an object; got {given!r}")
    if FULL in given or SLIDING in given:
        raise SettingError(f"{name} that differ by layer type are not supported")
    rope = {
        "rope_theta": fields.get("rope_theta", 10000.0),
        "rope_type": given.get("type", "default"),
        **given,
    }
    require_choice(f"{name}.rope_type", rope["rope_type"], ROPE_FIELDS)
    if ORIGINAL_CONTEXT in ROPE_FIELDS[rope["rope_type"]]:
        # As in transformers: the top level wins, and the whole context is the last resort.
        inner = rope.get(ORIGINAL_CONTEXT, fields.get("max_position_embeddings"))
        rope[ORIGINAL_CONTEXT] = fields.get(ORIGINAL_CONTEXT, inner)
    if rope["rope_type"] == "yarn":
        if "factor" in rope and rope["factor"] is None:
            context: Any = fields.get("max_position_embeddings")
            require_number("max_position_embeddings", context, 0, above=True)
            require_number(f"{name}.{ORIGINAL_CONTEXT}", rope[ORIGINAL_CONTEXT], 0, above=True)
            rope["factor"] = context / rope[ORIGINAL_CONTEXT]
        rope["beta_fast"] = rope.get("beta_fast") or 32
        rope["beta_slow"] = rope.get("beta_slow") or 1
        for field in YARN_AMPLITUDES:
            if rope.get(field) is not None:
                require_number(f"{name}.{field}", rope[field], 0)
    for field in ("rope_theta", *ROPE_FIELDS[rope["rope_type"]]):
        require_number(f"{name}.{field}", rope.get(field), 0, above=True)
    share = rope.setdefault("partial_rotary_factor", 1.0)
    if rope["rope_type"] == "proportional":
        require_number(f"{name}.partial_rotary_factor", share, 0, 1)
        require_number(f"{name}.factor", rope.setdefault("factor", 1.0), 0, above=True)
    elif share != 1.0:
        raise SettingError(f"{name}.partial_rotary_factor={share} is not supported")
    return rope


def read_rotary(fields: Mapping[str, Any]) -> RotarySpec:
    rope = rope_fields(fields)
    kind = rope["rope_type"]
    # `dynamic` departs from the default only past max_position_embeddings, where our context ends.
    if kind in ("default", "dynamic"):
        return RotarySpec(theta=rope["rope_theta"])
    stretched = RotarySpec(kind=kind, theta=rope["rope_theta"], factor=rope["factor"])
    if kind == "proportional":
        return replace(stretched, kind="linear", turning=rope["partial_rotary_factor"])
    if kind == "llama3":
        return replace(
            stretched,
            low_turns=rope["low_freq_factor"],
            high_turns=max(rope["high_freq_factor"], rope["low_freq_factor"]),  # else no blend
            original_context=rope[ORIGINAL_CONTEXT],
        )
    if kind == "yarn":
        return replace(
            stretched,
            low_turns=rope["beta_slow"],
            high_turns=rope["beta_fast"],
            original_context=rope[ORIGINAL_CONTEXT],
            whole_pairs=bool(rope.get("truncate", True)),
            amplitude=_yarn_amplitude(rope),
        )
    return stretched


def _yarn_amplitude(rope: Mapping[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(rope, rope["mscale"]) / yarn_gain(rope, rope["mscale_all_dim"])
    return yarn_gain(rope, 1.0)


def yarn_gain(rope: Mapping[str, Any], mscale: float) -> float:
    return 1 + 0.1 * math.log(max(1.0, rope.get("factor", 1.0))) * mscale
