"""Faults that have shipped in other attention kernels, ruled out in every kernel and backend."""

import pytest

from batchline_kernels.verification.known_faults import (
    freed_block_faults,
    head_size_faults,
    known_faults,
    latent_faults,
)
from batchline_kernels.verification.scenarios import check_problem
from support.kernel_checks import BACKENDS, Backend

NOT_IN_NUMBA = frozenset({"softcap", "alibi_slopes"})


@pytest.mark.parametrize(
    ("backend", "problem"),
    [
        pytest.param(backend, problem, id=f"{backend}-{problem.kernel}-{name}")
        for name, problem in (
            *known_faults(),
            *freed_block_faults(),
            *head_size_faults(),
            *latent_faults(),
        )
        for backend in BACKENDS
        if backend != "cpu" or NOT_IN_NUMBA.isdisjoint(problem.settings)
    ],
)
def test_a_known_fault_is_absent(backend, problem):
    check_problem(Backend(backend), problem)
