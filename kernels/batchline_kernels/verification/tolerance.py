"""The tolerance rule: against float64, at most twice plain PyTorch's error in the same dtype, plus a floor."""

from typing import NamedTuple

import torch
from torch import Tensor

from batchline_kernels import reference
from batchline_kernels.verification.cases import Case

# The floor, in units of the dtype's epsilon times the largest output. 16-bit kernels accumulate in
# float32, so theirs is the output's own rounding; float32 kernels round every partial sum too.
FLOOR_EPSILONS = {torch.float32: 8.0, torch.float16: 0.5, torch.bfloat16: 0.5}


class Errors(NamedTuple):
    kernel: float
    pytorch: float


def assert_matches(case: Case, out: Tensor, lse: Tensor | None = None) -> Errors:
    exact = case.in_float64().run(reference, return_lse=True)
    plain = case.run(reference, return_lse=True)
    factor = 3 if case.options.get("softcap") else 2
    if lse is not None:
        _compare(
            "LSE", lse, plain[1], exact[1], factor, FLOOR_EPSILONS[torch.float32], least_size=1.0
        )
    return _compare(
        "output", out, plain[0], exact[0], factor, FLOOR_EPSILONS[out.dtype], least_size=0.0
    )


def _compare(
    name: str,
    actual: Tensor,
    plain: Tensor,
    exact: Tensor,
    factor: int,
    epsilons: float,
    least_size: float,
) -> Errors:
    if (actual.shape, actual.dtype) != (plain.shape, plain.dtype):
        raise AssertionError(
            f"{name} is {actual.dtype} {actual.shape}, not {plain.dtype} {plain.shape}"
        )
    if exact.isnan().any():
        raise AssertionError(f"the reference's {name} holds NaN")
    finite = exact.isfinite()
    if not torch.equal(actual[~finite].double(), exact[~finite]):
        raise AssertionError(f"{name} is finite for a row that sees no key")
    if not finite.any():
        return Errors(0.0, 0.0)
    errors = Errors(
        *((x[finite].double() - exact[finite]).abs().max().item() for x in (actual, plain))
    )
    size = max(least_size, exact[finite].abs().max().item())
    allowed = factor * errors.pytorch + epsilons * torch.finfo(actual.dtype).eps * size
    if not errors.kernel <= allowed:
        raise AssertionError(
            f"{name} is off by {errors.kernel:.3g}; PyTorch by {errors.pytorch:.3g}"
        )
    return errors
