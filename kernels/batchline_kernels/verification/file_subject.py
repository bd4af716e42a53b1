from batchline_kernels.verification.survey import FileSubject as FileSubject  # MOVED
from batchline_kernels.verification.survey import Outcome as Outcome  # MOVED
from batchline_kernels.verification.survey import describe_error as describe_error  # MOVED
