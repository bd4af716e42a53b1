"""The fields of a config.json that describe the rotary embedding."""

import math
from collections.abc import Mapping
from typing import Any

from batchline.checks import SettingError, require_choice, require_number
from batchline.spec.layers import RotarySpec

ORIGINAL_CONTEXT = "original_max_position_embeddings"
ROPE_FIELDS = {
    "default": (),
    "dynamic": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_CONTEXT),
    "yarn": ("factor", "beta_fast", "beta_slow", ORIGINAL_CONTEXT),
}
YARN_AMPLITUDES = ("attention_factor", "mscale", "mscale_all_dim")


def rope_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`; older ones `rope_theta` and `rope_scaling`."""
    name = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = fields.get(name) or {}
    if not isinstance(given, dict):
        raise SettingError(f"{name} must be an object; got {given!r}")
    if "full_attention" in given or "sliding_attention" in given:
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
    if (share := rope.get("partial_rotary_factor", 1.0)) != 1.0:
        raise SettingError(f"{name}.partial_rotary_factor={share} is not supported")
    return rope


def read_rotary(fields: Mapping[str, Any]) -> RotarySpec:
    rope = rope_fields(fields)
    if rope["rope_type"] == "linear":
        return RotarySpec(kind="linear", theta=rope["rope_theta"], factor=rope["factor"])
    if rope["rope_type"] == "llama3":
        return RotarySpec(
            kind="llama3",
            theta=rope["rope_theta"],
            factor=rope["factor"],
            low_turns=rope["low_freq_factor"],
            high_turns=max(rope["high_freq_factor"], rope["low_freq_factor"]),  # else no blend
            original_context=rope[ORIGINAL_CONTEXT],
        )
    if rope["rope_type"] == "yarn":
        return RotarySpec(
            kind="yarn",
            theta=rope["rope_theta"],
            factor=rope["factor"],
            low_turns=rope["beta_slow"],
            high_turns=rope["beta_fast"],
            original_context=rope[ORIGINAL_CONTEXT],
            whole_pairs=bool(rope.get("truncate", True)),
            amplitude=_yarn_amplitude(rope),
        )
    # `dynamic` departs from this only past max_position_embeddings, where our context ends.
    return RotarySpec(theta=rope["rope_theta"])


def _yarn_amplitude(rope: Mapping[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    gain = 0.1 * math.log(max(1.0, rope["factor"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + gain * rope["mscale"]) / (1 + gain * rope["mscale_all_dim"]))
    return 1 + gain
