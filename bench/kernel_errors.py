"""Largest error against float64 of each Triton kernel, beside plain PyTorch's in the same dtype."""

import argparse
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch

import batchline_kernels
from batchline_kernels.gpu.interpreter import use_interpreter
from batchline_kernels.options import KERNELS
from batchline_kernels.verification.cases import make_case
from batchline_kernels.verification.tolerance import assert_matches
from harness.findings import Finding, report

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
KV_LENS = (1000, 300, 37)
Q_LENS = (128, 128, 37)


def errors(device: str) -> Iterator[Finding]:
    for kernel, dtype in product(KERNELS, DTYPES):
        case = make_case(
            kernel,
            kv_lens=KV_LENS,
            q_lens=Q_LENS,
            heads=4,
            kv_heads=1,
            dim=128,
            dtype=DTYPES[dtype],
            device=device,
        )
        found = assert_matches(case, case.run(batchline_kernels))
        yield Finding(f"{kernel} {dtype} Triton", found.kernel, key=f"{kernel}.{dtype}.triton")
        yield Finding(f"{kernel} {dtype} PyTorch", found.pytorch, key=f"{kernel}.{dtype}.pytorch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="also write the findings here")
    options = parser.parse_args()
    if torch.cuda.is_available():
        device = "cuda"
        print(f"On {torch.cuda.get_device_name()}")
    else:
        device = "cpu"
        use_interpreter()
        print("In Triton's interpreter")
    report(errors(device), options.csv)


if __name__ == "__main__":
    main()
