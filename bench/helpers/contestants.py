"""Our kernels and their peers by name, each prepared for one case."""

import importlib
from functools import partial
from types import ModuleType

import torch

import batchline_kernels
from batchline_kernels.verification.cases import Case
from helpers import torch_peers
from helpers.contestant import Contestant, fastest, refuse_options
from helpers.flash_peers import flash_2_candidates, flash_3_candidates
from helpers.flashinfer_peer import flashinfer_candidates
from helpers.measurements import OURS
from helpers.microbench import Stopwatch
from helpers.vllm_kernel import vllm_candidates

WITH_ONE_SETTING = {
    "sdpa_padded": torch_peers.sdpa_padded,
    "sdpa_per_sequence": torch_peers.sdpa_per_sequence,
    "sdpa_contiguous": torch_peers.sdpa_contiguous,
    "sdpa_flash": torch_peers.sdpa_flash,
    "sdpa_cudnn": torch_peers.sdpa_cudnn,
    "flex_attention": torch_peers.flex,
}
WITH_CANDIDATES = {
    "flash_attn": flash_2_candidates,
    "flash_attn_3": flash_3_candidates,
    "flashinfer": flashinfer_candidates,
    "vllm_triton": vllm_candidates,
    "torch_varlen": torch_peers.varlen_candidates,
}


def our_backend(device: torch.device) -> ModuleType:
    """Never the interpreter: its time says nothing about a kernel."""
    if device.type == "cuda":
        return batchline_kernels
    return importlib.import_module("batchline_kernels.cpu")


def ours(case: Case, backend: ModuleType) -> Contestant:
    run = partial(case.run, backend)
    return Contestant(run, output=run)


def prepare(name: str, case: Case) -> Contestant:
    """Raises `Unavailable` for a peer that is not installed, or cannot run the case."""
    if name == OURS:
        return ours(case, our_backend(case.q.device))
    if name != "vllm_triton":  # the one peer that reads our quantised caches
        refuse_options(case)
    if name in WITH_ONE_SETTING:
        return WITH_ONE_SETTING[name](case)
    return fastest(WITH_CANDIDATES[name](case), Stopwatch(case.q.device))
