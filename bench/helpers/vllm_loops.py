"""The hot loop of vLLM's Triton kernel, compiled as ours are and counted in the same units."""

from typing import NamedTuple

from triton.compiler import CompiledKernel

from batchline_kernels.options import Tile
from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.hot_loops import hot_loops
from batchline_kernels.verification.offline import compiling_for
from helpers.loop_report import DECODE_UNIT, PREFILL_UNIT, LoopReport
from helpers.vllm_kernel import vllm_call


class VllmLoop(NamedTuple):
    binary: CompiledKernel
    report: LoopReport


def compile_vllm(arch: str, case: Case, split: bool) -> VllmLoop:
    """It has one loop, which masks every key. A split decode has other tiles than a whole one."""
    call = vllm_call(case, most_split_seqs=len(case.q_lens) if split else 0)
    with compiling_for(arch) as binaries:
        call()
    binary = binaries[0]  # any second one merges the splits
    tile = Tile(
        rows=_constant(binary, "BLOCK_M"),
        keys=_constant(binary, "TILE_SIZE"),
        warps=binary.metadata.num_warps,
        stages=binary.metadata.num_stages,
    )
    (loop,) = hot_loops(binary)
    unit = DECODE_UNIT if case.kernel == "paged_decode" else PREFILL_UNIT
    return VllmLoop(binary, LoopReport(loop, tile, unit))


def _constant(binary: CompiledKernel, name: str) -> int:
    return int(binary.src.constants[(binary.src.fn.arg_names.index(name),)])
