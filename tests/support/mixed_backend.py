"""The one-launch kernel under the name whose arguments it takes, so that any case can run it."""

from batchline_kernels.gpu.attention.chunked_prefill import mixed_attention as chunked_prefill

__all__ = ["chunked_prefill"]
