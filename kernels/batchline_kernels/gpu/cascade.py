from batchline_kernels.gpu.attention.cascade import prepare_cascade as prepare_cascade  # MOVED
