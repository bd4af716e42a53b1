from batchline_kernels.gpu.layers.gumbel_max import gumbel_max as noise_race  # MOVED
