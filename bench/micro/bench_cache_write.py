import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from helpers.harness import Harness
from helpers.problems import WRITES, Write


@pytest.mark.kernel("write_kv")
@pytest.mark.parametrize("write", WRITES, ids=lambda write: f"{write.tokens}-{write.kv_dtype}")
def test_cache_write(
    benchmark: BenchmarkFixture,
    harness: Harness,
    write: Write,
    contestant: str,
) -> None:
    harness.cache_write(benchmark, write, contestant)
