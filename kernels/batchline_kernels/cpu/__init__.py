"""The CPU backend: the kernels' signatures on Numba.

The fast path covers everything but softcap, ALiBi, float64, a strided cache and odd head sizes.
Those go to the reference, with a warning that names the reason.
"""

from batchline_kernels.cpu.api import (
    chunked_prefill,
    latent_decode,
    paged_decode,
    ragged_prefill,
    write_kv,
    write_latent,
)
from batchline_kernels.cpu.program import follow_torch_threads
from batchline_kernels.forks import prepare_for_forks

__all__ = [
    "chunked_prefill",
    "follow_torch_threads",
    "latent_decode",
    "paged_decode",
    "ragged_prefill",
    "write_kv",
    "write_latent",
]

prepare_for_forks()
