"""Writes a Llama checkpoint as GGUF, for llama.cpp, with no vocabulary: prompts are token ids."""

import sys
from pathlib import Path

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM


def export(model_name: str, dtype: str, target: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=getattr(torch, dtype))
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("only Llama models with plain rotary angles are converted for llama.cpp")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for source, parameter in model.named_parameters():  # a tied matrix comes once
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        tensor = parameter.detach()
        if ".q_proj." in source or ".k_proj." in source:
            tensor = _pairs_side_by_side(tensor, config.head_dim)
        if tensor.ndim == 2 and tensor.dtype == torch.bfloat16:
            as_bytes = tensor.view(torch.uint8).numpy()
            writer.add_tensor(name, as_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pairs_side_by_side(rows: Tensor, head_dim: int) -> Tensor:
    """Reorder for llama.cpp, which rotates element i with i + 1, not with i + head_dim / 2."""
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)


if __name__ == "__main__":
    export(model_name=sys.argv[1], dtype=sys.argv[2], target=Path(sys.argv[3]))
