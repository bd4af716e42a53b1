"""Every form of attention that the engine launches matches the reference, from its PTX.

A warm-up reaches all the forms that a run can (test_compilation.py holds that). Here it runs in the
emulator, on a cache of noise, and each layer's attention is checked as it goes.
"""

from unittest.mock import patch

import pytest
import torch

from batchline import LLM
from batchline.runtime.backends.base import Backend, PagedLayer
from batchline_kernels import reference
from batchline_kernels.gpu.emulation import emulated_arch
from batchline_kernels.verification.emulator.driver import counted_launches
from batchline_kernels.verification.tolerance import assert_within_rule
from support.kernel_checks import on_hopper
from support.tiny_models import save_tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not emulated_arch(), reason="`make test-emulated` runs it"),
]
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1}


def expected(attention, group, queries, is_decode):
    """To the reference, every sequence is a chunk. Returns the rows that it covers too."""
    offsets = group.rows.start + group.cu_seqlens_q
    kv_lens = group.kv_lens[: int(group.kv_lens.count_nonzero())]  # a graph's spare ones are last
    offsets = torch.arange(len(kv_lens) + 1).int() if is_decode else offsets[: len(kv_lens) + 1]
    rows = slice(offsets[0], offsets[-1])
    options = dict(attention.options)
    if group.parents is not None:
        options["parents"] = group.parents[rows.start - group.rows.start :][: len(queries[rows])]
    k, v = (each.to(queries.dtype) if each.itemsize > 1 else each for each in attention.cache[:2])
    table = group.block_table[: len(kv_lens)]
    return rows, reference.chunked_prefill(
        queries[rows], k, v, table, kv_lens, offsets - offsets[0], **options
    )


def checking(attend):
    def checked(attention, batch, q, k, v):
        out = attend(attention, batch, q, k, v)
        for group in (batch.decodes, batch.prompts, batch.chunks, batch.mixed):
            if group and group.kv_lens.any():
                rows, plain = expected(attention, group, q, group is batch.decodes)
                _, exact = expected(attention, group, q.double(), group is batch.decodes)
                assert_within_rule("output", out[rows], plain=plain, exact=exact)
        return out

    return checked


@pytest.mark.parametrize(
    ("family", "head_dim", "settings", "kernel"),
    [
        ("llama", 128, {"cascade": True}, "merge_cascade"),
        ("llama", 128, {"mixed_kernel": True}, "chunked_prefill"),
        ("llama", 128, {"speculation": "ngram", "draft_branches": 2}, "plan_trees"),
        ("qwen3", 128, {"kv_dtype": "int8", "dtype": "float16"}, "chunked_prefill"),
        ("gpt_oss", 64, {"block_size": 256}, "grouped_matmul"),
        pytest.param("llama", 128, {"backend": "hopper"}, "hopper_prefill", marks=on_hopper),
        pytest.param("gpt_oss", 64, {"backend": "hopper"}, "hopper_prefill", marks=on_hopper),
    ],
    ids=str,
)
def test_a_warm_up_matches_the_reference(tmp_path, family, head_dim, settings, kernel):
    window = {"sliding_window": 600} if family == "gpt_oss" else {}
    model = str(save_tiny_model(tmp_path, family, head_dim=head_dim, **SIZES, **window))
    sizes = {"max_num_seqs": 2, "chunk_size": 128, "num_blocks": 200, "max_model_len": 3000}
    executor = LLM(model, **{"backend": "triton", "dtype": "bfloat16"} | sizes | settings).executor
    executor.use_graphs(lambda forward: forward)
    (attention,) = executor.model.layers
    torch.manual_seed(0)
    for tensor in attention.cache:
        if tensor is not None:
            tensor.copy_(
                torch.randn(tensor.shape).abs() / 40
                if tensor.ndim == 3
                else torch.randn(tensor.shape) * (40 if tensor.itemsize == 1 else 1)
            )
    with (
        patch.object(Backend, "gpu_stand_in", None),  # or it would skip the warm-up
        patch.object(executor.model, "zero_first_blocks"),
        patch.object(PagedLayer, "attention", checking(PagedLayer.attention)),
        counted_launches() as launches,
    ):
        executor.warm_up()
    assert executor.graphs.enabled
    launched = {each.kernel.removesuffix("_kernel") for each in launches}
    assert launched >= {kernel, "plan_splits", "merge_splits", "rotate_and_store", "add_and_norm"}
