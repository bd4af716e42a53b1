from batchline_kernels.gpu.interpreter import FALSE_HINT as FALSE_HINT  # MOVED
