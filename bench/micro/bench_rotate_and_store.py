from pytest_benchmark.fixture import BenchmarkFixture

from helpers.fused_problems import FusedProblem
from helpers.harness import Harness, every_fused_problem_and_contestant


@every_fused_problem_and_contestant("rotate_and_store")
def test_rotate_and_store(
    benchmark: BenchmarkFixture,
    harness: Harness,
    problem: FusedProblem,
    contestant: str,
) -> None:
    harness.fused(benchmark, problem, contestant)
