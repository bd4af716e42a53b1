from batchline_kernels.cpu.api import covers_cache as covers_cache  # MOVED
