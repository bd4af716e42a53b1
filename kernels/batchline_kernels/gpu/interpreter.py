"""Switches this process to Triton's interpreter, for machines without a GPU."""

import os
import sys


def use_interpreter() -> None:
    """Call before a kernel is first named. Triton has one mode per process: there is no undoing."""
    os.environ["TRITON_INTERPRET"] = "1"
    if "triton" not in sys.modules:
        return
    import triton

    # Another library imported Triton first, so functions such as tl.max were built for compiling.
    for name, module in list(sys.modules.items()):
        if name.startswith(("triton.language", "batchline_kernels.")):
            for attribute, value in list(vars(module).items()):
                if isinstance(value, triton.JITFunction):
                    setattr(module, attribute, triton.jit(value.fn))
