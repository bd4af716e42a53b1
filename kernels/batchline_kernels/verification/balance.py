from batchline_kernels.verification.tracer import H100_SMS as H100_SMS  # MOVED
from batchline_kernels.verification.tracer import balance as balance  # MOVED
from batchline_kernels.verification.tracer import bytes_moved as bytes_moved  # MOVED
