# Temporary, until the engine calls the prepare functions itself.
from batchline_kernels.gpu.attention.chunked_prefill import prepare_chunked_prefill
from batchline_kernels.gpu.attention.paged_decode import prepare_paged_decode
from batchline_kernels.gpu.attention.ragged_prefill import prepare_ragged_prefill


def prepare_ragged(q, k, v, cu_seqlens, options):
    return prepare_ragged_prefill(q, k, v, cu_seqlens, cu_seqlens, options)


def prepare_paged(kernel, *, cu_seqlens_q, first_row=0, **rest):
    if kernel == "paged_decode":
        return prepare_paged_decode(**rest)
    mixed = kernel == "mixed_attention"
    return prepare_chunked_prefill(
        cu_seqlens_q=cu_seqlens_q, first_row=first_row, mixed=mixed, **rest
    )
from batchline_kernels.gpu.attention.launch import Prepared as Prepared  # MOVED
