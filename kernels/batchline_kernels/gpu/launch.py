from batchline_kernels.gpu.attention.launch import Launch as Launch  # MOVED
