"""Traces paged calls, ours and vLLM's, by interpreting the programs of one KV head alone.

KV heads share no data and do the same work, so one head's programs stand for those of the rest.
"""

from dataclasses import replace
from unittest.mock import patch

from triton.runtime.interpreter import GridExecutor, interpreter_builder

import batchline_kernels
from baselines.vllm_triton import SPLIT_PROGRAMS, vllm_call
from batchline_kernels.verification.cases import Case
from batchline_kernels.verification.tolerance import assert_matches
from batchline_kernels.verification.tracer import Trace, TracedLaunch, trace_launches

PLANNERS = ("plan_splits_kernel", "plan_trees_kernel")  # their programs serve every head


def trace_through_first_head(case: Case) -> Trace:
    """Return the whole call's trace, as planned for all heads, and check the first one's output."""
    kv_heads = case.k.shape[2]
    set_grid = interpreter_builder.set_grid_dim
    set_program = interpreter_builder.set_grid_idx
    with trace_launches(checks=False) as trace:
        launch = GridExecutor.__call__

        def thinned(executor: GridExecutor, *args: object, **kwargs: object) -> None:
            if executor.fn.__name__ in PLANNERS:
                launch(executor, *args, **kwargs)
                return
            executor.grid = (-(-executor.grid[0] // kv_heads),)
            with (
                patch.object(interpreter_builder, "set_grid_dim", whole),
                patch.object(interpreter_builder, "set_grid_idx", spread),
            ):
                launch(executor, *args, **kwargs)

        def whole(x: int, y: int, z: int) -> None:
            set_grid(x * kv_heads, y, z)

        def spread(x: int, y: int, z: int) -> None:
            set_program(x * kv_heads, y, z)

        with patch.object(GridExecutor, "__call__", thinned):
            out = case.run(batchline_kernels)

    group = case.q.shape[1] // kv_heads
    first = replace(case, q=case.q[:, :group], k=case.k[:, :, :1], v=case.v[:, :, :1])
    if (selected := case.options.get("selected_blocks")) is not None:
        first = replace(first, options=case.options | {"selected_blocks": selected[:, :1]})
    assert_matches(first, out[:, :group])
    for traced in trace.launches:
        if traced.kernel not in PLANNERS:
            for (program, _, _), work in list(traced.programs.items()):
                traced.programs.update({(program + head, 0, 0): work for head in range(kv_heads)})
    return trace


def trace_vllm(case: Case, copies: int) -> Trace:
    """Return vLLM's trace of a case that has `copies` times the heads of this one."""
    call = vllm_call(case, max_split_seqs=SPLIT_PROGRAMS // (copies * case.k.shape[-2]))
    with trace_launches(checks=False) as trace:
        out = call()
    assert_matches(case, out)
    return Trace(checks=False, launches=[_repeated(launch, copies) for launch in trace.launches])


def _repeated(launch: TracedLaunch, copies: int) -> TracedLaunch:
    """Repeat a launch's programs along the heads, the second axis of both of vLLM's grids."""
    heads = 1 + max(head for _, head, _ in launch.programs)
    repeated = TracedLaunch(launch.kernel)
    for (block, head, segment), work in launch.programs.items():
        for copy in range(copies):
            repeated.programs[block, copy * heads + head, segment] = work
    return repeated
