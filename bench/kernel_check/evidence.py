"""Counts and compiler evidence for a user's Triton kernels, beside ours. None of it is a timing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType

import numpy as np
import torch
from triton.compiler import CompiledKernel

import batchline_kernels
from batchline_kernels.gpu.interpreter_fixes import first_autotune_config
from batchline_kernels.kernel_file import Declined
from batchline_kernels.verification.caches import Cache
from batchline_kernels.verification.cases import Case, on_device
from batchline_kernels.verification.emulator.census import BYTES, FLOPS, Census
from batchline_kernels.verification.emulator.counts import Counts
from batchline_kernels.verification.emulator.driver import counted_launches, take_census
from batchline_kernels.verification.machine_code import hot_loops, read_evidence
from batchline_kernels.verification.offline import GPUS, compiled_forms, compiling_for
from batchline_kernels.verification.problems import WRITE, Problem
from batchline_kernels.verification.tracer import ProgramId, Trace, TracedLaunch, Work, balance
from kernel_check.floor import MEMORY_BYTES_PER_S, SMS, UNITS, Demand

BATCH_SIZES = (1, 2, 3, 16, 17)
CENSUS_SECONDS = 150  # of CPU time


def report_floor(backend: ModuleType, problem: Problem) -> Iterator[str]:
    """Yield a table of counts and least times, with a column for the file and one for ours."""
    case = problem.build("cpu")
    minimum = case.minimum_bytes() + case.q.nbytes  # the output too
    if problem.kernel == WRITE:
        minimum = 4 * sum(case.kv_lens) * case.k[0, 0].nbytes
    yours, ours = (
        take_census(partial(_launch, kernels, problem, case), CENSUS_SECONDS)
        for kernels in (backend, batchline_kernels)
    )
    if not any(len(launch.programs) for launch in yours.launches):
        raise Declined(problem.kernel, "it launches no Triton kernel")
    columns = [_floor_column(census, minimum, case.useful_flops()) for census in (yours, ours)]
    yield f"{'':40}{'yours':>18}{'ours':>19}"
    for name in columns[0]:
        yield f"{name:40}{columns[0][name]:>18}{columns[1][name]:>19}"


def _floor_column(census: Census, minimum_bytes: int, useful_flops: int) -> dict[str, str]:
    demand = Demand.of(census)
    floor = demand.floor()
    distinct = demand.read_bytes + demand.written_bytes
    totals = np.concatenate([launch.programs for launch in census.launches]).sum(axis=0)
    moved = [launch.programs[:, BYTES].tolist() for launch in census.launches]
    cold_seconds = max(floor.seconds, distinct / MEMORY_BYTES_PER_S)
    seconds = {
        "memory, for what L2 cannot hold": floor.memory,
        **dict(zip(UNITS, floor.units, strict=True)),
        "the busiest SM": floor.busiest_sm,
    }
    return {
        "bytes / minimum, requested": f"{totals[BYTES] / minimum_bytes:.2f}",
        "bytes / minimum, distinct": f"{distinct / minimum_bytes:.2f}",
        "matrix FLOPs / useful": f"{totals[FLOPS] / useful_flops:.2f}" if totals[FLOPS] else "-",
        f"balance of bytes over {SMS} SMs": f"{_balance(moved):.0%}",
        **{f"us of {name}": f"{1e6 * each:.1f}" for name, each in seconds.items()},
        "bound by": floor.bound,
        "floor, us": f"{1e6 * floor.seconds:.1f}",
        "us if every distinct byte misses L2": f"{1e6 * cold_seconds:.1f}",
    }


def _balance(moved: list[list[int]]) -> float:
    trace = Trace(checks=False)
    for programs in moved:
        work: dict[ProgramId, Work] = {
            (index,): Work(loaded=size) for index, size in enumerate(programs)
        }
        trace.launches.append(TracedLaunch("", defaultdict(Work, work)))
    return balance(trace, SMS)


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
