"""Traces vLLM's Triton kernel in the interpreter, where its small tiles make it slow."""

from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import Trace, TracedLaunch, trace_launches
from helpers.vllm_kernel import SPLIT_PROGRAMS, vllm_call


def trace_vllm(case: Case, copies: int) -> Trace:
    """The trace of a case with `copies` times the heads. KV heads all do the same work."""
    call = vllm_call(case, most_split_seqs=SPLIT_PROGRAMS // (copies * case.k.shape[-2]))
    with trace_launches(checks=False) as trace:
        out = call()
    assert_matches(case, out)
    return Trace(checks=False, launches=[_repeated(launch, copies) for launch in trace.launches])


def _repeated(launch: TracedLaunch, copies: int) -> TracedLaunch:
    """Heads are the second axis of both its grids."""
    heads = 1 + max(head for _, head, _ in launch.programs)
    repeated = TracedLaunch(launch.kernel)
    for (block, head, segment), work in launch.programs.items():
        for copy in range(copies):
            repeated.programs[block, copy * heads + head, segment] = work
    return repeated
