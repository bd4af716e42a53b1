import pytest
import torch

from batchline_kernels.cpu import machine
from batchline_kernels.cpu.linear import (
    NARROW,
    Arena,
    OneDnnLinear,
    PackedGroups,
    PackedLinear,
    TorchLinear,
    make_linear,
)
from batchline_kernels.cpu.matmul import BAND_ROWS, BLOCK_M
from batchline_kernels.layer_reference import each_expert_in_turn, group_by_expert

SHAPES = [(0, 8, 8), (1, 64, 5), (6, 257, 64), (7, 3, 769), (2 * BAND_ROWS + 1, 130, 2001)]


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_is_product(out, x, weight, bias):
    expected = x.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(out.double(), expected, atol=1e-7 * x.shape[1] + 1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_products(dtype, rows, outputs, inputs):
    x = randn(rows, inputs)
    weight = randn(outputs, inputs).to(dtype)
    bias = randn(outputs).to(dtype)
    linear = PackedLinear(weight, bias, Arena(), dot_instruction=False)
    assert_is_product(linear(x), x, weight, bias)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), SHAPES)
def test_the_bfloat16_dot_rounds_its_inputs_and_nothing_else(rows, outputs, inputs):
    """On a CPU without the instruction this runs its definition, over the same layout."""
    x = randn(rows, inputs)
    weight = randn(outputs, inputs).bfloat16()
    bias = randn(outputs).bfloat16()
    linear = PackedLinear(weight, bias, Arena(), dot_instruction=True)
    assert_is_product(linear(x), x.bfloat16(), weight, bias)


def test_no_row_depends_on_the_others():
    x = randn(2 * BLOCK_M + 1, 800)
    linear = PackedLinear(randn(40, 800), None, Arena())
    together = linear(x)
    for rows in range(1, len(x)):
        assert torch.equal(linear(x[-rows:]), together[-rows:])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_16_bit_weights_take_half_the_bytes_and_change_no_bit(dtype):
    x = randn(9, 800)
    narrow = randn(1025, 800).to(dtype).float()
    wide = torch.cat([narrow[:1024], randn(1, 800)])
    # A float32 model must not round its inputs, even where the instruction exists.
    narrow, wide = (
        PackedLinear(each, None, Arena(), dot_instruction=True) for each in (narrow, wide)
    )
    assert 2 * narrow.weights.nbytes == wide.weights.nbytes
    assert torch.equal(narrow(x)[:, :1024], wide(x)[:, :1024])


@pytest.mark.parametrize("dot_instruction", [False, True])
@pytest.mark.parametrize("row_for_each_pair", [False, True])
@pytest.mark.parametrize(("tokens", "outputs", "inputs"), SHAPES[1:])
def test_groups_give_the_bits_of_each_expert_in_turn(
    tokens, outputs, inputs, row_for_each_pair, dot_instruction
):
    scores = randn(tokens, 9) + torch.tensor([-9, 9, 0, 0, -9, 0, 0, 0, -9])  # never, and always
    groups = group_by_expert(scores.topk(3).indices, experts=9)
    x = randn(3 * tokens if row_for_each_pair else tokens, inputs)
    weights = randn(9, outputs, inputs).bfloat16()
    biases = randn(9, outputs)
    arena = Arena()
    each = [PackedLinear(*own, arena, dot_instruction) for own in zip(weights, biases, strict=True)]
    together = PackedGroups(weights, biases, arena, dot_instruction)
    assert torch.equal(together(x, groups), each_expert_in_turn(each, outputs, x, groups))


def test_groups_of_no_rows():
    groups = group_by_expert(torch.zeros(0, 2, dtype=torch.int64), experts=3)
    assert PackedGroups(randn(3, 5, 8), None, Arena())(randn(0, 8), groups).shape == (0, 5)


def test_the_wrong_width_is_refused():
    with pytest.raises(ValueError, match="x has 7 columns, but the matrix takes 8"):
        PackedLinear(randn(4, 8), None, Arena())(randn(2, 7))


def has_bfloat16_onednn():
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("is_x86", "has_amx", "dtype", "chosen"),
    [
        (True, False, torch.bfloat16, PackedLinear),
        (True, True, torch.float32, PackedLinear),
        (True, True, torch.bfloat16, OneDnnLinear),
        (False, False, torch.float32, TorchLinear),
        (False, False, torch.bfloat16, TorchLinear),
    ],
)
def test_each_machine_gets_its_matmul(monkeypatch, is_x86, has_amx, dtype, chosen, x_dtype):
    if chosen is OneDnnLinear and not has_bfloat16_onednn():
        pytest.skip("oneDNN has no bfloat16 matmul for this CPU")
    monkeypatch.setattr(machine, "IS_X86", is_x86)
    monkeypatch.setattr(machine, "HAS_AMX", has_amx)
    x = torch.tensor([[1.0, 2, 3], [0, -1, 4]], dtype=x_dtype)
    weight = torch.tensor([[1.0, 0, 2], [5, 6, 7]], dtype=dtype)
    linear = make_linear(weight, torch.tensor([0.5, -8], dtype=dtype), Arena())
    assert type(linear) is chosen
    assert linear(x).dtype == x_dtype
    assert linear(x).tolist() == [[7.5, 30], [8.5, 14]]
    assert linear(x[:0]).shape == (0, 2)
