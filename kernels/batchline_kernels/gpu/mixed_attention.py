from batchline_kernels.gpu.attention.chunked_prefill import mixed_attention as mixed_attention  # MOVED
