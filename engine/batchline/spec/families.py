"""One parser for each family of models: from its config.json to layer specs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from batchline.checks import SettingError, require_integer
from batchline.spec.config_json import ConfigJson
from batchline.spec.layers import DenseMlpSpec, LayerSpec
from batchline.spec.model import ModelSpec


def _llama(config: ConfigJson) -> ModelSpec:
    if config.fields.get("sliding_window") is not None:
        raise SettingError("sliding_window is supported for Mistral only")
    bias = config.flag("attention_bias")
    attention = replace(config.attention(), qkv_bias=bias, output_bias=bias)
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"), bias=config.flag("mlp_bias"))
    return config.model_of(LayerSpec(attention, mlp))


def _mistral(config: ConfigJson) -> ModelSpec:
    window = config.fields.get("sliding_window", 4096)
    require_integer("sliding_window", window, optional=True)
    attention = replace(config.attention(), window=window)
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"))
    return config.model_of(LayerSpec(attention, mlp))


def _qwen2(config: ConfigJson) -> ModelSpec:
    attention = replace(config.attention(), qkv_bias=True)
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"))
    return config.model_of(LayerSpec(attention, mlp))


def _qwen3(config: ConfigJson) -> ModelSpec:
    bias = config.flag("attention_bias")
    attention = replace(
        config.attention(default_head_dim=128),
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
    )
    mlp = DenseMlpSpec(intermediate=config.size("intermediate_size"))
    return config.model_of(LayerSpec(attention, mlp))


class Family(NamedTuple):
    model_type: str
    architecture: str
    parse: Callable[[ConfigJson], ModelSpec]


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _llama),
    Family("mistral", "MistralForCausalLM", _mistral),
    Family("qwen2", "Qwen2ForCausalLM", _qwen2),
    Family("qwen3", "Qwen3ForCausalLM", _qwen3),
)


def parse(config: ConfigJson) -> ModelSpec:
    model_type = config.fields.get("model_type", "")
    architectures = config.fields.get("architectures")
    for family in FAMILIES:
        if model_type == family.model_type and architectures in (None, [family.architecture]):
            config.refuse_unsupported()
            return family.parse(config)
    supported = ", ".join(family.architecture for family in FAMILIES)
    raise SettingError(f"{model_type=}, {architectures=} is not supported; we run {supported}")
