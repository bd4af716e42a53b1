"""Prefill for Hopper GPUs, in Gluon. A call that it does not suit goes to the portable kernels."""

from batchline_kernels.hopper.prefill import chunked_prefill, ragged_prefill

__all__ = ["chunked_prefill", "ragged_prefill"]
