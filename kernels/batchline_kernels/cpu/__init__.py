"""The CPU backend: the kernels' signatures on Numba.

The fast path covers causal float32 attention with GQA, a window and a quantised cache. Anything
else goes to the reference, with a warning that names the reason.
"""

from batchline_kernels.cpu.attention import chunked_prefill, paged_decode, ragged_prefill
from batchline_kernels.cpu.cache_write import write_kv
from batchline_kernels.cpu.threads import follow_torch_threads

__all__ = ["chunked_prefill", "follow_torch_threads", "paged_decode", "ragged_prefill", "write_kv"]
