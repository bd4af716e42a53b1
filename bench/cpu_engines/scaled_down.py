"""Small models with random weights, for families whose checkpoints are too large for a CPU.

Each keeps its family's head sizes, latent size, pattern of layers, rotary and routing. It is
narrower and shallower, and has fewer heads and words. The weights are bfloat16, as published.
"""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any

import torch

SHARED = {"hidden_size": 768, "vocab_size": 49152, "initializer_range": 0.05}
CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        "num_hidden_layers": 6,
        "first_k_dense_replace": 1,
        "intermediate_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 256,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "moe_intermediate_size": 224,
        "max_position_embeddings": 163840,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 12,
        "intermediate_size": 3072,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "sliding_window": 1024,
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "intermediate_size": 576,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 128,
        "final_logit_softcapping": 30.0,
    },
}


@contextmanager
def scaled_down(family: str) -> Iterator[str]:
    """Yield a temporary folder that holds the family's checkpoint, which is the same each time."""
    with TemporaryDirectory() as folder:
        # In a process of its own, since the engines' would inherit this one's peak of memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(save_checkpoint, SHARED | CONFIGS[family], folder).result()
        yield folder


def save_checkpoint(fields: dict[str, Any], folder: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    model.get_input_embeddings().weight.data /= 16  # or a tied head would only repeat each token
    if fields["model_type"] == "gemma4_text":  # it leaves the scaling of scores to these weights
        for layer in model.model.layers:
            layer.self_attn.k_norm.weight.data.fill_(layer.self_attn.head_dim**-0.5)
    model.bfloat16().save_pretrained(folder)
    print(f"the model has {model.num_parameters() / 1e6:.0f} million parameters", flush=True)
