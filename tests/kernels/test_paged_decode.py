import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from batchline_kernels.verification.cases import Pages
from support.kernel_checks import case_for, every_fast_dtype, in_the_interpreter, run, verify


@every_fast_dtype
def test_sequences_of_mixed_lengths(backend, dtype):
    verify(case_for(backend, "paged_decode", [1, 1100, 16, 0, 65], dtype=dtype), backend)


def alone(batch, seq):
    """One sequence of a batch, with a table no wider than it needs."""
    own = slice(seq, seq + 1)
    blocks = math.ceil(batch.kv_lens[seq] / batch.k.shape[1])
    pages = Pages(batch.pages.block_table[own, :blocks], batch.pages.kv_lens[own])
    return replace(batch, q_lens=[1], kv_lens=batch.kv_lens[own], q=batch.q[own], pages=pages)


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("triton", torch.float32), ("triton", torch.bfloat16), ("cpu", torch.float32)],
)
def test_batch_invariance(backend, dtype, window):
    outputs = []
    for block_size in (16, 7, 2048):
        batch = case_for(
            backend,
            "paged_decode",
            kv_lens=[1300, 40, 600],
            block_size=block_size,
            dtype=dtype,
            window=window,
            batch_invariant=True,
        )
        outputs.append(run(batch, backend))
        one_by_one = [run(alone(batch, seq), backend) for seq in range(3)]
        outputs.append(torch.cat(one_by_one))
    first, *others = outputs
    assert all(torch.equal(output, first) for output in others)


@in_the_interpreter
def test_the_example_of_the_walk_through():
    page = (Path(__file__).parents[2] / "docs/paged-decode.md").read_text()
    example = page.split("```python\n")[1].split("```")[0]
    assert "assert plan.cu_splits" in example
    exec(example, {})
