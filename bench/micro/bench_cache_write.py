from typing import Any

import pytest
import torch

from batchline_kernels import reference
from helpers.contestants import our_backend
from helpers.harness import DEVICE, Harness
from helpers.problems import WRITES, checked_write


@pytest.mark.parametrize("contestant", ["batchline", "reference"])
@pytest.mark.parametrize(("tokens", "kv_dtype"), WRITES, ids=str)
def test_cache_write(
    benchmark: Any, harness: Harness, tokens: int, kv_dtype: torch.dtype | None, contestant: str
) -> None:
    write, moved = checked_write(
        reference if contestant == "reference" else our_backend(DEVICE), tokens, kv_dtype, DEVICE
    )
    harness.time(
        benchmark,
        ("write_kv", f"{tokens}{'-int8' if kv_dtype else ''}", contestant),
        write,
        0,
        moved,
    )
