"""Largest error against float64 of each Triton kernel, beside plain PyTorch's in the same dtype."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

import batchline_kernels
from batchline_kernels.gpu.interpreter import use_interpreter
from batchline_kernels.verification.cases import KERNELS, make_case
from batchline_kernels.verification.tolerance import assert_matches
from helpers.findings import Finding, report


def errors(device: str) -> Iterator[Finding]:
    for kernel in KERNELS:
        for dtype in ("float32", "float16", "bfloat16"):
            shape = {
                "heads": 4,
                "kv_heads": 1,
                "dim": 128,
                "dtype": getattr(torch, dtype),
                "device": device,
            }
            case = make_case(kernel, [1000, 300, 37], [128, 128, 37], **shape)
            found = assert_matches(case, case.run(batchline_kernels))
            yield Finding(f"{kernel} {dtype} Triton", found.kernel)
            yield Finding(f"{kernel} {dtype} PyTorch", found.pytorch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    table, on_gpu = parser.parse_args().csv, torch.cuda.is_available()
    if not on_gpu:
        use_interpreter()
    print(f"On {torch.cuda.get_device_name()}" if on_gpu else "In Triton's interpreter")
    report(errors("cuda" if on_gpu else "cpu"), table)
