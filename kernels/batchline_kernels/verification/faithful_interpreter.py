from batchline_kernels.gpu.interpreter import launched_kernels as faithful_launches  # MOVED
from batchline_kernels.gpu.interpreter_fixes import first_autotune_config as first_autotune_config  # MOVED
