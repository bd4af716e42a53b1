"""The portable attention kernels. docs/paged-decode.md walks through one of them."""

from batchline_kernels.gpu.interpreter_fixes import fix_interpreter

fix_interpreter()  # a user may have set TRITON_INTERPRET and called nothing
