"""ALiBi and softcap written as `score_mod`s, to hold beside the built-in ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchline_kernels.gpu.attention.online_softmax import tanh
from batchline_kernels.verification.cases import CaseOptions

SLOPE_STEP = tl.constexpr(0.25)  # head h has the slope 2^(-0.25 (h + 1)), as with 32 heads
CAP = tl.constexpr(50.0)


@triton.jit
def alibi(score, head, q_position, k_position):
    return score - tl.exp2(-SLOPE_STEP * (head + 1)) * tl.abs(q_position - k_position)


@triton.jit
def softcap(score, head, q_position, k_position):
    return CAP * tanh(score * (1 / CAP))


def alibi_slopes(heads: int) -> Tensor:
    return torch.exp2(-SLOPE_STEP.value * (torch.arange(heads) + 1))


def built_in_and_written(heads: int) -> dict[str, tuple[CaseOptions, CaseOptions]]:
    return {
        "alibi": (CaseOptions(alibi_slopes=alibi_slopes(heads)), CaseOptions(score_mod=alibi)),
        "softcap": (CaseOptions(softcap=CAP.value), CaseOptions(score_mod=softcap)),
    }
