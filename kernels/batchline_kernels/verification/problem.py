from batchline_kernels.verification.problems import WRITE as WRITE  # MOVED
from batchline_kernels.verification.problems import Problem as Problem  # MOVED
from batchline_kernels.verification.problems import Settings as Settings  # MOVED
