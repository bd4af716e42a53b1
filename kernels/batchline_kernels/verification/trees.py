from batchline_kernels.verification.cases import SHAPES as SHAPES  # MOVED
from batchline_kernels.verification.cases import make_parents as make_parents  # MOVED
