from batchline_kernels.gpu.tiles import current_target as current_target  # MOVED
from batchline_kernels.gpu.tiles import Target as Target  # MOVED
