import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from helpers.harness import Harness
from helpers.problems import Problem


@pytest.mark.kernel("chunked_prefill")
def test_chunked_prefill(
    benchmark: BenchmarkFixture,
    harness: Harness,
    problem: Problem,
    contestant: str,
) -> None:
    harness.attention(benchmark, problem, contestant)
