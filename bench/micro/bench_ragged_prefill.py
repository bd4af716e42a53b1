import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from helpers.harness import Harness
from helpers.problems import Problem


@pytest.mark.kernel("ragged_prefill")
def test_ragged_prefill(
    benchmark: BenchmarkFixture,
    harness: Harness,
    problem: Problem,
    contestant: str,
) -> None:
    harness.attention(benchmark, problem, contestant)
