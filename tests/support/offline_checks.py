"""Checks on compiled code. test_compilation.py runs them in a process without the interpreter.

Their tensors are on the "meta" device, so a launcher that read one, and thus waited for a GPU, would fail.
"""

import sys

import pytest
import torch

import batchline_kernels
from batchline_kernels.verification.cases import KERNELS, shape_only_case
from batchline_kernels.verification.offline import compiling_for


def compile_case(kernel, lengths=(70,), arch="sm_90", **shape):
    with compiling_for(arch) as compiled:
        shape_only_case(kernel, lengths, **{"dtype": torch.bfloat16} | shape).run(batchline_kernels)
    return compiled


def awkward_shapes_compile():
    for kernel in KERNELS:
        for ratio, block_size, dim in ((32, 1, 64), (5, 24, 80), (7, 48, 96), (3, 16, 16)):
            binary = compile_case(kernel, heads=ratio, kv_heads=1, block_size=block_size, dim=dim)[
                0
            ]
            assert binary.asm["cubin"]


def batch_size_and_lengths_do_not_recompile():
    for kernel in KERNELS:
        batches = [
            [1 + 16 * batch * (seq % 3) for seq in range(batch)] for batch in (1, 2, 3, 16, 17)
        ]
        distinct = {binary.hash for lengths in batches for binary in compile_case(kernel, lengths)}
        assert len(distinct) <= (3 if kernel == "paged_decode" else 1)  # unsplit, split and merge


def unused_features_leave_no_code():
    def operations(**options):
        code = compile_case("chunked_prefill", **options)[0].asm["ttir"]
        return {
            name: code.count(name)
            for name in ("scf.for", "math.exp2", "math.absi", "tt.load", "tt.store")
        }

    plain = operations()
    assert (plain["scf.for"], plain["math.exp2"], plain["math.absi"], plain["tt.store"]) == (
        2,
        4,
        0,
        1,
    )
    for options, operation in (
        ({"window": 9}, "scf.for"),
        ({"softcap": 5.0}, "math.exp2"),
        ({"alibi_slopes": torch.ones(4)}, "math.absi"),
        ({"sinks": torch.ones(4)}, "tt.load"),
        ({"kv_dtype": torch.float8_e4m3fn}, "tt.load"),
        ({"return_lse": True}, "tt.store"),
    ):
        assert operations(**options)[operation] > plain[operation], options


def a_gpu_without_fp8_points_to_int8():
    with pytest.raises(ValueError, match="sm_80 GPU use INT8"):
        compile_case("paged_decode", arch="sm_80", kv_dtype=torch.float8_e4m3fn)
    assert compile_case("paged_decode", arch="sm_80", kv_dtype=torch.int8)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
