"""Compiler evidence: what the launchers would launch on five GPUs. Needs no GPU, and times nothing."""

import argparse
import csv
import os
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton

import batchline_kernels
from batchline_kernels.gpu.tiles import HEAD_SIZES, choose_tile
from batchline_kernels.verification.cases import KERNELS, shape_only_case
from batchline_kernels.verification.offline import GPUS, compiling_for, read_evidence

HELD_TO_SPEED = ("sm_80", "sm_90")


def variants(
    arch: str, kernel: str, dim: int, subset: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The plain 16-bit variants are held to every target; the rest must compile and fit."""
    yield "bf16", {}
    if subset:
        return
    yield "fp16", {"dtype": torch.float16}
    yield "fp32", {"dtype": torch.float32}
    if dim == 128:
        biases = {"alibi_slopes": torch.ones(32), "sinks": torch.ones(32)}
        yield "bf16+features", {"window": 512, "softcap": 50.0, "return_lse": True, **biases}
        if kernel != "ragged_prefill":
            yield "bf16+int8", {"kv_dtype": torch.int8}
            if arch != "sm_80":
                yield "bf16+fp8", {"kv_dtype": torch.float8_e4m3fn}


def compile_rows(arch: str, kernel: str, dim: int, subset: bool) -> Iterator[dict[str, Any]]:
    for variant, options in variants(arch, kernel, dim, subset):
        shape: dict[str, Any] = {
            "heads": 32,
            "kv_heads": 8,
            "dim": dim,
            "dtype": torch.bfloat16,
        } | options
        case = shape_only_case(kernel, [600, 70], **shape)
        with compiling_for(arch) as compiled:
            case.run(batchline_kernels)
            if kernel == "paged_decode":
                q, k_cache, v_cache = case.arguments[:3]
                scales: dict[str, Any] = {
                    name: case.options.get(name) for name in ("k_scale", "v_scale")
                }
                slots = torch.empty(len(q), dtype=torch.int64, device="meta")
                batchline_kernels.write_kv(q[:, :8], q[:, 8:16], k_cache, v_cache, slots, **scales)
        tile = choose_tile(kernel, arch, dim, case.arguments[0].element_size())
        for binary in compiled:
            name = binary.name.removesuffix("_kernel")
            described = "{}x{}/{}w/{}s".format(*tile) if name == kernel else "-"
            row = {
                "arch": arch,
                "kernel": name,
                "head_size": dim,
                "variant": variant,
                "tile": described,
            }
            yield row | read_evidence(binary)._asdict()


def misses(row: dict[str, Any]) -> Iterator[str]:
    if row["shared_bytes"] > GPUS[row["arch"]].shared_bytes:
        yield "does not fit in shared memory"
    if row["variant"] not in ("bf16", "fp16") or row["arch"] not in HELD_TO_SPEED:
        return
    if row["head_size"] <= 128 and row["spill_bytes"]:
        yield "spills"
    if (
        row["arch"] == "sm_90"
        and row["kernel"].endswith("prefill")
        and row["matrix_instruction"] != "HGMMA"
    ):
        yield "does not use HGMMA"
    if row["kernel"] in KERNELS and not (row["kv_async"] and row["async_load_bits"] == 128):
        yield "does not load K and V by 128-bit asynchronous copies"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit non-zero if a target is missed")
    parser.add_argument("--subset", action="store_true", help="bfloat16 at head size 128 only")
    parser.add_argument("--arch", nargs="+", choices=list(GPUS), default=list(GPUS))
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    arguments = parser.parse_args()

    print(
        f"Compiler evidence from triton {triton.__version__}; 32:8 heads, block size 16. Not a timing."
    )
    line = "{:7} {:16} {:>4} {:14} {:14} {:>4} {:>6} {:>7} {:8} {:>10} {:>9}"
    print(
        line.format(
            *[
                "arch",
                "kernel",
                "head",
                "variant",
                "tile",
                "regs",
                "spills",
                "shared",
                "matrix",
                "async-bits",
                "load-bits",
            ]
        )
    )
    rows, missed = [], 0
    for arch, kernel, dim in product(
        arguments.arch, KERNELS, (128,) if arguments.subset else HEAD_SIZES
    ):
        for row in compile_rows(arch, kernel, dim, arguments.subset):
            notes = [f"MISS: {miss}" for miss in misses(row)]
            print(line.format(*row.values()), *notes, flush=True)
            rows.append(row)
            missed += len(notes)
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    print(f"{len(rows)} kernels compiled, {missed} targets missed")
    return int(arguments.check and missed > 0)


if __name__ == "__main__":
    sys.exit(main())
