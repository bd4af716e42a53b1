from batchline_kernels.gpu.layers.grouped_matmul import grouped_matmul as grouped_matmul  # MOVED
