import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchline.checks import SettingError
from batchline.model.dequantised import DequantisedCheckpoint
from batchline.spec.files import ModelFiles
from batchline.spec.loading import load_spec
from batchline.spec.model import share_of
from support.generation import PROMPTS, generate
from support.quantised_models import as_mxfp4, quantise
from support.tiny_models import oracle, rewrite_config, rewrite_tensors, save_tiny_model

FP8 = torch.float8_e4m3fn
MATRIX = "model.layers.1.mlp.up_proj.weight"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"


def open_checkpoint(folder):
    return DequantisedCheckpoint(ModelFiles(folder), load_spec(str(folder)))


@pytest.mark.filterwarnings("ignore:.*reference")
@pytest.mark.parametrize(
    ("family", "method", "name"),
    [
        ("gpt_oss", "mxfp4", "mlp.experts.down_proj"),
        ("qwen3_moe", "fp8 blocks", "mlp.experts.1.down_proj.weight"),
        ("llama", "fp8", "mlp.down_proj.weight"),
    ],
)
def test_a_quantised_checkpoint_equals_its_widened_twin(family, method, name, tmp_path):
    folder = save_tiny_model(tmp_path / "model", family)
    twin = quantise(folder, method)
    assert generate(folder) == [tokens for tokens, _ in oracle(twin, PROMPTS, 8)]

    name = f"model.layers.0.{name}"
    whole = load_file(twin / "model.safetensors")[name]
    checkpoint = open_checkpoint(folder)
    for rank in range(4):  # these shares begin within a block
        shape = [share_of(size, rank, 4) for size in whole.shape]
        expected = whole[tuple(share.indices for share in shape)]
        assert torch.equal(checkpoint.take(name, *shape).float(), expected)


@pytest.fixture
def store(tiny_model, tmp_path):
    """Returns a function that makes a checkpoint of a few tensors and an FP8 config."""

    torch.manual_seed(0)

    def checkpoint_of(tensors, **stated):
        shutil.copy(f"{tiny_model}/config.json", tmp_path)
        rewrite_config(tmp_path, quantization_config={"quant_method": "fp8"} | stated)
        save_file(tensors, tmp_path / "model.safetensors")
        return open_checkpoint(tmp_path)

    return checkpoint_of


def assert_every_share_equals(checkpoint, name, whole):
    for rank, ranks in [(0, 1), (1, 3), (2, 3)]:
        shape = [share_of(size, rank, ranks) for size in whole.shape]
        expected = whole[tuple(share.indices for share in shape)]
        assert torch.equal(checkpoint.take(name, *shape), expected)


@pytest.mark.parametrize(
    "scale_dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.float8_e8m0fnu]
)
@pytest.mark.parametrize(
    ("name", "dtype", "grid", "stated"),
    [
        (MATRIX, FP8, (2, 3), {}),
        (MATRIX, FP8, (8, 6), {"weight_block_size": [32, 64]}),
        (MATRIX, FP8, (), {"weight_block_size": None, "activation_scheme": "static"}),
        (MATRIX, FP8, (), {}),
        (MATRIX, FP8, (1,), {}),
        (MATRIX, FP8, (1, 1), {"weight_block_size": None}),
        (MATRIX, FP8, (256, 1), {"weight_block_size": None}),
        (MATRIX, FP8, (256, 12), {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
        (MATRIX, torch.float8_e5m2, (2, 3), {}),
        (MATRIX, torch.int8, (256, 24), {"expert_dtype": "fp4"}),
        (FUSED, FP8, (3, 2, 3), {}),
        (FUSED, FP8, (3, 2, 1), {"weight_block_size": None}),
        (FUSED, FP8, (3,), {"weight_block_size": None}),
        (FUSED, FP8, (), {"weight_block_size": None}),
    ],
)
def test_fp8_is_widened_as_transformers_does(store, name, dtype, grid, stated, scale_dtype):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    shape = (3, 256, 384) if name == FUSED else (256, 384)
    codes = (30 * torch.randn(shape)).clamp(-127, 127).to(dtype)
    exponents = torch.randint(118, 130, grid, dtype=torch.uint8)
    scales = exponents.view(scale_dtype) if scale_dtype.itemsize == 1 else exponents / 999
    scales = scales.to(scale_dtype)
    checkpoint = store({name: codes, f"{name}_scale_inv": scales}, **stated)
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, output_dtype=torch.float32)
    assert_every_share_equals(checkpoint, name, expected)


@pytest.mark.parametrize("suffix", ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"])
def test_blocks_are_128_square_by_default_and_the_last_may_be_ragged(store, suffix):
    codes = torch.randn(192, 130).to(FP8)
    scales = torch.rand(2, 2)
    tensors = {
        MATRIX: codes,
        MATRIX.replace("weight", suffix): scales,
        MATRIX.replace("weight", "activation_scale"): torch.ones(()),
    }
    checkpoint = store(tensors)
    expected = codes.float() * torch.kron(scales, torch.ones(128, 128))[:192, :130]
    assert_every_share_equals(checkpoint, MATRIX, expected)
    checkpoint.check_all_taken()


@pytest.mark.parametrize(
    ("name", "dtype", "scales", "cause"),
    [
        (MATRIX, torch.int8, torch.ones(()), "weight is stored as torch.int8"),
        (MATRIX, FP8, None, "no tensor .*weight_scale_inv"),
        (MATRIX, FP8, torch.ones(2, 1, dtype=torch.int32), "scale_inv is stored as torch.int32"),
        (MATRIX, FP8, torch.ones(5, 1), "does not tell how it divides"),
        (MATRIX, FP8, torch.ones(192), "does not tell how it divides"),
        (FUSED, FP8, torch.ones(3, 2, 1), "does not tell how it divides"),  # 96 + 96, or 128 + 64
        (MATRIX, torch.bfloat16, torch.ones(2, 1), "holds .*weight_scale_inv"),
    ],
)
def test_narrow_weights_that_we_cannot_widen_are_refused(store, name, dtype, scales, cause):
    shape = (3, 192, 64) if name == FUSED else (192, 64)
    tensors = {name: torch.ones(shape).to(dtype)}
    checkpoint = store(tensors if scales is None else tensors | {f"{name}_scale_inv": scales})
    with pytest.raises(SettingError, match=cause):
        checkpoint.take(name, *shape)
        checkpoint.check_all_taken()


def test_a_model_that_was_only_cast_to_fp8_equals_transformers(tmp_path):
    folder = save_tiny_model(tmp_path)
    rewrite_tensors(
        folder / "model.safetensors", lambda old: {n: x.to(FP8) for n, x in old.items()}
    )
    assert generate(folder) == [tokens for tokens, _ in oracle(folder, PROMPTS, 8)]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_mxfp4_exponents_may_be_typed_either_way(store, dtype):
    values, parts = as_mxfp4(FUSED, torch.empty(3, 96, 12))
    parts[f"{FUSED}_scales"] = parts[f"{FUSED}_scales"].view(dtype)
    assert_every_share_equals(store(parts, quant_method="mxfp4"), FUSED, values.bfloat16())
