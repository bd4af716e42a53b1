from batchline_kernels.cpu.kernel import ABSENT as ABSENT  # MOVED
from batchline_kernels.cpu.kernel import ABSENT_INDICES as ABSENT_INDICES  # MOVED
