import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from helpers.harness import Harness
from helpers.problems import Problem


@pytest.mark.kernel("paged_decode")
def test_paged_decode(
    benchmark: BenchmarkFixture,
    harness: Harness,
    problem: Problem,
    contestant: str,
) -> None:
    harness.attention(benchmark, problem, contestant)
