"""Small random models, saved by transformers, which also serves as the oracle."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 512}
# Triton's interpreter runs a program for each KV head, so these sizes halve its time.
ONE_KV_HEAD = {"num_attention_heads": 2, "num_key_value_heads": 1}
FAMILY_FIELDS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 6,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "deepseek_v3": {
        "num_key_value_heads": None,
        "q_lora_rank": 24,
        "kv_lora_rank": 48,  # so a chunk expands from 25 tokens
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gemma3_text": {"sliding_window": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24},
    "gemma4_unified_text": {
        "sliding_window": 6,
        "global_head_dim": 32,
        "final_logit_softcapping": 5.0,
    },
    "gemma4_text": {
        "sliding_window": 6,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 32,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 5.0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
}


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
# What a multimodal checkpoint has beside its text model, which is the family NAME_text.
MULTIMODAL = {
    "gemma3": {"vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": VISION | {"position_embedding_size": 4},
        "audio_config": VISION | {"output_proj_dims": 16},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
        "audio_config": {},
    },
}


def save_tiny_model(folder, family="llama", shard_size="1GB", fused=False, **overrides):
    import tokenizers
    import transformers

    text_family = f"{family}_text" if family in MULTIMODAL else family
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "vocab_size": 257,
        "head_dim": 16,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    sizes |= FAMILY_FIELDS.get(text_family, {})
    fields = copy.deepcopy(sizes | {"eos_token_id": 256, "bos_token_id": None} | overrides)
    if family in MULTIMODAL:
        fields = {"text_config": fields, **copy.deepcopy(MULTIMODAL[family])}
    config = transformers.AutoConfig.for_model(family, **fields)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # The defaults leave norms at 1 and biases at 0.
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn_like(parameter) * 0.2 + ("norm" in name or "scale" in name)
    if family.startswith("gemma"):  # or a scaled, tied embedding would only repeat each token
        model.get_input_embeddings().weight.data /= 4
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            buffer += torch.randn_like(buffer) * 0.2
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)

    # One token per byte, so most characters outside ASCII are split over tokens.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({char: index for index, char in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


def rewrite_config(folder, without=(), **fields):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | fields))


def rewrite_tensors(file, change):
    """Store what `change` returns when it is given the file's tensors by name."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(change(tensors), file, metadata={"format": "pt"})


def oracle(model, prompts, count):
    """Return transformers' greedy tokens and their log-probabilities, without cache or batching."""
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    results = []
    for prompt in prompts:
        tokens = []
        logprobs = []
        for _ in range(count):
            with torch.no_grad():
                logits = network(torch.tensor([prompt + tokens]), logits_to_keep=1).logits[0, -1]
            best = logits.log_softmax(-1).max(0)
            tokens.append(best.indices.item())
            logprobs.append(best.values.item())
        results.append((tokens, logprobs))
    return results


def prompt_oracle(model, prompts):
    """Return transformers' (tokens, vocab) log-probabilities after each token of each prompt."""
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return [network(torch.tensor([prompt])).logits[0].log_softmax(-1) for prompt in prompts]


def random_prompts(*lengths, vocab=256):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]
