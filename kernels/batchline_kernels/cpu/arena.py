from batchline_kernels.cpu.linear import Arena as Arena  # MOVED
