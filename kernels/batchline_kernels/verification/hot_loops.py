from batchline_kernels.verification.machine_code import HotLoop as HotLoop  # MOVED
from batchline_kernels.verification.machine_code import Loop as Loop  # MOVED
from batchline_kernels.verification.machine_code import hot_loops as hot_loops  # MOVED
