"""Counts and compiler evidence for a user's Triton kernels, beside ours. None of it is a timing."""

from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

import torch
from triton.compiler import CompiledKernel

import batchline_kernels
from batchline_kernels.gpu.interpreter_fixes import first_autotune_config
from batchline_kernels.kernel_file import Declined
from batchline_kernels.verification.caches import Cache
from batchline_kernels.verification.cases import Case, on_device
from batchline_kernels.verification.emulator.counts import Counts
from batchline_kernels.verification.emulator.driver import counted_launches
from batchline_kernels.verification.machine_code import hot_loops, read_evidence
from batchline_kernels.verification.offline import GPUS, compiled_forms, compiling_for
from batchline_kernels.verification.problems import WRITE, Problem
from batchline_kernels.verification.tracer import H100_SMS, balance, bytes_moved, trace_launches

BATCH_SIZES = (1, 2, 3, 16, 17)


def count_traffic(backend: ModuleType, problem: Problem) -> Iterator[str]:
    case = problem.build("cpu")
    minimum = case.minimum_bytes() + case.q.nbytes  # the output too
    if problem.kernel == WRITE:
        minimum = 4 * sum(case.kv_lens) * case.k[0, 0].nbytes
    yield f"{'bytes / minimum':>23}{'dot FLOPs / useful':>20}{f'balance, {H100_SMS} SMs':>18}"
    for owner, kernels in (("yours", backend), ("ours", batchline_kernels)):
        try:
            with trace_launches(checks=False) as trace:
                _launch(kernels, problem, case)
        except Declined as declined:
            yield f"{owner:6}not covered: {declined.reason}"
            continue
        if not bytes_moved(trace):
            yield f"{owner:6}launches no Triton kernel"
            continue
        flops = f"{trace.total('flops') / case.useful_flops():.2f}" if trace.total("flops") else "-"
        yield f"{owner:6}{bytes_moved(trace) / minimum:17.2f}{flops:>20}{balance(trace):18.0%}"


def count_emulated(backend: ModuleType, problem: Problem) -> Iterator[str]:
    case = problem.build("cpu")
    yield f"{'':6}{'kernel':22}  sectors  wavefronts / ideal  PTX instructions by pipe"
    for owner, kernels in (("yours", backend), ("ours", batchline_kernels)):
        try:
            with counted_launches() as launches:
                _launch(kernels, problem, case)
        except Declined as declined:
            yield f"{owner:6}not covered: {declined.reason}"
        yield from (f"{owner:6}{describe_counts(counts)}" for counts in launches)


def describe_counts(counts: Counts) -> str:
    sectors = counts.sectors_loaded + counts.sectors_stored
    wavefronts = f"{counts.wavefronts} / {counts.ideal_wavefronts}"
    pipes = ", ".join(
        f"{pipe} {count}" for pipe, count in counts.instructions.most_common() if count
    )
    return f"{counts.kernel:22}{sectors:9}{wavefronts:>20}  {pipes}"


def compile_problem(backend: ModuleType, problem: Problem, arch: str) -> list[CompiledKernel]:
    """Compile what a problem launches. Raise if a kernel does not compile, or does not fit."""
    with compiling_for(arch) as binaries:
        _launch_offline(backend, problem)
    for binary in binaries:
        if (shared := binary.metadata.shared) > (limit := GPUS[arch].shared_bytes):
            raise AssertionError(f"{binary.name} needs {shared} bytes of shared memory, of {limit}")
    return binaries


def report_compilation(backend: ModuleType, problem: Problem, arch: str) -> Iterator[str]:
    yield f"{'':6}{'kernel':26}regs spills  shared matrix   async-bits load-bits  loops"
    for owner, kernels in (("yours", backend), ("ours", batchline_kernels)):
        for binary in compile_problem(kernels, problem, arch):
            yield f"{owner:6}{_describe(binary)}"
        with compiled_forms(arch) as forms:
            for batch in BATCH_SIZES:
                lengths = [1 + 48 * batch * (seq % 3) for seq in range(batch)]
                _launch_offline(kernels, replace(problem, kv_lens=lengths, q_lens=None))
        yield f"{owner:6}forms compiled for batches of {BATCH_SIZES}: {len(forms)}"


def _describe(binary: CompiledKernel) -> str:
    evidence = read_evidence(binary)
    loops = [] if "amdgcn" in binary.asm else hot_loops(binary)
    counts = [
        f"{loop.counts.instructions}{' masked' * loop.masked}{' pipelined' * loop.pipelined}"
        for loop in loops
    ]
    return (
        f"{binary.name:26}{evidence.registers:4} {evidence.spill_bytes:6} "
        f"{evidence.shared_bytes:7} {evidence.matrix_instruction:8} "
        f"{evidence.async_load_bits:10} {evidence.load_bits:9}  {', '.join(counts) or '-'}"
    )


def _launch_offline(backend: ModuleType, problem: Problem) -> None:
    """Launch on "meta" tensors, as ours need, or on CPU ones if the launcher reads a length."""
    case = problem.build("cpu")
    with first_autotune_config():
        try:
            _launch(backend, problem, on_device(case, "meta"))
        except (RuntimeError, TypeError) as error:
            if "meta" not in str(error).lower():
                raise
            _launch(backend, problem, case)


def _launch(backend: ModuleType, problem: Problem, case: Case) -> None:
    if problem.kernel != WRITE:
        case.run(backend)
        return
    k, v = case.q.new_zeros(2, sum(case.kv_lens), *case.k.shape[2:])
    cache = Cache(case.k, case.v, k_scale=None, v_scale=None)
    cache.write(backend, k, v, slots=torch.arange(len(k), device=k.device))
