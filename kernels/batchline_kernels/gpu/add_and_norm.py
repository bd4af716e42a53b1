from batchline_kernels.gpu.layers.add_and_norm import add_and_norm as add_and_norm  # MOVED
