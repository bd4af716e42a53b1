"""Rewrites a tiny checkpoint as its publishers quantise it, and keeps a plain twin beside it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP8_BLOCK = [24, 40]  # divides no size


def quantise(folder, method):
    """Quantise the folder in place, and return a twin with what its values stand for."""
    twin = shutil.copytree(folder, folder.with_name("twin"))
    plain = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    stored = {}
    for name, tensor in list(plain.items()):
        if method == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
            plain[name], parts = as_mxfp4(name, tensor)
        elif method != "mxfp4" and name.endswith("proj.weight"):
            plain[name], parts = as_fp8(name, tensor, by_blocks=method == "fp8 blocks")
        else:
            parts = {name: tensor}
        stored |= parts
    save_file(stored, folder / "model.safetensors")
    save_file(plain, twin / "model.safetensors")
    stated = {"quant_method": method.split()[0]}
    if method == "fp8 blocks":
        stated["weight_block_size"] = FP8_BLOCK
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))
    return twin


def as_mxfp4(name, tensor):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales).float()
    return values, {f"{name}_blocks": blocks, f"{name}_scales": scales}


def as_fp8(name, tensor, by_blocks):
    high, wide = FP8_BLOCK if by_blocks else tensor.shape
    scales = 0.002 + 0.01 * torch.rand(-(-len(tensor) // high), -(-tensor.shape[1] // wide))
    spread = torch.kron(scales, torch.ones(high, wide))[: len(tensor), : tensor.shape[1]]
    codes = (tensor / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    parts = {name: codes, f"{name}_scale_inv": scales}
    if not by_blocks:
        input_scale = name.replace("weight", "input_scale")
        parts = {name: codes, f"{name}_scale": scales.squeeze(), input_scale: torch.ones(())}
    return codes.float() * spread, parts
