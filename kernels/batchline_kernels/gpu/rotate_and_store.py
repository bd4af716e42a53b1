from batchline_kernels.gpu.layers.rotate_and_store import RotateAndStore as RotateAndStore  # MOVED
