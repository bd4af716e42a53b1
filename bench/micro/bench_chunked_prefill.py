from pytest_benchmark.fixture import BenchmarkFixture

from helpers.harness import Harness, every_problem_and_contestant
from helpers.problems import Problem


@every_problem_and_contestant("chunked_prefill")
def test_chunked_prefill(
    benchmark: BenchmarkFixture,
    harness: Harness,
    problem: Problem,
    contestant: str,
) -> None:
    harness.attention(benchmark, problem, contestant)
