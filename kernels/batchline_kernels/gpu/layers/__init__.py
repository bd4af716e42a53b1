"""The fused kernels around attention: norm, rotary, experts and sampling."""

from batchline_kernels.gpu.interpreter_fixes import fix_interpreter

fix_interpreter()  # a user may have set TRITON_INTERPRET and called nothing
