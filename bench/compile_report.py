"""Compiler evidence: what the launchers would launch on five GPUs. Needs no GPU; times nothing."""

import argparse
import csv
import os
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton

import batchline_kernels
from batchline_kernels.gpu.tiles import choose_tile
from batchline_kernels.options import HEAD_SIZES, KERNELS
from batchline_kernels.verification.caches import Cache
from batchline_kernels.verification.cases import Case, CaseOptions, shape_only_case
from batchline_kernels.verification.machine_code import Evidence, read_evidence
from batchline_kernels.verification.offline import GPUS, compiling_for

HEADS = 32
KV_HEADS = 8
# These are held to every target. The rest must compile and fit.
ARCHS_HELD_TO_SPEED = ("sm_80", "sm_90")
VARIANTS_HELD_TO_SPEED = ("bf16", "fp16")
HEADER = (
    "arch    kernel           head variant        tile           "
    "regs spills  shared matrix   async-bits load-bits"
)


class Build(NamedTuple):
    """What was compiled. These fields and those of `Evidence` are the CSV's columns."""

    arch: str
    kernel: str
    head_size: int
    variant: str
    tile: str


class Compiled(NamedTuple):
    build: Build
    evidence: Evidence

    def __str__(self) -> str:
        build, evidence = self
        return (
            f"{build.arch:7} {build.kernel:16} {build.head_size:4} {build.variant:14} "
            f"{build.tile:14} {evidence.registers:4} {evidence.spill_bytes:6} "
            f"{evidence.shared_bytes:7} {evidence.matrix_instruction:8} "
            f"{evidence.async_load_bits:10} {evidence.load_bits:9}"
        )

    def misses(self) -> Iterator[str]:
        build, evidence = self
        if evidence.shared_bytes > GPUS[build.arch].shared_bytes:
            yield "does not fit in shared memory"
        if build.variant not in VARIANTS_HELD_TO_SPEED or build.arch not in ARCHS_HELD_TO_SPEED:
            return
        if build.head_size <= 128 and evidence.spill_bytes:
            yield "spills"
        can_use_hgmma = build.arch == "sm_90" and build.kernel.endswith("prefill")
        if can_use_hgmma and evidence.matrix_instruction != "HGMMA":
            yield "does not use HGMMA"
        loads_well = evidence.kv_async and evidence.async_load_bits == 128
        if build.kernel in KERNELS and not loads_well:
            yield "does not load K and V by 128-bit asynchronous copies"


def variants(arch: str, kernel: str, dim: int, subset: bool) -> dict[str, CaseOptions]:
    found = {"bf16": CaseOptions()}
    if subset:
        return found
    found["fp16"] = CaseOptions(dtype=torch.float16)
    found["fp32"] = CaseOptions(dtype=torch.float32)
    if dim != 128:
        return found
    found["bf16+features"] = CaseOptions(
        window=512,
        softcap=50.0,
        return_lse=True,
        alibi_slopes=torch.ones(HEADS),
        sinks=torch.ones(HEADS),
    )
    if kernel != "ragged_prefill":
        found["bf16+int8"] = CaseOptions(kv_dtype=torch.int8)
        if arch != "sm_80":
            found["bf16+fp8"] = CaseOptions(kv_dtype=torch.float8_e4m3fn)
    return found


def compile_variants(arch: str, kernel: str, dim: int, subset: bool) -> Iterator[Compiled]:
    shape = CaseOptions(heads=HEADS, kv_heads=KV_HEADS, dim=dim, dtype=torch.bfloat16)
    for variant, options in variants(arch, kernel, dim, subset).items():
        case = shape_only_case(kernel, [600, 70], **(shape | options))
        with compiling_for(arch) as binaries:
            case.run(batchline_kernels)
            if kernel == "paged_decode":
                write_to_cache(case)
        tile = choose_tile(kernel, arch, dim, case.q.element_size())
        described = f"{tile.rows}x{tile.keys}/{tile.warps}w/{tile.stages}s"
        for binary in binaries:
            name = binary.name.removesuffix("_kernel")
            build = Build(
                arch=arch,
                kernel=name,
                head_size=dim,
                variant=variant,
                tile=described if name == kernel else "-",
            )
            yield Compiled(build, read_evidence(binary))


def write_to_cache(case: Case) -> None:
    """K and V are slices of a wider tensor, as they are of the engine's fused projection."""
    cache = Cache(case.k, case.v, case.options.get("k_scale"), case.options.get("v_scale"))
    k = case.q[:, :KV_HEADS]
    v = case.q[:, KV_HEADS : 2 * KV_HEADS]
    slots = torch.empty(len(k), dtype=torch.int64, device="meta")
    cache.write(batchline_kernels, k, v, slots)


def write_csv(path: Path, kernels: list[Compiled]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Build._fields + Evidence._fields)
        writer.writerows(build + evidence for build, evidence in kernels)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit non-zero if a target is missed")
    parser.add_argument("--subset", action="store_true", help="bfloat16 at head size 128 only")
    parser.add_argument("--arch", nargs="+", choices=list(GPUS), default=list(GPUS))
    parser.add_argument("--csv", type=Path, help="also write the rows here")
    arguments = parser.parse_args()

    print(
        f"Compiler evidence from triton {triton.__version__}; "
        f"{HEADS}:{KV_HEADS} heads, block size 16. Not a timing."
    )
    print(HEADER)
    head_sizes = (128,) if arguments.subset else HEAD_SIZES
    kernels = []
    missed = 0
    for arch, kernel, dim in product(arguments.arch, KERNELS, head_sizes):
        for compiled in compile_variants(arch, kernel, dim, arguments.subset):
            notes = [f"MISS: {miss}" for miss in compiled.misses()]
            print(compiled, *notes, flush=True)
            kernels.append(compiled)
            missed += len(notes)
    if arguments.csv:
        write_csv(arguments.csv, kernels)
    print(f"{len(kernels)} kernels compiled, {missed} targets missed")
    return int(arguments.check and missed > 0)


if __name__ == "__main__":
    sys.exit(main())
