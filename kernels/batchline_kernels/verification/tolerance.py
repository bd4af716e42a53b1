"""The tolerance rule: at most twice plain PyTorch's error in the same dtype, plus a floor.

Both errors are taken against the reference in float64.
"""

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
    """Raise an AssertionError outside the rule, or return the output's largest errors."""
    exact_out, exact_lse = case.in_float64().run_with_lse(reference)
    plain_out, plain_lse = case.run_with_lse(reference)
    factor = 3 if case.options.get("softcap") else 2
    if lse is not None:
        assert_within_rule(
            "LSE", lse, plain=plain_lse, exact=exact_lse, factor=factor, min_size=1.0
        )
    return assert_within_rule("output", out, plain=plain_out, exact=exact_out, factor=factor)


def assert_within_rule(
    name: str,
    actual: Tensor,
    plain: Tensor,
    exact: Tensor,
    factor: int = 2,
    min_size: float = 0.0,
) -> Errors:
    if actual.shape != plain.shape or actual.dtype != plain.dtype:
        raise AssertionError(
            f"{name} is {actual.dtype} {actual.shape}, not {plain.dtype} {plain.shape}"
        )
    if exact.isnan().any():
        raise AssertionError(f"the reference's {name} holds NaN")
    finite = exact.isfinite()
    if not torch.equal(actual[~finite].double(), exact[~finite]):
        raise AssertionError(f"{name} is finite for a row that sees no key")
    if not finite.any():
        return Errors(kernel=0.0, pytorch=0.0)

    errors = Errors(
        kernel=_max_abs(actual[finite].double() - exact[finite]),
        pytorch=_max_abs(plain[finite].double() - exact[finite]),
    )
    size = max(min_size, _max_abs(exact[finite]))
    floor = FLOOR_EPSILONS[actual.dtype] * torch.finfo(actual.dtype).eps * size
    if not errors.kernel <= factor * errors.pytorch + floor:  # written so that NaN fails
        raise AssertionError(
            f"{name} is off by {errors.kernel:.3g}; PyTorch by {errors.pytorch:.3g}"
        )
    return errors


def _max_abs(values: Tensor) -> float:
    return values.abs().max().item()
