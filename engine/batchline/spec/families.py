"""One parser for each family of models: from its config.json to layer specs.

A parser gets the file either as written or as transformers completes it, and must give the same
spec for both. So it repeats transformers' default for each field that published files leave out.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from batchline.checks import SettingError, require_integer
from batchline.spec.config_json import ONLY_SUPPORTED, ConfigJson
from batchline.spec.layers import DenseMlpSpec, LayerSpec
from batchline.spec.model import ModelSpec


def _llama(config: ConfigJson) -> ModelSpec:
    bias = config.flag("attention_bias")
    attention = replace(config.attention(), qkv_bias=bias, output_bias=bias)
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"), bias=config.flag("mlp_bias"))
    return config.model_of(LayerSpec(attention, mlp), config.windows(None))


def _mistral(config: ConfigJson) -> ModelSpec:
    attention = config.attention(default_kv_heads=8)
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"))
    windows = config.windows(config.sliding_window(default=4096))
    return config.model_of(LayerSpec(attention, mlp), windows)


def _qwen2(config: ConfigJson) -> ModelSpec:
    attention = replace(config.attention(default_kv_heads=32), qkv_bias=True)
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"))
    return config.model_of(LayerSpec(attention, mlp), _qwen_windows(config))


def _qwen3(config: ConfigJson) -> ModelSpec:
    bias = config.flag("attention_bias")
    attention = replace(
        config.attention(default_kv_heads=32, default_head_dim=128),
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
    )
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"))
    return config.model_of(LayerSpec(attention, mlp), _qwen_windows(config))


def _qwen_windows(config: ConfigJson) -> list[int | None]:
    if not config.flag("use_sliding_window"):
        return config.windows(None)
    full_layers = config.fields.get("max_window_layers", 28)  # despite its name
    require_integer("max_window_layers", full_layers, 0)
    return config.windows(config.sliding_window(default=4096), first_sliding=full_layers)


class Family(NamedTuple):
    model_type: str
    architecture: str
    parse: Callable[[ConfigJson], ModelSpec]
    only_supported: Mapping[str, object] = ONLY_SUPPORTED


NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
FAMILIES = (
    Family("llama", "LlamaForCausalLM", _llama, ONLY_SUPPORTED | NO_WINDOW),
    Family("mistral", "MistralForCausalLM", _mistral),
    Family("ministral", "MinistralForCausalLM", _mistral),  # a Mistral with `layer_types`
    Family("qwen2", "Qwen2ForCausalLM", _qwen2),
    Family("qwen3", "Qwen3ForCausalLM", _qwen3),
)


def family_of(config: ConfigJson) -> Family:
    """Refuses a model that we would run wrongly."""
    model_type = config.fields.get("model_type", "")
    architectures = config.fields.get("architectures")
    for family in FAMILIES:
        if model_type == family.model_type and architectures in (None, [family.architecture]):
            config.refuse_unsupported(family.only_supported)
            return family
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise SettingError(f"{model_type=}, {architectures=} is not supported; we run {supported}")
