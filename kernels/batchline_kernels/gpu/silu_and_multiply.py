from batchline_kernels.gpu.layers.silu_and_multiply import silu_and_multiply as silu_and_multiply  # MOVED
