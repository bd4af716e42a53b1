from batchline_kernels.verification.problems import shrink as shrink  # MOVED
