from batchline_kernels.verification.problems import QUANTISED as QUANTISED  # MOVED
from batchline_kernels.verification.problems import any_problem as any_problem  # MOVED
